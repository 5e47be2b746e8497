//! Damaged and forged checkpoint folders. Each case is a fixture with one file replaced.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use clap::Parser;
use hetrun_core::scaling::{JobProgress, Scaler};
use hetrun_core::{Layout, Partition, Shape};
use hetrun_fuzz::{Kind, fuzz};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::generation::{Checkpoint, JobWork};
use super::identity::Identity;
use super::json::parse_versioned;
use super::names::generation_folder;
use super::sum_file::SumHeader;
use super::*;
use crate::job::options::RunOptions;
use crate::job::round::{Round, fingerprint};
use crate::job::store::{Store, StoreSize};

const ROUNDS: &str = "checkpoint-rounds-v1";
const STORE: &str = "checkpoint-store-v1/saved";
const SUM: &str = "generation-000001/g1-device0-1.sum";
const STATE: &str = "generation-000001/g1-round3.state";
const STORE_STATE: &str = "generation-000001/g1-round121.state";
const MANIFEST: &str = "generation-000001/manifest.json";
const RELEASED: &str = "generation-000001/released";
const BLOCK_BYTES: usize = 4096;
const JSON: Kind = Kind::Text(&["[0,1],", "\"outputs\"", "true", "\"x\":[],"]);

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: RunOptions,
}

fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures")
}

fn original(fixture: &str, name: &str) -> Vec<u8> {
    fs::read(fixtures().join(fixture).join(name)).unwrap()
}

/// The round that a job continues with, its state, and the sums that it inherits.
type Resumed = (u32, Vec<u8>, Option<Vec<u8>>);

/// Starts the fixture's job on a copy in which `put` has made the file of that `name`.
fn resume(fixture: &str, name: &str, put: impl FnOnce(&Path)) -> Option<Resumed> {
    // In memory, since a claim waits for the disk several times.
    let copy = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let root = copy.path();
    fs::create_dir(generation_folder(root, 1)).unwrap();
    for other in [SUM, STATE, STORE_STATE, MANIFEST, RELEASED, status::NAME] {
        let source = fixtures().join(fixture).join(other);
        if other != name && source.exists() {
            fs::copy(source, root.join(other)).unwrap();
        }
    }
    put(&root.join(name));

    let manifest: serde_json::Value = serde_json::from_slice(&original(fixture, MANIFEST)).unwrap();
    let job: Identity = serde_json::from_value(manifest["job"].clone()).unwrap();
    let shape = Shape::new(job.items, job.outputs);
    let layout =
        Layout { shape, partition: Partition::Input, reproducible: false, chunk_items: None };
    let size = StoreSize { values: 840, shared_values: 280 };
    let store = (fixture == STORE).then(|| Arc::new(Store::new(size, false).unwrap()));
    let first_round = &Arc::new(Round::new(Vec::new()));
    let work = JobWork { layout, first_round, rounds: 3, store: store.as_ref() };
    thread_local!(static OPTIONS: RunOptions = Command::parse_from([""]).options);

    examine(root, &job).ok()?;
    let claim = |options: &RunOptions| Checkpoint::claim(root, &job, Some(work), options);
    let mut checkpoint = OPTIONS.with(claim).ok()?;
    let round = Arc::clone(checkpoint.round.as_ref().unwrap());
    assert!((0.0..=1.0).contains(&checkpoint.saved()));
    assert!(Round::new(Vec::new()).after(&round).header.number > round.header.number);
    assert_eq!(round.state.len(), round.header.state_bytes);
    assert!(round.header.layout(&layout).shape.values() < 1 << 50);
    let sums = checkpoint.take_sums().unwrap().map(|sums| sums.to_vec());
    Some((round.header.number, round.state.clone(), sums))
}

fn resume_with(fixture: &str, name: &str, bytes: &[u8]) -> Option<Resumed> {
    resume(fixture, name, |path| fs::write(path, bytes).unwrap())
}

/// What a job resumes with, as the fixture's own bytes give it.
fn intact() -> Resumed {
    let (state, sum) = (original(ROUNDS, STATE), original(ROUNDS, SUM));
    let mut sums = sum[BLOCK_BYTES..sum.len() - 16].to_vec();
    sums.resize((2 + 300) * size_of::<f64>(), 0);
    (3, state[state.len() - 8..].into(), Some(sums))
}

#[test]
fn fuzzed_sums_and_states_are_never_believed() {
    for name in [SUM, STATE] {
        fuzz(Kind::Binary, vec![original(ROUNDS, name)], 300, move |file| {
            let found = resume_with(ROUNDS, name, file).unwrap();
            let without = if name == SUM { (3, intact().1, None) } else { (1, Vec::new(), None) };
            assert!(found == intact() || found == without);
            true
        });
    }
}

#[test]
fn fuzzed_manifests_statuses_and_heartbeats_lose_no_work() {
    for (name, from) in [(MANIFEST, ROUNDS), (status::NAME, ROUNDS), (RELEASED, STORE)] {
        fuzz(JSON, vec![original(from, name).trim_ascii_end().into()], 300, move |file| {
            resume_with(ROUNDS, name, file).inspect(|found| assert_eq!(*found, intact())).is_some()
        });
    }
}

/// An edit before this place only makes it another job's header.
fn split_after_job(header: &[u8]) -> (Vec<u8>, Vec<u8>) {
    let (job, rest) = header.split_at(str::from_utf8(header).unwrap().find("}},").unwrap() + 3);
    (job.into(), rest.into())
}

#[test]
fn fuzzed_headers_of_sums_with_good_checksums_do_no_harm() {
    let sum = original(ROUNDS, SUM);
    let header = sum[24..BLOCK_BYTES].split(|byte| *byte == 0).next().unwrap();
    let (job, rest) = split_after_job(header);
    fuzz(JSON, vec![rest], 1000, move |rest| {
        let header = &[&job, rest].concat();
        let sizes = [header.len() as u64, xxh3_64(header)].map(u64::to_le_bytes);
        let mut file = [&sum[..8], sizes.as_flattened(), header].concat();
        file.resize(file.len().next_multiple_of(BLOCK_BYTES), 0);
        file.extend(&sum[BLOCK_BYTES..sum.len() - 16]);
        file.extend(xxh3_128(&file).to_le_bytes());
        resume_with(ROUNDS, SUM, &file).is_some() && parse_versioned::<SumHeader>(header).is_ok()
    });
}

/// A state file's header, and a function that makes the file with another.
fn state_parts(fixture: &str, name: &str) -> (Vec<u8>, impl Fn(&[u8]) -> Vec<u8> + use<>) {
    let file = original(fixture, name);
    let parts: Vec<_> = file.splitn(3, |byte| *byte == b'\n').map(Vec::from).collect();
    (parts[0].clone(), move |header: &[u8]| {
        [header, fingerprint(header).as_bytes(), &parts[2]].join(&b'\n')
    })
}

#[test]
fn fuzzed_headers_of_states_with_good_checksums_do_no_harm() {
    for (fixture, name) in [(ROUNDS, STATE), (STORE, STORE_STATE)] {
        let (header, seal) = state_parts(fixture, name);
        let (job, rest) = split_after_job(&header);
        fuzz(JSON, vec![rest], 1000, move |rest| {
            resume_with(fixture, name, &seal(&[&job, rest].concat()))
                .is_some_and(|found| found.0 > 1)
        });
    }
}

#[test]
fn a_state_with_impossible_numbers_is_passed_over() {
    let (header, seal) = state_parts(ROUNDS, STATE);
    for (good, bad) in [
        ("\"number\":3", "\"number\":0"),
        ("\"number\":3", "\"number\":4294967295"),
        ("\"state_bytes\":8", "\"state_bytes\":1000000000000"),
        ("\"item_outputs\":1", "\"item_outputs\":9223372036854775807"),
    ] {
        let forged = seal(str::from_utf8(&header).unwrap().replace(good, bad).as_bytes());
        assert_eq!(resume_with(ROUNDS, STATE, &forged), Some((1, Vec::new(), None)), "{bad}");
    }
}

#[test]
fn a_header_is_no_longer_than_its_file() {
    let mut file = original(ROUNDS, SUM)[..24].to_vec();
    file[8..16].copy_from_slice(&(255_u64 << 20).to_le_bytes());
    // The fuzzer watches the memory, and most of its edits leave that length.
    fuzz(Kind::Binary, vec![file], 20, |file| resume_with(ROUNDS, SUM, file).is_some());
}

#[test]
fn a_pipe_in_place_of_any_file_is_not_waited_for() {
    let heartbeat = "generation-000001/heartbeat";
    for name in [SUM, STATE, MANIFEST, status::NAME, heartbeat, RELEASED] {
        let (sender, outcome) = std::sync::mpsc::channel();
        let make_pipe = |path: &Path| {
            rustix::fs::mkfifoat(rustix::fs::CWD, path, rustix::fs::Mode::RWXU).unwrap();
        };
        std::thread::spawn(move || sender.send(resume(ROUNDS, name, make_pipe)));
        let found = outcome.recv_timeout(std::time::Duration::from_secs(20));
        assert!(matches!(found, Ok(Some(_))), "{name}");
    }
}

#[test]
fn fuzzed_paces_choose_only_hosts_of_the_pool() {
    let sample = br#"{"items":1000.0,"outputs":8.0,"rounds":2.0,"rounds_done":0.25,"time_s":30.0,"rates":[["a",0.001],["b",0.002]]}"#;
    fuzz(JSON, vec![sample.into()], 5000, |file| {
        let Ok(mut pace) = serde_json::from_slice::<JobProgress>(file) else { return false };
        let (mut scaler, pool) = (Scaler::new(200.0, 2), ["a", "b", "c", "d"].map(String::from));
        for now_s in [30.0, 45.0, 60.0, 75.0] {
            scaler.nodes(&pool);
            scaler.observe(now_s, &pace, &pool);
            let nodes = scaler.nodes(&pool);
            assert!(!nodes.is_empty() && nodes.iter().all(|node| pool.contains(node)));
            (pace.time_s, pace.rounds_done) = (pace.time_s + 15.0, pace.rounds_done + 0.04);
        }
        true
    });
}
