//! Damaged profiles in the history, taken all the way to a plan and to a warm start.

use clap::Parser;
use hetrun_core::perf_model;
use hetrun_device::DeviceRequest;
use hetrun_engine::records::history::likeness::assumptions;
use hetrun_engine::records::history::profile::Profile;
use hetrun_fuzz::{Kind, fuzz};

use super::past_runs::PastRuns;
use super::{PlanOptions, candidates};

const FIXTURE: &[u8] = include_bytes!("../../../../tests/fixtures/profile-v1.json");

/// `coulomb` on two one-thread devices.
pub(super) fn fixture() -> Profile {
    Profile::parse(FIXTURE).unwrap()
}

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    constraints: PlanOptions,
}

#[test]
fn fuzzed_profiles_are_skipped_or_give_finite_figures() {
    let sample = FIXTURE;
    let (good, constraints) = (fixture(), Command::parse_from(["", "--max-nodes=2"]).constraints);
    let devices: Vec<_> = good.devices.iter().map(|device| device.hardware.clone()).collect();
    fuzz(Kind::Text(&[]), vec![sample.into()], 10_000, move |file| {
        let Ok(run) = Profile::parse(file) else { return false };
        for past in [vec![run.clone()], vec![run, good.clone()]] {
            for known in assumptions(&good.subject, &devices, &past).into_iter().flatten() {
                assert!(known.pairs_per_s.is_normal() && known.chunk_pairs.is_finite());
            }
            let past_runs = PastRuns::new(&good.subject, past);
            let kinds = candidates::node_kinds(
                past_runs.all_runs(),
                &good.first_node,
                &devices,
                &DeviceRequest::Auto,
            );
            let offers = candidates::offers(
                &kinds,
                &past_runs,
                |_| past_runs.size(),
                &constraints,
                &DeviceRequest::Auto,
            );
            for offer in
                candidates::shortlist(&offers, perf_model::choose(&offers, Some(60.0)).copied())
            {
                assert!(offer.walltime_s().is_normal() && offer.memory_bytes().is_normal());
            }
        }
        true
    });
}
