//! The master's side of a checkpoint: one generation, from its claim to its end.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;
use std::{fs, io};

use hetrun_core::recovery::{self, Folder};
use hetrun_core::scaling::JobProgress;
use hetrun_core::{Error, Layout, UnitSet, cannot};
use memmap2::MmapMut;

use super::folder::{self, Disk, InheritedFile};
use super::identity::Identity;
use super::lease::{self, Lease, Notice};
use super::mailbox::Mailbox;
use super::names::{generation_folder, newest_generation};
use super::root::create;
use super::saver::SaveLocation;
use super::state_file::{self, StateSaver};
use super::status::{JobStatus, NAME, State};
use super::sum_file::{self, SumHeader};
use crate::job::default_name;
use crate::job::options::RunOptions;
use crate::job::round::Round;
use crate::job::store::Store;
use crate::os::halt::Halt;
use crate::os::{proc, shared_memory};
use crate::worker::local_output::share;

/// A generation that inherits more files than this replaces them with their sum.
const INHERITED_FILES_MAX: usize = 4;

/// The work of a job that has sums.
#[derive(Clone, Copy)]
pub struct JobWork<'a> {
    pub layout: Layout,
    pub first_round: &'a Arc<Round>,
    /// How many rounds are expected.
    pub rounds: u32,
    pub store: Option<&'a Arc<Store>>,
}

/// The part of a job of so many `rounds` that is done once `share` of this `round` is.
pub(crate) fn part_of_job(round: u32, share: f64, rounds: u32) -> f64 {
    (f64::from(round - 1) + share) / f64::from(rounds.max(round))
}

/// One generation of a checkpoint folder, which this job holds the lease of.
pub struct Checkpoint {
    root: PathBuf,
    job: Identity,
    lease: Lease,
    /// In a program under `hetrun launch`, which is to hear of a stop.
    mailbox: Option<Mailbox>,
    status: JobStatus,
    /// The current round, which at first is the one to continue with.
    pub(crate) round: Option<Arc<Round>>,
    rounds: u32,
    state_saver: StateSaver,
    /// What is inherited of the current round, and what this generation's devices have saved of it.
    pub(crate) inherited: UnitSet,
    pub inherited_share: f64,
    newly_saved_share: f64,
    /// The inherited part whose files have been removed.
    lost_share: f64,
    /// Whether one file holds the whole round.
    is_all_saved: bool,
    /// Reads the inherited sums while the devices compute.
    loading: Option<JoinHandle<io::Result<MmapMut>>>,
    pub warnings: Vec<String>,
}

impl Checkpoint {
    /// Waits for the last job's lease, claims a generation and inherits what is there. A job that
    /// is to take over ends here instead, if the one before it has ended for good.
    pub fn claim(
        root: &Path,
        job: &Identity,
        work: Option<JobWork<'_>>,
        options: &RunOptions,
    ) -> Result<Self, Halt> {
        let root = create(root)?;
        let (generation, saved_before) = claim_generation(&root, options.takes_over())?;
        let mailbox = options.mailbox.clone().map(Mailbox);
        // A short call may be over before the launch has found its folder.
        let is_paused = mailbox.as_ref().is_some_and(|mailbox| mailbox.order().is_some());
        let lease = Lease::begin(&root, generation, is_paused);
        let mut disk = Disk::new(&root, job);
        let store = work.and_then(|work| work.store.cloned());
        let (resumed, state_files) = disk.inherit_state(generation, store.as_deref())?;
        let round = work.map(|work| resumed.map_or_else(|| Arc::clone(work.first_round), Arc::new));
        let (number, rounds) = (
            round.as_ref().map_or(1, |round| round.header.number),
            work.map_or(1, |work| work.rounds),
        );
        disk.round = round
            .as_ref()
            .zip(work)
            .map(|(round, work)| (round.header.clone(), round.header.layout(&work.layout)));
        let (files, inherited) = recovery::inherit(&mut disk, generation, number);
        let (mut warnings, wanted) = (disk.warnings, disk.round);
        let inherited_share = wanted.as_ref().map_or(0.0, |(_, layout)| share(layout, &inherited));
        let saved = part_of_job(number, inherited_share, rounds);
        if saved < saved_before - 1e-9 && warnings.is_empty() {
            let (missing, root) = (100.0 * (saved_before - saved), root.display());
            warnings.push(format!(
                "files are missing from {root}, so {missing:.1}% of the job is computed again"
            ));
        }
        lease.set_saved(saved);
        let attempt = options.attempt.as_ref().map(|attempt| attempt.id.clone());
        let restarts = options
            .attempt
            .as_ref()
            .map_or(0, |attempt| attempt.restarts_after(JobStatus::read(&root)));
        let mut status = JobStatus {
            generation,
            saved,
            master_host: proc::host(),
            attempt,
            restarts,
            diverged_from: JobStatus::read(&root)
                .and_then(|earlier| earlier.has_diverged_from(number).then_some(number)),
            ..JobStatus::default()
        };
        if let Err(cause) = status.write(&root) {
            warnings.push(format!("cannot write {}: {cause}", root.join(NAME).display()));
        }
        let loading = wanted.filter(|_| !files.is_empty()).map(|(header, layout)| {
            let (folder, units) = (generation_folder(&root, generation), inherited.clone());
            let header = SumHeader::new(job, generation, &header, &layout, &units);
            let merged = folder.join(folder::sum_name(generation, None));
            std::thread::spawn(move || {
                load(&files, &layout)
                    .inspect(|sums| merge(&files, sums, &merged, &header, &layout, &units))
            })
        });
        Ok(Self {
            root,
            job: job.clone(),
            lease,
            mailbox,
            status,
            round,
            rounds,
            state_saver: StateSaver::new(number, state_files, store),
            inherited,
            inherited_share,
            newly_saved_share: 0.0,
            lost_share: 0.0,
            is_all_saved: false,
            loading,
            warnings,
        })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn generation(&self) -> u64 {
        self.status.generation
    }

    pub fn restarts(&self) -> u32 {
        self.status.restarts
    }

    /// Changes the status while the job runs. It is written again at the end, so this may fail.
    pub fn announce(&mut self, change: impl FnOnce(&mut JobStatus)) {
        change(&mut self.status);
        let _ = self.status.write(&self.root);
    }

    pub(crate) fn save_location(&self) -> SaveLocation {
        let folder = generation_folder(&self.root, self.generation()).into();
        SaveLocation { folder, generation: self.generation(), job: self.job.clone() }
    }

    /// Has the lease tell of this `share`, so that it is known even if the job is killed.
    pub fn show_saved(&self, share: f64) {
        self.lease.set_saved(share);
    }

    pub(crate) fn set_pace(&self, pace: JobProgress) {
        self.lease.set_pace(pace);
    }

    pub(crate) fn notice(&self) -> Option<Notice> {
        self.lease.notice()
    }

    /// A warning, if the folder has been removed since the last call.
    pub(crate) fn notice_removal(&mut self) -> Option<String> {
        self.lease.take_removal().then(|| {
            // What this job has inherited is now only in its memory.
            (self.lost_share, self.is_all_saved) = (self.inherited_share, false);
            // Without a manifest, another job could take the folder for its own.
            Disk::new(&self.root, &self.job).publish(self.status.generation, &[]);
            self.state_saver.forget_files();
            self.set_newly_saved(0.0);
            self.announce(|_| {});
            let next = if self.root.is_dir() { "saves there again" } else { "cannot save" };
            format!(
                "{} was removed, with all that was saved there; the job goes on, and {next}",
                self.root.display()
            )
        })
    }

    /// The part of the job that is on disk.
    pub(crate) fn saved(&self) -> f64 {
        self.status.saved
    }

    /// Records the part of the current round that this generation's devices have on disk.
    pub(crate) fn set_newly_saved(&mut self, share: f64) {
        self.newly_saved_share = share;
        let saved_round = self.state_saver.saved_round;
        // Sums count only once their round's state is on disk.
        if self.round.as_ref().is_some_and(|round| round.header.number == saved_round) {
            let in_parts = self.inherited_share - self.lost_share + share;
            let share = if self.is_all_saved { 1.0 } else { in_parts };
            self.status.saved = part_of_job(saved_round, share, self.rounds);
        } else {
            self.status.saved = part_of_job(saved_round, 0.0, self.rounds);
        }
        self.lease.set_saved(self.status.saved);
    }

    /// A function that saves the current round's whole result, unless a flag is set meanwhile. None
    /// if the round is on disk already. Call it only after [`Self::take_sums`].
    pub(crate) fn result_saver(
        &self,
        layout: Layout,
    ) -> Option<impl FnOnce(&[f64], &AtomicBool) -> Result<(), Error> + Send + use<>> {
        let (header, generation) = (&self.round.as_ref()?.header, self.generation());
        if self.status.saved >= part_of_job(header.number, 1.0 - 1e-12, self.rounds) {
            return None;
        }
        let units = UnitSet::from_iter(std::iter::once(0..layout.units()));
        let header = SumHeader::new(&self.job, generation, header, &layout, &units);
        let path =
            generation_folder(&self.root, generation).join(folder::sum_name(generation, None));
        Some(move |sums: &[f64], is_needless: &AtomicBool| {
            let read = |first: usize, part: &mut [f64]| {
                part.copy_from_slice(&sums[first..][..part.len()]);
                match is_needless.load(Ordering::SeqCst) {
                    true => Err(io::ErrorKind::Interrupted.into()),
                    false => Ok(()),
                }
            };
            let written = sum_file::write(&path, &header, &layout, &units, read);
            written.map(drop).map_err(cannot(&format!("write {}", path.display())))
        })
    }

    /// Records that the function of [`Self::result_saver`] has succeeded.
    pub(crate) fn set_all_saved(&mut self) {
        self.is_all_saved = true;
        self.set_newly_saved(self.newly_saved_share);
    }

    /// Goes on to a later round.
    pub(crate) fn begin_round(&mut self, round: &Arc<Round>) {
        self.round = Some(Arc::clone(round));
        (self.inherited, self.inherited_share, self.newly_saved_share) = Default::default();
        (self.lost_share, self.is_all_saved) = Default::default();
    }

    /// Saves the round's state if that is due, which it is at once if some of its sums are saved.
    /// Returns the outcome of a write that has just ended: the round that it saved.
    pub(crate) fn poll_state_save(&mut self, interval_s: f64) -> Option<Result<u32, Error>> {
        let outcome =
            self.state_saver.poll().inspect(|_| self.set_newly_saved(self.newly_saved_share));
        let (round, generation) = (self.round.as_ref()?, self.status.generation);
        let name = || state_file::name(generation, round.header.number);
        let place = || (generation_folder(&self.root, generation).join(name()), self.job.clone());
        self.state_saver.save_if_due(
            round,
            if self.newly_saved_share > 0.0 { 0.0 } else { interval_s },
            place,
        );
        outcome
    }

    /// Keeps the current round's state out of the checkpoint, and removes it from there if it `is_bad`.
    pub(crate) fn pass_over_state(&mut self, is_bad: bool) {
        self.round.iter().for_each(|round| self.state_saver.pass_over(round.header.number, is_bad));
        if is_bad {
            self.status.diverged_from = Some(self.state_saver.saved_round);
        }
        self.set_newly_saved(self.newly_saved_share);
    }

    /// Records that the job has diverged in a later round than this checkpoint's, and saves no more.
    pub(crate) fn note_later_divergence(&mut self) {
        self.pass_over_state(false);
        self.status.diverged_from = Some(self.state_saver.saved_round);
    }

    pub(crate) fn is_saving_state(&self) -> bool {
        self.state_saver.is_writing()
    }

    /// Waits for the inherited sums, if there are any.
    pub(crate) fn take_sums(&mut self) -> Result<Option<MmapMut>, Error> {
        let sums =
            self.loading.take().map(|loading| loading.join().expect("a panic aborts the job"));
        sums.transpose().map_err(cannot("read the checkpoint"))
    }

    /// Records how the job ended, and lets go of the lease. A finished job's sums are removed.
    pub fn close(mut self, end: JobStatus) -> io::Result<()> {
        if newest_generation(&self.root) > Some(self.generation()) {
            return Ok(());
        }
        let JobStatus { state, handed_over, .. } = end;
        self.mailbox.iter().zip(end.stopped_by).for_each(|(mailbox, kind)| mailbox.post_stop(kind));
        if state == State::Done {
            self.lease.set_saved(0.0);
        }
        let JobStatus { generation, saved, saved_step, master_host, attempt, restarts, .. } =
            self.status;
        let diverged_from = self.status.diverged_from.filter(|_| state != State::Done);
        self.status = JobStatus {
            generation,
            saved,
            saved_step,
            master_host,
            attempt,
            restarts,
            diverged_from,
            ..end
        };
        // The request stays until it has been met, so that a crash meanwhile cannot lose it.
        if !handed_over && state != State::Failed {
            lease::take_stop_request(&self.root);
        }
        self.status.write(&self.root)?;
        if state == State::Done {
            default_name::forget_outputs(&self.root);
            self.state_saver.await_write();
            folder::remove_sums(&generation_folder(&self.root, self.status.generation));
        }
        Ok(())
    }
}

/// Also returns the part of the job that the last generation said it had saved.
fn claim_generation(root: &Path, takes_over: bool) -> Result<(u64, f64), Halt> {
    loop {
        let newest = newest_generation(root);
        let mut saved = 0.0;
        if let Some(newest) = newest {
            let last =
                lease::await_end(&generation_folder(root, newest), takes_over).map_err(|beat| {
                    let who = beat
                        .map_or(String::new(), |b| format!(" (process {} on {})", b.pid, b.host));
                    Error::input(format!("another job{who} is using {}", root.display()))
                })?;
            saved = last.map_or(0.0, |beat| beat.saved.clamp(0.0, 1.0));
        }
        let ended = JobStatus::read(root).filter(|status| takes_over && !status.handed_over);
        if ended
            .is_some_and(|status| status.state != State::Running && status.lost_hosts.is_empty())
        {
            return Err(Halt::Exit(0));
        }
        let generation = newest.map_or(1, |newest| newest.saturating_add(1));
        match fs::create_dir(generation_folder(root, generation)) {
            Ok(()) => return Ok((generation, saved)),
            // The job can still inherit, and every save will warn.
            Err(cause)
                if matches!(
                    cause.kind(),
                    io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded
                ) =>
            {
                return Ok((generation, saved));
            }
            // Another job was quicker, and is looked at in the next pass.
            Err(cause)
                if cause.kind() == io::ErrorKind::AlreadyExists && Some(generation) != newest => {}
            Err(cause) => {
                return Err(Error::input(format!(
                    "cannot use {} for checkpoints: {cause}",
                    root.display()
                ))
                .into());
            }
        }
    }
}

fn load(files: &[InheritedFile], layout: &Layout) -> io::Result<MmapMut> {
    let mut map = shared_memory::private_sums(layout.shape.values())?;
    let total: &mut [f64] = bytemuck::cast_slice_mut(&mut map);
    for InheritedFile { path, file } in files {
        let add =
            |first: usize, sums: &[f64]| layout.shape.fold.join().apply(&mut total[first..], sums);
        file.read(layout, add)
            .map_err(|cause| io::Error::other(format!("{}: {cause}", path.display())))?;
    }
    Ok(map)
}

/// Keeps files from piling up over many restarts. If it fails, the files still serve.
fn merge(
    files: &[InheritedFile],
    sums: &[u8],
    path: &Path,
    header: &SumHeader,
    layout: &Layout,
    units: &UnitSet,
) {
    let sums: &[f64] = bytemuck::cast_slice(sums);
    let read = |first: usize, part: &mut [f64]| {
        part.copy_from_slice(&sums[first..][..part.len()]);
        Ok(())
    };
    if files.len() > INHERITED_FILES_MAX
        && sum_file::write(path, header, layout, units, read).is_ok()
    {
        for name in files.iter().filter_map(|found| found.path.file_name()) {
            let _ = fs::remove_file(path.with_file_name(name));
        }
    }
}
