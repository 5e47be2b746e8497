//! The compiler inside a user's program, with the node's C compiler.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use hetrun_compiler::{Caller, Loaded, Request, Rows, RunTime, check};
use hetrun_device::{Identity, Kernel, Tile};

const ITEMS: [f64; 4] = [1.0, 2.0, 3.0, 4.0];
const FIRST: &str = "real term(const real *item, long j) { return item[0]; }";

fn rows(name: &str, count: usize) -> Rows {
    Rows { name: name.into(), count, columns: 2 }
}

fn request(text: &str) -> Request {
    let (name, items) = ("the source".into(), rows("the input", 2));
    Request { name, text: text.into(), outputs: Some(1), items, ..Request::default() }
}

fn bytes(values: &[f64]) -> &[u8] {
    bytemuck::cast_slice(values)
}

fn refusal(request: &Request) -> String {
    let error = check(request, bytes(&ITEMS), bytes(&ITEMS)).unwrap_err();
    assert!(error.is_input(), "{error}");
    error.to_string()
}

fn load(request: &Request) -> Loaded {
    check(request, bytes(&ITEMS), &[]).unwrap().program.load().unwrap()
}

fn constants(loaded: &Loaded) -> Vec<u8> {
    loaded.program().bind(&RunTime::default(), [("", bytes(&ITEMS)), ("", &[])]).unwrap().constants
}

fn sum(loaded: &Loaded) -> f64 {
    let constants = constants(loaded);
    let (kernel, mut sums) =
        (loaded.kernel([bytes(&ITEMS), &[], &constants], [Identity::ONLY; 2]).unwrap(), [0.0]);
    kernel.prepare_cpu().unwrap();
    kernel.add(0..2, &mut Tile::new(0, &mut sums));
    sums[0]
}

#[test]
fn kernels_that_are_loaded_together_keep_their_own_code() {
    let scaled = |factor: u8| request(&FIRST.replace("item[0]", &format!("{factor} * item[0]")));
    let loaded: Vec<_> = (1..=6).map(|factor| load(&scaled(factor))).collect();
    assert_eq!(loaded.iter().map(sum).collect::<Vec<_>>(), [4.0, 8.0, 12.0, 16.0, 20.0, 24.0]);
}

#[test]
fn a_kernel_with_fast_math_leaves_the_threads_arithmetic_alone() {
    assert_eq!(sum(&load(&Request { fast_math: true, ..request(FIRST) })), 4.0);
    assert_eq!((std::hint::black_box(f64::MIN_POSITIVE) / 2.0).to_bits(), 1 << 51);
}

#[test]
fn a_library_caller_is_told_of_no_option_of_the_command() {
    let with = |text: &str, parameters: &[&str]| Request {
        parameters: parameters.iter().map(|text| text.parse().unwrap()).collect(),
        ..request(text)
    };
    let targets = Some(rows("the targets", 2));
    let scatter = request("void scatter(const real *item, Sums sums) {}");
    let cases = [
        (Request { is_reproducible: true, ..request(FIRST) }, "reproducible needs bound,"),
        (Request { strict_math: true, fast_math: true, ..request(FIRST) }, "go with fast_math"),
        (Request { bound: Some(f64::NAN), ..request(FIRST) }, "bound must be a number from 1e-20"),
        (Request { outputs: Some(0), ..request(FIRST) }, "outputs must be from 1"),
        (Request { outputs: None, ..request(FIRST) }, "needs outputs or targets"),
        (Request { targets: targets.clone(), ..request(FIRST) }, "with outputs and targets,"),
        (Request { outputs: None, targets, ..scatter }, "scatter needs outputs"),
        (with(FIRST, &["W=1", "W=2"]), "parameter W is given twice"),
        (with(&FIRST.replace("item[0]", "W"), &[]), "give it as a parameter"),
        (with(&FIRST.replace("item[0]", "item[0] * (1 / W)"), &["W=2"]), "give parameter W=2L"),
    ];
    for (request, expected) in cases {
        let message = refusal(&request);
        assert!(message.contains(expected) && !message.contains("--"), "{message}");
        assert!(refusal(&Request { caller: Caller::Command, ..request }).contains("--"));
    }
}

#[test]
fn rows_of_another_shape_are_refused() {
    let shaped = |count, columns| Request {
        items: Rows { count, columns, ..rows("the input", 0) },
        ..request(FIRST)
    };
    assert_eq!(refusal(&shaped(2, 0)), "the input has no columns");
    assert_eq!(refusal(&shaped(3, 2)), "the input has 32 bytes, which are not 3 x 2 reals");
    let (loaded, all) = (load(&request(FIRST)), bytes(&ITEMS));
    for (items, targets) in [(&all[..24], &[][..]), (&all[4..20], &[]), (all, all)] {
        assert!(loaded.kernel([items, targets, &constants(&loaded)], [Identity::ONLY; 2]).is_err());
    }
}

#[test]
fn there_may_be_no_items_and_no_targets() {
    let text =
        "real term(const real *item, const real *target, long j) { return item[j] * target[j]; }";
    for (items, targets) in [(0, 0), (0, 2), (2, 0)] {
        let request = Request {
            items: rows("the input", items),
            targets: Some(rows("the targets", targets)),
            ..request(text)
        };
        let [items, targets] = [items, targets].map(|count| bytes(&ITEMS[..2 * count]));
        let checked = check(&request, items, targets).unwrap();
        assert_eq!((checked.program.sums(), checked.warnings.len()), (1, 0));
    }
}

#[test]
fn a_term_that_hangs_ends_its_trial_though_the_caller_blocks_signals() {
    let text = "real term(const real *item, long j) { while (item[j] > 0) {} return 0; }";
    let (sender, checked) = mpsc::channel();
    thread::spawn(move || {
        // SAFETY: a set of signals is plain data, which `sigfillset` fills. The mask is this thread's.
        unsafe {
            let mut all = std::mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_BLOCK, &all, std::ptr::null_mut());
        }
        sender.send(check(&request(text), bytes(&ITEMS), &[])).unwrap();
    });
    let checked = checked.recv_timeout(Duration::from_secs(30)).expect("the trial hangs");
    assert!(checked.unwrap().warnings.is_empty());
}
