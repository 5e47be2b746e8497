//! The master's part in a short start: it has the GPUs found and opened while the input is read,
//! and lets the CPUs begin without those whose drivers are slow.

use std::sync::atomic::{AtomicBool, Ordering};

use hetrun_device::DeviceRequest;

use super::plan;
use super::survey::Surveys;
use crate::cluster::hello::Hello;
use crate::cluster::placement::Cluster;
use crate::comm::backoff::SLEEP_MAX;
use crate::job::description::Job;
use crate::job::options::RunOptions;
use crate::os::halt::Halt;
use crate::protocol::{Comm, Down, Up};
use crate::rank::gpu_start::GpuStart;

pub(super) struct Start<'a> {
    options: &'a RunOptions,
    surveys: Surveys,
    /// That of the master's own rank.
    gpus: GpuStart,
    has_opened: bool,
}

/// What a start leaves to the job.
pub(super) struct Started {
    pub(super) cluster: Cluster,
    pub(super) gpus: GpuStart,
    /// If some hosts have yet to list their GPUs.
    pub(super) surveys: Option<Surveys>,
}

impl<'a> Start<'a> {
    pub(super) fn new(hellos: &[Hello], options: &'a RunOptions) -> Self {
        let surveys = Surveys::new(hellos, &options.devices);
        Self { options, surveys, gpus: GpuStart::default(), has_opened: false }
    }

    /// Goes on until the input `is_read`. The thread that sets that must unpark this one.
    pub(super) fn run_until(&mut self, comm: &mut Comm, is_read: &AtomicBool) -> Result<(), Halt> {
        self.surveys.order(comm);
        self.gpus = GpuStart::begin(comm)?;
        self.surveys.find_grants(comm)?;
        while !is_read.load(Ordering::SeqCst) && !self.has_opened {
            comm.pump()?;
            self.poll(comm);
            std::thread::park_timeout(SLEEP_MAX / 4);
        }
        Ok(())
    }

    /// Takes in the surveys. Once all are complete, has each rank open the GPUs that it will get.
    fn poll(&mut self, comm: &mut Comm) {
        self.gpus.poll(comm);
        while let Some((rank, packet)) = comm.take_up() {
            if let Up::Survey(survey) = packet {
                self.surveys.note(rank, survey);
            }
        }
        if !self.surveys.are_complete() || std::mem::replace(&mut self.has_opened, true) {
            return;
        }
        // A worker's logs are named by the job, and a refusal is told after any fault of the input.
        let placed = Cluster::place(self.surveys.hosts(), &self.options.devices).ok();
        let Some(cluster) = placed.filter(|_| self.options.log_dir.is_none()) else { return };
        for (rank, devices) in cluster.by_rank(comm.size()).into_iter().enumerate() {
            let specs = devices.into_iter().map(|(_, spec)| spec);
            let specs: Vec<_> = specs.filter(|spec| spec.gpu.is_some()).collect();
            if rank == 0 {
                self.gpus.open(specs);
            } else if !specs.is_empty() {
                comm.send_down(rank, Down::Open(specs));
            }
        }
    }

    /// Chooses the devices of `job`. It waits for the drivers only if the job cannot do without them.
    pub(super) fn finish(mut self, comm: &mut Comm, job: &Job) -> Result<Started, Halt> {
        let options = self.options;
        self.wait(comm, Surveys::have_all_come)?;
        let mut cluster = Cluster::place(self.surveys.hosts(), &options.devices);
        let can_begin = |cluster: &Cluster| plan::can_begin_without_gpus(job, options, cluster);
        let is_ready = self.surveys.are_complete()
            || (options.devices == DeviceRequest::Auto && cluster.as_ref().is_ok_and(can_begin));
        if !is_ready {
            self.wait(comm, Surveys::are_complete)?;
            cluster = Cluster::place(self.surveys.hosts(), &options.devices);
        }
        let surveys = Some(self.surveys).filter(|surveys| !surveys.are_complete());
        Ok(Started { cluster: cluster?, gpus: self.gpus, surveys })
    }

    fn wait(&mut self, comm: &mut Comm, is_enough: fn(&Surveys) -> bool) -> Result<(), Halt> {
        comm.wait(|comm| {
            self.poll(comm);
            is_enough(&self.surveys).then_some(())
        })
    }
}
