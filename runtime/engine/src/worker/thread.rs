//! A worker that is a thread of its rank.
//!
//! It cannot be killed. Its rank closes the socket, and it ends once its kernel has returned.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread::Scope;
use std::time::Duration;

use hetrun_core::Error;

use super::channel::Channel;
use super::death::Death;
use super::handle::{Handle, wait_for_any};
use super::orders::{Order, Reply};

pub struct Thread {
    channel: Channel,
}

impl Thread {
    /// Starts a thread that does `serve` on its end of the socket, and then says why that ended.
    pub fn spawn<'scope>(
        scope: &'scope Scope<'scope, '_>,
        serve: impl FnOnce(&Channel) -> Error + Send + 'scope,
    ) -> io::Result<Self> {
        let (channel, other) = Channel::pair()?;
        let other = Channel::from(other);
        let work = move || drop(other.send(&Reply::from(serve(&other)), &[]));
        std::thread::Builder::new().name("hetrun-worker".into()).spawn_scoped(scope, work)?;
        Ok(Self { channel })
    }
}

impl Handle for Thread {
    fn pid(&self) -> u32 {
        std::process::id()
    }

    fn socket(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn order(&self, order: &Order, files: &[BorrowedFd<'_>]) {
        if self.channel.send(order, files).is_err() {
            self.kill();
        }
    }

    fn poll(&mut self) -> Result<Option<Reply>, Death> {
        if !wait_for_any([self.socket()], Duration::ZERO) {
            return Ok(None);
        }
        match self.channel.receive() {
            Ok((Reply::Failed(error), _)) => Err(Death::reported(error)),
            Ok((reply, _)) => Ok(Some(reply)),
            Err(cause) => {
                Err(Death::reported(Error::failure(format!("its thread has ended: {cause}"))))
            }
        }
    }

    /// Only a stall leads here, and threads are given no time limit.
    fn kill_because(&mut self, _: Death) {
        self.kill();
    }

    fn kill(&self) {
        let _ = rustix::net::shutdown(self.socket(), rustix::net::Shutdown::Write);
    }
}
