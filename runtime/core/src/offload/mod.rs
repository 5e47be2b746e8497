//! The policy of layer offload: what stays on a device, what is fetched, and what makes room for it.

mod window;

pub use self::window::{Direction, Fetch, Place, Window};

/// Offload switches itself on when a model would take more than this part of a device's memory.
pub const AUTOMATIC_PART: f64 = 0.8;
/// `auto` looks no further ahead: one stream makes all copies, so depth only evens out their pace.
pub const AUTO_DEPTH_MAX: usize = 4;
/// A layer is small if this many of it are less than the largest.
const SMALL_PARTS: usize = 16;

/// The memory that a model asks of a device.
#[derive(Clone, Copy, Debug)]
pub struct Needs<'a> {
    /// The weights of each layer.
    pub layer_bytes: &'a [usize],
    /// What it computes in, which cannot be offloaded.
    pub working_bytes: usize,
    /// The activations that it keeps for the backward pass.
    pub saved_bytes: usize,
}

/// What the user and the device allow.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Whether the user asked for offload.
    pub is_forced: bool,
    /// The memory that the user grants.
    pub budget_bytes: Option<usize>,
    /// The memory that the device has free.
    pub device_bytes: usize,
}

/// What stays on the device.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// Whether offload is on, even if all then fits the budget.
    pub is_on: bool,
    /// How many layers are fetched ahead.
    pub depth: usize,
    /// Whether each layer has a buffer of its own. The others share the slots of the window.
    pub is_resident: Vec<bool>,
    /// The slots of the window.
    pub slots: usize,
    /// The size of each.
    pub slot_bytes: usize,
    /// Whether saved activations stay.
    pub keeps_saved: bool,
}

impl Needs<'_> {
    fn is_small(&self, layer: usize) -> bool {
        self.layer_bytes.iter().any(|other| self.layer_bytes[layer] * SMALL_PARTS < *other)
    }

    /// The plan that keeps just these layers.
    fn keeping(&self, mut is_resident: Vec<bool>, depth: usize) -> Plan {
        // A window that all the others fit in saves nothing.
        if is_resident.iter().filter(|stays| !**stays).count() <= depth + 1 {
            is_resident.fill(true);
        }
        let streamed = self.layer_bytes.iter().zip(&is_resident).filter(|(_, stays)| !**stays);
        let largest = streamed.map(|(bytes, _)| *bytes).max();
        let (slots, slot_bytes) = largest.map_or((0, 0), |bytes| (depth + 1, bytes));
        Plan { is_on: true, depth, is_resident, slots, slot_bytes, keeps_saved: false }
    }

    /// The memory that weights take under `plan`.
    pub fn resident_bytes(&self, plan: &Plan) -> usize {
        let own = self.layer_bytes.iter().zip(&plan.is_resident).filter(|(_, stays)| **stays);
        own.map(|(bytes, _)| bytes).sum::<usize>() + plan.slots * plan.slot_bytes
    }

    /// All the memory that `plan` takes.
    pub fn bytes(&self, plan: &Plan) -> usize {
        let saved_bytes = if plan.keeps_saved { self.saved_bytes } else { 0 };
        self.resident_bytes(plan) + self.working_bytes + saved_bytes
    }

    /// The plan that takes the least memory.
    pub fn least(&self, depth: usize) -> Plan {
        self.keeping((0..self.layer_bytes.len()).map(|layer| self.is_small(layer)).collect(), depth)
    }

    /// Fails with the least memory that would do.
    pub fn plan(&self, limits: Limits, depth: usize) -> Result<Plan, usize> {
        let layers = self.layer_bytes.len();
        let capacity = limits.budget_bytes.unwrap_or(usize::MAX).min(limits.device_bytes);
        let comfortable = |bytes: usize| (AUTOMATIC_PART * bytes as f64) as usize;
        let whole = Plan { keeps_saved: true, ..self.keeping(vec![true; layers], depth) };
        if !limits.is_forced && self.bytes(&whole) <= comfortable(capacity) {
            return Ok(Plan { is_on: false, ..whole });
        }
        let mut plan = self.least(depth);
        if self.bytes(&plan) > capacity {
            return Err(self.bytes(&plan));
        }
        let budget = match limits.budget_bytes {
            None if limits.is_forced => return Ok(plan),
            given => given.unwrap_or(usize::MAX).min(comfortable(limits.device_bytes)),
        };
        // The golden ratio spreads the residents, so that each gives the copies time to catch up.
        let mut order: Vec<usize> = (0..layers).collect();
        order.sort_by_key(|layer| (*layer as u32).wrapping_mul(0x9e37_79b9));
        for layer in order {
            let mut is_resident = plan.is_resident.clone();
            is_resident[layer] = true;
            let larger = self.keeping(is_resident, depth);
            if self.bytes(&larger) <= budget {
                plan = larger;
            }
        }
        plan.keeps_saved = self.bytes(&plan) + self.saved_bytes <= budget;
        Ok(plan)
    }
}

/// The depth at which a layer that takes `copy_s` arrives in time, if each takes `compute_s`.
pub fn depth_for(copy_s: f64, compute_s: f64) -> usize {
    ((copy_s / compute_s).ceil() as usize).clamp(1, AUTO_DEPTH_MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const TWELVE: Needs<'_> = Needs {
        layer_bytes: &[100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 100, 2],
        working_bytes: 30,
        saved_bytes: 48,
    };
    const ROOMY: Limits = Limits { is_forced: false, budget_bytes: None, device_bytes: 1600 };

    #[test]
    fn twelve_layers_take_the_space_of_two() {
        let plan = TWELVE.plan(Limits { is_forced: true, ..ROOMY }, 1).unwrap();
        assert_eq!((TWELVE.resident_bytes(&plan), plan.keeps_saved), (202, false));
        assert_eq!(TWELVE.plan(Limits { budget_bytes: Some(231), ..ROOMY }, 1), Err(232));
        assert!(TWELVE.plan(Limits { budget_bytes: Some(232), ..ROOMY }, 1).is_ok());
    }

    #[test]
    fn offload_switches_itself_on_above_four_fifths() {
        assert!(!TWELVE.plan(ROOMY, 1).unwrap().is_on);
        let plan = TWELVE.plan(Limits { device_bytes: 1599, ..ROOMY }, 1).unwrap();
        assert_eq!((plan.is_on, TWELVE.bytes(&plan)), (true, 1232));
    }

    #[test]
    fn slow_copies_are_begun_earlier() {
        let depths = [0.0, 0.9, 2.5, 99.0].map(|copy_s| depth_for(copy_s, 1.0));
        assert_eq!((depths, depth_for(0.0, 0.0)), ([1, 1, 3, AUTO_DEPTH_MAX], 1));
    }

    proptest! {
        #[test]
        fn a_plan_keeps_its_budget_and_leaves_no_room_for_another_layer(
            layer_bytes in prop::collection::vec(1..100_usize, 1..20),
            budget in 0..2000_usize,
            depth in 0..4_usize,
        ) {
            let needs = Needs { layer_bytes: &layer_bytes, ..TWELVE };
            let limits = Limits { is_forced: true, budget_bytes: Some(budget), device_bytes: 9999 };
            match needs.plan(limits, depth) {
                Ok(plan) => {
                    prop_assert!(needs.bytes(&plan) <= budget);
                    prop_assert!(plan.slots == 0 || needs.bytes(&plan) + 100 > budget);
                }
                Err(least) => {
                    let enough = Limits { budget_bytes: Some(least), ..limits };
                    prop_assert!(least > budget && needs.plan(enough, depth).is_ok());
                }
            }
        }
    }
}
