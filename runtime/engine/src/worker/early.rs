//! What a child does before it has a job: it lists the GPUs, and opens one.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use hetrun_device::{DriverScope, Inventory, bind_thread};

use super::channel::Channel;
use super::orders::{Order, Reply};
use super::stop_signals;

/// A driver that is broken, or has no GPU, says so at once. Every job waits this long for that,
/// so that even a short one warns. A driver that does start takes ten times as long at least.
const PATIENCE: Duration = Duration::from_millis(25);

/// Carries `order` out if it is one of those, and tells whether it was.
pub(super) fn obey(channel: &Channel, order: &Order) -> bool {
    if !matches!(order, Order::Probe { .. } | Order::Open(_)) {
        return false;
    }
    // A signal that stops the job must not look like a driver's crash.
    let _ = stop_signals::put_off();
    if let Order::Probe { scope, needs_compiler } = *order {
        let mut inventory = list_gpus(channel, scope);
        if needs_compiler {
            inventory.check_compilers();
        }
        let _ = channel.send(&Reply::Inventory(inventory), &[]);
    } else if let Order::Open(spec) = order {
        // The driver's own threads start now, and inherit this.
        bind_thread(&spec.cpus);
        spec.gpu.iter().for_each(|gpu| gpu.open_early());
    }
    true
}

/// Tells the rank meanwhile if the drivers are slow.
fn list_gpus(channel: &Channel, scope: DriverScope) -> Inventory {
    if !Inventory::has_drivers() {
        return Inventory::discover_hardware(scope);
    }
    std::thread::scope(|threads| {
        // The timer's wait ends when the sender is dropped, with this closure.
        let (_sender, end) = mpsc::channel::<()>();
        let _ = std::thread::Builder::new().spawn_scoped(threads, move || {
            if end.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                let _ = channel.send(&Reply::SlowDrivers, &[]);
            }
        });
        Inventory::discover_hardware(scope)
    })
}
