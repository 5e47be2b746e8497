//! A program that links hetrun and has its own MPI, for the whole-program tests. Each scenario checks
//! itself on every rank, and prints nothing.
//!
//! Usage: `hetrun-test-library SCENARIO [NAME=VALUE]...`

use std::fmt::Debug;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use hetrun::mpi::traits::CommunicatorCollectives;
use hetrun::{Chunk, Input, Reduction, Runtime, Sum, Totals, Value, mpi};

const ITEMS: usize = 1000;
/// The same terms as `term`, and an item's two outputs.
const SOURCE: &str = "typedef i64 Item; typedef i64 State;
    FUNCTION term_t term(GLOBAL const State *shift, GLOBAL const Item *pair, i64 i, i64 j) {
        return pair[0] * (j % 5 + 1) + pair[1] + i + *shift;
    }
#if HETRUN_SCATTER
    FUNCTION void scatter(GLOBAL const State *shift, GLOBAL const Item *pair, i64 i, Sums sums, GLOBAL term_t *own) {
        for (i64 j = -1; j < 9; j++) add(sums, j, term(shift, pair, i, j));
        own[1] = term(shift, pair, i, 0);
    }
#endif";

fn all_items() -> Vec<i64> {
    (0..2 * ITEMS as i64).map(|n| n * 7919 % 503).collect()
}

fn term(pair: &[i64], item: usize, output: usize, shift: i64) -> i64 {
    pair[0] * (output % 5 + 1) as i64 + pair[1] + item as i64 + shift
}

/// Every place of the input and of the result, for one type and one reduction. Each sum runs under a
/// master the first time, and is split the times after that.
fn check_type<T: Value + PartialEq + Debug>(
    runtime: &mut Runtime,
    reduction: Reduction,
    from: fn(i64) -> T,
    join: fn(T, T) -> T,
) {
    let (all, rank, size) = (all_items(), runtime.rank(), runtime.size());
    // Rank 1 has none, and the others have unequal parts.
    let start = |rank: usize| if rank >= size { ITEMS } else { [0, 300, 300, 990][rank] };
    let own = start(rank)..start(rank + 1);
    let places = [
        (Input::everywhere(&all), 0..ITEMS),
        (Input::on_root(if rank == 0 { &all } else { &[] }), 0..if rank == 0 { ITEMS } else { 0 }),
        (Input::spread(&all[2 * own.start..2 * own.end]), own),
    ];
    for ((input, own), variant) in
        places.iter().flat_map(|place| (0..4).map(move |variant| (place, variant)))
    {
        let (is_for_root, has_items) = (variant % 2 == 1, variant >= 2);
        for shift in 0..3 {
            let state = [shift];
            let mut sum = Sum::new(input.width(2), 7, |chunk: &mut Chunk<'_, i64, T>| {
                for (index, (item, pair)) in
                    chunk.items.clone().zip(chunk.input.chunks(2)).enumerate()
                {
                    for (sum, output) in chunk.sums.iter_mut().zip(chunk.outputs.clone()) {
                        *sum = join(*sum, from(term(pair, item, output, shift)));
                    }
                    chunk
                        .item_outputs
                        .get_mut(2 * index + 1)
                        .into_iter()
                        .for_each(|own| *own = from(term(pair, item, 0, shift)));
                }
            });
            sum = sum.reduction(reduction).state(&state).bound(1e8);
            sum = if has_items {
                sum.item_outputs(2).gpu_scatter(SOURCE)
            } else {
                sum.tiled().gpu_term(SOURCE)
            };
            let found = runtime.run(&if is_for_root { sum.to_root() } else { sum }).unwrap();
            let value = |item: usize, output| from(term(&all[2 * item..], item, output, shift));
            let outputs = (0..7)
                .filter(|_| rank == 0 || !is_for_root)
                .filter_map(|j| (0..ITEMS).map(|i| value(i, j)).reduce(join));
            let of_items =
                own.clone().filter(|_| has_items).flat_map(|item| [from(0), value(item, 0)]);
            assert_eq!(
                (found.outputs, found.item_outputs),
                (outputs.collect(), of_items.collect()),
                "{reduction:?} {variant}"
            );
        }
    }
}

fn every_kind_of_sum(runtime: &mut Runtime) {
    check_type(runtime, Reduction::Sum, |n| n as f64, |a, b| a + b);
    check_type(runtime, Reduction::Sum, |n| n as f32, |a, b| a + b);
    check_type(runtime, Reduction::Sum, |n| n, |a, b| a + b);
    check_type(runtime, Reduction::Min, |n| n as f32, f32::min);
    check_type(runtime, Reduction::Max, |n| n as u64, u64::max);
    // The tests may have been given only a part of their machine.
    let warnings = runtime.warnings();
    assert!(warnings.iter().all(|warning| warning.starts_with("using ")), "{warnings:?}");
}

fn edges(runtime: &mut Runtime) {
    let none = Sum::new(Input::spread(&[0_u8; 0]), 1, |_: &mut Chunk<'_, u8, f64>| {});
    assert_eq!(runtime.run(&none.reduction(Reduction::Min)).unwrap().outputs, [f64::INFINITY]);
    let squares = Sum::new(Input::indices(5), 0, |chunk| {
        chunk
            .items
            .clone()
            .zip(&mut *chunk.item_outputs)
            .for_each(|(i, own)| *own = -((i * i) as i64));
    });
    let found = runtime.run(&squares.item_outputs(1)).unwrap();
    assert_eq!((found.outputs, found.item_outputs), (vec![], vec![0, -1, -4, -9, -16]));
    // The ranks' own maxima differ in sign.
    let own = [if runtime.rank() == 0 { 2.0 } else { -1.0 }; 999];
    for _ in 0..2 {
        let most = Sum::new(Input::spread(&own), 1, |chunk: &mut Chunk<_, f64>| {
            std::thread::sleep(Duration::from_micros(10) * chunk.items.len() as u32);
            chunk.sums[0] = chunk.input.iter().fold(chunk.sums[0], |most, x| most.max(*x));
        });
        assert_eq!(runtime.run(&most.reduction(Reduction::Max)).unwrap().outputs, [2.0]);
    }
    let deep = Sum::new(Input::indices(2), 1, |chunk: &mut Chunk<_, u64>| {
        chunk.sums[0] +=
            u64::from(std::hint::black_box(&mut [1_u8; 3_000_000])[9]) * chunk.items.len() as u64;
    });
    assert_eq!(runtime.run(&deep).unwrap().outputs, [2]);
    // One `f32` would stop counting at 2^24.
    let count = Sum::new(Input::indices(40_000_000), 1, |chunk: &mut Chunk<_, f32>| {
        chunk.items.clone().for_each(|_| chunk.sums[0] += 1.0_f32)
    });
    assert_eq!(runtime.run(&count).unwrap().outputs, [4e7]);
    // Both the items and the result take several messages.
    let many: Vec<u64> = (0..2_500_000 * (runtime.rank() as u64 % 2 + 1)).collect();
    let tally = Sum::new(Input::spread(&many), 1_200_000, |chunk: &mut Chunk<_, u64>| {
        chunk.input.iter().for_each(|n| chunk.sums[*n as usize % 1_200_000] += n)
    });
    let lengths = (0..runtime.size() as u64).map(|rank| 2_500_000 * (rank % 2 + 1));
    let last: u64 = lengths.flat_map(|length| (1_199_999..length).step_by(1_200_000)).sum();
    assert_eq!(runtime.run(&tally).unwrap().outputs[1_199_999], last);
}

/// The number of items, from a kernel that first does `before` on its chunk.
fn count(
    runtime: &mut Runtime,
    before: &(dyn Fn(&mut Chunk<'_, u8, u64>) + Sync),
) -> Result<u64, hetrun::Error> {
    let sum = Sum::new(Input::indices(ITEMS), 1, |chunk| {
        chunk.sums[0] += chunk.items.len() as u64;
        before(chunk);
    });
    runtime.run(&sum).map(|totals| totals.outputs[0])
}

fn errors(runtime: &mut Runtime) {
    let is_last = runtime.rank() + 1 == runtime.size();
    std::panic::set_hook(Box::new(|panic| {
        assert_eq!(panic.payload().downcast_ref(), Some(&"as asked"), "{panic}")
    }));
    // First under a master, and then in a sum that is split.
    for _ in 0..2 {
        let is_due = AtomicBool::new(true);
        let once = |chunk: &mut Chunk<'_, u8, u64>| {
            assert!(!(chunk.items.contains(&500) && is_due.swap(false, Relaxed)), "as asked")
        };
        assert_eq!(count(runtime, &once), Ok(ITEMS as u64));
    }
    assert!(runtime.warnings().iter().any(|warning| warning.contains("panicked: as asked")));
    let error = count(runtime, &|chunk| {
        if chunk.items.contains(&777) {
            chunk.fail("no good")
        }
    })
    .unwrap_err();
    assert!(
        !error.is_input()
            && error.to_string().contains("item 777")
            && error.to_string().contains("no good"),
        "{error}"
    );

    let nothing = |_: &mut Chunk<'_, f64, f64>| {};
    let error = runtime
        .run(&Sum::new(Input::spread(&[1.0; 4]).width(if is_last { 3 } else { 2 }), 1, nothing))
        .unwrap_err();
    assert!(
        error.is_input() && error.to_string().contains("4 values are not a whole number"),
        "{error}"
    );
    let error = runtime.run(&Sum::new(Input::spread(&[1.0]), 1 << 45, nothing)).unwrap_err();
    assert!(error.is_input() && error.to_string().contains("of memory"), "{error}");
    if runtime.size() > 1 {
        let error = runtime
            .run(&Sum::new(Input::spread(&[1.0]), 1 + usize::from(is_last), nothing))
            .unwrap_err();
        assert!(error.to_string().contains("different sums: rank 0 has outputs: 1"), "{error}");
        let error = Runtime::new(&[("chunk", if is_last { "1" } else { "2" })]).err().unwrap();
        assert!(error.to_string().contains("different options"), "{error}");
    }
    let ignored = [("heartbeat-timeout", "9"), ("walltime", "9"), ("checkpoint-interval", "9")];
    for option in ignored.into_iter().chain([("devices", "cuda:99"), ("chunk", "-1")]) {
        assert!(Runtime::new(&[option]).err().is_some_and(|error| error.is_input()), "{option:?}");
    }
    assert_eq!(count(runtime, &|_| {}), Ok(ITEMS as u64));
}

/// One sum on GPUs. Prints the warnings.
fn on_gpus(runtime: &mut Runtime) {
    let sum = Sum::new(Input::indices(ITEMS), 1, |_: &mut Chunk<_, i64>| unreachable!());
    let source =
        "FUNCTION term_t term(GLOBAL const State *state, GLOBAL const Item *item, i64 i, i64 j) {
        return i;
    }";
    assert_eq!(runtime.run(&sum.gpu_term(source)).unwrap().outputs, [499_500]);
    runtime.warnings().iter().for_each(|warning| println!("{warning}"));
}

/// As `ulimit -v`, with so many bytes more than this process has mapped. `None` lifts the limit.
fn limit_memory(headroom: Option<u64>) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
    let mapped = 1024 * size.parse::<u64>().unwrap();
    let rlim_cur = headroom.map_or(libc::RLIM_INFINITY, |bytes| mapped + bytes);
    let limit = libc::rlimit { rlim_cur, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the call only reads the limit.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) }, 0);
}

/// One rank is given ever more memory, until a sum fits. Until then all ranks must get an error that
/// names that rank. The first that fits has the least to spare.
fn tighten(
    runtime: &mut Runtime,
    sum: &Sum<'_, u64, u64>,
    is_right: impl Fn(&Totals<u64>) -> bool,
) {
    for short in [0, runtime.size() - 1] {
        let mut refusals = 0;
        let found = loop {
            limit_memory((runtime.rank() == short).then_some((refusals + 1) << 22));
            let outcome = runtime.run(sum);
            // By now there is room for a small sum.
            if refusals == 10 {
                assert_eq!(count(runtime, &|_| {}), Ok(ITEMS as u64));
            }
            limit_memory(None);
            let Err(error) = outcome else { break outcome.unwrap() };
            let text = error.to_string();
            let is_named = runtime.size() == 1 || text.starts_with(&format!("rank {short} "));
            assert!(is_named && text.contains("ulimit -v") && refusals < 500, "{text}");
            refusals += 1;
        };
        assert!(refusals > 0 && is_right(&found));
    }
}

fn little_memory(runtime: &mut Runtime) {
    const MANY: usize = 5_000_000;
    let (numbers, ranks): (Vec<u64>, _) = ((0..MANY as u64).collect(), runtime.size() as u64);
    let few = Input::everywhere(&numbers[..8]);
    let tally = |chunk: &mut Chunk<'_, u64, u64>| {
        let items = chunk.items.len() as u64;
        chunk.sums.iter_mut().for_each(|sum| *sum += items);
    };
    let all_are = |count: usize, value: u64| {
        move |found: &Totals<u64>| {
            found.outputs.len() == count && found.outputs.iter().all(|own| *own == value)
        }
    };
    tighten(runtime, &Sum::new(few, MANY, tally), all_are(MANY, 8));
    tighten(runtime, &Sum::new(few, MANY, tally).tiled(), all_are(MANY, 8));
    // This one is split the second time.
    tighten(runtime, &Sum::new(few, 500_000, tally), all_are(500_000, 8));
    tighten(runtime, &Sum::new(Input::spread(&[]), 4 * MANY, tally), all_are(4 * MANY, 0));
    if ranks > 1 {
        let spread = Sum::new(Input::spread(&numbers), 1, tally);
        tighten(runtime, &spread, all_are(1, ranks * MANY as u64));
    }
    let copy = |chunk: &mut Chunk<'_, u64, u64>| chunk.item_outputs.copy_from_slice(chunk.input);
    let copies = Sum::new(Input::everywhere(&numbers), 0, copy).item_outputs(1);
    tighten(runtime, &copies, |found| found.item_outputs == numbers);

    let huge = [
        Sum::new(Input::spread(&[]), 1 << 45, tally),
        Sum::new(few, 1 << 45, tally).tiled(),
        Sum::new(few, 1, tally).item_outputs(1 << 44),
    ];
    for sum in huge {
        let error = runtime.run(&sum).unwrap_err();
        assert!(error.is_input() && error.to_string().contains("of memory"), "{error}");
    }
    assert!(!runtime.warnings().iter().any(|warning| warning.contains("failed")));
    limit_memory((runtime.rank() == 0).then_some(1 << 22));
    let error = Runtime::new(&[("devices", "cpu:64")]).err().unwrap();
    limit_memory(None);
    assert!(error.to_string().contains("cannot start"), "{error}");
}

/// A bad GPU source costs the GPUs, and no more.
fn bad_source(runtime: &mut Runtime) {
    let slow = Sum::new(Input::indices(200), 1, |chunk: &mut Chunk<_, i64>| {
        std::thread::sleep(Duration::from_millis(10) * chunk.items.len() as u32);
        chunk.sums[0] += chunk.items.len() as i64;
    });
    assert_eq!(runtime.run(&slow.gpu_term("nonsense")).unwrap().outputs, [200]);
    assert!(
        runtime
            .warnings()
            .iter()
            .any(|warning| warning.contains("the GPU source") && warning.contains("nonsense"))
    );
}

/// Prints the slow rank's share of the first and the last sum. The threads stay from call to call.
fn balance(runtime: &mut Runtime) {
    let item = Duration::from_micros(if runtime.rank() == 1 { 800 } else { 200 });
    let (threads, mut shares) = (Mutex::new(std::collections::HashSet::new()), Vec::new());
    for items in [3000, 100, 100, 100, 100, 100] {
        let own = AtomicUsize::new(0);
        let sum = Sum::new(Input::indices(items), 1, |chunk: &mut Chunk<'_, u8, u64>| {
            threads.lock().unwrap().insert(std::thread::current().id());
            std::thread::sleep(item * chunk.items.len() as u32);
            own.fetch_add(chunk.items.len(), Relaxed);
        });
        runtime.run(&sum).unwrap();
        shares.push(own.load(Relaxed) as f64 / items as f64);
    }
    if runtime.rank() == 1 {
        println!("{} {}", shares[0], shares[5]);
    }
    assert_eq!(threads.lock().unwrap().len(), 1);
}

/// Three sums of one step that look alike, of which the second is long. Prints the items that this rank has computed of it, and
/// exits with 75 after a stop.
fn steps(runtime: &mut Runtime) -> Result<(), hetrun::Error> {
    for step in 1..=3 {
        let computed = AtomicUsize::new(0);
        let sum = Sum::new(Input::indices(ITEMS), 1, |chunk| {
            std::thread::sleep(
                Duration::from_millis(4 * u64::from(step == 2)) * chunk.items.len() as u32,
            );
            // The checkpoint's probe computes items too, on a thread of its own.
            if std::thread::current().name().is_some_and(|name| name.starts_with("hetrun-cpu")) {
                computed.fetch_add(chunk.items.len(), Relaxed);
            }
            for (item, own) in chunk.items.clone().zip(&mut *chunk.item_outputs) {
                *own = item as i64 * step;
                chunk.sums[0] = chunk.sums[0].max(-*own - 1);
            }
        });
        let found = runtime.run(&sum.step(7).item_outputs(1).reduction(Reduction::Max));
        (step == 2).then(|| println!("computed {}", computed.load(Relaxed)));
        let found = found?;
        assert_eq!(
            (found.outputs, found.item_outputs),
            (vec![-1], (0..ITEMS as i64).map(|item| item * step).collect())
        );
    }
    Ok(())
}

/// Short sums without end.
fn endless(runtime: &mut Runtime) -> Result<(), hetrun::Error> {
    loop {
        count(runtime, &|_| {})?;
    }
}

/// Prints how many of hetrun's threads compute on this rank, and the warnings.
fn threads(runtime: &Runtime) {
    let is_of_pool = |task: &std::fs::DirEntry| {
        let name = std::fs::read_to_string(task.path().join("comm"));
        name.is_ok_and(|name| name.starts_with("hetrun-cpu"))
    };
    let count = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter(is_of_pool).count();
    println!("{}", serde_json::json!({"threads": count, "warnings": runtime.warnings()}));
}

/// Prints the bits of a sum whose terms do not add up exactly.
fn bits(runtime: &mut Runtime) {
    for _ in 0..3 {
        let sum = Sum::new(Input::indices(100_000), 1, |chunk: &mut Chunk<_, f64>| {
            chunk.items.clone().for_each(|i| chunk.sums[0] += (i as f64).sin())
        });
        println!("{:?}", runtime.run(&sum.bound(1e5)).unwrap().outputs[0]);
    }
}

/// What `/proc` shows of this thread's signals and binding, and each signal's handler.
fn own_state() -> (Vec<String>, Vec<usize>) {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let lines = status
        .lines()
        .filter(|line| ["SigBlk", "Cpus_allowed"].iter().any(|key| line.starts_with(key)));
    // SAFETY: zeros are a valid `sigaction`, and the call only reads the current one.
    let handler = |signal| unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &raw mut action);
        action.sa_sigaction
    };
    (lines.map(String::from).collect(), (1..32).map(handler).collect())
}

fn main() -> std::process::ExitCode {
    let words: Vec<String> = std::env::args().skip(1).collect();
    let options: Vec<_> = words[1..].iter().filter_map(|word| word.split_once('=')).collect();
    let (universe, _) = mpi::initialize_with_threading(mpi::Threading::Funneled).unwrap();
    let before = (own_state(), std::env::vars_os().collect::<Vec<_>>());
    let mut runtime = Runtime::on(&universe.world(), &options).unwrap();
    match &*words[0] {
        "sums" => every_kind_of_sum(&mut runtime),
        "edges" => edges(&mut runtime),
        "errors" => errors(&mut runtime),
        "on-gpus" => on_gpus(&mut runtime),
        "little-memory" => little_memory(&mut runtime),
        "bad-source" => bad_source(&mut runtime),
        "balance" => balance(&mut runtime),
        "threads" => threads(&runtime),
        "bits" => bits(&mut runtime),
        "steps" if steps(&mut runtime).is_err_and(|error| error.is_stop() || panic!("{error}")) => {
            return 75.into();
        }
        "steps" => {}
        "endless" => assert!(endless(&mut runtime).is_err_and(|error| error.is_stop())),
        other => panic!("there is no scenario {other}"),
    }
    assert_eq!(own_state(), before.0);
    // PoCL sets variables of its own.
    assert!(words.iter().any(|word| word.contains("opencl")) || std::env::vars_os().eq(before.1));
    // MPI still runs, and the runtime may even outlive it.
    universe.world().barrier();
    drop(universe);
    drop(runtime);
    assert!(Runtime::new(&[]).is_err());
    0.into()
}
