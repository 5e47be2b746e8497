//! OpenCL through the system's ICD loader, loaded at run time.

mod streams;

use std::ptr;
use std::time::{Duration, Instant};

use hetrun_core::{Error, ErrorKind};
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::context::Context;
use opencl3::device::{
    CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, Device,
};
use opencl3::error_codes::{
    CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST, CL_INVALID_BUFFER_SIZE, CL_INVALID_COMMAND_QUEUE,
    CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, CL_OUT_OF_RESOURCES, ClError,
};
use opencl3::event::{CL_COMPLETE, Event};
use opencl3::kernel::Kernel;
use opencl3::memory::{
    self, CL_MAP_READ, CL_MAP_WRITE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_READ_WRITE, ClMem,
};
use opencl3::platform::{Platform, get_platforms};
use opencl3::program::Program;
use opencl3::types::{
    CL_BLOCKING, CL_NON_BLOCKING, cl_command_queue_properties, cl_mem, cl_mem_flags,
};

pub(super) use self::streams::OpenClStreams;
use super::backend::{Argument, Backend, Buffer, ENTRY, LANES};
use super::identity::{Api, Gpu};
use super::launch::{Grid, Limits};
use super::shows_compiler_log;
use crate::{Arithmetic, cached, journal};

/// The threads that keep one compute unit busy, which OpenCL does not tell: on a GPU, and on a CPU.
const UNIT_THREADS: [usize; 2] = [4096, 512];
/// The most kernels that stay loaded.
const KERNELS_MAX: usize = 32;

/// The devices of all platforms, in the loader's order.
fn all_devices() -> Result<Vec<Device>, Error> {
    let platforms = get_platforms().map_err(|_| Error::failure("no OpenCL driver was found"))?;
    let ids = platforms.iter().flat_map(|p| p.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    Ok(ids.map(Device::new).collect())
}

/// Every OpenCL device, CPUs included. Creates no context.
pub(super) fn list() -> Result<Vec<Gpu>, Error> {
    let devices = all_devices()?.into_iter().enumerate();
    devices.map(|(ordinal, d)| describe(ordinal, &d).map_err(failed("querying a device"))).collect()
}

fn describe(ordinal: usize, device: &Device) -> Result<Gpu, ClError> {
    let extensions = device.extensions()?;
    let has = |name| extensions.split_whitespace().any(|extension| extension == name);
    let pci = if has("cl_khr_pci_bus_info") {
        device.pcibusinfokhr_intel().ok().map(|at| [at.pci_domain, at.pci_bus, at.pci_device])
    } else if has("cl_nv_device_attribute_query") {
        // The slot number also holds the function, in its lowest three bits.
        let address = device.pci_bus_id_nv().ok().zip(device.pci_slot_id_nv().ok());
        address.map(|(bus, slot)| [0, bus, slot >> 3])
    } else {
        None
    };
    let is_usable = device.available()? && device.compiler_available()?;
    Ok(Gpu {
        platform: Platform::new(device.platform()?).name()?,
        is_cpu: device.dev_type()? & CL_DEVICE_TYPE_CPU != 0,
        vendor: device.vendor_id()?,
        uuid: has("cl_khr_device_uuid").then(|| device.uuid_khr().ok()).flatten(),
        pci,
        buffer_bytes: device.max_mem_alloc_size()?,
        problem: (!is_usable).then(|| "its driver reports it or its compiler unavailable".into()),
        ..Gpu::new(Api::OpenCl, ordinal, device.name()?.trim().into())
    })
}

fn failed(doing: &str) -> impl Fn(ClError) -> Error {
    move |error| {
        let kind = match error.0 {
            CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY | CL_INVALID_BUFFER_SIZE => {
                ErrorKind::OutOfMemory
            }
            CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST
            | CL_INVALID_COMMAND_QUEUE
            | CL_OUT_OF_RESOURCES => ErrorKind::DeviceFault,
            _ => ErrorKind::Failure,
        };
        Error::new(kind, format!("OpenCL failed while {doing}: {error}"))
    }
}

/// A buffer and its length.
struct Memory(memory::Buffer<u8>, usize);

#[derive(Default)]
struct Lane {
    /// A buffer that the driver has placed in pinned memory, and the address at which it is mapped.
    host: Option<(Memory, cl_mem)>,
    mark: Option<Event>,
}

pub(super) struct OpenCl {
    lanes: [Lane; LANES],
    buffers: [Option<Memory>; Buffer::COUNT],
    /// Every kernel that has been loaded, by its source. The last is the current one.
    kernels: Vec<(String, Kernel)>,
    copy: CommandQueue,
    compute: CommandQueue,
    context: Context,
    device: Device,
}

// SAFETY: OpenCL's objects and mappings belong to no thread, and these have a single owner.
unsafe impl Send for OpenCl {}

impl OpenCl {
    pub(super) fn open(ordinal: usize) -> Result<Self, Error> {
        Self::with_queues(ordinal, journal::now_s().map_or(0, |_| CL_QUEUE_PROFILING_ENABLE))
    }

    fn with_queues(ordinal: usize, properties: cl_command_queue_properties) -> Result<Self, Error> {
        let device = *all_devices()?
            .get(ordinal)
            .ok_or_else(|| Error::failure("the OpenCL device has gone"))?;
        let context = Context::from_device(&device).map_err(failed("creating a context"))?;
        let queue = || {
            CommandQueue::create_default(&context, properties).map_err(failed("creating a queue"))
        };
        let (copy, compute) = (queue()?, queue()?);
        let (lanes, buffers, kernels) = Default::default();
        Ok(Self { lanes, buffers, kernels, copy, compute, context, device })
    }

    fn build(&self, source: &str) -> Result<Program, Error> {
        let can_round =
            self.device.single_fp_config().unwrap_or(0) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0;
        let arithmetic = match Arithmetic::of(source) {
            Arithmetic::Fast => "-cl-unsafe-math-optimizations",
            // OpenCL otherwise allows a division of floats to be 2.5 ulp off.
            _ if can_round => "-cl-fp32-correctly-rounded-divide-sqrt",
            _ => "",
        };
        let from_source = || {
            // Warnings would go to the job's stderr, once for each worker.
            let options = format!("{arithmetic}{}", if shows_compiler_log() { "" } else { " -w" });
            let built = Program::create_and_build_from_source(&self.context, source, &options);
            built.map_err(|log| {
                Error::unsupported(format!("OpenCL cannot compile the kernel:\n{}", log.trim()))
            })
        };
        if shows_compiler_log() {
            let log =
                |program: &Program| program.get_build_log(self.device.id()).unwrap_or_default();
            return from_source().inspect(|program| eprintln!("OpenCL:\n{}", log(program)));
        }
        let Self { device, .. } = self;
        let settings =
            format!("OpenCL {:?}", [device.name(), device.version(), device.driver_version()]);
        let mut fresh = None;
        let binary = cached(&[settings.as_bytes(), source.as_bytes()], || {
            let binaries = fresh.insert(from_source()?).get_binaries();
            Ok::<_, Error>(binaries.ok().and_then(|mut all| all.pop()).unwrap_or_default())
        })?;
        let stored =
            || Program::create_and_build_from_binary(&self.context, &[&binary], arithmetic).ok();
        fresh.or_else(stored).map_or_else(from_source, Ok)
    }

    fn allocate(&self, flags: cl_mem_flags, bytes: usize) -> Result<Memory, Error> {
        // SAFETY: no host pointer is given.
        let buffer =
            unsafe { memory::Buffer::create(&self.context, flags, bytes, ptr::null_mut()) };
        let failed = |error: ClError| match error.0 {
            CL_OUT_OF_RESOURCES => {
                failed("allocating memory")(error).with_kind(ErrorKind::OutOfMemory)
            }
            _ => failed("allocating memory")(error),
        };
        buffer.map(|buffer| Memory(buffer, bytes)).map_err(failed)
    }

    /// A buffer in pinned memory, and the address at which it is mapped.
    fn pin(&self, bytes: usize) -> Result<(Memory, cl_mem), Error> {
        let memory = self.allocate(CL_MEM_READ_WRITE | CL_MEM_ALLOC_HOST_PTR, bytes.max(1))?;
        let (mut address, access) = (ptr::null_mut(), CL_MAP_READ | CL_MAP_WRITE);
        // SAFETY: the range is the whole buffer, and the call returns once it is mapped.
        let mapped = unsafe {
            self.copy.enqueue_map_buffer(
                &memory.0,
                CL_BLOCKING,
                access,
                0,
                memory.1,
                &mut address,
                &[],
            )
        };
        mapped.map(|_| (memory, address)).map_err(failed("pinning host memory"))
    }

    fn unpin(&self, (memory, address): (Memory, cl_mem)) {
        // SAFETY: the mapping is forgotten here, and no queued work uses it.
        let unmapping = unsafe { self.copy.enqueue_unmap_mem_object(memory.0.get(), address, &[]) };
        let _ = unmapping.and_then(|event| event.wait());
    }

    fn free_host_memory(&mut self, lane: usize) {
        self.lanes[lane].host.take().into_iter().for_each(|host| self.unpin(host));
    }

    fn limits(&self, kernel: &Kernel) -> Result<Limits, Error> {
        let limits = || {
            let is_cpu = self.device.dev_type()? & CL_DEVICE_TYPE_CPU != 0;
            Ok(Limits {
                group_threads_max: kernel.get_work_group_size(self.device.id())?,
                groups_max: i32::MAX as usize,
                filling_threads: self.device.max_compute_units()? as usize
                    * UNIT_THREADS[usize::from(is_cpu)],
            })
        };
        limits().map_err(failed("querying the kernel"))
    }

    /// # Safety
    ///
    /// All of the kernel's arguments must be set.
    unsafe fn enqueue(&self, kernel: &Kernel, grid: Grid) -> Result<Event, ClError> {
        let threads = grid.groups * grid.group_threads;
        // SAFETY: each size points to one number, for the one dimension.
        unsafe {
            self.compute.enqueue_nd_range_kernel(
                kernel.get(),
                1,
                ptr::null(),
                &threads,
                &grid.group_threads,
                &[],
            )
        }
    }
}

/// Some drivers spin in their own wait, so this one looks and sleeps.
fn await_event(event: &Event) -> Result<(), Error> {
    let started = Instant::now();
    let finish = || {
        while event.command_execution_status()?.0 > CL_COMPLETE {
            std::thread::sleep((started.elapsed() / 8).min(Duration::from_millis(1)));
        }
        // This returns at once, with any error. Only a wait makes the copies visible to the host.
        event.wait()
    };
    finish().map_err(failed("running the kernel"))
}

fn reserved(buffers: &mut [Option<Memory>], buffer: Buffer) -> &mut memory::Buffer<u8> {
    &mut buffers[buffer.index()].as_mut().expect("the buffer has been reserved").0
}

impl Lane {
    fn bytes(&mut self, bytes: usize) -> &mut [u8] {
        let (_, address) =
            self.host.as_ref().filter(|held| held.0.1 >= bytes).expect("the lane has room");
        // SAFETY: the mapping is this long, and no queued work uses it.
        unsafe { std::slice::from_raw_parts_mut(address.cast(), bytes) }
    }
}

impl Backend for OpenCl {
    fn enter(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn room_bytes(&mut self) -> Result<usize, Error> {
        Ok(self.device.max_mem_alloc_size().map_err(failed("querying the device"))? as usize)
    }

    fn load(&mut self, source: &str) -> Result<Limits, Error> {
        let kernel = match self.kernels.iter().position(|(known, _)| known == source) {
            Some(place) => self.kernels.remove(place).1,
            None => {
                let program = self.build(source)?;
                let kernel = Kernel::create(&program, ENTRY);
                kernel
                    .map_err(failed("finding add_items"))
                    .map_err(|error| error.with_kind(ErrorKind::Unsupported))?
            }
        };
        let limits = self.limits(&kernel)?;
        self.kernels.push((source.into(), kernel));
        self.kernels.drain(..self.kernels.len().saturating_sub(KERNELS_MAX));
        Ok(limits)
    }

    fn reserve(&mut self, buffer: Buffer, bytes: usize) -> Result<(), Error> {
        // One that is too small is freed first: there may not be room for both.
        let held = self.buffers[buffer.index()].take().filter(|held| held.1 >= bytes);
        let held = held.map_or_else(|| self.allocate(CL_MEM_READ_WRITE, bytes.max(1)), Ok)?;
        self.buffers[buffer.index()] = Some(held);
        Ok(())
    }

    fn host_memory(&mut self, lane: usize, bytes: usize) -> Result<&mut [u8], Error> {
        if self.lanes[lane].host.as_ref().is_none_or(|held| held.0.1 < bytes) {
            self.free_host_memory(lane);
            self.lanes[lane].host = Some(self.pin(bytes)?);
        }
        Ok(self.lanes[lane].bytes(bytes))
    }

    fn upload(
        &mut self,
        lane: usize,
        to: Buffer,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        let (buffer, host) = (reserved(&mut self.buffers, to), self.lanes[lane].bytes(bytes));
        // SAFETY: OpenCL checks the range. The host memory stays until the lane's mark has been
        // waited for, and a queued command keeps the events that it waits for.
        let queued = unsafe {
            self.copy.enqueue_write_buffer(buffer, CL_NON_BLOCKING, offset, host, &[]).and_then(
                |uploaded| {
                    self.copy.flush()?;
                    self.compute.enqueue_barrier_with_wait_list(&[uploaded.get()])
                },
            )
        };
        queued.map(drop).map_err(failed("uploading"))
    }

    fn download(
        &mut self,
        lane: usize,
        from: Buffer,
        offset: usize,
        bytes: usize,
    ) -> Result<(), Error> {
        let (buffer, host) = (reserved(&mut self.buffers, from), self.lanes[lane].bytes(bytes));
        // SAFETY: as for an upload.
        let queued =
            unsafe { self.compute.enqueue_read_buffer(buffer, CL_NON_BLOCKING, offset, host, &[]) };
        queued.map(drop).map_err(failed("downloading"))
    }

    fn clear_sums(&mut self, bytes: usize) -> Result<(), Error> {
        let sums = reserved(&mut self.buffers, Buffer::Sums);
        // Some drivers fail to fill 2 GiB at once.
        hetrun_core::cut(0..bytes, 1 << 30).try_for_each(|part| {
            // SAFETY: OpenCL checks the range, and copies the pattern before it returns.
            let queued = unsafe {
                self.compute.enqueue_fill_buffer(sums, &[0; 8], part.start, part.len(), &[])
            };
            queued.map(drop).map_err(failed("clearing the sums"))
        })
    }

    fn launch(&mut self, grid: Grid, arguments: &[Argument]) -> Result<(), Error> {
        let (_, kernel) = self.kernels.last().expect("a kernel has been loaded");
        let mut set_arguments = || {
            // SAFETY: OpenCL checks the arguments' sizes against the kernel's, and copies them.
            (0..kernel.num_args()?).zip(arguments).try_for_each(|(index, argument)| unsafe {
                match *argument {
                    Argument::Memory(buffer) => {
                        kernel.set_arg(index, &reserved(&mut self.buffers, buffer).get())
                    }
                    Argument::Count(count) => kernel.set_arg(index, &(count as i64)),
                }
            })
        };
        // SAFETY: the arguments have just been set.
        let launched = set_arguments().and_then(|()| unsafe { self.enqueue(kernel, grid) });
        launched.map(drop).map_err(failed("launching the kernel"))
    }

    fn mark(&mut self, lane: usize) -> Result<(), Error> {
        // SAFETY: the list of events is empty.
        let mark = unsafe { self.compute.enqueue_marker_with_wait_list(&[]) };
        self.lanes[lane].mark = Some(mark.map_err(failed("running the kernel"))?);
        self.compute.flush().map_err(failed("running the kernel"))
    }

    fn wait(&mut self, lane: usize) -> Result<(), Error> {
        await_event(&self.lanes[lane].mark.take().expect("the lane has a mark"))
    }
}

impl Drop for OpenCl {
    fn drop(&mut self) {
        (0..LANES).for_each(|lane| self.free_host_memory(lane));
    }
}
