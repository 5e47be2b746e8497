//! A runtime's side of `hetrun launch --program`.
//!
//! The launch starts the program again from its beginning. So the master keeps the result of each
//! finished sum, and a later run gets that back in place of computing it. The master also looks for
//! the launch's request to stop, and tells the launch what the program has been told.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use hetrun_core::{Error, Join, cannot};
use hetrun_engine::checkpoint::mailbox::{Mailbox, Note};
use hetrun_engine::checkpoint::probe::{Probe, ProbeSubject};
use hetrun_engine::checkpoint::program_folder;
use hetrun_engine::checkpoint::results::{Record, Results};
use hetrun_engine::cluster::placement::Cluster;
use hetrun_engine::comm::launcher;
use hetrun_engine::job::launch_settings::LaunchSettings;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::master::ending::Stop;
use hetrun_engine::master::guest::Launch;
use hetrun_engine::os::{isolation, proc};
use hetrun_engine::protocol::Comm;
use hetrun_engine::rank::library_options;
use xxhash_rust::xxh3::xxh3_128;

use super::context::{Call, Deliver};
use super::folder::identify;
use super::result::share_result;

/// A loop of short sums asks the file system no more often than this.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The probe of a kept result takes this long at most, and so does the first.
const PROBE_S: f64 = 0.5;
/// Each sum earns this part of its own time for probes.
const PROBE_PART: f64 = 0.02;

/// What the runtimes of one process share, as they do the numbers of their calls.
struct Keeper {
    folder: PathBuf,
    results: Results,
    /// How often each sum has been called. Two alike may give other last bits, so each has its own key.
    repeats: HashMap<u128, u64>,
    /// Whether a result could not be kept. The later ones would then be of no use.
    is_full: bool,
    has_reused: bool,
    /// The time that probes have earned and not yet taken.
    probe_s: f64,
}

pub(crate) struct Launched {
    mailbox: Mailbox,
    heartbeat_timeout_s: f64,
    /// Only on the master.
    keeper: Option<&'static Mutex<Keeper>>,
    /// When the master last looked for an order, and whether there was one.
    looked: Cell<Option<(Instant, bool)>>,
    /// The key of the sum that the master is computing, and when it began.
    current: Cell<Option<(u128, Instant)>>,
}

/// The options on which the ranks agree: those `given` by the program, and those of its launch if it
/// has one. Moves `opened` back to when the launch's walltime began.
pub(crate) fn agree_on_options(
    comm: &mut Comm,
    given: Result<&[(&str, &str)], Error>,
    opened: &mut Instant,
) -> Result<(RunOptions, Option<Launched>), Error> {
    let (settings, given) = match (LaunchSettings::inherited(), given) {
        (Ok(Some(settings)), Ok(given)) => (settings, given),
        (settings, given) => {
            return Ok((library_options::agree_on(comm, settings.and(given))?, None));
        }
    };
    let mut options = library_options::agree_on(comm, Ok(&settings.merge(given)))?;
    *opened = settings.impose_walltime(&mut options).unwrap_or(*opened);
    options.mailbox = Some(settings.mailbox.clone());
    let mailbox = Mailbox(settings.mailbox.clone());
    let keeper = comm.is_master().then(|| {
        mailbox.post(&Note::Opened);
        settings.conflicts(given).into_iter().for_each(|text| mailbox.post(&Note::Warning(text)));
        Keeper::of_this_process(&settings, &mailbox)
    });
    let own = Launched {
        mailbox,
        heartbeat_timeout_s: settings.heartbeat_timeout_s,
        keeper,
        looked: Cell::default(),
        current: Cell::default(),
    };
    options.checkpoint = own.keeper().map(|it| it.folder.clone()).or(options.checkpoint);
    Ok((options, Some(own)))
}

impl Keeper {
    fn of_this_process(settings: &LaunchSettings, mailbox: &Mailbox) -> &'static Mutex<Self> {
        static KEEPER: OnceLock<Mutex<Keeper>> = OnceLock::new();
        KEEPER.get_or_init(|| {
            let rank = launcher::rank().unwrap_or(0);
            let folder = program_folder::claim(settings.root.as_ref(), mailbox, rank);
            // If this fails, so does the first sum, which says why.
            let _ = std::fs::create_dir(&folder);
            let results = Results::open(&folder, settings.results_limit_bytes);
            Mutex::new(Self {
                folder,
                results,
                repeats: HashMap::new(),
                is_full: false,
                has_reused: false,
                probe_s: PROBE_S,
            })
        })
    }
}

impl Launched {
    fn keeper(&self) -> Option<MutexGuard<'static, Keeper>> {
        self.keeper.map(|keeper| keeper.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// Why no further sum may begin: the runtime's `own` reason, or on the master the launch's order.
    pub(crate) fn due_stop(&self, own: Option<Stop>) -> Option<Stop> {
        let is_stale = |(at, is_asked): (Instant, bool)| !is_asked && at.elapsed() > LOOK_INTERVAL;
        if self.keeper.is_some() && self.looked.get().is_none_or(is_stale) {
            self.looked.set(Some((Instant::now(), self.mailbox.order().is_some())));
        }
        let is_asked = self.looked.get().is_some_and(|(_, is_asked)| is_asked);
        own.or(is_asked.then_some(Stop::Pause)).inspect(|stop| self.mailbox.post_stop(stop.kind()))
    }

    /// Gives `deliver` the result, if an earlier run has finished this sum. Tells whether one has.
    pub(crate) fn deliver_kept(
        &self,
        comm: &mut Comm,
        call: &Call<'_>,
        options: &RunOptions,
        deliver: Deliver<'_>,
    ) -> Result<bool, Error> {
        // Where the search fails, the sum is computed, which meets the same error on all ranks.
        let found = self.keeper().and_then(|mut it| self.find(&mut it, call, options).ok()?);
        if comm.all_reduce(vec![found.is_some().into()], Join::AddFloats)?[0] == 0.0 {
            return Ok(false);
        }
        share_result(comm, call, found.as_deref(), deliver).map(|()| true)
    }

    fn find(
        &self,
        keeper: &mut Keeper,
        call: &Call<'_>,
        options: &RunOptions,
    ) -> Result<Option<Vec<f64>>, Error> {
        self.current.set(None);
        let identity = serde_json::to_vec(&identify(call, options)?);
        let hash = xxh3_128(&identity.expect("it holds only text and numbers"));
        let Some(record) = self.look_up(keeper, hash, call.layout.shape.values()) else {
            return Ok(None);
        };
        if let Some(subject) = call.probe_subject() {
            let matches = || Probe::parse(&record.probe).is_ok_and(|probe| probe.matches(subject));
            if !isolation::as_kernel(matches).map_err(cannot("start a thread"))? {
                // Later probes are smaller, and might miss the same change.
                keeper.results.discard_earlier();
                self.mailbox.post(&Note::Warning(
                    "a kernel now gives other terms for the same items, so the results that earlier runs kept are discarded".into(),
                ));
                return Ok(None);
            }
        }
        self.note_reuse(keeper);
        Ok(Some(record.values))
    }

    /// Makes the call with this `hash` the current one, and finds what an earlier run has kept for it.
    fn look_up(&self, keeper: &mut Keeper, hash: u128, values: usize) -> Option<Record> {
        let repeats = keeper.repeats.get(&hash).copied().unwrap_or(0);
        if !keeper.is_full {
            keeper.repeats.insert(hash, repeats + 1);
        }
        let key = hash.wrapping_add(repeats.into());
        self.current.set(Some((key, Instant::now())));
        keeper.results.find(key, values)
    }

    fn note_reuse(&self, keeper: &mut Keeper) {
        if !std::mem::replace(&mut keeper.has_reused, true) {
            self.mailbox.post(&Note::Reused);
        }
    }

    /// On the master: keeps the result of the sum that [`Self::deliver_kept`] has not found.
    pub(crate) fn keep(&self, call: &Call<'_>, stored: &[f64]) {
        self.keep_with(call.probe_subject(), stored);
    }

    /// A result that has a `subject` is kept with a probe of it.
    fn keep_with(&self, subject: Option<ProbeSubject<'_>>, stored: &[f64]) {
        let Some((mut keeper, (key, began))) = self.keeper().zip(self.current.take()) else {
            return;
        };
        if keeper.is_full {
            return;
        }
        let mut probe = Ok(Vec::new());
        if let Some(subject) = subject {
            let earned_s = keeper.probe_s + PROBE_PART * began.elapsed().as_secs_f64();
            let (allowed_s, started) = (earned_s.min(PROBE_S), Instant::now());
            probe = isolation::as_kernel(|| Probe::take(subject, allowed_s)).flatten();
            keeper.probe_s = (earned_s - started.elapsed().as_secs_f64()).max(0.0);
        }
        if let Err(cause) = probe.and_then(|probe| keeper.results.add(key, &probe, stored)) {
            keeper.is_full = true;
            self.mailbox.post(&Note::Full);
            self.mailbox.post(&Note::Warning(format!(
                "no more results of finished sums can be kept ({cause}), so a restart computes the later sums again; raise --results-limit, or give the program restart files of its own"
            )));
        }
    }
}

impl Launch for Launched {
    fn begin_heartbeats(&self, comm: &mut Comm, cluster: &Cluster) {
        let mut names = vec![String::new(); comm.size()];
        for host in &cluster.hosts {
            host.ranks.iter().for_each(|rank| names[*rank].clone_from(&host.node.host));
        }
        comm.begin_heartbeats(self.heartbeat_timeout_s, names);
    }

    fn end_heartbeats(&self, comm: &mut Comm) {
        comm.end_heartbeats();
        if let Some((cause, lost_hosts)) = comm.silence() {
            self.mailbox.post(&Note::Lost { cause, lost_hosts, master_host: proc::host() });
        }
    }

    fn find_result(&self, hash: u128, values: usize) -> Option<Vec<f64>> {
        let mut keeper = self.keeper()?;
        let record = self.look_up(&mut keeper, hash, values)?;
        self.note_reuse(&mut keeper);
        Some(record.values)
    }

    fn keep_result(&self, result: &[f64]) {
        self.keep_with(None, result);
    }
}
