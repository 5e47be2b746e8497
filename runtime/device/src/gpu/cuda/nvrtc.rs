//! NVIDIA's run-time compiler.
//!
//! It is loaded here and not through `cudarc`, which takes the first that it finds. A node may have
//! two, of which only one suits its driver or its card.
//!
//! Loading it takes long, so the kernel cache also keeps the version of the one that suits. A job
//! whose kernels are all in the cache then never loads it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr::{null, null_mut};

use hetrun_core::Error;
use libloading::Library;

use super::libraries;
use crate::cache::cached;
use crate::gpu::arithmetic::Arithmetic;
use crate::gpu::source::shows_compiler_log;

/// NVRTC 11 rejects `-std=c++20`.
const MAJOR_MIN: c_int = 12;
/// NVRTC 11 is looked for only to tell the user that it is too old.
const NAMES: [&str; 4] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so", "libnvrtc.so.11.2"];
const BY_PIP: &str = "pip install nvidia-cuda-nvrtc-cu12";

/// Functions need no `__device__`. Line numbers let `compute-sanitizer` name a source line, at no cost
/// in speed. Warning 177 is about the prelude's unused functions. C++20 has C's named initialisers.
const OPTIONS: [&CStr; 5] = [
    c"-default-device",
    c"-lineinfo",
    c"--ptxas-options=-v",
    c"--diag-suppress=177",
    c"-std=c++20",
];

type NvrtcProgram = *mut c_void;

pub(super) fn old_driver(version: i32) -> Error {
    Error::unsupported(format!(
        "the driver is for CUDA {}.{}, older than NVRTC {MAJOR_MIN}; update it to release 525 or later",
        version / 1000,
        version % 1000 / 10
    ))
}

/// Compiles plain CUDA `source` to machine code for a compute capability, as hetrun's own kernels
/// are, for a driver of `driver_version`.
pub fn compile_for_cuda(
    source: &str,
    capability: i32,
    driver_version: i32,
) -> Result<Vec<u8>, Error> {
    Nvrtc::find(driver_version, capability)?.compile(source)
}

/// A compiler that suits one GPU and its driver.
pub(crate) struct Nvrtc {
    version: Vec<u8>,
    driver_version: i32,
    capability: i32,
}

impl Nvrtc {
    pub(super) fn find(driver_version: i32, capability: i32) -> Result<Self, Error> {
        let needs = format!("NVRTC for driver {driver_version} and sm_{capability}");
        let version =
            cached(&[needs.as_bytes(), libraries::fingerprint(&NAMES).as_bytes()], || {
                LoadedNvrtc::find(driver_version, capability)
                    .map(|found| format!("{:?}", found.version).into_bytes())
            })?;
        Ok(Self { version, driver_version, capability })
    }

    /// Compiles to machine code and not to PTX, which a driver of an earlier minor version would refuse.
    pub(super) fn compile(&self, source: &str) -> Result<Vec<u8>, Error> {
        let run = || LoadedNvrtc::find(self.driver_version, self.capability)?.run(source);
        if shows_compiler_log() {
            return run();
        }
        let settings = format!("NVRTC sm_{} {OPTIONS:?}", self.capability);
        cached(&[settings.as_bytes(), &self.version, source.as_bytes()], run)
    }
}

struct LoadedNvrtc {
    library: &'static Library,
    version: [c_int; 2],
    capability: i32,
}

impl LoadedNvrtc {
    fn find(driver_version: i32, capability: i32) -> Result<Self, Error> {
        if driver_version / 1000 < MAJOR_MIN {
            return Err(old_driver(driver_version));
        }
        let mut first_objection = None;
        for (library, folder) in libraries::load(&NAMES) {
            match Self::vet(library, driver_version, capability) {
                Ok(nvrtc) => {
                    libraries::preload(&folder, "libnvrtc-builtins.so.");
                    return Ok(nvrtc);
                }
                Err(objection) => first_objection.get_or_insert(objection),
            };
        }
        Err(first_objection.unwrap_or_else(|| Error::unsupported(format!(
            "NVRTC (libnvrtc.so.12 or .13) was not found; load the CUDA module, add the library's \
             folder to LD_LIBRARY_PATH, or {BY_PIP}"
        ))))
    }

    fn vet(library: &'static Library, driver_version: i32, capability: i32) -> Result<Self, Error> {
        let mut own = Self { library, version: [0; 2], capability };
        let (mut count, [mut major, mut minor]) = (0, own.version);
        type Numbers = unsafe extern "C" fn(*mut c_int) -> c_int;
        // SAFETY: these are the documented signatures, and the list has the length that was reported.
        let known = unsafe {
            own.symbol::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &raw mut major,
                &raw mut minor,
            );
            own.symbol::<Numbers>("nvrtcGetNumSupportedArchs")?(&raw mut count);
            let mut known = vec![0; count.max(0) as usize];
            own.symbol::<Numbers>("nvrtcGetSupportedArchs")?(known.as_mut_ptr());
            known
        };
        own.version = [major, minor];
        if major < MAJOR_MIN {
            return Err(Error::unsupported(format!(
                "NVRTC {major}.{minor} is too old; load a module of CUDA {MAJOR_MIN} or later, or {BY_PIP}"
            )));
        }
        // Machine code runs on every driver of its major version.
        let [driver_major, driver_minor] = [driver_version / 1000, driver_version % 1000 / 10];
        if major > driver_major {
            return Err(Error::unsupported(format!(
                "the driver is for CUDA {driver_major}.{driver_minor}, older than NVRTC \
                 {major}.{minor}; load a CUDA {driver_major} module, or update the driver"
            )));
        }
        if !known.contains(&capability) {
            let age =
                if known.iter().all(|other| *other > capability) { "an older" } else { "a newer" };
            return Err(Error::unsupported(format!(
                "NVRTC {major}.{minor} cannot compile for sm_{capability}; load {age} CUDA module"
            )));
        }
        Ok(own)
    }

    /// # Safety
    ///
    /// `T` must be the function's type.
    unsafe fn symbol<T: Copy>(&self, name: &str) -> Result<T, Error> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let found = unsafe { self.library.get::<T>(name.as_bytes()) };
        found.map(|symbol| *symbol).map_err(|_| {
            Error::unsupported(format!("this NVRTC lacks {name}; load CUDA 12 or later"))
        })
    }

    fn run(&self, source: &str) -> Result<Vec<u8>, Error> {
        type CStrings = *const *const c_char;
        type Create = unsafe extern "C" fn(
            *mut NvrtcProgram,
            *const c_char,
            *const c_char,
            c_int,
            CStrings,
            CStrings,
        ) -> c_int;
        let arithmetic = match Arithmetic::of(source) {
            Arithmetic::Strict => c"--fmad=false",
            Arithmetic::Fast => c"--use_fast_math",
        };
        let source = CString::new(source)
            .map_err(|_| Error::unsupported("the GPU source holds a NUL byte"))?;
        let target = format!("-arch=sm_{}\0", self.capability);
        let options: Vec<*const c_char> = OPTIONS
            .iter()
            .chain([&arithmetic])
            .map(|o| o.as_ptr())
            .chain([target.as_ptr().cast()])
            .collect();
        let mut program = null_mut();
        // SAFETY: these are the documented signatures. The strings end with a NUL and outlive the
        // program, and NVRTC writes as many bytes as it has just reported.
        let (status, log, cubin) = unsafe {
            if self.symbol::<Create>("nvrtcCreateProgram")?(
                &raw mut program,
                source.as_ptr(),
                c"kernel".as_ptr(),
                0,
                null(),
                null(),
            ) != 0
            {
                return Err(Error::unsupported("NVRTC failed to start"));
            }
            let compile = self
                .symbol::<unsafe extern "C" fn(NvrtcProgram, c_int, CStrings) -> c_int>(
                    "nvrtcCompileProgram",
                )?;
            let status = compile(program, options.len() as c_int, options.as_ptr());
            let read = |name: &str| {
                let mut size = 0;
                self.symbol::<unsafe extern "C" fn(NvrtcProgram, *mut usize) -> c_int>(&format!(
                    "{name}Size"
                ))?(program, &raw mut size);
                let mut bytes = vec![0_u8; size];
                if size > 0 {
                    self.symbol::<unsafe extern "C" fn(NvrtcProgram, *mut u8) -> c_int>(name)?(
                        program,
                        bytes.as_mut_ptr(),
                    );
                }
                Ok::<_, Error>(bytes)
            };
            let (log, cubin) = (read("nvrtcGetProgramLog"), read("nvrtcGetCUBIN"));
            self.symbol::<unsafe extern "C" fn(*mut NvrtcProgram) -> c_int>("nvrtcDestroyProgram")?(
                &raw mut program,
            );
            (status, log?, cubin?)
        };
        let log = String::from_utf8_lossy(&log);
        let log = log.trim_end_matches('\0').trim();
        if status != 0 {
            return Err(Error::unsupported(format!("NVRTC cannot compile the kernel:\n{log}")));
        }
        if shows_compiler_log() {
            eprintln!("NVRTC {}.{}:\n{log}", self.version[0], self.version[1]);
        }
        Ok(cubin)
    }
}
