//! What runs inside a worker process.

use std::fs::{self, File};
use std::ops::Range;
use std::sync::Mutex;
use std::{env, io, slice};

use hetrun_core::{Layout, Partition};
use hetrun_device::{
    CpuDevice, Device, DeviceSpec, Inventory, Kernel, Partial, Topology, open_gpu,
};
use rustix::process::Signal;

use super::channel::Channel;
use super::{Order, PARENT_VARIABLE, Reply};
use crate::error::describe_panic;
use crate::local_output::{Slots, slot_bytes};
use crate::shared::{AlignedMap, SharedGauges};
use crate::{App, RunOptions};

/// A compiler's log is cut to this, so that it fits one message.
const CAUSE_CHARS_MAX: usize = 8000;

/// This process, as a child of a rank.
pub(crate) struct Worker {
    channel: Channel,
    first_order: Order,
    files: Vec<File>,
}

impl Worker {
    /// Takes up the part of a child, if this process was started as one. It must have no other
    /// thread yet. A child that only has to list the GPUs does so and exits here.
    pub(crate) fn attach() -> Option<Self> {
        let parent: u32 = env::var(PARENT_VARIABLE).ok()?.parse().ok()?;
        // SAFETY: no other thread exists that could read the environment.
        unsafe { env::remove_var(PARENT_VARIABLE) };
        let worker = Self::connect(parent).unwrap_or_else(|_| exit());
        if let Order::Probe(scope) = worker.first_order {
            let _ = worker.channel.send(&Reply::Inventory(Inventory::discover(scope)), &[]);
            exit();
        }
        Some(worker)
    }

    fn connect(parent: u32) -> io::Result<Self> {
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // A rank that died before that call will never send the signal.
        if std::os::unix::process::parent_id() != parent {
            exit();
        }
        close_inherited_files();
        // When memory runs out, the kernel should pick a worker and not its rank.
        let _ = fs::write("/proc/self/oom_score_adj", "1000");
        let _ = rustix::thread::set_name(c"hetrun-worker");
        // SAFETY: no handler is installed. Rust's own would swallow the first of these signals
        // that another process sends, and a background group may not write to a terminal.
        unsafe {
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
            libc::signal(libc::SIGBUS, libc::SIG_DFL);
            libc::signal(libc::SIGTTOU, libc::SIG_IGN);
        }
        let channel = Channel::take_stdin()?;
        let for_panics = channel.try_clone()?;
        std::panic::set_hook(Box::new(move |panic| fail(&for_panics, &describe_panic(panic))));
        let (first_order, files) = channel.receive()?;
        Ok(Self { channel, first_order, files })
    }

    /// Carries out orders until the rank ends this process.
    pub(crate) fn serve(self, app: &impl App, options: &RunOptions) -> ! {
        let Err(cause) = self.try_serve(app, options);
        fail(&self.channel, &cause.to_string())
    }

    fn try_serve(
        &self,
        app: &impl App,
        options: &RunOptions,
    ) -> Result<std::convert::Infallible, Box<dyn std::error::Error>> {
        let (Order::Start { spec, layout }, [input, sums, gauges]) =
            (&self.first_order, &self.files[..])
        else {
            return Err("its first order was not a start".into());
        };
        // SAFETY: the rank wrote the input before it started this process, and never again.
        let input = unsafe { memmap2::Mmap::map(input) }?;
        let mut sums = Sums::new(sums, *layout)?;
        let gauges = SharedGauges::map(gauges)?;
        let mut topology = Topology::load()?;
        topology.bind_thread(&spec.cpus);
        let kernel = app.kernel(&input)?;
        let mut device = open(spec, &kernel, *layout, options, topology)?;
        loop {
            // Each pass is one partial.
            let mut order = self.next_order()?;
            let Order::Compute { units, slots } = &order else {
                return Err("it was told to hand over an empty partial".into());
            };
            let mut partial = sums.partial(*slots, layout.span(units.clone()).outputs, &*device)?;
            while let Order::Compute { units, .. } = order {
                for chunk in layout.chunks(units) {
                    device.add(&chunk, &mut partial, &gauges.pairs_done)?;
                }
                order = self.next_order()?;
            }
            device.hand_over(&mut partial)?;
        }
    }

    /// Reports the last order done, and waits for the next.
    fn next_order(&self) -> io::Result<Order> {
        self.channel.send(&Reply::Done, &[])?;
        Ok(self.channel.receive()?.0)
    }
}

fn open<'a>(
    spec: &DeviceSpec,
    kernel: &'a dyn Kernel,
    layout: Layout,
    options: &RunOptions,
    topology: Topology,
) -> Result<Box<dyn Device + 'a>, String> {
    if let Some(gpu) = &spec.gpu {
        return open_gpu(gpu, kernel.gpu().ok_or("the app has no GPU kernel")?, layout);
    }
    let topology = Mutex::new(topology);
    let pin = |thread: usize| {
        if spec.pinned
            && let Ok(mut topology) = topology.lock()
        {
            topology.bind_thread(&spec.cpus[thread..=thread]);
        }
    };
    Ok(Box::new(CpuDevice::new(kernel, layout, options.cpu_schedule(), spec.threads, pin)?))
}

/// The worker's side of the shared sums. `local_output` explains the slots.
struct Sums {
    map: AlignedMap,
    layout: Layout,
    /// The slot that may be written.
    target: Option<usize>,
    /// The slots that have their memory.
    backed: Vec<usize>,
}

impl Sums {
    fn new(file: &File, layout: Layout) -> io::Result<Self> {
        Ok(Self { map: AlignedMap::new(file)?, layout, target: None, backed: Vec::new() })
    }

    /// Starts a partial whose first chunk covers `outputs`.
    fn partial(
        &mut self,
        slots: Slots,
        outputs: Range<usize>,
        device: &dyn Device,
    ) -> io::Result<Partial<'_>> {
        let count = self.layout.shape.outputs;
        let whole = |slot| slot_bytes(&self.layout, slot, 0..count);
        if self.target != Some(slots.target) {
            // A kernel that writes out of bounds must not reach what is committed.
            if let Some(earlier) = self.target.replace(slots.target) {
                self.map.set_writable(whole(earlier), false)?;
            }
            self.map.set_writable(whole(slots.target), true)?;
        }
        if self.layout.partition == Partition::Output || !self.backed.contains(&slots.target) {
            let bytes = slot_bytes(&self.layout, slots.target, outputs);
            self.map.prefer_huge_pages(bytes, device);
            self.backed.retain(|slot| *slot != slots.target);
            self.backed.push(slots.target);
        }
        assert_ne!(slots.base, Some(slots.target));
        let start = |slot| self.map.address(whole(slot).start).cast::<f64>();
        // SAFETY: the slots are aligned, apart, and `count` sums long, and any bytes are valid
        // sums. The agent writes to neither, and reads no part of the target before its commit.
        let (target, base) = unsafe {
            let base = slots.base.map(|base| slice::from_raw_parts(start(base), count));
            (slice::from_raw_parts_mut(start(slots.target), count), base)
        };
        Ok(Partial::new(target, base))
    }
}

/// MPI opens its sockets without close-on-exec. A child that held them would keep a dead rank's
/// connections open.
fn close_inherited_files() {
    let names = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        names.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // SAFETY: the process has just started, so nothing in it owns these. The one that listed
        // them is closed already, and closing it again only fails.
        unsafe { libc::close(descriptor) };
    }
}

fn fail(channel: &Channel, cause: &str) -> ! {
    let _ = channel.send(&Reply::Failed(cause.chars().take(CAUSE_CHARS_MAX).collect()), &[]);
    exit()
}

fn exit() -> ! {
    // SAFETY: this ends the process at once. A GPU driver's exit handlers could hang.
    unsafe { libc::_exit(1) }
}
