//! Items that stay on a device, and chunks that follow each other without a pause.

use hetrun_core::{Chunk, Partition, Shape};
use hetrun_device::{Contents, GpuAllowance, Identity, Partial, Progress, open_gpu};

use super::probe::Probe;
use super::subject::{Subject, compare, expected, layout};
use crate::outcome::Outcome;

fn probe(items: usize, item_words: usize, id: u64, contents: Contents) -> Probe {
    Probe { identity: Some(Identity { id, contents }), ..Probe::new(items, item_words) }
}

/// The same GPU with a budget of so many `bytes`.
fn with_memory(subject: &Subject, bytes: usize) -> Outcome<Option<Subject>> {
    let Some(gpu) = subject.gpu.clone() else { return Ok(None) };
    let device = open_gpu(&gpu, GpuAllowance { packing_threads: 1, memory_bytes: Some(bytes) })?;
    Ok(Some(Subject { device, gpu: Some(gpu), progress: Progress::default() }))
}

/// Items of 12 bytes in chunks of odd sizes start at every alignment. More tables than a GPU keeps
/// take turns, and under one identity the items change in value, in number and in size.
pub(super) fn items_that_have_changed_are_never_reused(subject: &mut Subject) -> Outcome {
    for step in 0..26 {
        let (items, item_words) = [(1501, 3), (1501, 3), (1501, 3), (1000, 3), (1000, 4)][step % 5];
        let contents = if step < 10 { Contents::Unknown } else { Contents::Version(step as u64) };
        let mut probe = probe(items, item_words, step.saturating_sub(15) as u64 % 9, contents);
        probe.items[(step * 613 % items + 1) * item_words - 1] = step as i32;
        probe.params[1] = step as i32 / 2;
        for chunks in [7, 3] {
            subject.check_round(&probe, layout(Shape::new(items, 3), Partition::Both), chunks)?;
        }
    }
    // Several threads pack these, in several transfers.
    let mut probe = probe(90, 60_000, 1, Contents::Unknown);
    for change in 0..2 {
        probe.items[60_000 * 77 - 1] += change;
        subject.check_round(&probe, layout(Shape::new(90, 3), Partition::Both), 1)?;
    }
    Ok(())
}

/// The second sum needs the room of the first for its outputs.
pub(super) fn items_that_do_not_fit_are_streamed(subject: &mut Subject) -> Outcome {
    let Some(mut small) = with_memory(subject, 50_000)? else { return Ok(()) };
    for (id, items, outputs) in [(1, 1000, 3), (2, 20, 4000), (1, 1000, 3)] {
        let probe = probe(items, 25, id, Contents::Fixed);
        for (block_items, partition) in [(7, Partition::Both), (5, Partition::Output)] {
            let shape = Shape { block_items, ..Shape::new(items, outputs) };
            small.check_round(&probe, layout(shape, partition), 3)?;
        }
    }
    Ok(())
}

/// The device has room for two thirds of the items. It gets one half for two rounds, and the other for eight.
pub(super) fn items_make_way_for_a_new_share(subject: &mut Subject) -> Outcome {
    let Some(mut small) = with_memory(subject, 80_000)? else { return Ok(()) };
    let (probe, shape) = (probe(1000, 25, 1, Contents::Fixed), Shape::new(1000, 3));
    (0..10).try_for_each(|round| {
        let items = if round < 2 { 0..500 } else { 500..1000 };
        small.begin(&probe, layout(shape, Partition::Both))?;
        let chunk = Chunk { items: items.clone(), outputs: 0..3 };
        compare(
            &shape,
            &small.partial(&probe, &shape, None, [chunk])?,
            &expected(&probe, &shape, items),
        )
    })
}

pub(super) fn a_chunk_may_begin_while_the_last_is_under_way(subject: &mut Subject) -> Outcome {
    let shape = Shape { item_outputs: 2, granule_outputs: 4, ..Shape::new(600, 4) };
    let (probe, mut values) = (Probe::new(600, 1), vec![-1e99; shape.values()]);
    subject.begin(&probe, layout(shape, Partition::Input))?;
    let Subject { device, progress, gpu } = subject;
    let (sums, item_outputs) = values.split_at_mut(shape.outputs);
    // This chunk is given up while it is under way.
    let (mut lost_sums, chunk) = ([0.0; 4], |items| Chunk { items, outputs: 0..4 });
    let mut lost = Partial::new(&mut lost_sums, None).with_item_outputs(item_outputs);
    device.add_ahead(&probe, &chunk(300..600), &mut lost, progress)?;
    device.discard();
    let mut partial = Partial::new(sums, None).with_item_outputs(item_outputs);
    for items in [0..1, 1..250, 250..600] {
        device.add_ahead(&probe, &chunk(items.clone()), &mut partial, progress)?;
        let under_way = device.items_under_way();
        if gpu.is_some() && under_way.as_ref().is_none_or(|it| it.end != items.end) {
            return Err(format!("{under_way:?} are under way after {items:?}").into());
        }
    }
    device.finish_and_hand_over(&probe, &mut partial, progress)?;
    compare(&shape, &values, &expected(&probe, &shape, 0..600))
}
