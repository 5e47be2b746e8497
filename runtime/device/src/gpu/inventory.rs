//! The GPUs that a job may use on one node, and why it may not use the others.

use std::env;
use std::path::Path;

use hetrun_core::Error;
use serde::{Deserialize, Serialize};

use super::cuda::discovery as cuda;
use super::identity::{Api, Gpu};
use super::opencl::discovery as opencl;
use super::visibility::{VISIBLE_DEVICES, VisibilityLists, entries};
use crate::host::sysfs;

/// Which drivers a search loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriverScope {
    /// Skips OpenCL on a node that shows no sign of a GPU: loading a CPU driver is slow.
    Gpus,
    /// All of them.
    All,
}

/// What the drivers of one node show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inventory {
    /// The visible devices, CUDA's first.
    pub gpus: Vec<Gpu>,
    /// Why an API, or one of its devices, is missing from `gpus`.
    pub absences: Vec<(Api, String)>,
    /// Why the drivers could not be asked at all.
    pub failure: Option<String>,
    /// Why CUDA shows no GPU, on a node that seems to have one for the job.
    pub shortfall: Option<String>,
}

impl Inventory {
    /// Loads the drivers into this process and asks them. Creates no GPU context.
    pub fn discover(scope: DriverScope) -> Self {
        let mut inventory = Self::discover_hardware(scope);
        inventory.check_compilers();
        inventory
    }

    /// Whether a search has any driver to start, and so may take long.
    pub fn has_drivers() -> bool {
        has_sign_of_gpu() || cuda::has_driver()
    }

    /// Notes a problem for each GPU that no NVRTC suits.
    pub fn check_compilers(&mut self) {
        for gpu in self.gpus.iter_mut().filter(|gpu| gpu.api == Api::Cuda) {
            gpu.problem = cuda::find_compiler(gpu.ordinal).err().map(|error| error.to_string());
        }
    }

    /// As [`Self::discover`], for programs that bring their own GPU code, and so need no NVRTC.
    pub fn discover_hardware(scope: DriverScope) -> Self {
        let wants_opencl = scope == DriverScope::All || has_sign_of_gpu();
        let opencl =
            if wants_opencl { opencl::list() } else { Err(Error::failure("no GPU was found")) };
        let (cuda, lists) = (cuda::list(), VisibilityLists::read());
        let names_gpus = lists.cuda.as_deref().map(|list| !entries(list).is_empty());
        // A missing driver deserves a warning only if the node has a card, or the job was given one.
        let is_expected = match &cuda {
            Ok(gpus) => gpus.is_empty() && names_gpus == Some(true),
            Err(cause) => names_gpus
                .unwrap_or_else(|| cuda::has_card() || cause.to_string() != cuda::NO_DRIVER),
        };
        let mut inventory = Self::assemble(cuda, opencl, &lists);
        let absence = inventory.absences.iter().find(|(api, _)| *api == Api::Cuda);
        inventory.shortfall = absence.filter(|_| is_expected).map(|(_, cause)| cause.clone());
        for gpu in &mut inventory.gpus {
            gpu.local_cpus = gpu.pci.and_then(local_cpus).unwrap_or_default();
        }
        inventory
    }

    fn assemble(
        cuda: Result<Vec<Gpu>, Error>,
        opencl: Result<Vec<Gpu>, Error>,
        lists: &VisibilityLists,
    ) -> Self {
        let mut found = Self::default();
        let setting = lists.cuda.as_ref().map(|list| format!("{VISIBLE_DEVICES}={list:?}"));
        match (&cuda, &setting) {
            (Ok(gpus), _) if !gpus.is_empty() => found.gpus.clone_from(gpus),
            (Ok(_), Some(setting)) => found.lacks(Api::Cuda, format!("{setting} leaves no GPU")),
            (Ok(_), None) => found.lacks(Api::Cuda, "the driver found no GPU".into()),
            (Err(cause), _) => found.lacks(Api::Cuda, cause.to_string()),
        }
        let opencl =
            opencl.map_err(|cause| found.lacks(Api::OpenCl, cause.to_string())).unwrap_or_default();
        for gpu in &opencl {
            let is_peer = |other: &&Gpu| {
                (&other.platform, other.vendor, other.is_cpu)
                    == (&gpu.platform, gpu.vendor, gpu.is_cpu)
            };
            let peers = || opencl.iter().filter(is_peer);
            let place = peers().take_while(|other| other.ordinal != gpu.ordinal).count();
            match lists.objection(gpu, place, peers().count(), cuda.as_deref().ok()) {
                Some(objection) => found.lacks(Api::OpenCl, objection),
                None => found.gpus.push(Gpu { origin: lists.origin(gpu, place), ..gpu.clone() }),
            }
        }
        found.gpus.iter_mut().for_each(|gpu| gpu.visible_devices.clone_from(&lists.cuda));
        found.renumber();
        found
    }

    /// Records why something is missing.
    pub fn lacks(&mut self, api: Api, cause: String) {
        self.absences.push((api, cause));
    }

    /// Adds to the reason why CUDA shows no GPU, if one was expected.
    pub fn explain_shortfall(&mut self, remark: &str) {
        if let Some(cause) = &mut self.shortfall {
            let told = format!("{cause}: {remark}");
            self.absences
                .iter_mut()
                .filter(|(_, own)| own == cause)
                .for_each(|(_, own)| own.clone_from(&told));
            *cause = told;
        }
    }

    /// The entries of `CUDA_VISIBLE_DEVICES=list`, if it names MIG instances and CUDA has shown only
    /// some of them. Before driver 570 a process sees one instance, however many are listed.
    pub fn entries_to_try_alone<'a>(&self, list: &'a str) -> Option<Vec<&'a str>> {
        let (listed, shown) = (entries(list), self.gpus.iter().filter(|gpu| gpu.api == Api::Cuda));
        let has_instance = listed.iter().any(|entry| entry.starts_with("MIG-"));
        (has_instance && (1..listed.len()).contains(&shown.count())).then_some(listed)
    }

    /// Adds what another process of the same node sees. A GPU that both see is listed once, and is
    /// usable if either can use it.
    pub fn merge(&mut self, other: Self) {
        let known = self.gpus.len();
        for gpu in other.gpus {
            match self.gpus[..known].iter_mut().find(|own| own.is_entry_of(&gpu)) {
                Some(own) if own.problem.is_some() && gpu.problem.is_none() => *own = gpu,
                Some(_) => {}
                None => self.gpus.push(gpu),
            }
        }
        self.failure = self.failure.take().or(other.failure);
        self.shortfall = self.shortfall.take().or(other.shortfall);
        for absence in other.absences {
            if !self.absences.contains(&absence) {
                self.absences.push(absence);
            }
        }
        self.renumber();
    }

    fn renumber(&mut self) {
        self.gpus.sort_by_key(|gpu| gpu.api == Api::OpenCl);
        for same_api in self.gpus.chunk_by_mut(|a, b| a.api == b.api) {
            same_api.iter_mut().enumerate().for_each(|(index, gpu)| gpu.index = index);
        }
    }

    /// Why `auto` passes over this device, if it does.
    pub fn reason_to_skip(&self, gpu: &Gpu) -> Option<String> {
        let earlier = self.gpus.iter().take_while(|other| *other != gpu);
        let mut twins = earlier.filter(|other| other.problem.is_none() && other.may_be(gpu));
        gpu.problem.clone().or_else(|| match gpu.is_cpu {
            true => Some("it runs on the CPU, which the cpu device uses better".into()),
            false => twins.next().map(|twin| format!("it is the same GPU as {twin}")),
        })
    }
}

fn has_sign_of_gpu() -> bool {
    let nodes = ["/dev/nvidiactl", "/dev/dri", "/dev/kfd", "/dev/dxg", "/dev/mali0"];
    nodes.iter().any(|node| Path::new(node).exists())
        || ["OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"].iter().any(|name| env::var_os(name).is_some())
}

fn local_cpus([domain, bus, device]: [u32; 3]) -> Option<Vec<u32>> {
    let path = format!("/sys/bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0/local_cpulist");
    sysfs::read_cpu_list(Path::new(&path))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Card `n` has a UUID of sixteen bytes `0xa0 + n`, on bus `n`.
    fn card(api: Api, ordinal: usize, n: u8) -> Gpu {
        let gpu = Gpu::new(api, ordinal, format!("card {n}"));
        Gpu { uuid: Some([0xa0 + n; 16]), pci: Some([0, n.into(), 0]), ..gpu }
    }

    fn cards(api: Api, numbers: &[u8]) -> Result<Vec<Gpu>, Error> {
        Ok(numbers.iter().enumerate().map(|(ordinal, n)| card(api, ordinal, *n)).collect())
    }

    fn taken(inventory: &Inventory) -> Vec<String> {
        let gpus = inventory.gpus.iter().filter(|gpu| inventory.reason_to_skip(gpu).is_none());
        gpus.map(|gpu| format!("{gpu} {}", gpu.name)).collect()
    }

    fn opencl_only(numbers: &[u8], list: &str) -> Vec<String> {
        let opencl = cards(Api::OpenCl, numbers);
        taken(&Inventory::assemble(
            Err(Error::failure("no driver")),
            opencl,
            &VisibilityLists::of_cuda(Some(list)),
        ))
    }

    #[test]
    fn auto_takes_no_cpu_and_no_gpu_twice() {
        let mut opencl = cards(Api::OpenCl, &[0, 1, 2]).unwrap();
        opencl[1].uuid = None;
        opencl[2].vendor = 0x1002;
        opencl.push(Gpu { is_cpu: true, vendor: 1, ..Gpu::new(Api::OpenCl, 3, "PoCL".into()) });
        let inventory =
            Inventory::assemble(cards(Api::Cuda, &[0, 1]), Ok(opencl), &VisibilityLists::default());
        assert_eq!(taken(&inventory), ["cuda:0 card 0", "cuda:1 card 1", "opencl:2 card 2"]);
    }

    #[test]
    fn opencl_stands_in_where_cuda_cannot_compile() {
        let cuda = Gpu { problem: Some("no NVRTC".into()), ..card(Api::Cuda, 0, 0) };
        let inventory = Inventory::assemble(
            Ok(vec![cuda]),
            cards(Api::OpenCl, &[0]),
            &VisibilityLists::default(),
        );
        assert_eq!(taken(&inventory), ["opencl:0 card 0"]);
    }

    #[test]
    fn opencl_sees_the_gpus_that_cuda_sees() {
        let (cuda, opencl) = (cards(Api::Cuda, &[2]), cards(Api::OpenCl, &[0, 1, 2]));
        let inventory = Inventory::assemble(cuda, opencl, &VisibilityLists::of_cuda(Some("2")));
        let seen: Vec<_> = inventory.gpus.iter().map(|g| (g.to_string(), g.ordinal)).collect();
        assert_eq!(seen, [("cuda:0".into(), 0), ("opencl:0".into(), 2)]);
    }

    #[test]
    fn without_cuda_the_list_is_applied_here() {
        assert_eq!(opencl_only(&[0, 1, 2], "2,0"), ["opencl:0 card 0", "opencl:1 card 2"]);
        assert_eq!(opencl_only(&[0, 1, 2], "GPU-a1a1a1a1-a1"), ["opencl:0 card 1"]);
        assert_eq!(opencl_only(&[0, 1, 2], "1,-1,2"), ["opencl:0 card 1"]);
        assert!(opencl_only(&[0, 1], "").is_empty());
        assert!(opencl_only(&[0], "NoDevFiles").is_empty());
        assert!(opencl_only(&[0], "GPU-ffff").is_empty());
    }

    #[test]
    fn a_list_that_the_driver_has_applied_is_not_applied_again() {
        assert_eq!(opencl_only(&[3], "3"), ["opencl:0 card 3"]);
    }

    #[test]
    fn ranks_that_each_see_one_gpu_give_the_node_both() {
        let view = |n: u8| {
            Inventory::assemble(
                cards(Api::Cuda, &[n]),
                Ok(Vec::new()),
                &VisibilityLists::of_cuda(Some(&n.to_string())),
            )
        };
        let mut inventory = view(0);
        [0, 1].into_iter().for_each(|n| inventory.merge(view(n)));
        assert_eq!(taken(&inventory), ["cuda:0 card 0", "cuda:1 card 1"]);
        assert_eq!(inventory.gpus[1].ordinal, 0);
        assert_eq!(inventory.gpus[1].visible_devices.as_deref(), Some("1"));
    }
}
