//! Asks the GPU drivers from child processes, so that one that crashes or hangs costs only its GPUs.
//!
//! A child that has answered has started the driver, which takes up to seconds. So it stays, and can
//! become the worker of a GPU that it has found.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use hetrun_device::{Api, Inventory};

use super::hello::Search;
use crate::worker::handle::Handle;
use crate::worker::orders::{Order, Reply};
use crate::worker::process::Process;

/// A driver that has not listed its GPUs after this long is taken to hang.
const PROBE_TIMEOUT: Duration = Duration::from_secs(120);

/// One child that asks.
struct Probe {
    visible_devices: Option<String>,
    /// None once it has failed, or has found nothing to work on.
    child: Option<Process>,
    started: Instant,
    answer: Option<Inventory>,
}

impl Probe {
    fn start(search: &Search, visible_devices: Option<&str>) -> Self {
        let (child, answer) = match Process::spawn_early(visible_devices) {
            Ok(child) => (Some(child), None),
            Err(error) => (None, Some(failed(format!("no child process starts: {error}")))),
        };
        let order = Order::Probe { scope: search.scope, needs_compiler: search.needs_compiler };
        child.iter().for_each(|child| child.order(&order, &[]));
        let visible_devices = visible_devices.map(String::from);
        Self { visible_devices, child, started: Instant::now(), answer }
    }

    /// Tells whether the child has just said that the drivers are slow.
    fn poll(&mut self) -> bool {
        let (Some(child), None) = (&mut self.child, &self.answer) else { return false };
        let answer = match child.poll() {
            Ok(Some(Reply::Inventory(inventory))) => inventory,
            Ok(Some(_)) => return true,
            Ok(None) if self.started.elapsed() < PROBE_TIMEOUT => return false,
            Ok(None) => failed(format!("no answer in {} s", PROBE_TIMEOUT.as_secs())),
            Err(death) => failed(death.cause),
        };
        self.child.take_if(|_| answer.gpus.is_empty());
        self.answer = Some(answer);
        false
    }
}

fn failed(cause: String) -> Inventory {
    let mut inventory = Inventory { failure: Some(cause.clone()), ..Inventory::default() };
    for api in [Api::Cuda, Api::OpenCl] {
        inventory.lacks(api, format!("listing the GPUs failed: {cause}"));
    }
    inventory
}

/// A search that is under way, or over. It never blocks.
pub(crate) struct GpuSearch {
    search: Search,
    probes: Vec<Probe>,
    /// Whether each probe is for one entry of the list of visible devices.
    is_by_entry: bool,
    is_slow: bool,
    found: Option<Inventory>,
}

impl GpuSearch {
    pub(crate) fn start(search: Search) -> Self {
        let probes = vec![Probe::start(&search, search.visible_devices.as_deref())];
        Self { search, probes, is_by_entry: false, is_slow: false, found: None }
    }

    /// Takes in what the children have said.
    pub(crate) fn poll(&mut self) {
        if self.found.is_some() {
            return;
        }
        self.probes.iter_mut().for_each(|probe| self.is_slow |= probe.poll());
        let answers = self.probes.iter().map(|probe| probe.answer.clone());
        let Some(mut answers) = answers.collect::<Option<Vec<_>>>() else { return };
        let list = self.search.visible_devices.as_deref().filter(|_| !self.is_by_entry);
        if let Some(entries) = list.and_then(|list| answers[0].entries_to_try_alone(list)) {
            let start = |entry| Probe::start(&self.search, Some(entry));
            (self.probes, self.is_by_entry) = (entries.into_iter().map(start).collect(), true);
        } else {
            let mut all = answers.remove(0);
            answers.into_iter().for_each(|answer| all.merge(answer));
            self.found = Some(all);
        }
    }

    /// Whether the drivers have failed to answer at once.
    pub(crate) fn is_slow(&self) -> bool {
        self.is_slow
    }

    pub(crate) fn found(&self) -> Option<&Inventory> {
        self.found.as_ref()
    }

    /// One becomes readable when [`Self::poll`] has something to take in.
    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let open = self.probes.iter().filter(|probe| probe.answer.is_none());
        open.flat_map(|probe| &probe.child).map(Process::socket)
    }

    /// A child that has answered, and that sees the GPUs of this list.
    pub(crate) fn take_child(&mut self, visible_devices: Option<&str>) -> Option<Process> {
        let suits = |it: &&mut Probe| {
            it.answer.is_some() && it.visible_devices.as_deref() == visible_devices
        };
        self.probes.iter_mut().filter(suits).find_map(|probe| probe.child.take())
    }

    /// Ends the children that have answered.
    pub(crate) fn end_idle_children(&mut self) {
        self.probes.iter_mut().filter(|it| it.answer.is_some()).for_each(|it| it.child = None);
    }
}
