//! The past runs and the probe that a plan rests on, as samples for the model.

use hetrun_core::Error;
use hetrun_core::perf_model::{Model, Processor, Sample, Size};
use hetrun_engine::checkpoint::status::State;
use hetrun_engine::job::options::RunOptions;
use hetrun_engine::os::stdio;
use hetrun_engine::records::history::folder::{FoundRuns, HistoryFolder, kind_of};
use hetrun_engine::records::history::likeness::likeness;
use hetrun_engine::records::history::profile::{Hardware, Profile, Subject};

/// The model is fitted to so many of the most similar runs.
const RUNS_MAX: usize = 40;
/// The weight of another model of CPU, where the right one has never been timed.
const OTHER_CPU: f64 = 0.05;
/// The least relative deviation in the rounds of a job that runs until it converges.
const ROUNDS_NOISE: f64 = 0.15;

pub(super) struct PastRuns {
    subject: Subject,
    /// Of any app, newest first.
    all: Vec<Profile>,
    /// The runs that have timed this kind of job, by their weight and their place in `all`.
    similar: Vec<(f64, usize)>,
    probe: Option<Profile>,
}

impl PastRuns {
    pub(super) fn gather(subject: &Subject, options: &RunOptions) -> Self {
        let read = |folder: HistoryFolder| {
            folder.read_all().unwrap_or_else(|cause| {
                let place = folder.path().display();
                let warnings = vec![format!("cannot read the history in {place}: {cause}")];
                FoundRuns { warnings, ..FoundRuns::default() }
            })
        };
        let found = HistoryFolder::of(options).map(read).unwrap_or_default();
        found.warnings.iter().for_each(|warning| stdio::warning(warning));
        Self::new(subject, found.profiles)
    }

    pub(super) fn new(subject: &Subject, all: Vec<Profile>) -> Self {
        let kind = kind_of(subject);
        let of_kind = all.iter().enumerate().filter(|(_, run)| {
            kind_of(&run.subject) == kind && run.devices.iter().any(|device| device.is_timed())
        });
        let mut similar: Vec<_> = of_kind
            .enumerate()
            .map(|(later, (place, run))| (likeness(subject, run, later), place))
            .collect();
        similar.sort_by(|a, b| b.0.total_cmp(&a.0));
        similar.truncate(RUNS_MAX);
        // Only how the runs compare with each other counts. The model allows for a job's distance.
        let best = similar.first().map_or(1.0, |best| best.0);
        similar.iter_mut().for_each(|(weight, _)| *weight /= best);
        Self { subject: subject.clone(), all, similar, probe: None }
    }

    pub(super) fn add_probe(&mut self, probe: Profile) -> Result<(), Error> {
        if !probe.devices.iter().any(|device| device.is_timed()) {
            return Err(Error::failure("the probe finished no work in a minute; run the job once"));
        }
        self.probe = Some(probe);
        Ok(())
    }

    pub(super) fn runs(&self) -> usize {
        self.similar.len()
    }

    pub(super) fn all_runs(&self) -> &[Profile] {
        &self.all
    }

    pub(super) fn has_probed(&self) -> bool {
        self.probe.is_some()
    }

    fn past(&self) -> impl Iterator<Item = (f64, &Profile)> {
        self.similar.iter().map(|(weight, place)| (*weight, &self.all[*place]))
    }

    /// Whether each model among `devices` has had its chance in a run that also showed its memory.
    pub(super) fn has_run_on(&self, devices: &[Hardware]) -> bool {
        let sound = self.past().map(|(_, run)| run);
        let sound: Vec<_> = sound
            .filter(|run| run.state != State::Failed && run.peak_memory_bytes.is_some())
            .collect();
        let known = || sound.iter().flat_map(|run| &run.devices);
        devices.iter().all(|now| known().any(|then| now.is_same_model(&then.hardware)))
    }

    fn timed(&self) -> impl Iterator<Item = &Hardware> {
        let devices =
            self.past().map(|(_, run)| run).chain(&self.probe).flat_map(|run| &run.devices);
        devices.filter(|device| device.is_timed()).map(|device| &device.hardware)
    }

    pub(super) fn has_timed_cpu(&self, name: &str) -> bool {
        self.timed().any(|device| device.processor() != Processor::Gpu && device.name == name)
    }

    /// For the hardware that `is_wanted`. Another CPU may stand in, but GPUs differ too much.
    pub(super) fn model(&self, is_wanted: impl Fn(&Hardware) -> bool) -> Model {
        let is_cpu = |device: &Hardware| device.processor() != Processor::Gpu;
        let lacks_cpu = !self.timed().any(|device| is_cpu(device) && is_wanted(device));
        let weigh = |device: &Hardware| match is_wanted(device) {
            true => Some(1.0),
            false => (lacks_cpu && is_cpu(device)).then_some(OTHER_CPU),
        };
        let mut samples: Vec<Sample> =
            self.past().map(|(weight, run)| run.sample(weight, weigh)).collect();
        // The probe was this very job, and the rest of its rounds are like those that it did.
        samples.extend(self.probe.as_ref().map(|probe| {
            let (mut sample, rounds) = (probe.sample(1.0, weigh), self.size().rounds);
            sample.reduce_s = sample.reduce_s.map(|time_s| time_s * rounds / sample.size.rounds);
            sample.size.rounds = rounds;
            sample
        }));
        Model::fit(&samples)
    }

    /// The rounds that this job would have taken in each run that tells.
    fn past_rounds(&self) -> Vec<(f64, f64)> {
        let most = self.subject.rounds_max;
        let done = || self.past().filter(|(_, run)| run.state == State::Done);
        // A run that a lower limit cut off says nothing about convergence.
        let telling =
            done().filter(|(_, run)| run.rounds != run.subject.rounds_max || run.rounds >= most);
        // An app may take more rounds than it has declared.
        let rounds = |run: &Profile| match run.rounds > run.subject.rounds_max {
            true => run.rounds.max(most),
            false => run.rounds.min(most),
        };
        // The tolerance is among the parameters, so runs with the same ones say far more.
        let boost = |run: &Profile| {
            if run.subject.parameters == self.subject.parameters { 10.0 } else { 1.0 }
        };
        telling.map(|(weight, run)| (weight * boost(run), f64::from(rounds(run)))).collect()
    }

    /// The job, with the rounds that similar runs needed to converge, or else with its most.
    pub(super) fn size(&self) -> Size {
        let (past, most) = (self.past_rounds(), f64::from(self.subject.rounds_max));
        if past.iter().all(|(_, rounds)| *rounds == most) {
            return self.subject.size(most);
        }
        let total: f64 = past.iter().map(|(weight, _)| weight).sum();
        let mean_of =
            |f: &dyn Fn(f64) -> f64| past.iter().map(|(w, r)| w * f(*r)).sum::<f64>() / total;
        let mean = mean_of(&|rounds| rounds);
        let deviation =
            mean_of(&|rounds| (rounds - mean).powi(2)).sqrt().hypot(ROUNDS_NOISE * mean);
        let room = if mean <= most { (most - mean) / 2.0 } else { f64::MAX };
        Size { rounds_deviation: deviation.min(room), ..self.subject.size(mean) }
    }

    /// What the user should know about the evidence.
    pub(super) fn notes(&self) -> Vec<String> {
        let (mut notes, most) = (Vec::new(), self.subject.rounds_max);
        if self.subject.store_bytes > 0 {
            let is_untimed = self.similar.is_empty();
            notes.extend(is_untimed.then(|| "a probe does not time the optimiser's steps".into()));
        } else if most > 1 && self.past_rounds().is_empty() {
            notes.push(format!(
                "the time is for all {most} rounds; a job that converges ends sooner"
            ));
        }
        let lacks = |is_same: &dyn Fn(&Subject) -> bool| {
            self.probe.is_none() && !self.past().any(|(_, run)| is_same(&run.subject))
        };
        if lacks(&|then| then.reproducible == self.subject.reproducible) {
            notes.push("the earlier runs differ in --reproducible, which changes the rate".into());
        }
        if lacks(&|then| then.formats == self.subject.formats) {
            notes.push(
                "the earlier runs had other file formats, which read and write at other speeds"
                    .into(),
            );
        }
        notes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fuzz::fixture;

    fn rounds(most: u32, past: &[(u32, u32)]) -> (f64, f64) {
        let run = |&(rounds, rounds_max): &(u32, u32)| Profile {
            rounds,
            subject: Subject { rounds_max, ..fixture().subject },
            ..fixture()
        };
        let subject = Subject { rounds_max: most, ..fixture().subject };
        let size = PastRuns::new(&subject, past.iter().map(run).collect()).size();
        (size.rounds.round(), size.rounds_deviation.round())
    }

    #[test]
    fn an_iterative_job_takes_the_rounds_that_similar_ones_needed() {
        assert_eq!(rounds(300, &[]), (300.0, 0.0));
        assert_eq!(rounds(50, &[(10, 10), (20, 20)]), (50.0, 0.0));
        assert_eq!(rounds(15, &[(40, 300), (20, 20)]), (15.0, 0.0));
        assert_eq!(rounds(300, &[(40, 300), (10, 10), (40, 100)]), (40.0, 6.0));
        assert_eq!(rounds(300, &[(30, 300), (50, 300)]), (40.0, 12.0));
    }

    #[test]
    fn another_variant_of_the_app_is_no_evidence() {
        let subject = Subject { variant: vec!["another model".into()], ..fixture().subject };
        assert_eq!(PastRuns::new(&subject, vec![fixture()]).runs(), 0);
        assert_eq!(PastRuns::new(&fixture().subject, vec![fixture()]).runs(), 1);
    }
}
