//! A model's operations through OpenCL.

use std::collections::HashMap;

use hetrun_core::Error;
use opencl3::command_queue::{CL_QUEUE_PROFILING_ENABLE, CommandQueue};
use opencl3::event::Event;
use opencl3::kernel::Kernel;
use opencl3::memory::{CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;
use opencl3::types::{CL_NON_BLOCKING, cl_mem};

use super::{Memory, OpenCl, await_event, failed};
use crate::gpu::launch::{Grid, Limits};
use crate::gpu::layers::streams::{Stream, Streams};
use crate::gpu::stopwatch::Stamps;
use crate::offload::engine::Product;
use crate::{Argument, Tensor};

const VALUE_BYTES: usize = size_of::<f32>();

pub(in crate::gpu) struct OpenClStreams {
    buffers: Vec<Memory>,
    pinned: Vec<(Memory, cl_mem)>,
    kernels: HashMap<String, (Kernel, Limits)>,
    program: Option<Program>,
    opencl: OpenCl,
}

// SAFETY: as for `OpenCl`.
unsafe impl Send for OpenClStreams {}

impl OpenClStreams {
    pub(in crate::gpu) fn open(ordinal: usize) -> Result<Self, Error> {
        let (buffers, pinned, kernels, program) = Default::default();
        let opencl = OpenCl::with_queues(ordinal, CL_QUEUE_PROFILING_ENABLE)?;
        Ok(Self { buffers, pinned, kernels, program, opencl })
    }
}

fn queue(opencl: &OpenCl, stream: Stream) -> &CommandQueue {
    match stream {
        Stream::Copy => &opencl.copy,
        Stream::Compute => &opencl.compute,
    }
}

fn mapped((memory, address): &mut (Memory, cl_mem)) -> &mut [u8] {
    // SAFETY: the mapping is this long, and no queued work uses it.
    unsafe { std::slice::from_raw_parts_mut(address.cast(), memory.1) }
}

impl Streams for OpenClStreams {
    type Event = Event;
    type Pinned = usize;

    fn enter(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn free_bytes(&mut self) -> Result<usize, Error> {
        Ok(self.opencl.device.global_mem_size().map_err(failed("querying the device"))? as usize)
    }

    fn load(&mut self, source: &str) -> Result<(), Error> {
        self.kernels.clear();
        self.program = Some(self.opencl.build(source)?);
        Ok(())
    }

    fn allocate(&mut self, buffers: &[usize]) -> Result<(), Error> {
        self.pinned.drain(..).for_each(|pinned| self.opencl.unpin(pinned));
        self.buffers.clear();
        for values in buffers {
            self.buffers
                .push(self.opencl.allocate(CL_MEM_READ_WRITE, values.max(&1) * VALUE_BYTES)?);
        }
        Ok(())
    }

    fn pin(&mut self, values: usize) -> Result<usize, Error> {
        self.pinned.push(self.opencl.pin(values.max(1) * VALUE_BYTES)?);
        Ok(self.pinned.len() - 1)
    }

    fn host(&mut self, pinned: usize) -> &mut [f32] {
        bytemuck::cast_slice_mut(mapped(&mut self.pinned[pinned]))
    }

    fn upload(&mut self, stream: Stream, to: Tensor, from: usize) -> Result<(), Error> {
        let host = &mapped(&mut self.pinned[from])[..to.values * VALUE_BYTES];
        let (buffer, at) = (&mut self.buffers[to.buffer].0, to.start * VALUE_BYTES);
        // SAFETY: OpenCL checks the range, and the host memory stays until the queue has been waited for.
        let queued = unsafe {
            queue(&self.opencl, stream).enqueue_write_buffer(buffer, CL_NON_BLOCKING, at, host, &[])
        };
        queued.map(drop).map_err(failed("uploading"))
    }

    fn download(&mut self, to: usize, from: Tensor) -> Result<(), Error> {
        let host = &mut mapped(&mut self.pinned[to])[..from.values * VALUE_BYTES];
        let (buffer, at) = (&self.buffers[from.buffer].0, from.start * VALUE_BYTES);
        // SAFETY: as for an upload.
        let queued = unsafe {
            self.opencl.compute.enqueue_read_buffer(buffer, CL_NON_BLOCKING, at, host, &[])
        };
        queued.map(drop).map_err(failed("downloading"))
    }

    fn limits(&mut self, name: &str) -> Result<Limits, Error> {
        if !self.kernels.contains_key(name) {
            let kernel =
                Kernel::create(self.program.as_ref().expect("a source has been loaded"), name);
            let kernel = kernel.map_err(failed(&format!("finding {name}")))?;
            let limits = self.opencl.limits(&kernel)?;
            self.kernels.insert(name.into(), (kernel, limits));
        }
        Ok(self.kernels[name].1)
    }

    fn launch(&mut self, name: &str, grid: Grid, arguments: &[Argument]) -> Result<(), Error> {
        self.limits(name)?;
        let (kernel, mut indices) = (&self.kernels[name].0, 0..);
        let mut index = || indices.next().unwrap_or_default();
        // SAFETY: OpenCL checks the arguments' number and sizes against the kernel's, and copies them.
        let launched = unsafe {
            let set = arguments.iter().try_for_each(|argument| match *argument {
                Argument::Tensor(tensor) => {
                    kernel.set_arg(index(), &self.buffers[tensor.buffer].0.get())?;
                    kernel.set_arg(index(), &(tensor.start as i64))
                }
                Argument::Count(count) => kernel.set_arg(index(), &(count as i64)),
                Argument::Number(number) => kernel.set_arg(index(), &number),
            });
            set.and_then(|()| self.opencl.enqueue(kernel, grid))
        };
        launched.map(drop).map_err(|error| failed(&format!("launching {name}"))(error))
    }

    fn multiply(&mut self, _: Product) -> Result<bool, Error> {
        Ok(false)
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Error> {
        self.opencl.stamp(stream)
    }

    fn order(&mut self, stream: Stream, event: &Event) -> Result<(), Error> {
        // SAFETY: a queued command keeps the events that it waits for.
        let queued =
            unsafe { queue(&self.opencl, stream).enqueue_barrier_with_wait_list(&[event.get()]) };
        queued.map(drop).map_err(failed("running the model"))
    }

    fn wait(&mut self, event: &Event) -> Result<(), Error> {
        self.opencl.await_stamp(event)
    }

    fn elapsed_s(&mut self, span: [&Event; 2]) -> f64 {
        self.opencl.between_s(span)
    }
}

impl Stamps for OpenCl {
    type Stamp = Event;

    fn stamp(&mut self, stream: Stream) -> Result<Event, Error> {
        let queue = queue(self, stream);
        // SAFETY: the list of events is empty.
        let event = unsafe { queue.enqueue_marker_with_wait_list(&[]) };
        // Another queue may wait only for what has been flushed.
        event.and_then(|event| queue.flush().map(|()| event)).map_err(failed("running a kernel"))
    }

    fn await_stamp(&mut self, event: &Event) -> Result<(), Error> {
        await_event(event)
    }

    fn between_s(&mut self, span: [&Event; 2]) -> f64 {
        match span.map(Event::profiling_command_end) {
            [Ok(start_ns @ 1..), Ok(end_ns)] => end_ns.saturating_sub(start_ns) as f64 / 1e9,
            _ => 0.0,
        }
    }
}

impl Drop for OpenClStreams {
    fn drop(&mut self) {
        let _ = self.allocate(&[]);
    }
}
