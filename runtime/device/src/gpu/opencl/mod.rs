//! OpenCL through the system's ICD loader, which is loaded at run time.

mod compiler;
pub(crate) mod discovery;
mod status;

use std::ops::{Deref, DerefMut};
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use hetrun_core::{Error, cut};
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{
    CL_DEVICE_TYPE_CPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_FP_DENORM, Device,
};
use opencl3::error_codes::ClError;
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::kernel::Kernel;
use opencl3::memory::{
    Buffer, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_ONLY, CL_MEM_READ_WRITE,
    ClMem,
};
use opencl3::program::Program;
use opencl3::types::{CL_BLOCKING, CL_NON_BLOCKING, cl_mem, cl_mem_flags};

use self::status::{allocation_failed, failed, wait_failed};
use super::driver::{Driver, LaunchArgument, Stream};
use super::launch::{LaunchGrid, LaunchLimits};
use super::metered::Metered;

/// The threads that keep one compute unit busy, which OpenCL does not tell.
const GPU_UNIT_THREADS: usize = 4096;
const CPU_UNIT_THREADS: usize = 512;
/// On a CPU a whole group lives on one thread's stack, which may have as little as 2 MiB.
const CPU_GROUP_ARRAY_BYTES: usize = 1 << 20;
/// Some drivers fail to fill 2 GiB at once.
const FILL_BYTES_MAX: usize = 1 << 30;

/// What has come of [`open_early`], and for which device.
static EARLY_CONTEXT: Mutex<Option<(usize, Result<Context, ClError>)>> = Mutex::new(None);

/// See [`Gpu::open_early`](crate::Gpu::open_early).
pub(crate) fn open_early(ordinal: usize) {
    let device = discovery::all_devices().ok().and_then(|all| all.get(ordinal).copied());
    let context = device.map(|device| Context::from_device(&device));
    *EARLY_CONTEXT.lock().unwrap_or_else(PoisonError::into_inner) = Some(ordinal).zip(context);
}

pub(crate) type OpenCl = Metered<OpenClDriver>;

/// OpenCL counts the references to its objects, so each keeps the context alive.
pub(crate) struct OpenClDriver {
    copy: Arc<CommandQueue>,
    download: CommandQueue,
    compute: CommandQueue,
    context: Context,
    device: Device,
}

/// A buffer that the driver has placed in pinned memory, mapped for all its life.
pub(crate) struct OpenClPinned {
    buffer: Buffer<u8>,
    address: cl_mem,
    bytes: usize,
    queue: Arc<CommandQueue>,
}

// SAFETY: a mapping belongs to no thread, and this one has a single owner.
unsafe impl Send for OpenClPinned {}

impl Deref for OpenClPinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the mapping is this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts(self.address.cast(), self.bytes) }
    }
}

impl DerefMut for OpenClPinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and `self` is its only owner.
        unsafe { std::slice::from_raw_parts_mut(self.address.cast(), self.bytes) }
    }
}

impl Drop for OpenClPinned {
    fn drop(&mut self) {
        // SAFETY: the address is this buffer's mapping, which is not used again.
        let unmapped =
            unsafe { self.queue.enqueue_unmap_mem_object(self.buffer.get(), self.address, &[]) };
        let _ = unmapped.and_then(|event| event.wait());
    }
}

impl OpenClDriver {
    fn queue(&self, stream: Stream) -> &CommandQueue {
        match stream {
            Stream::Copy => &self.copy,
            Stream::Download => &self.download,
            Stream::Compute => &self.compute,
        }
    }

    fn create_buffer(&self, flags: cl_mem_flags, bytes: usize) -> Result<Buffer<u8>, Error> {
        // SAFETY: no host pointer is given.
        let buffer = unsafe { Buffer::create(&self.context, flags, bytes.max(1), ptr::null_mut()) };
        buffer.map_err(allocation_failed("allocating memory"))
    }

    /// A buffer that starts with so many `bytes` of `whole`. A kernel's argument cannot have an offset,
    /// and a sub-buffer can have only certain ones, so any other part is copied on the device.
    fn part_of(
        &self,
        whole: &Buffer<u8>,
        offset_bytes: usize,
        bytes: usize,
    ) -> Result<Buffer<u8>, Error> {
        let alignment_bits = self.device.mem_base_addr_align();
        let alignment = alignment_bits.map_err(failed("querying the device"))? as usize / 8;
        if offset_bytes.is_multiple_of(alignment) {
            // SAFETY: OpenCL checks the range, and a sub-buffer keeps its parent alive.
            let part = unsafe { whole.create_sub_buffer(CL_MEM_READ_ONLY, offset_bytes, bytes) };
            return part.map_err(allocation_failed("taking a part of a buffer"));
        }
        let mut part = self.create_buffer(CL_MEM_READ_WRITE, bytes)?;
        // SAFETY: OpenCL checks the ranges, and keeps both buffers until the copy is over.
        let queued = unsafe {
            self.compute.enqueue_copy_buffer(whole, &mut part, offset_bytes, 0, bytes, &[])
        };
        queued.map(|_| part).map_err(allocation_failed("copying a part of a buffer"))
    }

    /// Keeps the event of a command that `stream` has just been given. The host and the other queue
    /// may wait only for a command that has been flushed.
    fn flush(&self, stream: Stream, queued: Event, done: &mut Option<Event>) -> Result<(), Error> {
        *done = Some(queued);
        self.queue(stream).flush().map_err(failed("running the kernel"))
    }
}

impl Driver for OpenClDriver {
    type Buffer = Buffer<u8>;
    type Pinned = OpenClPinned;
    type Event = Option<Event>;
    type Module = Program;
    type Function = Kernel;

    const SHARES_BUFFERS: bool = false;

    fn open(ordinal: usize, have_timers: bool) -> Result<Self, Error> {
        let device = discovery::all_devices()?.get(ordinal).copied();
        let device = device.ok_or_else(|| Error::failure("the OpenCL device has gone"))?;
        let early = EARLY_CONTEXT.lock().unwrap_or_else(PoisonError::into_inner).take();
        let context = match early {
            Some((own, context)) if own == ordinal => context,
            _ => Context::from_device(&device),
        };
        let context = context.map_err(failed("creating a context"))?;
        let properties = if have_timers { CL_QUEUE_PROFILING_ENABLE } else { 0 };
        let queue = || {
            CommandQueue::create_default(&context, properties).map_err(failed("creating a queue"))
        };
        Ok(Self {
            copy: Arc::new(queue()?),
            download: queue()?,
            compute: queue()?,
            context,
            device,
        })
    }

    fn enter(&self) -> Result<(), Error> {
        Ok(())
    }

    fn free_bytes(&self) -> Result<usize, Error> {
        Ok(self.device.global_mem_size().map_err(failed("querying the device"))? as usize)
    }

    fn allocate(&self, bytes: usize) -> Result<Buffer<u8>, Error> {
        let mut buffer = self.create_buffer(CL_MEM_READ_WRITE, bytes)?;
        // Many drivers take the memory only at a buffer's first use, and report its lack only then.
        // SAFETY: the buffer has a byte at least, and the call returns once that is written.
        let written =
            unsafe { self.copy.enqueue_write_buffer(&mut buffer, CL_BLOCKING, 0, &[0], &[]) };
        written.map(|_| buffer).map_err(allocation_failed("allocating memory"))
    }

    fn pin(&self, bytes: usize) -> Result<OpenClPinned, Error> {
        let buffer = self.create_buffer(CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes)?;
        let (mut address, access) = (ptr::null_mut(), CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the range is the whole buffer, and the call returns once it is mapped.
        let mapped = unsafe {
            self.copy.enqueue_map_buffer(&buffer, CL_BLOCKING, access, 0, bytes, &mut address, &[])
        };
        mapped.map_err(allocation_failed("pinning host memory"))?;
        Ok(OpenClPinned { buffer, address, bytes, queue: Arc::clone(&self.copy) })
    }

    fn zero(&self, buffer: &mut Buffer<u8>, bytes: usize) -> Result<(), Error> {
        cut(0..bytes, FILL_BYTES_MAX).try_for_each(|part| {
            // SAFETY: OpenCL checks the range, and copies the pattern before it returns.
            let queued = unsafe {
                self.compute.enqueue_fill_buffer(buffer, &[0; 8], part.start, part.len(), &[])
            };
            queued.map(drop).map_err(failed("clearing memory"))
        })
    }

    unsafe fn upload(
        &self,
        stream: Stream,
        from: &[u8],
        to: &mut Buffer<u8>,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        // SAFETY: OpenCL checks the range, and the caller keeps `from` until the copy is over.
        let queued = unsafe {
            self.queue(stream).enqueue_write_buffer(to, CL_NON_BLOCKING, offset_bytes, from, &[])
        };
        self.flush(stream, queued.map_err(failed("uploading"))?, done)
    }

    unsafe fn download(
        &self,
        stream: Stream,
        to: &mut [u8],
        from: &Buffer<u8>,
        offset_bytes: usize,
        done: &mut Self::Event,
    ) -> Result<(), Error> {
        // SAFETY: OpenCL checks the range, and the caller keeps `to` until the copy is over.
        let queued = unsafe {
            self.queue(stream).enqueue_read_buffer(from, CL_NON_BLOCKING, offset_bytes, to, &[])
        };
        self.flush(stream, queued.map_err(failed("downloading"))?, done)
    }

    fn event(&self) -> Result<Self::Event, Error> {
        Ok(None)
    }

    fn record(&self, stream: Stream, event: &mut Self::Event) -> Result<(), Error> {
        // SAFETY: the list of events is empty.
        let queued = unsafe { self.queue(stream).enqueue_marker_with_wait_list(&[]) };
        self.flush(stream, queued.map_err(failed("running the kernel"))?, event)
    }

    fn stream_wait(&self, stream: Stream, event: &Self::Event) -> Result<(), Error> {
        let Some(event) = event else { return Ok(()) };
        // SAFETY: a queued command keeps the events that it waits for.
        let queued = unsafe { self.queue(stream).enqueue_barrier_with_wait_list(&[event.get()]) };
        queued.map(drop).map_err(failed("running the kernel"))
    }

    fn wait(event: &Self::Event) -> Result<(), Error> {
        let Some(event) = event else { return Ok(()) };
        // Some drivers spin in their own wait, so this one polls and sleeps.
        let started = Instant::now();
        while event.command_execution_status().map_err(wait_failed)?.0 > CL_COMPLETE {
            std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(1)));
        }
        // This returns at once, with any error. Only a wait makes the copies visible to the host.
        event.wait().map_err(wait_failed)
    }

    fn elapsed_s(start: &Self::Event, end: &Self::Event) -> f64 {
        match [start, end].map(|event| event.as_ref()?.profiling_command_end().ok()) {
            [Some(start_ns @ 1..), Some(end_ns)] => end_ns.saturating_sub(start_ns) as f64 / 1e9,
            _ => 0.0,
        }
    }

    fn has_host_memory(&self) -> bool {
        self.device.host_unified_memory().unwrap_or(false)
    }

    fn has_ieee_floats(&self) -> bool {
        let wanted = CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT | CL_FP_DENORM;
        self.device.single_fp_config().is_ok_and(|config| config & wanted == wanted)
            && self.device.double_fp_config().is_ok_and(|config| config != 0)
    }

    fn load(&self, source: &str) -> Result<Program, Error> {
        compiler::build(&self.context, self.device, source)
    }

    fn function(&self, program: &Program, name: &str) -> Result<(Kernel, LaunchLimits), Error> {
        let kernel = Kernel::create(program, name).map_err(failed(&format!("finding {name}")))?;
        let query = || {
            let is_cpu = self.device.dev_type()? & CL_DEVICE_TYPE_CPU != 0;
            let unit_threads = if is_cpu { CPU_UNIT_THREADS } else { GPU_UNIT_THREADS };
            Ok(LaunchLimits {
                group_threads_max: kernel.get_work_group_size(self.device.id())?,
                groups_max: i32::MAX as usize,
                group_array_bytes_max: if is_cpu { CPU_GROUP_ARRAY_BYTES } else { usize::MAX },
                filling_threads: self.device.max_compute_units()? as usize * unit_threads,
                parameters_max: kernel.num_args()? as usize,
            })
        };
        let limits = query().map_err(failed("querying the kernel"))?;
        Ok((kernel, limits))
    }

    fn launch(
        &self,
        kernel: &Kernel,
        grid: LaunchGrid,
        arguments: &[LaunchArgument<'_, Self>],
    ) -> Result<(), Error> {
        let threads = grid.groups * grid.group_threads;
        let part = |argument: &LaunchArgument<'_, Self>| match *argument {
            LaunchArgument::Part(whole, offset, bytes) => Some(self.part_of(whole, offset, bytes)),
            _ => None,
        };
        // A queued launch keeps its buffers, so these may go once it is queued.
        let parts = arguments.iter().filter_map(part).collect::<Result<Vec<_>, _>>()?;
        let mut handles = parts.iter().map(ClMem::get);
        // SAFETY: OpenCL checks the parameters' number and sizes against the kernel's, and copies
        // them. Each size points to one number, for the one dimension.
        let mut launch = || unsafe {
            for (index, argument) in (0..).zip(arguments) {
                match *argument {
                    LaunchArgument::Buffer(buffer) => kernel.set_arg(index, &buffer.get())?,
                    LaunchArgument::Part(..) => {
                        kernel.set_arg(index, &handles.next().unwrap_or_default())?
                    }
                    LaunchArgument::Count(count) => kernel.set_arg(index, &(count as i64))?,
                    LaunchArgument::Number(number) => kernel.set_arg(index, &number)?,
                }
            }
            let (kernel, group) = (kernel.get(), &grid.group_threads);
            self.compute.enqueue_nd_range_kernel(kernel, 1, ptr::null(), &threads, group, &[])
        };
        launch().map(drop).map_err(|status| {
            failed(&format!("launching {}", kernel.function_name().unwrap_or_default()))(status)
        })
    }
}
