//! The files that this process has mapped: its program, its libraries and its inputs.

use std::fs;
use std::path::PathBuf;

/// The name of the file whose mapping holds `address`, if it has these `permissions`, such as `r--s`.
pub fn file_mapped_at(address: usize, permissions: &str) -> Option<String> {
    let maps = fs::read("/proc/self/maps").ok()?;
    String::from_utf8_lossy(&maps).lines().find_map(|line| {
        let (range, rest) = line.split_once(&format!(" {permissions} "))?;
        let (start, end) = range.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        (start?..end?).contains(&address).then_some(rest[rest.find('/')?..].to_owned())
    })
}

/// The program or the shared library that holds the function at `address`.
pub fn file_of_code(address: *const ()) -> Option<PathBuf> {
    file_mapped_at(address.addr(), "r-xp").map(PathBuf::from)
}
