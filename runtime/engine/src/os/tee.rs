//! Threads that copy a child's output to a log and to the console.
//!
//! A thread ends with its child. The process waits for the threads only in [`finish`], since a
//! paused reader of the console must hold up no heartbeat and no Ctrl-C.

use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeReader, PipeWriter, Read, Take, Write};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::ioctl_fionread;

use super::{signals, stdio};

/// A longer line is shown in pieces.
const LINE_BYTES_MAX: u64 = 1 << 16;

/// The threads that have started since the last [`finish`].
struct Threads {
    /// Becomes readable when they are to end. Each of them holds a reference.
    end: Arc<PipeReader>,
    order_end: PipeWriter,
    /// A fork has none of the threads.
    process: u32,
}

fn threads() -> MutexGuard<'static, Option<Threads>> {
    static THREADS: Mutex<Option<Threads>> = Mutex::new(None);
    THREADS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A child's output. After the order to end, it has only what was in the pipe by then: a process
/// that the child has left behind may keep the pipe open for ever.
struct Output {
    pipe: Take<PipeReader>,
    end: Arc<PipeReader>,
    is_ending: bool,
}

impl Read for Output {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_ending {
            let mut ready =
                [self.pipe.get_ref(), &*self.end].map(|pipe| PollFd::new(pipe, PollFlags::IN));
            poll(&mut ready, None)?;
            self.is_ending = !ready[1].revents().is_empty();
            if self.is_ending {
                self.pipe.set_limit(ioctl_fionread(self.pipe.get_ref())?);
            }
        }
        self.pipe.read(buffer)
    }
}

/// Returns a pipe whose lines go to the `log`, and after a `prefix` to the `console`.
pub(crate) fn start(
    mut log: File,
    mut console: impl Write + Send + 'static,
    prefix: &str,
) -> io::Result<PipeWriter> {
    let (pipe, childs_end) = io::pipe()?;
    let output = Output { pipe: pipe.take(u64::MAX), end: register_thread()?, is_ending: false };
    let (mut output, mut line) = (BufReader::new(output), prefix.as_bytes().to_vec());
    let start = line.len();
    std::thread::Builder::new().spawn(move || {
        while (&mut output).take(LINE_BYTES_MAX).read_until(b'\n', &mut line).is_ok_and(|n| n > 0) {
            // A full disk or a closed console must not block the worker.
            let _ = log.write_all(&line[start..]);
            let _ = console.write_all(&line).and_then(|()| console.flush());
            line.truncate(start);
        }
    })?;
    Ok(childs_end)
}

/// A new thread's reference to [`Threads::end`].
fn register_thread() -> io::Result<Arc<PipeReader>> {
    // A library's caller may exit as soon as it has closed its runtime.
    extern "C" fn finish_at_exit() {
        finish(|| true);
    }
    static REGISTERED: Once = Once::new();
    // SAFETY: the function takes nothing, and uses only statics that are never dropped.
    REGISTERED.call_once(|| _ = unsafe { libc::atexit(finish_at_exit) });

    let (mut threads, process) = (threads(), std::process::id());
    if let Some(own) = threads.as_ref().filter(|it| it.process == process) {
        return Ok(own.end.clone());
    }
    let (end, order_end) = io::pipe()?;
    Ok(threads.insert(Threads { end: end.into(), order_end, process }).end.clone())
}

/// Has the threads copy all that has been written so far, and end. A paused reader of the console
/// is waited for beyond a second only while the caller `has_time`, and no signal has come.
pub fn finish(has_time: impl Fn() -> bool) {
    let Some(mut own) = threads().take().filter(|it| it.process == std::process::id()) else {
        return;
    };
    let _ = own.order_end.write_all(&[0]);
    let started = Instant::now();
    while Arc::strong_count(&own.end) > 1
        && (started.elapsed() < stdio::PATIENCE || has_time() && !signals::has_come())
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}
