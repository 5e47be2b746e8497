//! Items that stay on a device, and chunks that follow each other without a pause.

use hetrun_core::{Chunk, Partition, Shape};
use hetrun_device::{Contents, GpuAllowance, Identity, Partial, Progress, open_gpu};

use super::probe::Probe;
use super::subject::{Subject, compare, expected, layout};
use crate::outcome::Outcome;

fn probe(items: usize, item_words: usize, id: u64, contents: Contents) -> Probe {
    Probe { identity: Some(Identity { id, contents }), ..Probe::new(items, item_words) }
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
    let Some(gpu) = subject.gpu.clone() else { return Ok(()) };
    let device = open_gpu(&gpu, GpuAllowance { packing_threads: 1, memory_bytes: Some(50_000) })?;
    let mut small = Subject { device, gpu: Some(gpu), progress: Progress::default() };
    for (id, items, outputs) in [(1, 1000, 3), (2, 20, 4000), (1, 1000, 3)] {
        let probe = probe(items, 25, id, Contents::Fixed);
        for (block_items, partition) in [(7, Partition::Both), (5, Partition::Output)] {
            let shape = Shape { block_items, ..Shape::new(items, outputs) };
            small.check_round(&probe, layout(shape, partition), 3)?;
        }
    }
    Ok(())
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
