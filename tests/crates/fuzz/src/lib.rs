//! Feeds damaged copies of good files to a reader, and fails if it panics, hangs or asks for a huge
//! block of memory. `proptest` draws the edits and shrinks them; no coverage guides it.
//!
//! Runs are seeded. `HETRUN_FUZZ=N` tries N times the cases, and other ones for each N.

mod edit;
mod memory;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use self::edit::Edit;
pub use self::edit::Kind;

/// Far longer than any case takes on a crowded machine.
const HANG: Duration = Duration::from_secs(30);
/// A run in which fewer of the cases are accepted tests only the reader's first check.
const ACCEPTED_PART_MIN: f64 = 0.01;

/// Tries so many `cases`, each one of the `samples` with a few edits. `read` tells whether it has
/// accepted the file, which it must for the samples themselves.
pub fn fuzz(
    kind: Kind,
    samples: Vec<Vec<u8>>,
    cases: u32,
    read: impl Fn(&[u8]) -> bool + Send + 'static,
) {
    samples.iter().for_each(|sample| assert!(read(sample), "{}", sample.escape_ascii()));
    let factor = std::env::var("HETRUN_FUZZ").map_or(1, |text| text.parse().expect("a number"));
    let config = Config {
        cases: cases.saturating_mul(factor),
        rng_seed: RngSeed::Fixed(factor.into()),
        failure_persistence: None,
        ..Config::default()
    };
    let current = Arc::new(Mutex::new((Instant::now(), Vec::new())));
    let (shown, (sender, outcome)) = (Arc::clone(&current), mpsc::channel());
    let huge_bytes: &AtomicUsize = Box::leak(Box::default());
    // A thread that hangs, or that waits for its huge block, is left behind.
    std::thread::spawn(move || {
        let damage = |(sample, edits): &(Index, Vec<Edit>)| {
            let mut file = sample.get(&samples).clone();
            edits.iter().for_each(|edit| edit.apply(kind, &mut file));
            file
        };
        let (accepted, cases) = (AtomicUsize::new(0), config.cases);
        // A strict format seldom survives a second edit.
        let edits = |counts| prop::collection::vec(Edit::any(), counts);
        let strategy = (any::<Index>(), prop_oneof![edits(1..2), edits(2..6)]);
        let run = TestRunner::new(config).run(&strategy, |case| {
            let file = damage(&case);
            *shown.lock().unwrap() = (Instant::now(), file.clone());
            memory::watch(huge_bytes);
            accepted.fetch_add(read(&file).into(), Relaxed);
            Ok(())
        });
        let _ = sender.send(match run {
            Ok(()) => Ok((accepted.into_inner(), cases)),
            Err(TestError::Fail(cause, case)) => Err((cause.to_string(), damage(&case))),
            Err(TestError::Abort(cause)) => Err((cause.to_string(), Vec::new())),
        });
    });
    let (cause, file) = loop {
        match outcome.recv_timeout(Duration::from_millis(100)) {
            Ok(Ok((accepted, cases))) => {
                let name = std::thread::current().name().map(String::from).unwrap_or_default();
                println!("{name}: {accepted} of {cases} cases were accepted");
                return assert!(accepted as f64 >= ACCEPTED_PART_MIN * f64::from(cases));
            }
            Ok(Err(failure)) => break failure,
            Err(cause) => assert_eq!(cause, RecvTimeoutError::Timeout),
        }
        let (since, file) = current.lock().unwrap().clone();
        match huge_bytes.load(Relaxed) {
            0 if since.elapsed() < HANG => {}
            0 => break ("it hangs".into(), file),
            bytes => break (format!("it asks for {bytes} bytes at once"), file),
        }
    };
    panic!("{cause}\nthe file: b\"{}\"", file.escape_ascii());
}
