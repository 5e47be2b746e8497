//! A stand-in for the CUDA driver library, for tests on machines without a GPU. It is not a GPU
//! and never ships. README.md says what it checks and how to set it up.

mod api;
mod context;
mod cubin;
mod cublas;
mod driver;
mod gemm;
mod hold;
mod log;
mod memory;
mod ptx;
mod settings;
mod status;
mod streams;
