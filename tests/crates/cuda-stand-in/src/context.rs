//! A primary context and all that belongs to it.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::gemm::Product;
use crate::memory::{self, Memory};
use crate::ptx::{self, Kernel, Launch};
use crate::settings::Settings;
use crate::status::{Outcome, Status};
use crate::streams::{Point, Streams};

/// Handles are never reused, so a stale or foreign one is always caught.
pub fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(16);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Host addresses are checked against the pinned buffers again when the work runs.
pub enum Work {
    Upload { device: u64, host: usize, bytes: usize },
    Download { device: u64, host: usize, bytes: usize },
    Fill { device: u64, value: u8, bytes: usize },
    Launch(Arc<Kernel>, Launch),
    Product(Product),
    Stamp(Arc<OnceLock<Instant>>),
    InjectedFault,
}

pub struct Event {
    pub is_blocking: bool,
    pub is_timed: bool,
    pub record: Option<Record>,
}

pub struct Record {
    pub point: Point,
    pub time: Arc<OnceLock<Instant>>,
    pub was_queried: bool,
}

/// Page-locked host buffers, by address.
#[derive(Default)]
pub struct Pinned(BTreeMap<usize, Vec<u8>>);

impl Pinned {
    const ALIGNMENT: usize = 4096;

    pub fn allocate(&mut self, bytes: usize) -> Outcome<usize> {
        let mut buffer = memory::poisoned(bytes.saturating_add(Self::ALIGNMENT))?;
        let start = buffer.as_mut_ptr().expose_provenance();
        let address = start.next_multiple_of(Self::ALIGNMENT);
        buffer.truncate(address - start + bytes);
        self.0.insert(address, buffer);
        Ok(address)
    }

    pub fn free(&mut self, address: usize) -> Outcome {
        self.0.remove(&address).map(drop).ok_or(Status::InvalidValue)
    }

    /// A pointer and not a slice, since the caller may be using the rest of the buffer.
    pub fn range(&self, address: usize, bytes: usize) -> Outcome<*mut u8> {
        let buffer = self.0.range(..=address).next_back();
        let end = buffer.map_or(0, |(_, buffer)| buffer.as_ptr().addr() + buffer.len());
        if address.saturating_add(bytes) > end {
            return Err(Status::InvalidValue.because(format!(
                "an asynchronous copy of {bytes} bytes is not within memory from cuMemHostAlloc"
            )));
        }
        Ok(std::ptr::with_exposed_provenance_mut(address))
    }
}

pub struct Module {
    pub functions: BTreeMap<String, usize>,
    allocations: Vec<u64>,
}

pub struct Context {
    pub references: usize,
    pub memory: Memory,
    pub pinned: Pinned,
    pub streams: Streams<Work>,
    pub events: BTreeMap<usize, Event>,
    pub modules: BTreeMap<usize, Module>,
    pub functions: BTreeMap<usize, Arc<Kernel>>,
    /// The error of a failed kernel, which every later call returns.
    pub sticky: Option<Status>,
    _exclusive_lock: Option<File>,
}

pub fn find<T>(all: &mut BTreeMap<usize, T>, handle: usize) -> Outcome<&mut T> {
    all.get_mut(&handle).ok_or_else(|| {
        Status::InvalidHandle.because(format!("the current context does not own handle {handle}"))
    })
}

impl Context {
    pub fn new(settings: &Settings, gpu: usize) -> Outcome<Self> {
        let lock = settings.exclusive.as_ref().map(|folder| {
            let file = File::create(folder.join(settings.uuid_text(gpu)))
                .map_err(|error| Status::Unknown.because(format!("STAND_IN_EXCLUSIVE: {error}")))?;
            file.try_lock().map(|()| file).map_err(|_| Status::DeviceUnavailable)
        });
        let mut memory = Memory::new(settings.memory_bytes);
        memory.is_dry = settings.is_dry;
        Ok(Self {
            references: 0,
            memory,
            pinned: Pinned::default(),
            streams: Streams::new(),
            events: BTreeMap::new(),
            modules: BTreeMap::new(),
            functions: BTreeMap::new(),
            sticky: None,
            _exclusive_lock: lock.transpose()?,
        })
    }

    pub fn reach(&mut self, point: Point) -> Outcome {
        let (memory, pinned) = (&mut self.memory, &self.pinned);
        let outcome = self.streams.reach(point, &mut |work| run(work, memory, pinned));
        outcome.inspect_err(|&status| self.sticky = Some(status))
    }

    pub fn finish_stream(&mut self, stream: usize) -> Outcome {
        let end = self.streams.end(stream)?;
        self.reach(end)
    }

    /// Newest stream first, which is seldom the order that the work was queued in.
    pub fn finish(&mut self) -> Outcome {
        self.streams.ends().into_iter().rev().try_for_each(|end| self.reach(end))
    }

    pub fn load(&mut self, text: &str, settings: &Settings) -> Outcome<usize> {
        let (kernels, allocations) = ptx::load(text, settings, &mut self.memory)?;
        let mut functions = BTreeMap::new();
        for kernel in kernels {
            let handle = new_handle();
            functions.insert(kernel.name.clone(), handle);
            self.functions.insert(handle, Arc::new(kernel));
        }
        let handle = new_handle();
        self.modules.insert(handle, Module { functions, allocations });
        Ok(handle)
    }

    pub fn unload(&mut self, handle: usize) -> Outcome {
        self.finish()?;
        let module = self.modules.remove(&handle).ok_or(Status::InvalidHandle)?;
        self.functions.retain(|handle, _| !module.functions.values().any(|own| own == handle));
        module.allocations.iter().try_for_each(|&address| self.memory.free(address))
    }
}

fn run(work: Work, memory: &mut Memory, pinned: &Pinned) -> Outcome {
    match work {
        Work::Upload { .. } | Work::Fill { .. } | Work::Launch(..) | Work::Product(_)
            if memory.is_dry => {}
        Work::Upload { device, host, bytes } => {
            let (device, host) = (memory.range(device, bytes)?, pinned.range(host, bytes)?);
            // SAFETY: both ranges have just been checked.
            unsafe { host.copy_to(device.as_mut_ptr(), bytes) };
        }
        Work::Download { device, host, bytes } => {
            let (device, host) = (memory.range(device, bytes)?, pinned.range(host, bytes)?);
            // SAFETY: as above.
            unsafe { host.copy_from(device.as_ptr(), bytes) };
        }
        Work::Fill { device, value, bytes } => memory.range(device, bytes)?.fill(value),
        Work::Launch(kernel, launch) => kernel.run(&launch, memory)?,
        Work::Product(product) => product.run(memory)?,
        Work::Stamp(time) => _ = time.set(Instant::now()),
        Work::InjectedFault => return Err(Status::IllegalAddress),
    }
    Ok(())
}
