//! A rank's part in a short start: it looks for GPUs, and opens them, before the job has an input.
//!
//! ```text
//! master   reads the input ................................. | Assign
//! rank     Survey ─► (slow) ─► found          Open ─► ....... | Start
//! child    starts the driver   |  lists GPUs  | makes a context | is the worker
//! ```
//!
//! If the input is ready first, the job may begin on its CPUs. The rank then goes on looking, and
//! gets its GPUs by [`Down::Join`].

use std::os::fd::BorrowedFd;
use std::time::Duration;

use hetrun_device::{DeviceSpec, Gpu};

use crate::cluster::gpu_search::GpuSearch;
use crate::cluster::survey::Survey;
use crate::os::halt::Halt;
use crate::protocol::{Comm, Down, Up};
use crate::worker::handle::{Handle, wait_for_any};
use crate::worker::orders::Order;
use crate::worker::process::Process;

/// What the master has been told of a search.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Told {
    #[default]
    Nothing,
    Slow,
    Found,
}

#[derive(Default)]
pub struct GpuStart {
    /// If this rank looks for GPUs: the rest of its survey too.
    search: Option<(GpuSearch, Survey)>,
    told: Told,
    /// Children that have been told to open a GPU, and have no job yet.
    opened: Vec<(Gpu, Process)>,
}

impl GpuStart {
    /// Takes the master's order to look at the node. A rank with no GPUs to look for answers at once.
    pub(crate) fn begin(comm: &mut Comm) -> Result<Self, Halt> {
        let Down::Survey(search) = comm.wait(Comm::take_down)? else { unreachable!("out of turn") };
        // This comes first, since a child inherits the binding that it widens.
        let survey = Survey::of_this_node()?;
        let Some(search) = search else {
            comm.send_up(Up::Survey(survey));
            return Ok(Self::default());
        };
        Ok(Self { search: Some((GpuSearch::start(search), survey)), ..Self::default() })
    }

    /// Tells the master if the search has turned out to be slow, or has ended.
    pub(crate) fn poll(&mut self, comm: &mut Comm) {
        let Some((search, survey)) = &mut self.search else { return };
        search.poll();
        let news = match search.found() {
            Some(_) => Told::Found,
            None if search.is_slow() => Told::Slow,
            None => Told::Nothing,
        };
        if news > self.told {
            self.told = news;
            comm.send_up(Up::Survey(survey.with_gpus(search.found())));
        }
    }

    /// Waits until the master has been told all.
    pub(crate) fn finish(&mut self, comm: &mut Comm) -> Result<(), Halt> {
        while self.has_search() && self.told != Told::Found {
            wait_for_any(self.sockets(), Duration::from_millis(50));
            comm.pump()?;
            self.poll(comm);
        }
        Ok(())
    }

    pub(crate) fn has_search(&self) -> bool {
        self.search.is_some()
    }

    /// The job begins without this node's GPUs. An answer may have crossed that news, and the master
    /// does not listen while it hands out the input, so the next [`Self::poll`] repeats it.
    pub(super) fn go_on_looking(&mut self) {
        self.told = Told::Slow;
    }

    pub(crate) fn sockets(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.search.iter().flat_map(|(search, _)| search.sockets())
    }

    /// Has a child open the GPU of each of these devices. One that cannot be started is not missed.
    pub(crate) fn open(&mut self, specs: Vec<DeviceSpec>) {
        for spec in specs {
            let Some(gpu) = spec.gpu.clone().filter(|gpu| !gpu.is_cpu) else { continue };
            let spawn = || Process::spawn_early(gpu.visible_devices.as_deref()).ok();
            if let Some(child) = self.take_probe(&gpu).or_else(spawn) {
                child.order(&Order::Open(Box::new(spec)), &[]);
                self.opened.push((gpu, child));
            }
        }
        self.search.iter_mut().for_each(|(search, _)| search.end_idle_children());
    }

    /// The child that has come furthest in opening the device `spec`, to be its first worker.
    /// The threads of OpenCL on the CPU must start on that device's cores, so it gets none.
    pub(super) fn take_child(&mut self, spec: &DeviceSpec) -> Option<Process> {
        let gpu = spec.gpu.as_ref().filter(|gpu| !gpu.is_cpu)?;
        let place = self.opened.iter().position(|(own, _)| own == gpu);
        place.map(|place| self.opened.remove(place).1).or_else(|| self.take_probe(gpu))
    }

    fn take_probe(&mut self, gpu: &Gpu) -> Option<Process> {
        self.search.as_mut()?.0.take_child(gpu.visible_devices.as_deref())
    }
}
