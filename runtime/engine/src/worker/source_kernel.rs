//! A kernel as data: a term's program and its rows, each in memory that a worker can map.

use std::os::fd::{AsFd, BorrowedFd};

use hetrun_device::{Contents, Identity};
use serde::{Deserialize, Serialize};

use crate::os::shared_buffer::{BufferInfo, SharedBuffer};

/// The rank's side. No buffer may change while a sum runs.
#[derive(Clone, Copy)]
pub struct SourceKernel<'a> {
    /// An encoded `hetrun_compiler::Program`.
    pub program: &'a SharedBuffer,
    /// What the program has bound.
    pub constants: &'a SharedBuffer,
    pub items: &'a SharedBuffer,
    pub targets: Option<&'a SharedBuffer>,
}

/// What a worker is told of it. The files come in this order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct KernelInfo {
    pub(super) program: BufferInfo,
    pub(super) constants: BufferInfo,
    pub(super) items: BufferInfo,
    pub(super) targets: Option<BufferInfo>,
}

impl KernelInfo {
    /// Those of the items and of the targets. Rows that are not registered come in any buffer, so they
    /// take the place of those that the program had last.
    pub(super) fn identities(self) -> [Identity; 2] {
        [Some(self.items), self.targets].map(|rows| match rows.map(|it| (it.id, it.version)) {
            Some((id, Some(version))) => Identity { id, contents: Contents::Version(version) },
            _ => Identity { id: self.program.id, contents: Contents::Unknown },
        })
    }
}

impl<'a> SourceKernel<'a> {
    pub(super) fn info(self) -> KernelInfo {
        let targets = self.targets.map(SharedBuffer::info);
        KernelInfo {
            program: self.program.info(),
            constants: self.constants.info(),
            items: self.items.info(),
            targets,
        }
    }

    pub(super) fn files(self) -> Vec<BorrowedFd<'a>> {
        [self.program, self.constants, self.items]
            .into_iter()
            .chain(self.targets)
            .map(AsFd::as_fd)
            .collect()
    }
}
