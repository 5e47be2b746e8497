//! Follows a model through its layers, and says which to copy where.

use super::{Needs, Plan};

/// The order in which layers are used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the first to the last.
    Forward,
    /// From the last to the first.
    Backward,
}

/// Where a layer's weights lie on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// In the buffer of this layer.
    Own(usize),
    /// In this slot of the window.
    Slot(usize),
}

/// A copy to begin. Whatever was in its place is dropped: weights do not change on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fetch {
    /// The layer.
    pub layer: usize,
    /// Where it goes.
    pub place: Place,
}

/// Which layers are on a device, or on their way there.
#[derive(Clone, Debug)]
pub struct Window {
    plan: Plan,
    is_small: Vec<bool>,
    places: Vec<Option<Place>>,
    /// The slots, the least recently wanted first.
    queue: Vec<usize>,
    in_use: Option<usize>,
}

impl Window {
    /// For a device that holds no layer yet.
    pub fn new(needs: &Needs<'_>, plan: Plan) -> Self {
        let layers = plan.is_resident.len();
        Self {
            is_small: (0..layers).map(|layer| needs.is_small(layer)).collect(),
            places: vec![None; layers],
            queue: (0..plan.slots).collect(),
            in_use: None,
            plan,
        }
    }

    /// The plan that it follows.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The weights have changed in the slow tier.
    pub fn forget(&mut self) {
        self.places.fill(None);
    }

    /// Begins the use of `layer`. Returns its place, and the copies to begin, in order.
    pub fn enter(&mut self, layer: usize, direction: Direction) -> (Place, Vec<Fetch>) {
        let mut following: Vec<usize> = match direction {
            Direction::Forward => (layer + 1..self.places.len()).collect(),
            Direction::Backward => (0..layer).rev().collect(),
        };
        let mut depth_left = self.plan.depth;
        following.retain(|next| {
            let is_settled = self.plan.is_resident[*next] && self.places[*next].is_some();
            let is_near = depth_left > 0;
            depth_left -= usize::from(is_near && !is_settled && !self.is_small[*next]);
            is_near
        });
        let wanted: Vec<usize> = [layer].into_iter().chain(following).collect();
        // Those that are here are marked first, so that none makes room for another.
        wanted.iter().for_each(|layer| self.touch(*layer));
        self.in_use = None;
        let fetches = wanted.iter().filter_map(|layer| self.prefetch(*layer)).collect();
        self.in_use = Some(layer);
        (self.places[layer].expect("the window has a slot for each that is wanted"), fetches)
    }

    /// Ends the use of the layer that was entered.
    pub fn leave(&mut self) {
        self.in_use = None;
    }

    /// The copy that brings `layer`, unless it is here or the only slot is in use.
    pub fn prefetch(&mut self, layer: usize) -> Option<Fetch> {
        if self.places[layer].is_some() {
            return None;
        }
        let place = if self.plan.is_resident[layer] {
            Place::Own(layer)
        } else {
            let taken = self.in_use.and_then(|layer| self.places[layer]);
            self.queue.iter().map(|slot| Place::Slot(*slot)).find(|place| Some(*place) != taken)?
        };
        self.places.iter_mut().for_each(|other| _ = other.take_if(|other| *other == place));
        self.places[layer] = Some(place);
        self.touch(layer);
        Some(Fetch { layer, place })
    }

    /// Makes the slot of `layer` the next to be used again, unless the layer is resident or in use.
    pub fn offload(&mut self, layer: usize) {
        if let Some(Place::Slot(slot)) = self.places[layer].filter(|_| self.in_use != Some(layer)) {
            self.places[layer] = None;
            self.queue.sort_by_key(|other| *other != slot);
        }
    }

    fn touch(&mut self, layer: usize) {
        if let Some(Place::Slot(slot)) = self.places[layer] {
            self.queue.sort_by_key(|other| *other == slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::super::Limits;
    use super::*;

    fn window(layer_bytes: &[usize], budget_bytes: Option<usize>, depth: usize) -> Option<Window> {
        let needs = Needs { layer_bytes, working_bytes: 0, saved_bytes: 0 };
        let limits = Limits { is_forced: true, budget_bytes, device_bytes: 99_999 };
        Some(Window::new(&needs, needs.plan(limits, depth).ok()?))
    }

    #[test]
    fn the_next_layer_comes_during_this_one_and_the_turn_needs_no_copy() {
        let mut window = window(&[100, 100, 1, 100, 100], None, 1).unwrap();
        let mut fetched = |layer, direction| {
            window.enter(layer, direction).1.iter().map(|fetch| fetch.layer).collect::<Vec<_>>()
        };
        let there = [0, 1, 2, 3, 4].map(|layer| fetched(layer, Direction::Forward));
        assert_eq!(there, [vec![0, 1], vec![2, 3], vec![], vec![4], vec![]]);
        let back = [4, 3, 2, 1, 0].map(|layer| fetched(layer, Direction::Backward));
        assert_eq!(back, [vec![], vec![1], vec![], vec![0], vec![]]);
    }

    proptest! {
        #[test]
        fn a_layer_in_use_is_always_in_its_place(
            layer_bytes in prop::collection::vec(prop_oneof![Just(1_usize), 50..100_usize], 8),
            budget in prop::option::of(100..800_usize),
            depth in 0..4_usize,
            steps in prop::collection::vec((0..8_usize, any::<bool>(), 0..8_usize, 0..8_usize), 40),
        ) {
            let Some(mut window) = window(&layer_bytes, budget, depth) else { return Ok(()) };
            let mut device = HashMap::new();
            for (layer, is_forward, prefetched, offloaded) in steps {
                let direction = if is_forward { Direction::Forward } else { Direction::Backward };
                let (place, mut fetches) = window.enter(layer, direction);
                window.offload(offloaded);
                fetches.extend(window.prefetch(prefetched));
                device.extend(fetches.iter().map(|fetch| (fetch.place, fetch.layer)));
                prop_assert_eq!(device.get(&place), Some(&layer));
                window.leave();
            }
        }
    }
}
