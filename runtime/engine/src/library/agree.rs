//! Makes sure that all ranks mean the same sum, and gives each of them all its items.

use std::any::type_name;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use bytemuck::Pod;
use hetrun_core::{Error, Join, cannot};
use memmap2::MmapMut;

use super::memory;
use super::sum::{GpuSource, Input, Place, Settings};
use crate::cluster::placement::Cluster;
use crate::job::description::OUTPUTS_MAX;
use crate::protocol::Comm;

/// One rank's view of a sum.
pub(super) struct Offer<'a> {
    settings: &'a Settings<'a>,
    place: Place,
    items: usize,
    item_bytes: usize,
    output_type: &'static str,
}

/// The sum that the ranks have agreed on.
pub(super) struct Terms {
    pub(super) items: usize,
    pub(super) item_bytes: usize,
    /// The items that this rank has passed.
    pub(super) own: Range<usize>,
    /// Whether every rank has passed all.
    pub(super) is_everywhere: bool,
    /// The items that each rank has to send, if any are sent.
    counts: Option<Vec<usize>>,
    /// The same for sums that take the same time for an item.
    pub(super) key: u64,
}

impl<'a> Offer<'a> {
    pub(super) fn of<I: Pod, T>(
        input: &Input<'_, I>,
        settings: &'a Settings<'a>,
        is_reproducible: bool,
    ) -> Result<Self, Error> {
        let (values, width) = (input.values.len(), input.width);
        let complaint: String = if width == 0 || size_of::<I>() == 0 {
            "an item must have a size".into()
        } else if values % width != 0 {
            format!("{values} values are not a whole number of items of {width}")
        } else if settings.outputs == 0 && settings.item_outputs == 0 {
            "the sum has no outputs".into()
        } else if [settings.outputs, settings.item_outputs, input.indices.unwrap_or(0)]
            .iter()
            .any(|count| *count > OUTPUTS_MAX)
        {
            format!("the sum has more than the limit of {OUTPUTS_MAX} items or outputs")
        } else if settings.item_outputs > 0 && matches!(settings.gpu, Some(GpuSource::Term(_))) {
            "item outputs need GPU source that defines scatter, not term".into()
        } else if settings
            .bound
            .is_some_and(|bound| !hetrun_core::FixedPoint::BOUNDS.contains(&bound))
        {
            "the bound must lie between 1e-20 and 1e30".into()
        } else if is_reproducible && settings.bound.is_none() && !settings.fold.is_exact() {
            "the option reproducible needs the sum's bound".into()
        } else {
            let (items, item_bytes) = input
                .indices
                .map_or((values / width, width.saturating_mul(size_of::<I>())), |count| (count, 0));
            return Ok(Self {
                settings,
                place: input.place,
                items,
                item_bytes,
                output_type: type_name::<T>(),
            });
        };
        Err(Error::input(complaint))
    }

    /// All that the ranks must have in common, but for the number of items.
    fn common(&self) -> impl Hash + std::fmt::Debug {
        let Settings {
            outputs, fold, item_outputs, is_tiled, is_for_root, bound, state, gpu, ..
        } = self.settings;
        let has_gpu = gpu.map(|source| matches!(source, GpuSource::Scatter(_)));
        (
            (
                ("outputs", *outputs),
                ("type", self.output_type),
                ("reduction", fold.reduction),
                ("item outputs", *item_outputs),
            ),
            (("input", self.place), ("item bytes", self.item_bytes), ("state bytes", state.len())),
            (
                ("tiled", *is_tiled),
                ("to root", *is_for_root),
                ("bound", bound.map(f64::to_bits)),
                ("GPU scatter", has_gpu),
            ),
        )
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Takes one small reduction unless something is wrong, and for spread items one more. If any rank
/// `is_late`, all stop.
pub(super) fn on_sum(
    comm: &mut Comm,
    offer: Result<Offer<'_>, Error>,
    is_late: bool,
) -> Result<Terms, Error> {
    let is_root = comm.is_master();
    // The greatest of a value and of its complement show whether all ranks have the same.
    let words = offer.as_ref().map_or([u64::MAX, u64::MAX, 0, 0], |offer| {
        let common =
            hash((offer.common(), (offer.place == Place::Everywhere).then_some(offer.items)));
        let key = hash((offer.common(), offer.settings.name, offer.settings.kind));
        [
            common,
            !common,
            if is_root { offer.items as u64 } else { 0 },
            if is_root { key } else { 0 },
        ]
    });
    let joined = comm.all_reduce(
        words.into_iter().chain([is_late.into()]).map(f64::from_bits).collect(),
        Join::MaxBits,
    )?;
    let [common, complement, root_items, key, is_late] =
        [0, 1, 2, 3, 4].map(|index| joined[index].to_bits());
    if common != !complement {
        let offer = comm.agree(offer)?;
        let items =
            (offer.place == Place::Everywhere).then(|| format!(" and {} items", offer.items));
        let own = format!("{:?}", offer.common()).replace("\",", ":").replace(['(', ')', '"'], "")
            + &items.unwrap_or_default();
        let all = comm.exchange(&own)?;
        let rank = all.iter().position(|other| *other != all[0]).unwrap_or(0);
        return Err(Error::input(format!(
            "the ranks describe different sums: rank 0 has {}, but rank {rank} has {}",
            all[0], all[rank]
        )));
    }
    if is_late != 0 {
        return Err(super::stopped("the walltime"));
    }
    let (Offer { place, items, item_bytes, .. }, rank) = (offer?, comm.rank());
    let mut counts = vec![0; if place == Place::Everywhere { 0 } else { comm.size() }];
    match place {
        Place::Everywhere => {
            return Ok(Terms {
                items,
                item_bytes,
                own: 0..items,
                is_everywhere: true,
                counts: None,
                key,
            });
        }
        Place::Root => counts[0] = root_items as usize,
        Place::Spread => {
            counts[rank] = items;
            let joined = comm.all_reduce(
                counts.iter().map(|count| f64::from_bits(*count as u64)).collect(),
                Join::MaxBits,
            )?;
            counts = joined.iter().map(|count| count.to_bits() as usize).collect();
        }
    }
    let first: usize = counts[..rank].iter().sum();
    let own = if counts[rank] > 0 { first..first + counts[rank] } else { 0..0 };
    Ok(Terms {
        items: counts.iter().sum(),
        item_bytes,
        own,
        is_everywhere: false,
        counts: (comm.size() > 1).then_some(counts),
        key,
    })
}

/// The items of all ranks, unless this rank's `own` are all. They are aligned for any type.
pub(super) fn share_items(
    comm: &mut Comm,
    cluster: &Cluster,
    terms: &Terms,
    own: &[u8],
) -> Result<Option<MmapMut>, Error> {
    let Some(counts) = &terms.counts else {
        return Ok(None);
    };
    let bytes = terms.items.saturating_mul(terms.item_bytes);
    let on_node = |index: usize| bytes as f64 * cluster.hosts[index].ranks.len() as f64;
    memory::check_nodes(cluster, "the items", on_node)?;
    // A rank that holds all of them needs no copy.
    let is_whole = terms.own.len() == terms.items;
    let copy_bytes = if is_whole { 0 } else { bytes };
    let map = || (!is_whole).then(|| MmapMut::map_anon(bytes)).transpose();
    let room =
        memory::check_room("the items", copy_bytes.saturating_add(memory::message_bytes(bytes)));
    let mut copy =
        comm.agree(room.and_then(|()| map().map_err(cannot("hold the items in memory"))))?;
    let lengths: Vec<usize> = counts.iter().map(|count| count * terms.item_bytes).collect();
    comm.all_gather(&own[..lengths[comm.rank()]], &lengths, copy.as_deref_mut())?;
    Ok(copy)
}
