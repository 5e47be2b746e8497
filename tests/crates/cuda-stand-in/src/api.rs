//! The exported entry points. Each has the contract of the driver function of its name: pointers
//! are null or valid for what that function does with them. Handles are passed as integers.

#![allow(non_snake_case)]

use std::ffi::{CStr, c_char};

use std::sync::{Arc, Mutex, OnceLock};

use crate::context::{Event, Record, Work, find, new_handle};
use crate::cubin;
use crate::driver::{CURRENT, Call, Driver};
use crate::ptx::Launch;
use crate::settings::{FaultKind, Settings};
use crate::status::{self, Outcome, Status, check};
use crate::streams::DEFAULT;

static DRIVER: OnceLock<Outcome<Mutex<Driver>>> = OnceLock::new();

pub type Out<'a, T> = Option<&'a mut T>;

pub fn put<T>(out: Out<T>, value: T) -> Outcome {
    out.map(|out| *out = value).ok_or(Status::InvalidValue)
}

fn with_driver(body: impl FnOnce(&mut Driver) -> Outcome) -> Outcome {
    let Some(Ok(driver)) = DRIVER.get() else { return Err(Status::NotInitialized) };
    body(&mut *driver.lock().map_err(|_| Status::Unknown)?)
}

pub fn in_context(body: impl FnOnce(&mut Call) -> Outcome) -> Outcome {
    with_driver(|driver| body(&mut driver.current()?))
}

/// Exports functions that return an `Outcome`, and stops panics at the boundary.
macro_rules! export {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> i32 {
            let body = std::panic::AssertUnwindSafe(move || -> Outcome { $body });
            let outcome = std::panic::catch_unwind(body);
            outcome.unwrap_or(Err(Status::Unknown)).map_or_else(|status| status as i32, |()| 0)
        }
    )*};
}

pub(crate) use export;

// The driver and its devices.
export! {
    fn cuInit(flags: u32) {
        check(flags == 0)?;
        let driver = DRIVER.get_or_init(|| Driver::start().map(Mutex::new));
        driver.as_ref().map(drop).map_err(|&status| status)
    }
    fn cuDriverGetVersion(out: Out<i32>) {
        put(out, Settings::read()?.driver_version)
    }
    // NVRTC asks for the driver's private interface to its cache, and does without it.
    fn cuGetExportTable(out: Out<usize>, _id: usize) {
        put(out, 0).and(Err(Status::NotFound))
    }
    fn cuGetErrorName(code: i32, out: Out<*const c_char>) {
        describe(code, 0, out)
    }
    fn cuGetErrorString(code: i32, out: Out<*const c_char>) {
        describe(code, 1, out)
    }
    fn cuDeviceGetCount(out: Out<i32>) {
        with_driver(|driver| put(out, driver.count() as i32))
    }
    fn cuDeviceGet(out: Out<i32>, ordinal: i32) {
        with_driver(|driver| driver.device(ordinal).and_then(|_| put(out, ordinal)))
    }
    fn cuDeviceGetName(out: *mut u8, length: i32, device: i32) {
        check(!out.is_null() && length > 0)?;
        with_driver(|driver| {
            let mut name = format!("CUDA stand-in (not a GPU) #{}", driver.device(device)?.gpu);
            name.truncate(length as usize - 1);
            name.push('\0');
            // SAFETY: the caller has room for `length` bytes.
            unsafe { out.copy_from(name.as_ptr(), name.len()) };
            Ok(())
        })
    }
    fn cuDeviceGetUuid(out: Out<[u8; 16]>, device: i32) {
        uuid(out, device)
    }
    fn cuDeviceGetUuid_v2(out: Out<[u8; 16]>, device: i32) {
        uuid(out, device)
    }
    fn cuDeviceTotalMem_v2(out: Out<usize>, device: i32) {
        with_driver(|driver| {
            driver.device(device)?;
            put(out, driver.settings.memory_bytes)
        })
    }
    fn cuDeviceGetAttribute(out: Out<i32>, attribute: u32, device: i32) {
        with_driver(|driver| put(out, driver.attribute(attribute as usize, device)?))
    }
}

fn describe(code: i32, part: usize, out: Out<*const c_char>) -> Outcome {
    let texts = status::describe(code);
    put(out, texts.map_or(std::ptr::null(), |texts| texts[part].as_ptr()))?;
    check(texts.is_some())
}

fn uuid(out: Out<[u8; 16]>, device: i32) -> Outcome {
    with_driver(|driver| {
        let gpu = driver.device(device)?.gpu;
        put(out, driver.settings.uuid(gpu))
    })
}

// Contexts.
export! {
    fn cuDevicePrimaryCtxRetain(out: Out<usize>, device: i32) {
        with_driver(|driver| put(out, driver.retain(device)?))
    }
    fn cuDevicePrimaryCtxRelease_v2(device: i32) {
        with_driver(|driver| driver.release(device))
    }
    fn cuDevicePrimaryCtxSetFlags_v2(device: i32, flags: u32) {
        with_driver(|driver| driver.device(device).map(|device| device.flags = flags))
    }
    fn cuCtxSetCurrent(context: usize) {
        with_driver(|driver| {
            (context <= driver.count()).then(|| CURRENT.set(context)).ok_or(Status::InvalidContext)
        })
    }
    fn cuCtxGetCurrent(out: Out<usize>) {
        with_driver(|_| put(out, CURRENT.get()))
    }
    fn cuCtxSynchronize() {
        in_context(|call| {
            call.wait(format_args!("cuCtxSynchronize"), call.context_spins(), |it| it.finish())
        })
    }
}

// Memory.
export! {
    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        in_context(|call| {
            put(free, call.context.memory.free_bytes).and(put(total, call.settings.memory_bytes))
        })
    }
    fn cuMemAlloc_v2(out: Out<u64>, bytes: usize) {
        in_context(|call| {
            check(bytes > 0)?;
            if call.is_struck(FaultKind::OutOfMemory) {
                return Err(Status::OutOfMemory);
            }
            let address = call.context.memory.allocate(bytes)?;
            call.log(format_args!("cuMemAlloc bytes={bytes} address={address:#x}"));
            put(out, address)
        })
    }
    fn cuMemFree_v2(address: u64) {
        in_context(|call| {
            call.log(format_args!("cuMemFree address={address:#x}"));
            call.context.finish()?;
            if address == 0 { Ok(()) } else { call.context.memory.free(address) }
        })
    }
    fn cuMemHostAlloc(out: Out<usize>, bytes: usize, _flags: u32) {
        in_context(|call| {
            check(bytes > 0)?;
            if call.is_struck(FaultKind::OutOfPinnedMemory) {
                return Err(Status::OutOfMemory);
            }
            call.log(format_args!("cuMemHostAlloc bytes={bytes}"));
            put(out, call.context.pinned.allocate(bytes)?)
        })
    }
    fn cuMemFreeHost(address: usize) {
        in_context(|call| {
            call.log(format_args!("cuMemFreeHost"));
            call.context.finish()?;
            if address == 0 { Ok(()) } else { call.context.pinned.free(address) }
        })
    }
    fn cuMemcpyHtoDAsync_v2(device: u64, host: usize, bytes: usize, stream: usize) {
        let work = Work::Upload { device, host, bytes };
        transfer("cuMemcpyHtoDAsync", stream, device, Some(host), bytes, work)
    }
    fn cuMemcpyDtoHAsync_v2(host: usize, device: u64, bytes: usize, stream: usize) {
        let work = Work::Download { device, host, bytes };
        transfer("cuMemcpyDtoHAsync", stream, device, Some(host), bytes, work)
    }
    fn cuMemsetD8Async(device: u64, value: u8, bytes: usize, stream: usize) {
        let work = Work::Fill { device, value, bytes };
        transfer("cuMemsetD8Async", stream, device, None, bytes, work)
    }
    fn cuMemcpyHtoD_v2(device: u64, host: *const u8, bytes: usize) {
        check(!host.is_null())?;
        // SAFETY: the caller's buffer has that many bytes.
        copy_now("cuMemcpyHtoD", device, bytes, |to| unsafe { host.copy_to(to, bytes) })
    }
    fn cuMemcpyDtoH_v2(host: *mut u8, device: u64, bytes: usize) {
        check(!host.is_null())?;
        // SAFETY: as above.
        copy_now("cuMemcpyDtoH", device, bytes, |from| unsafe { host.copy_from(from, bytes) })
    }
}

fn transfer(
    name: &str,
    stream: usize,
    device: u64,
    host: Option<usize>,
    bytes: usize,
    work: Work,
) -> Outcome {
    in_context(|call| {
        if bytes == 0 {
            return Ok(());
        }
        call.context.memory.range(device, bytes)?;
        host.map(|host| call.context.pinned.range(host, bytes)).transpose()?;
        call.log(format_args!("{name} stream={stream} bytes={bytes} address={device:#x}"));
        call.context.streams.push(stream, work).map(drop)
    })
}

fn copy_now(name: &str, device: u64, bytes: usize, copy: impl FnOnce(*mut u8)) -> Outcome {
    in_context(|call| {
        call.log(format_args!("{name} bytes={bytes} address={device:#x}"));
        call.context.finish_stream(DEFAULT)?;
        if bytes > 0 {
            copy(call.context.memory.range(device, bytes)?.as_mut_ptr());
        }
        Ok(())
    })
}

// Streams and events.
export! {
    fn cuStreamCreate(out: Out<usize>, flags: u32) {
        in_context(|call| {
            check(flags <= 1)?;
            let handle = new_handle();
            call.context.streams.create(handle, flags == 0);
            put(out, handle)
        })
    }
    fn cuStreamDestroy_v2(stream: usize) {
        in_context(|call| call.context.streams.destroy(stream))
    }
    fn cuStreamSynchronize(stream: usize) {
        in_context(|call| {
            let what = format_args!("cuStreamSynchronize stream={stream}");
            call.wait(what, call.context_spins(), |context| context.finish_stream(stream))
        })
    }
    fn cuStreamWaitEvent(stream: usize, event: usize, flags: u32) {
        in_context(|call| {
            check(flags == 0)?;
            let point = find(&mut call.context.events, event)?.record.as_ref().map(|it| it.point);
            let what = format_args!("cuStreamWaitEvent stream={stream} event={event}");
            call.wait(what, false, |context| match point {
                Some(point) => context.streams.push_wait(stream, point),
                None => context.streams.end(stream).map(drop),
            })
        })
    }
    fn cuEventCreate(out: Out<usize>, flags: u32) {
        in_context(|call| {
            check(flags <= 3)?;
            let handle = new_handle();
            let event = Event { is_blocking: flags & 1 != 0, is_timed: flags & 2 == 0, record: None };
            call.context.events.insert(handle, event);
            put(out, handle)
        })
    }
    fn cuEventDestroy_v2(event: usize) {
        in_context(|call| call.context.events.remove(&event).map(drop).ok_or(Status::InvalidHandle))
    }
    fn cuEventRecord(event: usize, stream: usize) {
        in_context(|call| {
            call.log(format_args!("cuEventRecord stream={stream} event={event}"));
            let event = find(&mut call.context.events, event)?;
            let time = Arc::new(OnceLock::new());
            let point = call.context.streams.push(stream, Work::Stamp(time.clone()))?;
            event.record = Some(Record { point, time, was_queried: false });
            Ok(())
        })
    }
    fn cuEventSynchronize(event: usize) {
        in_context(|call| {
            let found = find(&mut call.context.events, event)?;
            let (spins, point) = (!found.is_blocking, found.record.as_ref().map(|it| it.point));
            let what = format_args!("cuEventSynchronize event={event}");
            call.wait(what, spins, |context| point.map_or(Ok(()), |point| context.reach(point)))
        })
    }
    fn cuEventQuery(event: usize) {
        in_context(|call| {
            let context = &mut *call.context;
            let Some(record) = &mut find(&mut context.events, event)?.record else { return Ok(()) };
            // The second query runs the work, so that polling ends.
            let point = record.point;
            let is_repeat = std::mem::replace(&mut record.was_queried, true);
            if is_repeat || context.streams.has_reached(point) {
                context.reach(point)
            } else {
                Err(Status::NotReady)
            }
        })
    }
    fn cuEventElapsedTime(out: Out<f32>, start: usize, end: usize) {
        elapsed_ms(out, start, end)
    }
    fn cuEventElapsedTime_v2(out: Out<f32>, start: usize, end: usize) {
        elapsed_ms(out, start, end)
    }
}

fn elapsed_ms(out: Out<f32>, start: usize, end: usize) -> Outcome {
    in_context(|call| {
        let mut time = |event| {
            let event = find(&mut call.context.events, event)?;
            let record = event.record.as_ref().filter(|_| event.is_timed);
            record.ok_or(Status::InvalidHandle)?.time.get().copied().ok_or(Status::NotReady)
        };
        let (start, end) = (time(start)?, time(end)?);
        put(out, ((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1e3)
    })
}

// Modules and launches.
export! {
    fn cuModuleLoadData(out: Out<usize>, image: *const u8) {
        in_context(|call| {
            check(!image.is_null())?;
            // SAFETY: the caller passes a cubin or PTX text.
            let text = unsafe { cubin::ptx_of(image) }?;
            call.settings.holds.pass("module", || call.log(format_args!("held step=module")));
            let module = call.context.load(&text, call.settings)?;
            call.log(format_args!("cuModuleLoadData module={module}"));
            put(out, module)
        })
    }
    fn cuModuleUnload(module: usize) {
        in_context(|call| call.context.unload(module))
    }
    fn cuModuleGetFunction(out: Out<usize>, module: usize, name: *const c_char) {
        in_context(|call| {
            check(!name.is_null())?;
            // SAFETY: the caller passes a C string.
            let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
            let module = find(&mut call.context.modules, module)?;
            put(out, *module.functions.get(&*name).ok_or(Status::NotFound)?)
        })
    }
    fn cuFuncGetAttribute(out: Out<i32>, attribute: u32, function: usize) {
        in_context(|call| {
            let kernel = find(&mut call.context.functions, function)?;
            let value = match attribute {
                0 => kernel.threads_max as usize,
                1 => kernel.shared_bytes,
                _ => return Err(Status::InvalidValue.because(format!("no attribute {attribute}"))),
            };
            put(out, value as i32)
        })
    }
    fn cuLaunchKernel(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32,
        block_x: u32, block_y: u32, block_z: u32, shared_bytes: u32,
        stream: usize, params: *const *const u8, extra: usize,
    ) {
        in_context(|call| {
            let kernel = find(&mut call.context.functions, function)?.clone();
            check(extra == 0 && (kernel.param_sizes.is_empty() || !params.is_null()))?;
            let mut launch = Launch {
                grid: [grid_x, grid_y, grid_z],
                block: [block_x, block_y, block_z],
                dynamic_bytes: shared_bytes as usize,
                params: Vec::new(),
            };
            kernel.check(&launch, call.settings)?;
            for (index, &size) in kernel.param_sizes.iter().enumerate() {
                // SAFETY: the caller passes a pointer to each parameter that the entry declares.
                launch.params.extend(unsafe { std::slice::from_raw_parts(*params.add(index), size) });
            }
            call.log(format_args!(
                "cuLaunchKernel stream={stream} name={} grid={grid_x},{grid_y},{grid_z} \
                 block={block_x},{block_y},{block_z}",
                kernel.name
            ));
            std::hint::black_box(vec![1_u8; call.settings.leak_bytes].leak());
            let is_struck = call.is_struck(FaultKind::Sticky);
            let work = if is_struck { Work::InjectedFault } else { Work::Launch(kernel, launch) };
            call.context.streams.push(stream, work).map(drop)
        })
    }
}
