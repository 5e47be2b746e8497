//! What the master tells the workers, and the kernel that they make of it.

use std::ops::Range;

use hetrun::{GpuKernel, Kernel, Tile};
use serde::{Deserialize, Serialize};

use super::floors::Floors;
use super::migration::Migration;
use super::operator::Operator;
use super::traces::{Reader, Traces};
use super::{cpu, gpu};
use crate::simd::Isa;

/// All that a worker needs beside the file: the state of the job's one round.
#[derive(Debug, Serialize, Deserialize)]
pub struct Plan {
    pub reader: Reader,
    pub operator: Operator,
}

impl Plan {
    pub fn encode(&self) -> Vec<u8> {
        bincode::serde::encode_to_vec(self, bincode::config::standard()).expect("it is plain data")
    }
}

pub struct Worker<'a> {
    isa: Isa,
    file: &'a [u8],
    /// `None` until the round starts.
    migration: Option<Migration<'a>>,
}

impl<'a> Worker<'a> {
    pub fn new(isa: Isa, file: &'a [u8]) -> Self {
        Self { isa, file, migration: None }
    }
}

impl Kernel for Worker<'_> {
    fn start_round(&mut self, state: &[u8]) -> Result<(), String> {
        let (Plan { reader, operator }, _) =
            bincode::serde::decode_from_slice(state, bincode::config::standard())
                .map_err(|cause| format!("cannot read the plan of the migration: {cause}"))?;
        self.migration = Some(Migration {
            isa: self.isa,
            traces: Traces::new(self.file, reader, operator.bank),
            floors: Floors::new(&operator),
            gpu_tables: gpu::tables(&operator),
            operator,
        });
        Ok(())
    }

    fn add(&self, traces: Range<usize>, tile: &mut Tile<'_>) {
        let migration = self.migration.as_ref().expect("a round starts before its terms");
        if let Err(error) = cpu::add(migration, traces, tile) {
            tile.fail(error.to_string());
        }
    }

    fn gpu(&self) -> Option<&dyn GpuKernel> {
        self.migration.as_ref().map(|migration| migration as _)
    }
}
