//! What Linux tells in `/sys` of the machine's CPUs and cards.

use std::fs;
use std::path::Path;

/// The CPUs in a file with a list such as `0-3,8`. None if the file is missing or lists none.
pub(crate) fn read_cpu_list(path: &Path) -> Option<Vec<u32>> {
    let mut cpus = Vec::new();
    for part in fs::read_to_string(path).ok()?.trim().split(',') {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        cpus.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    (!cpus.is_empty()).then_some(cpus)
}

/// A display (class `0x03…`) or an accelerator (`0x12…`) on the PCI bus.
pub(crate) struct Card {
    pub(crate) vendor: u32,
    pub(crate) class: String,
}

/// All of them, whether or not this process may use them.
pub(crate) fn cards(root: &Path) -> impl Iterator<Item = Card> {
    let devices = fs::read_dir(root.join("sys/bus/pci/devices")).into_iter().flatten().flatten();
    devices.filter_map(|device| {
        let read = |name| fs::read_to_string(device.path().join(name)).ok();
        let class = read("class").filter(|it| it.starts_with("0x03") || it.starts_with("0x12"))?;
        let vendor = u32::from_str_radix(read("vendor")?.trim().strip_prefix("0x")?, 16).ok()?;
        Some(Card { vendor, class })
    })
}
