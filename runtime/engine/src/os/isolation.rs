//! Keeps hetrun's threads, and the GPU drivers that they load, away from the caller's signals and
//! other state, in a library call.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::ptr::{null, null_mut};
use std::thread::{Builder, Scope, ScopedJoinHandle};

use rustix::thread::{CpuSet, sched_setaffinity};

/// The signals below the real-time ones.
const SIGNALS: std::ops::Range<i32> = 1..32;

/// The process's signal handlers, which are put back when this is dropped. Some OpenCL drivers
/// install their own when they are loaded, and when they compile.
pub struct Handlers(Vec<libc::sigaction>);

fn handler(signal: i32) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and this call only reads the current one.
    unsafe {
        let mut action = zeroed();
        libc::sigaction(signal, null(), &raw mut action);
        action
    }
}

impl Handlers {
    pub fn keep() -> Self {
        Self(SIGNALS.map(handler).collect())
    }
}

impl Drop for Handlers {
    fn drop(&mut self) {
        for (signal, kept) in SIGNALS
            .zip(&self.0)
            .filter(|(signal, kept)| handler(*signal).sa_sigaction != kept.sa_sigaction)
        {
            // SAFETY: this is the action that the caller had installed.
            unsafe { libc::sigaction(signal, kept, null_mut()) };
        }
    }
}

/// The calling thread's floating-point flags and traps, which are put back when this is dropped.
/// Until then nothing traps. It has room for any C library's `fenv_t`.
pub struct FloatEnvironment([u64; 16]);

unsafe extern "C" {
    fn feholdexcept(environment: *mut u64) -> i32;
    fn fesetenv(environment: *const u64) -> i32;
}

impl FloatEnvironment {
    pub fn hold() -> Self {
        let mut own = Self([0; 16]);
        // SAFETY: there is room, and what this leaves is the environment that Rust expects.
        unsafe { feholdexcept(own.0.as_mut_ptr()) };
        own
    }
}

impl Drop for FloatEnvironment {
    fn drop(&mut self) {
        // SAFETY: this is the environment that the caller had.
        unsafe { fesetenv(self.0.as_ptr()) };
    }
}

/// Call this first in each of hetrun's own threads. Neither it nor the threads that it starts will
/// then be given a signal that is meant for the process. It runs on `cpus`, if there are any.
pub fn settle_thread(cpus: &[u32]) {
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set, and the mask is this thread's own.
    unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        // These come from the thread itself, and the caller's crash handler should see them.
        for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGPROF] {
            libc::sigdelset(signals.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, signals.as_ptr(), null_mut());
    }
    let mut set = CpuSet::new();
    cpus.iter()
        .filter(|cpu| (**cpu as usize) < CpuSet::MAX_CPU)
        .for_each(|cpu| set.set(*cpu as usize));
    // A refusal, as of an empty set, leaves the thread where it was.
    let _ = sched_setaffinity(None, &set);
}

/// Does `work` on a thread of its own, so that the caller's keeps its binding and its GPU context.
pub fn apart<T: Send>(cpus: &[u32], work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let on_thread = || {
        settle_thread(cpus);
        work()
    };
    std::thread::scope(|scope| Builder::new().spawn_scoped(scope, on_thread).map(join))
}

/// Starts a thread on which the caller's kernel finds the stack and the signals of a device's threads.
pub fn spawn_as_kernel<'scope, T: Send + 'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> T + Send + 'scope,
) -> io::Result<ScopedJoinHandle<'scope, T>> {
    Builder::new().stack_size(stack_bytes()).spawn_scoped(scope, || {
        settle_thread(&[]);
        work()
    })
}

/// Does `work` on such a thread, and waits for it.
pub fn as_kernel<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| spawn_as_kernel(scope, work).map(join))
}

/// Waits for a thread, and passes on its panic.
pub fn join<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// The stack of a thread where `ulimit -s` sets no limit.
const STACK_BYTES_UNLIMITED: usize = 64 << 20;

/// The stack of a thread that runs a kernel. A kernel that works on the main thread should work there.
pub fn stack_bytes() -> usize {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Stack).current;
    limit.map_or(STACK_BYTES_UNLIMITED, |bytes| (bytes as usize).clamp(2 << 20, 1 << 30))
}
