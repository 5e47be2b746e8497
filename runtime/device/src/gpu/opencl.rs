//! OpenCL through the system's ICD loader, loaded at run time.

use std::ptr;

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, CL_DEVICE_TYPE_CPU, Device};
use opencl3::error_codes::ClError;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::platform::get_platforms;
use opencl3::program::Program;
use opencl3::types::CL_BLOCKING;

use super::inventory::{Api, Gpu};
use super::{Backend, ENTRY, Sizes};
use crate::Launch;

/// The devices of all platforms, in the loader's order.
fn all_devices() -> Result<Vec<Device>, String> {
    let platforms = get_platforms().map_err(|_| "no OpenCL driver was found")?;
    let ids = platforms.iter().flat_map(|p| p.get_devices(CL_DEVICE_TYPE_ALL).unwrap_or_default());
    Ok(ids.map(Device::new).collect())
}

/// Every OpenCL device, CPUs included. Creates no context.
pub(super) fn list() -> Result<Vec<Gpu>, String> {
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
        is_cpu: device.dev_type()? & CL_DEVICE_TYPE_CPU != 0,
        vendor: device.vendor_id()?,
        uuid: has("cl_khr_device_uuid").then(|| device.uuid_khr().ok()).flatten(),
        pci,
        buffer_bytes: device.max_mem_alloc_size()?,
        problem: (!is_usable).then(|| "its driver reports it or its compiler unavailable".into()),
        ..Gpu::new(Api::OpenCl, ordinal, device.name()?.trim().into())
    })
}

fn failed(doing: &'static str) -> impl Fn(ClError) -> String {
    move |error| format!("OpenCL failed while {doing}: {error}")
}

/// A buffer that grows when it must.
#[derive(Default)]
struct Memory {
    buffer: Option<Buffer<u8>>,
    bytes: usize,
}

impl Memory {
    fn reserve(&mut self, context: &Context, bytes: usize) -> Result<&mut Buffer<u8>, ClError> {
        // A buffer that is too small is freed first: there may not be room for both.
        let buffer = match self.buffer.take().filter(|_| self.bytes >= bytes) {
            Some(buffer) => buffer,
            None => {
                // OpenCL refuses an empty buffer.
                self.bytes = bytes.max(1);
                // SAFETY: no host pointer is given.
                unsafe { Buffer::create(context, CL_MEM_READ_WRITE, self.bytes, ptr::null_mut()) }?
            }
        };
        Ok(self.buffer.insert(buffer))
    }

    fn fill(
        &mut self,
        context: &Context,
        queue: &CommandQueue,
        with: &[u8],
    ) -> Result<(), ClError> {
        let buffer = self.reserve(context, with.len())?;
        if !with.is_empty() {
            // SAFETY: the buffer is large enough, and the write has ended when the call returns.
            unsafe { queue.enqueue_write_buffer(buffer, CL_BLOCKING, 0, with, &[]) }?;
        }
        Ok(())
    }
}

pub(super) struct OpenCl {
    params: Memory,
    items: Memory,
    sums: Memory,
    kernel: Kernel,
    queue: CommandQueue,
    context: Context,
}

impl OpenCl {
    pub(super) fn open(ordinal: usize, source: &str, params: &[u8]) -> Result<Self, String> {
        let device = *all_devices()?.get(ordinal).ok_or("the OpenCL device has gone")?;
        let context = Context::from_device(&device).map_err(failed("creating a context"))?;
        let queue =
            CommandQueue::create_default(&context, 0).map_err(failed("creating a queue"))?;
        let program = Program::create_and_build_from_source(&context, source, "")
            .map_err(|log| format!("OpenCL cannot compile the kernel:\n{}", log.trim()))?;
        let kernel = Kernel::create(&program, ENTRY).map_err(failed("finding the kernel"))?;
        let mut memory = Memory::default();
        memory.fill(&context, &queue, params).map_err(failed("uploading parameters"))?;
        let (items, sums) = Default::default();
        Ok(Self { params: memory, items, sums, kernel, queue, context })
    }

    fn launch(&mut self, launch: Launch, sizes: Sizes) -> Result<(), ClError> {
        let buffers = [&mut self.sums, &mut self.params, &mut self.items];
        let threads = launch.groups * launch.group_threads;
        // SAFETY: the arguments match the documented signature of `add_items`, and the buffers
        // and the sizes outlive the launch, which has ended when this returns.
        unsafe {
            for (index, memory) in (0..).zip(buffers) {
                self.kernel.set_arg(index, &memory.reserve(&self.context, 0)?.get())?;
            }
            for (index, size) in (3..).zip(&sizes) {
                self.kernel.set_arg(index, size)?;
            }
            let (kernel, group) = (self.kernel.get(), &launch.group_threads);
            self.queue.enqueue_nd_range_kernel(kernel, 1, ptr::null(), &threads, group, &[])?.wait()
        }
    }
}

impl Backend for OpenCl {
    fn clear_sums(&mut self, count: usize) -> Result<(), String> {
        let bytes = count * size_of::<i64>();
        let sums =
            self.sums.reserve(&self.context, bytes).map_err(failed("allocating the sums"))?;
        // SAFETY: the buffer is large enough, and OpenCL copies the pattern before it returns.
        let fill = unsafe { self.queue.enqueue_fill_buffer(sums, &[0; 8], 0, bytes, &[]) };
        fill.map(drop).map_err(failed("clearing the sums"))
    }

    fn upload_items(&mut self, bytes: &[u8]) -> Result<(), String> {
        self.items.fill(&self.context, &self.queue, bytes).map_err(failed("uploading items"))
    }

    fn run(&mut self, launch: Launch, sizes: Sizes) -> Result<(), String> {
        self.launch(launch, sizes).map_err(failed("running the kernel"))
    }

    fn download_sums(&mut self, first: usize, sums: &mut [i64]) -> Result<(), String> {
        let (offset, bytes) = (first * size_of::<i64>(), bytemuck::cast_slice_mut(sums));
        let read = self.sums.reserve(&self.context, 0).and_then(|buffer| {
            // SAFETY: OpenCL checks the range, and the read has ended when the call returns.
            unsafe { self.queue.enqueue_read_buffer(buffer, CL_BLOCKING, offset, bytes, &[]) }
        });
        read.map(drop).map_err(failed("downloading the sums"))
    }
}
