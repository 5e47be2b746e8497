//! The state of the process: its devices, and each thread's current context.

use std::cell::Cell;
use std::fmt::Arguments;

use crate::context::Context;
use crate::log::Log;
use crate::settings::{FaultKind, GRID_MAX, SHARED_BYTES_MAX, Settings};
use crate::status::{Outcome, Status};

const SCHEDULE_BLOCKING_SYNC: u32 = 4;

thread_local! {
    /// A context's handle is its device's ordinal plus one.
    pub static CURRENT: Cell<usize> = const { Cell::new(0) };
}

/// What outlasts a context.
#[derive(Default)]
pub struct Device {
    /// The physical index, which `CUDA_VISIBLE_DEVICES` does not change.
    pub gpu: usize,
    pub flags: u32,
    launches: u64,
    allocations: u64,
    pinnings: u64,
    /// Only a new process gets over a failed kernel.
    broken: Option<Status>,
}

pub struct Driver {
    pub settings: Settings,
    log: Log,
    devices: Vec<(Device, Option<Context>)>,
}

/// A call in the current context.
pub struct Call<'a> {
    pub settings: &'a Settings,
    pub context: &'a mut Context,
    device: &'a mut Device,
    log: &'a mut Log,
}

impl Driver {
    pub fn start() -> Outcome<Self> {
        let settings = Settings::read()?;
        let gpus = settings.visible(std::env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())?;
        if gpus.is_empty() {
            return Err(Status::NoDevice);
        }
        let devices = gpus.iter().map(|&gpu| (Device { gpu, ..Device::default() }, None)).collect();
        let log = Log::open(settings.log.as_deref())?;
        settings.holds.put_off_exit();
        settings.holds.pass("init", || log.line(gpus[0], format_args!("held step=init")));
        log.line(gpus[0], format_args!("cuInit"));
        Ok(Self { log, settings, devices })
    }

    pub fn count(&self) -> usize {
        self.devices.len()
    }

    pub fn device(&mut self, ordinal: i32) -> Outcome<&mut Device> {
        self.devices
            .get_mut(ordinal as usize)
            .map(|entry| &mut entry.0)
            .ok_or(Status::InvalidDevice)
    }

    /// By the numbers of `CUdevice_attribute`.
    pub fn attribute(&mut self, attribute: usize, ordinal: i32) -> Outcome<i32> {
        let gpu = self.device(ordinal)?.gpu;
        let settings = &self.settings;
        Ok(match attribute {
            1 => settings.threads_max as i32,
            2..=4 => settings.block_max()[attribute - 2] as i32,
            5..=7 => GRID_MAX[attribute - 5] as i32,
            8 | 81 | 97 => SHARED_BYTES_MAX as i32, // per block, per multiprocessor, opt-in
            10 => 32,                               // warp size
            13 => 1_000_000,                        // clock rate in kHz
            16 => settings.multiprocessors.unwrap_or(2),
            20 => 3 * i32::from(settings.exclusive.is_some()), // compute mode
            33 => settings.pci_bus(gpu),
            17 | 18 | 34 | 50 | 115 => 0, // time limit, integrated, PCI device and domain, pools
            39 => settings.multiprocessors.map_or(256, |_| 2048), // threads per multiprocessor
            75 => settings.capability / 10,
            76 => settings.capability % 10,
            _ => return Err(Status::InvalidValue.because(format!("no attribute {attribute}"))),
        })
    }

    pub fn retain(&mut self, ordinal: i32) -> Outcome<usize> {
        self.device(ordinal)?.broken.map_or(Ok(()), Err)?;
        let (device, slot) = &mut self.devices[ordinal as usize];
        let context = match slot {
            Some(context) => context,
            None => {
                let announce = || self.log.line(device.gpu, format_args!("held step=context"));
                self.settings.holds.pass("context", announce);
                let context = Context::new(&self.settings, device.gpu)?;
                self.log.line(device.gpu, format_args!("cuDevicePrimaryCtxRetain"));
                slot.insert(context)
            }
        };
        context.references += 1;
        Ok(ordinal as usize + 1)
    }

    pub fn release(&mut self, ordinal: i32) -> Outcome {
        self.device(ordinal)?;
        let (device, slot) = &mut self.devices[ordinal as usize];
        let context = slot.as_mut().ok_or(Status::InvalidContext)?;
        context.references -= 1;
        if context.references == 0 {
            device.broken = context.sticky;
            *slot = None;
        }
        Ok(())
    }

    pub fn current(&mut self) -> Outcome<Call<'_>> {
        let ordinal = CURRENT.get().checked_sub(1).ok_or(Status::InvalidContext)?;
        let (device, context) = &mut self.devices[ordinal];
        let context = context.as_mut().ok_or(Status::ContextIsDestroyed)?;
        context.sticky.map_or(Ok(()), Err)?;
        Ok(Call { settings: &self.settings, context, device, log: &mut self.log })
    }
}

impl Call<'_> {
    pub fn log(&self, text: Arguments) {
        self.log.line(self.device.gpu, text);
    }

    /// Counts a launch or an allocation, and says whether it is the one to fail.
    pub fn is_struck(&mut self, kind: FaultKind) -> bool {
        let count = match kind {
            FaultKind::Sticky => &mut self.device.launches,
            FaultKind::OutOfMemory => &mut self.device.allocations,
            FaultKind::OutOfPinnedMemory => &mut self.device.pinnings,
        };
        *count += 1;
        let (gpu, number) = (self.device.gpu, *count);
        let strikes = self.settings.fault.as_ref().is_some_and(|it| it.strikes(kind, gpu, number));
        if strikes {
            self.log(format_args!("fault"));
        }
        strikes
    }

    pub fn context_spins(&self) -> bool {
        self.device.flags & SCHEDULE_BLOCKING_SYNC == 0
    }

    /// Logs a wait and does it, unless it is the one to skip.
    pub fn wait(
        &mut self,
        what: Arguments,
        spins: bool,
        wait: impl FnOnce(&mut Context) -> Outcome,
    ) -> Outcome {
        let site = self.log.site();
        if self.settings.skip_wait == Some(site) {
            self.log(format_args!("skipped {what} site={site}"));
            return Ok(());
        }
        self.log(format_args!("{what} site={site}"));
        if spins {
            self.log(format_args!("spin {what}"));
        }
        wait(self.context)
    }
}
