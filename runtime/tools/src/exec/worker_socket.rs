//! The socket on which a worker can speak to its rank, in JSON. `hetrun.torch` is the other end.
//!
//! The socket has an abstract name. So it leaves no file behind, and a script finds it even through
//! a wrapper that closes inherited descriptors.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use hetrun_engine::os::random;
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MESSAGE_BYTES_MAX: usize = 1 << 17;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One of the worker's processes.
#[derive(Clone)]
pub(super) struct Caller(Rc<OwnedFd>);

impl PartialEq for Caller {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Caller {
    /// A caller that has died needs no answer, so this cannot fail.
    pub(super) fn answer(&self, answer: &impl Serialize, file: Option<&File>) {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        let files = Vec::from_iter(file.map(File::as_fd));
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        let bytes = serde_json::to_vec(answer).unwrap_or_default();
        if net::sendmsg(&self.0, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)
            .is_err()
        {
            self.hang_up();
        }
    }

    /// Keeps the caller from waiting for an answer that will not come.
    fn hang_up(&self) {
        let _ = net::shutdown(&self.0, net::Shutdown::Both);
    }
}

/// Serves one start of one worker.
pub(super) struct WorkerSocket {
    pub(super) name: String,
    listener: OwnedFd,
    callers: Vec<Caller>,
}

impl WorkerSocket {
    pub(super) fn open() -> io::Result<Self> {
        let name = format!("hetrun-{}", random::id());
        let listener = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        net::bind(&listener, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
        net::listen(&listener, 16)?;
        Ok(Self { name, listener, callers: Vec::new() })
    }

    /// One of these is readable when there is something to receive.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.callers.iter().map(|caller| caller.0.as_fd()).chain([self.listener.as_fd()])
    }

    /// All that has come, without waiting.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Vec<(Caller, T)> {
        while let Ok(socket) = net::accept_with(&self.listener, FLAGS) {
            // An abstract name has no permissions, and other users can list it.
            let peer = net::sockopt::socket_peercred(&socket);
            if peer.is_ok_and(|peer| peer.uid == rustix::process::geteuid()) {
                self.callers.push(Caller(Rc::new(socket)));
            }
        }
        let (mut messages, mut buffer) = (Vec::new(), [MaybeUninit::uninit(); MESSAGE_BYTES_MAX]);
        self.callers.retain(|caller| {
            loop {
                let message = match net::recv(&caller.0, &mut buffer, RecvFlags::empty()) {
                    Ok(((bytes, _), _)) => serde_json::from_slice(bytes).ok(),
                    Err(Errno::AGAIN | Errno::INTR) => return true,
                    Err(_) => None,
                };
                let Some(message) = message else {
                    caller.hang_up();
                    return false;
                };
                messages.push((caller.clone(), message));
            }
        });
        messages
    }
}
