//! How much a past run says about a new job.

use super::profile::{DeviceProfile, Hardware, Profile, Subject};

/// A run counts half after this many later ones, since machines and programs change.
const HALF_LIFE_RUNS: f64 = 20.0;
/// A device that was busy for this long has a rate that counts half.
const BRIEF_S: f64 = 0.05;

fn unless(is_same: bool, factor: f64) -> f64 {
    if is_same { 1.0 } else { factor }
}

/// From 0 to 1, for a `past` run of the same app and variant that so many `later` ones have followed.
pub fn likeness(job: &Subject, past: &Profile, later: usize) -> f64 {
    let then = &past.subject;
    let doublings = |a: u64, b: u64| (a as f64 / b as f64).log2().abs();
    let distance = doublings(job.items, then.items) + doublings(job.outputs, then.outputs);
    unless(job.parameters == then.parameters, 0.7)
        * unless(job.partition == then.partition, 0.5)
        * unless(job.formats == then.formats, 0.1)
        * unless(job.reproducible == then.reproducible, 0.05)
        * 0.5_f64.powf(later as f64 / HALF_LIFE_RUNS)
        / (1.0 + (distance / 4.0).powi(2))
}

/// What a device is taken to do, until it is measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assumption {
    pub pairs_per_s: f64,
    /// Zero if the run had other parameters, under which a pair may cost much more.
    pub chunk_pairs: f64,
}

/// For each of `devices`, from the same model of hardware in the most similar of `past`, which are
/// newest first. The same place on the same host is best: it may share its cores or its bus.
pub fn assumptions(
    job: &Subject,
    devices: &[Hardware],
    past: &[Profile],
) -> Vec<Option<Assumption>> {
    let mut known: Vec<(f64, &Profile, &DeviceProfile)> = Vec::new();
    for (later, run) in past.iter().enumerate() {
        // The latest word on a machine's state outweighs small differences between the jobs.
        let weight = likeness(job, run, later) * 0.9_f64.powi(later as i32);
        let timed = run.devices.iter().filter(|device| device.is_timed());
        known.extend(timed.map(|then| (weight * then.busy_s / (then.busy_s + BRIEF_S), run, then)));
    }
    known.sort_by(|a, b| b.0.total_cmp(&a.0));
    let assume = |now: &Hardware| {
        let mut best: Option<(f64, &Profile, &DeviceProfile)> = None;
        for &(weight, run, device) in &known {
            let (then, to_beat) = (&device.hardware, best.map_or(0.0, |best| best.0));
            if weight <= to_beat {
                break;
            }
            let weight = weight
                * unless(now.threads == then.threads, 0.2)
                * unless(now.host == then.host, 0.3)
                * unless(now.place == then.place, 0.3);
            if weight > to_beat && now.is_same_model(then) {
                best = Some((weight, run, device));
            }
        }
        let (_, run, device) = best?;
        let pairs_per_s = device.pairs_per_s * now.threads as f64 / device.hardware.threads as f64;
        let chunk_s = device.busy_s / device.chunks.max(1) as f64;
        let is_alike = run.subject.parameters == job.parameters;
        Some(Assumption { pairs_per_s, chunk_pairs: f64::from(is_alike) * pairs_per_s * chunk_s })
    };
    devices.iter().map(assume).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::history::session::tests::fixture;

    /// The fixture's two one-thread devices, at these rates.
    fn run(rates: [f64; 2], change: impl FnOnce(&mut Profile)) -> Profile {
        let mut run = fixture();
        for (device, rate) in run.devices.iter_mut().zip(rates) {
            (device.pairs_per_s, device.busy_s, device.chunks) = (rate, 2.0, 8);
        }
        change(&mut run);
        run
    }

    fn rates(devices: &[Hardware], past: &[Profile]) -> Vec<Option<f64>> {
        let found = assumptions(&fixture().subject, devices, past);
        found.iter().map(|one| one.map(|one| one.pairs_per_s)).collect()
    }

    fn devices() -> Vec<Hardware> {
        fixture().devices.into_iter().map(|device| device.hardware).collect()
    }

    #[test]
    fn the_most_similar_run_wins_and_then_the_latest() {
        let past = [
            run([1.0, 1.0], |run| run.subject.items *= 1000),
            run([2.0, 2.0], |run| run.subject.reproducible ^= true),
            run([3.0, 0.0], |run| run.devices[0].hardware.host += "x"),
            run([40.0, 10.0], |_| {}),
            run([5.0, 5.0], |_| {}),
        ];
        assert_eq!(rates(&devices(), &past), [Some(40.0), Some(10.0)]);
    }

    #[test]
    fn a_rate_scales_with_the_threads_but_holds_for_no_other_model() {
        let mut devices = devices();
        (devices[0].threads, devices[0].host, devices[1].name) = (8, "new".into(), "new".into());
        assert_eq!(rates(&devices, &[run([40.0, 10.0], |_| {})]), [Some(320.0), None]);
    }

    #[test]
    fn a_chunk_is_taken_over_only_under_the_same_parameters() {
        let chunk =
            |run| assumptions(&fixture().subject, &devices(), &[run])[0].unwrap().chunk_pairs;
        assert_eq!(chunk(run([40.0, 10.0], |_| {})), 10.0);
        assert_eq!(chunk(run([40.0, 10.0], |run| run.subject.parameters.clear())), 0.0);
    }
}
