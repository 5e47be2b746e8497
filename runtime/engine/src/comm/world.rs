//! Every MPI call that hetrun makes. None of them blocks on another rank, except to start and end.

use std::ffi::{c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use hetrun_core::{Error, Join};
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{
    AsRaw, AsRawMut, Communicator, CommunicatorCollectives, Equivalence, FromRaw, Source,
};
use mpi::{Threading, ffi};

use super::operation::Operation;
use super::{implementation, launcher};
use crate::os::halt::exit_now;
use crate::os::{stdio, tee};

/// Longer than the ranks take to leave a barrier.
const LEAVING_PAUSE: std::time::Duration = std::time::Duration::from_millis(30);

/// Whether this process is between `MPI_Init` and `MPI_Finalize`.
static IS_RUNNING: AtomicBool = AtomicBool::new(false);

/// Set by a thread that may not call MPI, for the main thread to abort.
static IS_DOOMED: AtomicBool = AtomicBool::new(false);

/// Ends every rank of the job at once.
pub(crate) fn abort(code: u8) -> ! {
    tee::finish(|| false);
    if IS_RUNNING.load(Ordering::Relaxed) {
        // The thread that doomed the job has waited already.
        if !IS_DOOMED.load(Ordering::Relaxed) {
            stdio::await_launcher_reading();
        }
        if std::thread::current().name() == Some("main") {
            give_up_after(5);
            SimpleCommunicator::world().abort(code.into());
        }
        // If this rank just exited, some launchers would return the status of the others.
        IS_DOOMED.store(true, Ordering::Relaxed);
        std::thread::sleep(std::time::Duration::from_secs(2));
    }
    exit_now(code)
}

/// Has the kernel end this process, should an MPI call wait for a node that has gone silent.
pub fn give_up_after(seconds: u32) {
    // SAFETY: this only sets a timer.
    unsafe { libc::alarm(seconds) };
}

/// An operation in flight that owns its buffers, since MPI may use them until it is complete.
pub(crate) struct Pending<T> {
    request: ffi::MPI_Request,
    buffers: Option<[Vec<T>; 2]>,
    /// That of a reduction.
    operation: Option<Operation>,
}

impl<T> Pending<T> {
    /// The vectors' contents do not move with them. They are not touched or freed before the request
    /// that `begin` writes is complete, and are leaked if it never is.
    fn start(
        mut buffers: [Vec<T>; 2],
        begin: impl FnOnce(&mut [T], &mut [T], &mut ffi::MPI_Request) -> i32,
    ) -> Self {
        // SAFETY: this is a constant.
        let mut request = unsafe { ffi::RSMPI_REQUEST_NULL };
        let [first, second] = &mut buffers;
        begin(first, second, &mut request);
        Self { request, buffers: Some(buffers), operation: None }
    }

    /// Lets MPI work on the operation, and returns its buffers once it is complete.
    pub(super) fn test(&mut self) -> Option<[Vec<T>; 2]> {
        let mut is_complete = 0;
        // SAFETY: the request is one that MPI gave, or null once it is complete.
        unsafe {
            ffi::MPI_Test(&raw mut self.request, &raw mut is_complete, ffi::RSMPI_STATUS_IGNORE)
        };
        self.buffers.take_if(|_| is_complete != 0)
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        // A collective cannot be cancelled, so the job is about to be aborted.
        std::mem::forget(self.buffers.take().map(|buffers| (buffers, self.operation.take())));
    }
}

/// The number that one of MPI's queries gives.
fn ask(query: unsafe extern "C" fn(*mut c_int) -> c_int) -> c_int {
    let mut answer = 0;
    // SAFETY: each query writes one number, and is asked only when MPI allows it.
    unsafe { query(&raw mut answer) };
    answer
}

fn is_finalised() -> bool {
    ask(ffi::MPI_Finalized) != 0
}

pub(crate) struct World {
    communicator: ManuallyDrop<SimpleCommunicator>,
    sends: Vec<Pending<u8>>,
    /// The packets that have begun to arrive, in order, with their senders.
    receives: Vec<(usize, Pending<u8>)>,
    /// The files of Open MPI's whose names this rank has removed.
    unlinked: Vec<String>,
    /// Dropping this finalises MPI, which waits for every rank. Only `finish` may do that. A library call
    /// has none.
    universe: Option<ManuallyDrop<Universe>>,
    /// Whether a library call's duplicate is never to be freed.
    is_kept: bool,
}

impl World {
    /// Starts MPI, with the transports that the site has chosen.
    pub(super) fn start() -> Result<Self, Error> {
        let (universe, _) = mpi::initialize_with_threading(Threading::Funneled)
            .ok_or(Error::failure("MPI has been started already"))?;
        IS_RUNNING.store(true, Ordering::Relaxed);
        let communicator = ManuallyDrop::new(universe.world());
        Ok(Self {
            communicator,
            sends: Vec::new(),
            receives: Vec::new(),
            unlinked: Vec::new(),
            universe: Some(ManuallyDrop::new(universe)),
            is_kept: false,
        })
    }

    /// Whether someone has started MPI. Fails if it has been finalised.
    pub(super) fn is_started() -> Result<bool, Error> {
        match is_finalised() {
            true => Err(Error::input("MPI has been finalised")),
            false => Ok(ask(ffi::MPI_Initialized) != 0),
        }
    }

    /// Starts MPI for a program that does not use it itself. It cannot be started twice, so it runs
    /// until the process exits.
    pub(super) fn start_until_exit() {
        unsafe extern "C" {
            fn on_exit(function: extern "C" fn(c_int, *mut c_void), argument: *mut c_void)
            -> c_int;
        }
        extern "C" fn finalise(status: c_int, starter: *mut c_void) {
            // A rank that fails must not wait for the others. The launcher ends them. A child
            // that the program has forked is no rank.
            if status == 0 && starter.addr() == std::process::id() as usize && !is_finalised() {
                // SAFETY: MPI runs, and it was started here.
                unsafe { ffi::MPI_Finalize() };
            }
        }
        // SAFETY: MPI has not been started, and takes null for the arguments.
        unsafe {
            ffi::MPI_Init_thread(null_mut(), null_mut(), ffi::RSMPI_THREAD_SERIALIZED, &mut 0);
            on_exit(finalise, std::ptr::without_provenance_mut(std::process::id() as usize));
        }
    }

    /// Fails if MPI, which must be running, takes no calls from this thread.
    pub(super) fn check_thread() -> Result<(), Error> {
        // SAFETY: this is a constant.
        let funneled = unsafe { ffi::RSMPI_THREAD_FUNNELED };
        match ask(ffi::MPI_Query_thread) <= funneled && ask(ffi::MPI_Is_thread_main) == 0 {
            true => Err(Error::input(
                "at this level of thread support, only the thread that started MPI may call hetrun",
            )),
            false => Ok(()),
        }
    }

    /// On a duplicate of a caller's communicator, or of the world, so that no messages can mix.
    pub(super) fn duplicate(given: Option<ffi::MPI_Comm>) -> Result<Self, Error> {
        Self::check_thread()?;
        // SAFETY: MPI runs, and the caller has vouched for the handle. The duplicate is owned here.
        unsafe {
            let (mut own, mut is_between_groups) = (given.unwrap_or(ffi::RSMPI_COMM_WORLD), 0);
            if own == ffi::RSMPI_COMM_NULL || own == std::mem::zeroed() {
                return Err(Error::input("the communicator is null"));
            }
            ffi::MPI_Comm_test_inter(own, &raw mut is_between_groups);
            if is_between_groups != 0 || ffi::MPI_Comm_dup(own, &raw mut own) != 0 {
                return Err(Error::input("the communicator must be a valid intracommunicator"));
            }
            let communicator = ManuallyDrop::new(SimpleCommunicator::from_raw(own));
            Ok(Self {
                communicator,
                sends: Vec::new(),
                receives: Vec::new(),
                unlinked: Vec::new(),
                universe: None,
                is_kept: false,
            })
        }
    }

    /// Keeps any later communicator from getting this one's ID.
    pub(super) fn keep_communicator(&mut self) {
        self.is_kept = true;
    }

    pub(super) fn rank(&self) -> usize {
        self.communicator.rank() as usize
    }

    pub(super) fn size(&self) -> usize {
        self.communicator.size() as usize
    }

    /// Open MPI leaves its shared memory in `/dev/shm` when a job is killed. Once all ranks have
    /// mapped it, it needs no names, and without them it goes with the last rank.
    pub(super) fn unlink_segments(&mut self) {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
        let is_segment = |path: &&str| {
            ["/dev/shm/vader_segment.", "/dev/shm/sm_segment."].iter().any(|p| path.starts_with(p))
        };
        let paths =
            maps.lines().filter_map(|line| line.split_whitespace().last()).filter(is_segment);
        self.unlinked =
            paths.filter(|path| std::fs::remove_file(path).is_ok()).map(String::from).collect();
    }

    pub(super) fn send(&mut self, rank: usize, bytes: Vec<u8>) {
        let mut send = Pending::start([bytes, Vec::new()], |bytes, _, request| {
            let (kind, communicator) =
                (u8::equivalent_datatype().as_raw(), self.communicator.as_raw());
            // SAFETY: the buffer holds this many bytes, which are fewer than 2^31.
            unsafe {
                ffi::MPI_Isend(
                    bytes.as_ptr().cast(),
                    bytes.len() as i32,
                    kind,
                    rank as i32,
                    0,
                    communicator,
                    request,
                )
            }
        });
        if send.test().is_none() {
            self.sends.push(send);
        }
    }

    /// Works on the sends in flight, and tells whether all are complete.
    pub(super) fn flush(&mut self) -> bool {
        self.sends.retain_mut(|send| send.test().is_none());
        self.sends.is_empty()
    }

    /// A packet that has arrived, and its sender.
    pub(super) fn receive(&mut self) -> Option<(usize, Vec<u8>)> {
        if IS_DOOMED.load(Ordering::Relaxed) {
            abort(1);
        }
        // A probe looks first and fetches afterwards, so only a second one sees what came in
        // while this rank slept.
        let probe = || self.communicator.any_process().immediate_matched_probe();
        if let Some((mut message, status)) = probe().or_else(probe) {
            // A long packet comes in parts, and its sender may go silent between two of them.
            let kind = u8::equivalent_datatype();
            let buffers = [vec![0; status.count(kind) as usize], Vec::new()];
            let receive = Pending::start(buffers, |bytes, _, request| {
                let (to, count) = (bytes.as_mut_ptr().cast(), bytes.len() as i32);
                // SAFETY: the message has just been matched, and the buffer has its length.
                unsafe { ffi::MPI_Imrecv(to, count, kind.as_raw(), message.as_raw_mut(), request) }
            });
            self.receives.push((status.source_rank() as usize, receive));
        }
        for index in 0..self.receives.len() {
            let (earlier, [(sender, receive), ..]) = self.receives.split_at_mut(index) else {
                break;
            };
            let is_next = earlier.iter().all(|(other, _)| other != sender);
            if let Some([bytes, _]) = is_next.then(|| receive.test()).flatten() {
                return Some((self.receives.remove(index).0, bytes));
            }
        }
        None
    }

    /// Starts to copy the master's `bytes` into those of every other rank.
    pub(super) fn broadcast(&self, bytes: Vec<u8>) -> Pending<u8> {
        Pending::start([bytes, Vec::new()], |bytes, _, request| {
            let (kind, communicator) =
                (u8::equivalent_datatype().as_raw(), self.communicator.as_raw());
            // SAFETY: the buffer holds this many bytes, which are fewer than 2^31.
            unsafe {
                ffi::MPI_Ibcast(
                    bytes.as_mut_ptr().cast(),
                    bytes.len() as i32,
                    kind,
                    0,
                    communicator,
                    request,
                )
            }
        })
    }

    /// Starts to join the `terms` of all ranks into `sums`: those of the master, or of all ranks.
    pub(super) fn reduce(
        &self,
        [terms, sums]: [Vec<f64>; 2],
        join: Join,
        is_for_all: bool,
    ) -> Pending<f64> {
        assert!(terms.len() == sums.len() && terms.len().is_multiple_of(join.width()));
        let (operation, communicator) = (Operation::of(join), self.communicator.as_raw());
        let Operation { record, handle, .. } = operation;
        let mut pending = Pending::start([terms, sums], |terms, sums, request| {
            let count = (terms.len() / join.width()) as i32;
            let (from, to) = (terms.as_ptr().cast(), sums.as_mut_ptr().cast());
            // SAFETY: both buffers hold `count` records, and the operation is kept as they are.
            unsafe {
                if is_for_all {
                    ffi::MPI_Iallreduce(from, to, count, record, handle, communicator, request)
                } else {
                    ffi::MPI_Ireduce(from, to, count, record, handle, 0, communicator, request)
                }
            }
        });
        pending.operation = Some(operation);
        pending
    }

    /// Starts to give all ranks each one's bytes, of which there are `counts`. What it returns beside
    /// the operation must outlive that.
    pub(super) fn all_gather(
        &self,
        own: Vec<u8>,
        counts: &[usize],
    ) -> (Pending<u8>, [Vec<i32>; 2]) {
        let starts = counts
            .iter()
            .scan(0, |next, count| Some(std::mem::replace(next, *next + count) as i32));
        let layout: [Vec<i32>; 2] =
            [counts.iter().map(|count| *count as i32).collect(), starts.collect()];
        let pending = Pending::start([own, vec![0; counts.iter().sum()]], |own, all, request| {
            let (kind, communicator) =
                (u8::equivalent_datatype().as_raw(), self.communicator.as_raw());
            let (from, to, [counts, starts]) =
                (own.as_ptr().cast(), all.as_mut_ptr().cast(), &layout);
            // SAFETY: the buffers have these lengths, and there is a count and a start for each rank.
            unsafe {
                ffi::MPI_Iallgatherv(
                    from,
                    own.len() as i32,
                    kind,
                    to,
                    counts.as_ptr(),
                    starts.as_ptr(),
                    kind,
                    communicator,
                    request,
                )
            }
        });
        (pending, layout)
    }

    /// Finalises MPI. Every rank must call this, with no operation in flight.
    pub(super) fn finish(mut self) {
        // Open MPI complains if it finds no name to remove.
        self.unlinked.iter().for_each(|path| drop(std::fs::File::create_new(path)));
        // Over TCP, MPICH hangs if one rank answers another's leave-taking before it has begun its
        // own: the other then listens no more. So all stop listening before any begins.
        if launcher::local_size() != Some(self.size())
            && implementation::name().starts_with("MPICH")
        {
            self.communicator.barrier();
            std::thread::sleep(LEAVING_PAUSE);
        }
        drop(self.universe.take().map(ManuallyDrop::into_inner));
        IS_RUNNING.store(false, Ordering::Relaxed);
    }
}

impl Drop for World {
    /// Frees a library call's duplicate, unless the caller has finalised MPI first.
    fn drop(&mut self) {
        if self.universe.is_none() && !is_finalised() {
            while !self.flush() {}
            if !self.is_kept {
                // SAFETY: it is not used again.
                unsafe { ManuallyDrop::drop(&mut self.communicator) };
            }
        }
    }
}
