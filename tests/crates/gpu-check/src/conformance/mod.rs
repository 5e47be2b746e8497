//! What every device must do, whatever it is. The expected values come from plain loops here.

mod model;
mod probe;
mod resident;
mod subject;

use std::sync::atomic::Ordering::Relaxed;

use hetrun_core::{Chunk, Error, ErrorKind, Fold, Layout, Number, Partition, Reduction, Shape};
use hetrun_device::{DriverScope, Gpu, Inventory, Partial, Progress};

use self::probe::{POISON, Probe, Style};
use self::subject::{Subject, compare, expected, layout, open};
use crate::outcome::Outcome;

type Case = fn(&mut Subject) -> Outcome;

const CASES: [(&str, Case); 20] = [
    ("shapes", any_shape_and_any_chunks_add_up),
    ("partials", a_partial_starts_from_its_base_and_is_handed_over_once),
    ("discard", discarded_and_cancelled_work_leaves_no_trace),
    ("early-end", a_chunk_that_ends_early_keeps_its_first_units),
    ("transfers", items_and_parameters_may_need_many_transfers),
    ("downloads", a_large_output_comes_back_whole),
    ("memory", an_output_may_exceed_the_memory),
    ("out-of-memory", a_lack_of_memory_is_named_and_does_no_harm),
    ("folds", every_fold_is_exact),
    ("reproducible", terms_are_rounded_alike_and_nan_is_flagged),
    ("copies", many_copies_are_joined),
    ("item-outputs", each_item_gets_its_own_outputs),
    ("rounds", one_kernel_follows_another),
    ("repeats", a_few_kernels_take_turns),
    ("resident", resident::items_that_have_changed_are_never_reused),
    ("resident-part", resident::items_that_do_not_fit_are_streamed),
    ("resident-moves", resident::items_make_way_for_a_new_share),
    ("ahead", resident::a_chunk_may_begin_while_the_last_is_under_way),
    ("refusal", a_bad_source_is_refused_and_does_no_harm),
    ("model", |subject| model::a_pass_multiplies_by_its_layer(subject.gpu.as_ref())),
];

/// Runs all cases on `cpu`, `cuda:N` or `opencl:N`, or only the one that is named.
pub fn run(name: &str, only: Option<&str>) -> Outcome {
    let find = || {
        Inventory::discover(DriverScope::All).gpus.into_iter().find(|gpu| gpu.to_string() == name)
    };
    let gpu =
        (name != "cpu").then(|| find().ok_or(format!("there is no device {name}"))).transpose()?;
    let mut subject = Subject { device: open(gpu.as_ref())?, gpu, progress: Progress::default() };
    let cases: Vec<_> =
        CASES.iter().filter(|case| only.is_none_or(|only| only == case.0)).collect();
    for (case, check) in &cases {
        check(&mut subject).map_err(|cause| {
            let kind = cause.downcast_ref::<Error>().map(|error| format!(" ({:?})", error.kind()));
            format!("{name} fails '{case}': {cause}{}", kind.unwrap_or_default())
        })?;
        println!("{name} passes '{case}'");
    }
    Ok(cases.first().map(drop).ok_or("there is no such case")?)
}

fn any_shape_and_any_chunks_add_up(subject: &mut Subject) -> Outcome {
    for style in [Style::Covering, Style::Fixed, Style::Scatter] {
        for (items, outputs, block_items, granule_outputs) in
            [(1, 1, 1, 1), (997, 3, 16, 1), (5, 1301, 2, 50), (61, 65, 1, 7)]
        {
            for partition in [Partition::Both, Partition::Input, Partition::Output] {
                let shape = Shape { block_items, granule_outputs, ..Shape::new(items, outputs) };
                subject.check_round(
                    &Probe { style, ..Probe::new(items, 1) },
                    layout(shape, partition),
                    3,
                )?;
            }
        }
    }
    Ok(())
}

fn a_partial_starts_from_its_base_and_is_handed_over_once(subject: &mut Subject) -> Outcome {
    let (probe, shape) = (Probe::new(90, 1), Shape::new(90, 70));
    for partition in [Partition::Both, Partition::Input] {
        subject.begin(&probe, layout(shape, partition))?;
        let first =
            subject.partial(&probe, &shape, None, [Chunk { items: 0..40, outputs: 0..70 }])?;
        let second = subject.partial(
            &probe,
            &shape,
            Some(&first),
            [Chunk { items: 40..90, outputs: 0..70 }],
        )?;
        compare(&shape, &first, &expected(&probe, &shape, 0..40))?;
        compare(&shape, &second, &expected(&probe, &shape, 0..90))?;
    }
    Ok(())
}

fn discarded_and_cancelled_work_leaves_no_trace(subject: &mut Subject) -> Outcome {
    let (probe, shape) = (Probe::new(90, 1), Shape::new(90, 70));
    for (partition, is_cancelled) in
        [(Partition::Both, false), (Partition::Input, false), (Partition::Both, true)]
    {
        subject.begin(&probe, layout(shape, partition))?;
        let progress = Progress::default();
        progress.is_cancelled.store(is_cancelled, Relaxed);
        let chunk = Chunk { items: 0..50, outputs: 0..70 };
        subject.device.add(&probe, &chunk, &mut Partial::new(&mut [0.0; 70], None), &progress)?;
        if is_cancelled && progress.pairs_done.load(Relaxed) > 0 {
            return Err("a cancelled order was computed".into());
        }
        subject.device.discard();
        let found =
            subject.partial(&probe, &shape, None, [Chunk { items: 50..90, outputs: 0..70 }])?;
        compare(&shape, &found, &expected(&probe, &shape, 50..90))?;
    }
    Ok(())
}

fn a_chunk_that_ends_early_keeps_its_first_units(subject: &mut Subject) -> Outcome {
    let shape = Shape { granule_outputs: 3, ..Shape::new(90, 70) };
    let progress = Progress::default();
    progress.may_end_early.store(true, Relaxed);
    progress.is_ending.store(true, Relaxed);
    for (partition, preamble) in
        [(Partition::Both, "//"), (Partition::Input, "///"), (Partition::Output, "")]
    {
        // A GPU begins a new source without copies with a launch of one block.
        let probe = Probe { style: Style::Fixed, preamble, ..Probe::new(90, 1) };
        let (layout, mut sums) = (layout(shape, partition), [-1e99; 70]);
        subject.begin(&probe, layout)?;
        let (mut partial, mut next, mut chunks) = (Partial::new(&mut sums, None), 0, 0);
        while next < layout.units() {
            let rest = layout.span(next..layout.units());
            let added =
                layout.units_in(&subject.device.add(&probe, &rest, &mut partial, &progress)?);
            if added.start != next || added.is_empty() {
                return Err(format!("{partition:?}: units {added:?} were added of {rest:?}").into());
            }
            (next, chunks) = (added.end, chunks + 1);
        }
        // A GPU takes all the outputs of a chunk at once.
        if chunks == 1 && (subject.gpu.is_none() || partition != Partition::Output) {
            return Err(format!("{partition:?}: the chunk did not end early").into());
        }
        subject.device.hand_over(&mut partial)?;
        compare(&shape, &sums, &expected(&probe, &shape, 0..90))?;
    }
    Ok(())
}

fn items_and_parameters_may_need_many_transfers(subject: &mut Subject) -> Outcome {
    let mut params = vec![3; 5_000_000];
    (params[0], params[4_999_999]) = (5_000_000, 11);
    let probe = Probe { params, ..Probe::new(100, 100_000) };
    subject.check_round(&probe, layout(Shape::new(100, 5), Partition::Both), 1)?;
    // One block is larger than a transfer.
    subject.check_round(
        &probe,
        layout(Shape { block_items: 30, ..Shape::new(100, 5) }, Partition::Both),
        1,
    )
}

fn a_large_output_comes_back_whole(subject: &mut Subject) -> Outcome {
    subject.check_round(&Probe::new(1, 1), layout(Shape::new(1, 2_200_000), Partition::Both), 1)
}

fn an_output_may_exceed_the_memory(subject: &mut Subject) -> Outcome {
    let gpu = subject.gpu.clone().map(|gpu| Gpu { buffer_bytes: 16_000, ..gpu });
    let mut small = Subject { device: open(gpu.as_ref())?, gpu, progress: Progress::default() };
    let shape = Shape { granule_outputs: 30, ..Shape::new(9, 3333) };
    [Partition::Both, Partition::Output]
        .into_iter()
        .try_for_each(|p| small.check_round(&Probe::new(9, 1), layout(shape, p), 2))
}

fn a_lack_of_memory_is_named_and_does_no_harm(subject: &mut Subject) -> Outcome {
    // One granule cannot be divided, and this one has 8 TiB of sums.
    let huge = Shape { granule_outputs: 1 << 40, ..Shape::new(9, 1 << 40) };
    let probe = Probe::new(9, 1);
    match subject.device.begin(&probe, layout(huge, Partition::Both)) {
        Err(error) if error.kind() == ErrorKind::OutOfMemory => {}
        Ok(()) if subject.gpu.is_none() => {}
        other => return Err(format!("an output of 8 TiB gave {other:?}").into()),
    }
    subject.check_round(&probe, layout(Shape::new(9, 9), Partition::Both), 1)
}

fn every_fold_is_exact(subject: &mut Subject) -> Outcome {
    let folds = [
        (Reduction::Sum, Number::Signed),
        (Reduction::Min, Number::Float),
        (Reduction::Max, Number::Float),
        (Reduction::Min, Number::Signed),
        (Reduction::Max, Number::Unsigned),
    ];
    for ((reduction, number), style) in
        folds.into_iter().flat_map(|fold| [(fold, Style::Covering), (fold, Style::Scatter)])
    {
        let shape = Shape { fold: Fold { reduction, number }, ..Shape::new(300, 9) };
        subject.check_round(
            &Probe { style, number, ..Probe::new(300, 1) },
            layout(shape, Partition::Input),
            3,
        )?;
    }
    Ok(())
}

fn terms_are_rounded_alike_and_nan_is_flagged(subject: &mut Subject) -> Outcome {
    // Below this bound the quantum is 1, so each term is rounded to a whole number, ties to even.
    let shape = Shape { bound: Some(2_f64.powi(50)), ..Shape::new(200, 9) };
    let layout = Layout { reproducible: true, ..layout(shape, Partition::Both) };
    for style in [Style::Covering, Style::Fixed, Style::Scatter] {
        let mut probe = Probe { style, ..Probe::new(200, 1) };
        let sum = |j| {
            (0..200)
                .map(|i| f64::from_bits(probe.term(i, j)).round_ties_even())
                .sum::<f64>()
                .to_bits()
        };
        compare(&shape, &subject.round(&probe, layout, 3)?, &(0..9).map(sum).collect::<Vec<_>>())?;
        probe.items[77] = POISON;
        if !subject.round(&probe, layout, 3)?.iter().all(|sum| sum.is_nan()) {
            return Err(format!("NaN was lost under {style:?}").into());
        }
    }
    Ok(())
}

/// A scatter has a copy for each few threads, so even a small device has too many sums for the host.
fn many_copies_are_joined(subject: &mut Subject) -> Outcome {
    let probe = Probe { style: Style::Scatter, ..Probe::new(1000, 1) };
    for (reduction, number) in [(Reduction::Sum, Number::Float), (Reduction::Min, Number::Signed)] {
        let shape = Shape { fold: Fold { reduction, number }, ..Shape::new(1000, 700) };
        let probe = Probe { number, ..probe.clone() };
        subject.check_round(&probe, layout(shape, Partition::Input), 1)?;
    }
    let shape = Shape { bound: Some(2_f64.powi(40)), ..Shape::new(1000, 700) };
    let layout = Layout { reproducible: true, ..layout(shape, Partition::Both) };
    subject.check_round(&probe, layout, 1)?;
    // Two invalid sums must not cancel.
    let mut poisoned = probe;
    (poisoned.items[300], poisoned.items[600]) = (POISON, POISON);
    let is_flagged = subject.round(&poisoned, layout, 1)?.iter().all(|sum| sum.is_nan());
    Ok(is_flagged.then_some(()).ok_or("NaN was lost among the copies")?)
}

fn each_item_gets_its_own_outputs(subject: &mut Subject) -> Outcome {
    let shape = Shape { item_outputs: 3, granule_outputs: 4, ..Shape::new(2000, 4) };
    subject.check_round(&Probe::new(2000, 1), layout(shape, Partition::Input), 3)
}

fn one_kernel_follows_another(subject: &mut Subject) -> Outcome {
    for (round, style) in
        [Style::Covering, Style::Covering, Style::Fixed, Style::Covering].into_iter().enumerate()
    {
        let (items, outputs) = (50 + round, 90 - 20 * round);
        let probe = Probe { style, params: vec![2, round as i32], ..Probe::new(items, 1) };
        subject.check_round(&probe, layout(Shape::new(items, outputs), Partition::Both), 2)?;
    }
    Ok(())
}

/// Four turns of three sources that compile and two that do not. The drivers' logs show whether any
/// turn after the first compiles or allocates.
fn a_few_kernels_take_turns(subject: &mut Subject) -> Outcome {
    let layout = layout(Shape::new(9, 9), Partition::Both);
    for turn in 0..4 {
        for style in [Style::Covering, Style::Covering, Style::Fixed, Style::Scatter] {
            subject.check_round(
                &Probe { style, params: vec![2, turn], ..Probe::new(9, 1) },
                layout,
                1,
            )?;
        }
        for preamble in ["no_such_type x;", "no_such_type y;"] {
            let begun = subject.device.begin(&Probe { preamble, ..Probe::new(9, 1) }, layout);
            if begun.is_ok() && subject.gpu.is_some() {
                return Err(format!("a bad source was accepted in turn {turn}").into());
            }
        }
    }
    Ok(())
}

fn a_bad_source_is_refused_and_does_no_harm(subject: &mut Subject) -> Outcome {
    let (probe, layout) = (Probe::new(9, 1), layout(Shape::new(9, 9), Partition::Both));
    match subject.device.begin(&Probe { preamble: "no_such_type x;", ..probe.clone() }, layout) {
        Err(error)
            if error.kind() == ErrorKind::Unsupported
                && error.to_string().contains("no_such_type") => {}
        Ok(()) if subject.gpu.is_none() => {}
        other => return Err(format!("a bad source gave {other:?}").into()),
    }
    subject.check_round(&probe, layout, 1)
}
