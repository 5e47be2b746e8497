//! The profiles of past runs.

pub mod folder;
pub mod likeness;
pub mod profile;
pub mod session;
