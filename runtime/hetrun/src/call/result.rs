//! Gives a result that the master holds to the ranks that need it.

use hetrun_core::{Error, cut};
use hetrun_engine::os::halt::into_error;
use hetrun_engine::protocol::Comm;

use super::context::{Call, Deliver};
use super::settings::Place;

/// The values in one broadcast of the result.
const SEGMENT_VALUES: usize = 1 << 19;

/// Only rank 0 has the result as it is `stored`.
pub(super) fn share_result(
    comm: &mut Comm,
    call: &Call<'_>,
    stored: Option<&[f64]>,
    deliver: Deliver<'_>,
) -> Result<(), Error> {
    let sum = call.settings;
    let is_for_all = !sum.is_for_root || (sum.item_outputs > 0 && sum.items.place != Place::Root);
    if !is_for_all || comm.size() == 1 {
        stored.inspect(|stored| deliver(0, stored));
        return Ok(());
    }
    let mut segment = Vec::new();
    for part in cut(0..call.layout.shape.values(), SEGMENT_VALUES) {
        segment.resize(part.len() * size_of::<f64>(), 0);
        stored.inspect(|all| segment.copy_from_slice(bytemuck::cast_slice(&all[part.clone()])));
        comm.broadcast(&mut segment).map_err(into_error)?;
        deliver(part.start, &bytemuck::pod_collect_to_vec(&segment));
    }
    Ok(())
}
