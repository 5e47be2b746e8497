//! What runs inside a worker process.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, io};

use hetrun_core::Error;
use hetrun_device::{DeviceSpec, Kernel, Workload, bind_thread};
use rustix::process::Signal;

use super::channel::Channel;
use super::orders::{Order, PARENT_VARIABLE, Reply};
use super::serve::{self, failed};
use super::{early, stop_signals};
use crate::job::app::App;
use crate::job::options::RunOptions;
use crate::os::halt::{self, describe_panic};
use crate::os::shared_memory::SharedStatus;

/// Where a signal handler can reach it.
static STATUS: OnceLock<SharedStatus> = OnceLock::new();

/// This process, as a child of a rank.
pub(crate) struct Worker {
    pub(crate) channel: Channel,
    pub(super) first_order: Order,
    pub(super) files: Vec<File>,
}

impl Worker {
    /// Takes up the part of a child, if this process was started as one. It must have no other
    /// thread yet. A child that is to list GPUs, or to open one, does that here and waits for its job.
    pub(crate) fn attach() -> Option<Self> {
        let mut worker = Self::connect(PARENT_VARIABLE)?;
        while early::obey(&worker.channel, &worker.first_order) {
            (worker.first_order, worker.files) =
                worker.channel.receive().unwrap_or_else(|_| exit());
        }
        Some(worker)
    }

    /// None unless `variable` names the rank that has started this process.
    pub(super) fn connect(variable: &str) -> Option<Self> {
        let parent: u32 = env::var(variable).ok()?.parse().ok()?;
        // SAFETY: no other thread of hetrun or of the program exists that could read the environment.
        unsafe { env::remove_var(variable) };
        Some(Self::await_first_order(parent).unwrap_or_else(|_| exit()))
    }

    fn await_first_order(parent: u32) -> io::Result<Self> {
        let channel = join_rank(parent)?;
        let for_panics = channel.try_clone()?;
        std::panic::set_hook(Box::new(move |panic| {
            fail(&for_panics, failed(describe_panic(panic)))
        }));
        let (first_order, files) = channel.receive()?;
        Ok(Self { channel, first_order, files })
    }

    /// Carries out orders until the rank ends this process.
    pub(crate) fn serve(self, app: &impl App, options: &RunOptions) -> ! {
        let Err(error) = self.try_serve(app, options);
        fail(&self.channel, error)
    }

    fn try_serve(
        &self,
        app: &impl App,
        options: &RunOptions,
    ) -> Result<std::convert::Infallible, Error> {
        let Order::Start(spec, extents) = &self.first_order else {
            return Err(failed("its first order was not a start"));
        };
        let Some([input_file, status, store @ ..]) = self.files.get(extents.len()..) else {
            return Err(failed("its first order came without its files"));
        };
        let status = settle(spec, status)?;
        let limit_bytes = options.memory_limit.stated_bytes();
        let input =
            super::input::map(&self.files, extents, input_file, limit_bytes).map_err(failed)?;
        serve::open_records(options, &status.progress);
        let refuse = |error: Error| match error.is_input() {
            true => Error::unsupported(error.to_string()),
            false => failed(error),
        };
        // Neither kernel nor device is dropped: a GPU driver could hang, and the rank must hear the
        // cause first.
        let mut kernel = std::mem::ManuallyDrop::new(app.kernel(input).map_err(refuse)?);
        let workload = match kernel.as_model() {
            Some(model) => {
                status.has_layers.store(true, Relaxed);
                let device =
                    serve::open_for_model(spec, options, model, input_file, store.first())?;
                Workload::Model(model, Box::leak(Box::new(device)))
            }
            None => {
                // Only the kernel shows whether an app has a model.
                let may_have_gpus = options.devices.scope().is_some();
                if let Some(objection) = options.offload.objection_without_model(may_have_gpus) {
                    return Err(Error::unsupported(objection));
                } else if !store.is_empty() {
                    return Err(Error::unsupported("the app has a store, but no model"));
                }
                Workload::Sum(&mut *kernel, Box::leak(serve::open(spec, options.for_sums())?))
            }
        };
        serve::serve(&self.channel, workload, &status.progress)
    }
}

/// Lets this process, and those that it starts, die only with its whole parent. The kernel signals the
/// death of the one thread that started it, and a library's caller may make its next call from another.
pub fn outlive_starting_thread() {
    let parent = std::os::unix::process::parent_id();
    let exit_if_orphan = move || {
        if std::os::unix::process::parent_id() != parent {
            // The process leads a group of its own.
            let _ = rustix::process::kill_current_process_group(Signal::KILL);
        }
    };
    // SIGCONT also wakes a worker that is stopped.
    // SAFETY: the handler calls only `getppid` and `kill`. The set is initialised before it is used.
    let is_handled = unsafe {
        let mut signals = std::mem::zeroed();
        libc::sigemptyset(&raw mut signals);
        libc::sigaddset(&raw mut signals, libc::SIGCONT);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const signals, std::ptr::null_mut());
        signal_hook::low_level::register(libc::SIGCONT, exit_if_orphan).is_ok()
    };
    if is_handled {
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::CONT));
    }
}

/// Makes this new process a child of the rank `parent`, with which it dies. Returns the socket to it.
pub fn join_rank(parent: u32) -> io::Result<Channel> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // A rank that died before that call will never send the signal.
    if std::os::unix::process::parent_id() != parent {
        exit();
    }
    close_inherited_files();
    // The rank may have closed its stdout or stderr, and no file from it must land there.
    while let Some(null) = File::create("/dev/null").ok().filter(|null| null.as_raw_fd() <= 2) {
        std::mem::forget(null);
    }
    // When memory runs out, the kernel should pick a worker and not its rank.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let _ = rustix::thread::set_name(c"hetrun-worker");
    // SAFETY: no handler is installed. A background group may now write to the terminal.
    unsafe { libc::signal(libc::SIGTTOU, libc::SIG_IGN) };
    Channel::take_stdin()
}

/// Gets this process ready to compute on the device `spec`, and maps its `status`.
pub(super) fn settle(spec: &DeviceSpec, status: &File) -> Result<&'static SharedStatus, Error> {
    let mapped = SharedStatus::map(status).map_err(failed)?;
    note_foreign_signals();
    stop_signals::put_off().map_err(failed)?;
    bind_thread(&spec.cpus);
    Ok(STATUS.get_or_init(|| mapped))
}

/// A crash casts suspicion on the chunk, but the same signal from `kill` must not.
fn note_foreign_signals() {
    extern "C" fn note(signal: i32, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
        // SAFETY: the kernel passes a valid `info`, whose sender is set for the codes up to zero.
        // All calls here are safe in a handler. The default action is back, so the raise kills.
        unsafe {
            let is_foreign = (*info).si_code <= 0 && (*info).si_pid() != libc::getpid();
            STATUS.get().inspect(|status| status.was_signalled.store(is_foreign, Relaxed));
            libc::raise(signal);
        }
    }
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGABRT, libc::SIGFPE, libc::SIGILL] {
        // SAFETY: zeros are a valid `sigaction`, and the handler has the signature of its flags.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = note as *const () as usize;
            action.sa_flags =
                libc::SA_SIGINFO | libc::SA_RESETHAND | libc::SA_NODEFER | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

/// MPI opens its sockets without close-on-exec. A child that held them would keep a dead rank's
/// connections open.
fn close_inherited_files() {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: the process has just started, so nothing in it owns these. The one that listed
        // them is closed already, and closing it again only fails.
        unsafe { libc::close(descriptor) };
    }
}

pub(super) fn fail(channel: &Channel, error: Error) -> ! {
    let _ = channel.send(&Reply::from(error), &[]);
    exit()
}

/// A GPU driver's exit handlers could hang.
fn exit() -> ! {
    halt::exit_now(1)
}
