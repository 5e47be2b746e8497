//! A model's operations through CUDA.

use std::collections::HashMap;
use std::ffi::c_void;
use std::ptr::null_mut;

use cudarc::driver::sys;
use hetrun_core::Error;

use super::cublas::Cublas;
use super::{Cuda, check, fetch};
use crate::gpu::backend::Backend;
use crate::gpu::launch::{Grid, Limits};
use crate::gpu::layers::streams::{Stream, Streams};
use crate::gpu::stopwatch::Stamps;
use crate::offload::engine::Product;
use crate::{Argument, Tensor};

const VALUE_BYTES: usize = size_of::<f32>();

pub(in crate::gpu) struct Event(sys::CUevent);

// SAFETY: an event belongs to the context and to no thread, and has a single owner.
unsafe impl Send for Event {}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: it is given back once. The driver keeps it for as long as queued work needs it.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

pub(in crate::gpu) struct CudaStreams {
    cublas: Option<Cublas>,
    /// Zero for an empty one.
    buffers: Vec<sys::CUdeviceptr>,
    pinned: Vec<(*mut c_void, usize)>,
    module: sys::CUmodule,
    kernels: HashMap<String, (sys::CUfunction, Limits)>,
    /// Dropped last, with the context.
    cuda: Cuda,
}

// SAFETY: as for `Cuda`.
unsafe impl Send for CudaStreams {}

impl CudaStreams {
    pub(in crate::gpu) fn open(ordinal: usize) -> Result<Self, Error> {
        let cuda = Cuda::open(ordinal)?;
        let (buffers, pinned, kernels) = Default::default();
        let cublas = Cublas::find(cuda.compute);
        if cublas.is_none() {
            eprintln!(
                "warning: cuBLAS was not found, so products are slower; load the CUDA module"
            );
        }
        Ok(Self { cublas, buffers, pinned, module: null_mut(), kernels, cuda })
    }

    fn address(&self, tensor: Tensor) -> sys::CUdeviceptr {
        self.buffers[tensor.buffer] + (tensor.start * VALUE_BYTES) as u64
    }

    /// Both ends of a copy, and its length in bytes.
    fn ends(&self, tensor: Tensor, pinned: usize) -> (sys::CUdeviceptr, *mut c_void, usize) {
        let (host, values) = self.pinned[pinned];
        assert!(tensor.values <= values, "a copy exceeds its pinned memory");
        (self.address(tensor), host, tensor.values * VALUE_BYTES)
    }

    fn kernel(&mut self, name: &str) -> Result<(sys::CUfunction, Limits), Error> {
        if !self.kernels.contains_key(name) {
            self.kernels.insert(name.into(), self.cuda.function(self.module, name)?);
        }
        Ok(self.kernels[name])
    }
}

impl Streams for CudaStreams {
    type Event = Event;
    type Pinned = usize;

    fn enter(&mut self) -> Result<(), Error> {
        self.cuda.enter()
    }

    fn free_bytes(&mut self) -> Result<usize, Error> {
        self.cuda.room_bytes()
    }

    fn load(&mut self, source: &str) -> Result<(), Error> {
        self.kernels.clear();
        self.cuda.module(source).map(|module| self.module = module)
    }

    fn allocate(&mut self, buffers: &[usize]) -> Result<(), Error> {
        // SAFETY: no queued work uses them, and they are forgotten here.
        unsafe {
            self.buffers.drain(..).filter(|at| *at != 0).for_each(|at| _ = sys::cuMemFree_v2(at));
            self.pinned.drain(..).for_each(|(host, _)| _ = sys::cuMemFreeHost(host));
        }
        for bytes in buffers.iter().map(|values| values * VALUE_BYTES) {
            // SAFETY: the driver writes one address.
            let allocate = |address| unsafe { sys::cuMemAlloc_v2(address, bytes) };
            let doing = format!("allocating {bytes} bytes");
            self.buffers.push(if bytes == 0 { 0 } else { fetch(&doing, 0, allocate)? });
        }
        Ok(())
    }

    fn pin(&mut self, values: usize) -> Result<usize, Error> {
        // SAFETY: the driver writes one address.
        let allocate = |at| unsafe { sys::cuMemHostAlloc(at, values.max(1) * VALUE_BYTES, 0) };
        let doing = "pinning host memory (see --tensor-offload-pin-memory)";
        self.pinned.push((fetch(doing, null_mut(), allocate)?, values));
        Ok(self.pinned.len() - 1)
    }

    fn host(&mut self, pinned: usize) -> &mut [f32] {
        let (host, values) = self.pinned[pinned];
        // SAFETY: the memory is aligned and this long, and no queued work uses it.
        unsafe { std::slice::from_raw_parts_mut(host.cast(), values) }
    }

    fn upload(&mut self, stream: Stream, to: Tensor, from: usize) -> Result<(), Error> {
        let ((device, host, bytes), stream) = (self.ends(to, from), self.cuda.stream(stream));
        // SAFETY: both ends hold `bytes`, and stay until the stream has been waited for.
        check("uploading", unsafe { sys::cuMemcpyHtoDAsync_v2(device, host, bytes, stream) })
    }

    fn download(&mut self, to: usize, from: Tensor) -> Result<(), Error> {
        let ((device, host, bytes), stream) = (self.ends(from, to), self.cuda.compute);
        // SAFETY: as for an upload.
        check("downloading", unsafe { sys::cuMemcpyDtoHAsync_v2(host, device, bytes, stream) })
    }

    fn limits(&mut self, kernel: &str) -> Result<Limits, Error> {
        self.kernel(kernel).map(|(_, limits)| limits)
    }

    fn launch(&mut self, kernel: &str, grid: Grid, arguments: &[Argument]) -> Result<(), Error> {
        // A `float` is read from the first four bytes of its value.
        let values = arguments.iter().flat_map(|argument| match *argument {
            Argument::Tensor(tensor) => {
                [Some(self.buffers[tensor.buffer]), Some(tensor.start as u64)]
            }
            Argument::Count(count) => [Some(count as u64), None],
            Argument::Number(number) => [Some(number.to_bits().into()), None],
        });
        let values = values.flatten().collect();
        let function = self.kernel(kernel)?.0;
        self.cuda.launch_function(function, grid, values)
    }

    fn multiply(&mut self, product: Product) -> Result<bool, Error> {
        let tensors = [product.result, product.left.tensor, product.right.tensor];
        let addresses = tensors.map(|tensor| self.address(tensor));
        // SAFETY: the tensors lie within their buffers, which stay while work is queued.
        self.cublas
            .as_ref()
            .map_or(Ok(false), |cublas| unsafe { cublas.multiply(product, addresses) })
    }

    fn record(&mut self, stream: Stream) -> Result<Event, Error> {
        self.cuda.stamp(stream)
    }

    fn order(&mut self, stream: Stream, event: &Event) -> Result<(), Error> {
        // SAFETY: both handles belong to the context.
        check("running the model", unsafe {
            sys::cuStreamWaitEvent(self.cuda.stream(stream), event.0, 0)
        })
    }

    fn wait(&mut self, event: &Event) -> Result<(), Error> {
        self.cuda.await_stamp(event)
    }

    fn elapsed_s(&mut self, span: [&Event; 2]) -> f64 {
        self.cuda.between_s(span)
    }
}

impl Cuda {
    fn stream(&self, stream: Stream) -> sys::CUstream {
        match stream {
            Stream::Copy => self.copy,
            Stream::Compute => self.compute,
        }
    }
}

impl Stamps for Cuda {
    type Stamp = Event;

    fn stamp(&mut self, stream: Stream) -> Result<Event, Error> {
        // A wait for any other kind of event spins a core.
        let flags = sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC as u32;
        // SAFETY: the driver writes one handle.
        let create = |event| unsafe { sys::cuEventCreate(event, flags) };
        let event = Event(fetch("creating an event", null_mut(), create)?);
        // SAFETY: both handles belong to the context.
        check("running a kernel", unsafe { sys::cuEventRecord(event.0, self.stream(stream)) })?;
        Ok(event)
    }

    fn await_stamp(&mut self, event: &Event) -> Result<(), Error> {
        // SAFETY: the event belongs to the context.
        check("running a kernel", unsafe { sys::cuEventSynchronize(event.0) })
    }

    fn between_s(&mut self, [start, end]: [&Event; 2]) -> f64 {
        type Elapsed = unsafe extern "C" fn(*mut f32, sys::CUevent, sys::CUevent) -> sys::CUresult;
        let mut time_ms = 0.0;
        // SAFETY: this is the documented signature, and the driver writes one number. It is looked up
        // here since `cudarc` would call a version that drivers before 12.8 lack.
        unsafe {
            let elapsed = sys::culib().get::<Elapsed>(b"cuEventElapsedTime");
            let _ = elapsed.map(|elapsed| elapsed(&raw mut time_ms, start.0, end.0));
        }
        f64::from(time_ms).max(0.0) / 1e3
    }
}

impl Drop for CudaStreams {
    fn drop(&mut self) {
        let _ = self.allocate(&[]);
    }
}
