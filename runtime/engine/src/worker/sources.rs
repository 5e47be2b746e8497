//! What runs inside a lasting worker, which serves one kernel after another for a library's caller.

use std::convert::Infallible;
use std::fs::File;
use std::mem::ManuallyDrop;

use hetrun_compiler::{Loaded, Program};
use hetrun_core::{Error, cannot};
use hetrun_device::{Kernel, Workload};
use memmap2::{Mmap, MmapMut};

use super::child::{self, Worker};
use super::orders::Order;
use super::part::{Timed, Usage};
use super::serve::{self, failed};
use super::source_kernel::KernelInfo;
use crate::os::codec::decode;

/// Set in a lasting worker, to the process ID of its rank.
pub(super) const PARENT_VARIABLE: &str = "HETRUN_LASTING_WORKER_OF";

/// A worker keeps so many programs compiled, and so many buffers mapped.
const PROGRAMS_MAX: usize = 32;
const BUFFERS_MAX: usize = 10;

/// Serves a rank and never returns, if a rank has started this process as a lasting worker.
pub extern "C" fn serve_if_worker() {
    if let Some(worker) = Worker::connect(PARENT_VARIABLE) {
        child::outlive_starting_thread();
        let Err(error) = serve(&worker);
        child::fail(&worker.channel, error)
    }
}

fn serve(worker: &Worker) -> Result<Infallible, Error> {
    let (Order::StartLasting(spec, options), [status]) = (&worker.first_order, &worker.files[..])
    else {
        return Err(failed("its first order was not a start"));
    };
    let (channel, progress) = (&worker.channel, &child::settle(spec, status)?.progress);
    // It is never dropped: a GPU driver could hang, and the rank must hear the cause first.
    let device = Box::leak(serve::open(spec, *options)?);
    let mut kernels = ManuallyDrop::new(Kernels::default());
    let mut result: Option<(u64, MmapMut)> = None;
    let mut message = channel.receive().map_err(failed)?;
    loop {
        message = match (&message.0, &message.1[..]) {
            (Order::Load(info), files) => {
                kernels.load(*info, files)?;
                channel.receive().map_err(failed)?
            }
            (Order::Round(..), _) => kernels.with_current(|mut kernel, _| {
                serve::serve_rounds(
                    channel,
                    message,
                    &mut Workload::Sum(&mut kernel, device),
                    progress,
                )
            })?,
            (Order::Part(part, buffer), [file]) => {
                let map = match result.take().filter(|(id, _)| *id == buffer.id) {
                    Some((_, map)) => map,
                    // SAFETY: the rank leaves the buffer alone until this order has been answered.
                    None => unsafe { MmapMut::map_mut(file) }.map_err(cannot("map the result"))?,
                };
                let bytes = &mut result.insert((buffer.id, map)).1[..buffer.bytes];
                bytes.fill(0);
                let sums = bytemuck::cast_slice_mut(bytes);
                kernels
                    .with_current(|kernel, pair_s| part.compute(device, &kernel, pair_s, sums))?;
                serve::reply(channel).map_err(failed)?
            }
            (Order::Rest, _) => {
                device.free_host_sums();
                channel.receive().map_err(failed)?
            }
            _ => return Err(failed("it was told to compute outside a round")),
        };
    }
}

/// The programs and the rows that the rank has sent lately.
#[derive(Default)]
struct Kernels {
    programs: Recent<Compiled, PROGRAMS_MAX>,
    buffers: Recent<Mmap, BUFFERS_MAX>,
    current: Option<KernelInfo>,
}

struct Compiled {
    code: Loaded,
    /// The time of one pair on one thread, once a CPU has run the code.
    pair_s: Option<f64>,
}

impl Kernels {
    fn load(&mut self, info: KernelInfo, files: &[File]) -> Result<(), Error> {
        let [program, rows @ ..] = files else {
            return Err(failed("a kernel came without its files"));
        };
        // SAFETY: the rank writes to these only between its sums, when nothing here borrows them. A
        // worker that was still starting when a sum ended may see a change, and its work is dropped.
        let map = |file| unsafe { Mmap::map(file) }.map_err(cannot("map a kernel's data"));
        self.programs.renew(info.program.id, || {
            let program: Program = decode(&map(program)?[..info.program.bytes])?;
            Ok(Compiled { code: program.load()?, pair_s: None })
        })?;
        for (buffer, file) in [info.constants, info.items].into_iter().chain(info.targets).zip(rows)
        {
            self.buffers.renew(buffer.id, || map(file))?;
        }
        self.current = Some(info);
        Ok(())
    }

    /// Gives `work` the kernel that was loaded last, and the time that it takes for a pair.
    fn with_current<T>(
        &mut self,
        work: impl FnOnce(Timed<'_>, Option<f64>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (Some(info), Some((_, compiled))) = (self.current, self.programs.0.last_mut()) else {
            return Err(failed("it was told to compute without a kernel"));
        };
        let operands = [Some(info.items), info.targets, Some(info.constants)]
            .map(|buffer| buffer.and_then(|it| self.buffers.get(it.id)?.get(..it.bytes)));
        let kernel =
            compiled.code.kernel(operands.map(Option::unwrap_or_default), info.identities())?;
        let usage = Usage::default();
        let outcome =
            work(Timed { kernel: &kernel as &dyn Kernel, usage: &usage }, compiled.pair_s);
        compiled.pair_s = usage.pair_s().or(compiled.pair_s);
        outcome
    }
}

/// The `MOST` values that were used last, by the IDs of their buffers. The latest is at the end.
struct Recent<T, const MOST: usize>(Vec<(u64, T)>);

impl<T, const MOST: usize> Default for Recent<T, MOST> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T, const MOST: usize> Recent<T, MOST> {
    /// Makes the value with this `id` the latest.
    fn renew(&mut self, id: u64, make: impl FnOnce() -> Result<T, Error>) -> Result<(), Error> {
        let entry = match self.0.iter().position(|entry| entry.0 == id) {
            Some(place) => self.0.remove(place),
            None => (id, make()?),
        };
        self.0.drain(..(self.0.len() + 1).saturating_sub(MOST));
        self.0.push(entry);
        Ok(())
    }

    fn get(&self, id: u64) -> Option<&T> {
        self.0.iter().find(|entry| entry.0 == id).map(|entry| &entry.1)
    }
}
