//! The link between the master and the other ranks.
//!
//! Rank 0 may run devices as well as the master. Its packets to itself pass through the same
//! queues, so neither side knows whether MPI is there at all.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use hetrun_core::{Error, Join};

use super::backoff::{Backoff, SLEEP_MAX, Yielder};
use super::frame::{Departures, DownFrame, Meetings, Packet, UpFrame};
use super::heartbeat::Heartbeat;
use super::launcher;
use super::operation::toggle_order;
use super::watchdog::Watchdog;
use super::world::{Pending, World};
use crate::job::attempt::status_after_loss;
use crate::os::codec::{decode, encode};
use crate::os::halt::{Halt, exit_now};
use crate::os::{caller, proc, stdio, tee};

/// How long a collective is driven without a pause.
const TRANSFER_BURST: Duration = Duration::from_millis(20);
/// How long a transfer may go on after the master has ended the job with success.
const LAST_TRANSFER: Duration = Duration::from_secs(2);
/// How long `MPI_Init` may wait for the other ranks. Thousands of nodes can take minutes.
const START_TIMEOUT_S: f64 = 600.0;

/// Looks for a reason to end the job.
pub(crate) type Interrupt<Up, Down> = Box<dyn Fn(&Link<Up, Down>) -> Option<Halt>>;

/// One rank's end of the link. Packets of type `Up` go to the master, and `Down` come from it.
pub struct Link<Up, Down> {
    pub(crate) world: Option<World>,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    for_master: VecDeque<(usize, Up)>,
    for_rank: VecDeque<Down>,
    /// What ends the job, once it has been heard of.
    halt: Option<Halt>,
    /// The status in the master's `Finish`, once that has arrived.
    finish: Option<u8>,
    /// Whether an operation was left unfinished, so that MPI cannot be finalised.
    pub(crate) is_broken: bool,
    /// Whether the master has called off all collectives.
    is_abandoned: bool,
    /// The ranks that have reported an error, after which they only wait for the job's end.
    failed: Vec<usize>,
    /// On the master, a signal that another rank has reported.
    pub(super) signal: Option<String>,
    interrupt: Option<Interrupt<Up, Down>>,
    pub(crate) heartbeat: Heartbeat,
    /// Whether this rank has sent its last packet, so that no heartbeat may follow.
    pub(crate) is_leaving: bool,
    /// The ranks that have gone silent, and what to say of the first.
    lost: Vec<usize>,
    pub(crate) loss: Option<String>,
    /// Each rank's host, on the master, for messages.
    pub(super) hosts: Vec<String>,
    pub(super) departures: Departures,
    pub(super) meetings: Meetings,
}

impl<Up: Packet, Down: Packet> Link<Up, Down> {
    /// Starts MPI, unless this process is the whole job.
    pub(crate) fn start() -> Result<Self, Halt> {
        let start = || {
            let _watchdog = Watchdog::start(START_TIMEOUT_S, || {
                stdio::error(&format!(
                    "MPI has not started in {START_TIMEOUT_S} s; a rank or a node does not answer"
                ));
                status_after_loss()
            });
            World::start()
        };
        let world = launcher::needs_mpi().then(start).transpose()?;
        let (rank, size) = world.as_ref().map_or((0, 1), |world| (world.rank(), world.size()));
        if let Some(error) = launcher::mismatch(size) {
            world.into_iter().for_each(World::finish);
            // The first rank to fail has the others killed, so only the one that explains does.
            let is_first = launcher::reports_mismatch();
            return Err(if is_first { Halt::Error(error) } else { Halt::Exit(0) });
        }
        Ok(Self::new(world, Heartbeat::new(rank, size)))
    }

    pub(crate) fn new(world: Option<World>, heartbeat: Heartbeat) -> Self {
        let (rank, size) = world.as_ref().map_or((0, 1), |world| (world.rank(), world.size()));
        Self {
            world,
            rank,
            size,
            for_master: VecDeque::new(),
            for_rank: VecDeque::new(),
            halt: None,
            finish: None,
            is_broken: false,
            is_abandoned: false,
            failed: Vec::new(),
            signal: None,
            interrupt: None,
            heartbeat,
            is_leaving: false,
            lost: Vec::new(),
            loss: None,
            hosts: vec![String::new(); size],
            departures: Departures::default(),
            meetings: Meetings::default(),
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// This rank, for messages.
    pub(crate) fn place(&self) -> String {
        format!("rank {} ({})", self.rank, proc::host())
    }

    pub fn is_master(&self) -> bool {
        self.rank == 0
    }

    /// Call this once every rank is known to have started.
    pub(crate) fn settle(&mut self, heartbeat_timeout_s: f64) {
        self.heartbeat.timeout_s = heartbeat_timeout_s;
        self.world.iter_mut().for_each(World::unlink_segments);
    }

    /// The ranks that have gone silent. Nothing is sent to them or awaited from them any more.
    pub fn lost(&self) -> &[usize] {
        &self.lost
    }

    /// Whether a rank has reported an error, after which it only waits for the job's end.
    pub fn has_failed_rank(&self) -> bool {
        !self.failed.is_empty()
    }

    /// Whether `rank` is lost or has failed, and so will answer nothing.
    pub fn is_gone(&self, rank: usize) -> bool {
        self.lost.contains(&rank) || self.failed.contains(&rank)
    }

    /// Whether the master has called off all collectives, because a rank is gone.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// False in a library call.
    pub(crate) fn has_heartbeats(&self) -> bool {
        !self.heartbeat.is_silent
    }

    /// On the master, a signal that any rank has got, whether or not it has been acted on.
    pub fn signal(&self) -> Option<String> {
        caller::latest_signal().map(String::from).or(self.signal.clone())
    }

    /// From now on, any wait ends as soon as `interrupt` gives a reason.
    pub(crate) fn interrupt_when(&mut self, interrupt: Option<Interrupt<Up, Down>>) {
        self.interrupt = interrupt;
    }

    /// Whether a packet waits to be taken.
    pub fn has_packets(&self) -> bool {
        !self.for_master.is_empty() || !self.for_rank.is_empty()
    }

    pub fn send_up(&mut self, packet: Up) {
        match &mut self.world {
            Some(world) if self.rank > 0 => world.send(0, encode(&UpFrame::Packet(packet))),
            _ => self.for_master.push_back((0, packet)),
        }
    }

    pub fn send_down(&mut self, rank: usize, packet: Down) {
        match &mut self.world {
            _ if self.lost.contains(&rank) => {}
            Some(world) if rank > 0 => world.send(rank, encode(&DownFrame::Packet(packet))),
            _ => self.for_rank.push_back(packet),
        }
    }

    /// On a rank other than the master.
    pub(super) fn tell_master(&mut self, frame: &UpFrame<Up>) {
        self.world.iter_mut().for_each(|world| world.send(0, encode(frame)));
    }

    /// On the master.
    pub(super) fn tell_others(&mut self, frame: &DownFrame<Down>) {
        for rank in (1..self.size).filter(|rank| !self.lost.contains(rank)) {
            self.world.iter_mut().for_each(|world| world.send(rank, encode(frame)));
        }
    }

    /// Moves what has arrived into the queues. Fails once the job is known to be over.
    pub fn pump(&mut self) -> Result<(), Halt> {
        while let Some((sender, bytes)) = self.world.as_mut().and_then(World::receive) {
            self.heartbeat.hear(sender);
            // An empty packet is a heartbeat.
            if !bytes.is_empty()
                && let Err(cause) = self.sort_frame(sender, &bytes)
            {
                let error = format!("rank {sender} runs another version of this program ({cause})");
                self.halt.get_or_insert(Error::input(error).into());
            }
        }
        self.beat();
        self.halt = self.halt.take().or_else(|| self.check_departures().err().map(Halt::from));
        if self.halt.is_none() {
            self.halt = self.interrupt.as_ref().and_then(|interrupt| interrupt(self));
        }
        self.interrupt.take_if(|_| self.halt.is_some());
        self.world.as_mut().map(World::flush);
        self.halt.take().or(self.finish.map(Halt::Exit)).map_or(Ok(()), Err)
    }

    fn beat(&mut self) {
        let (Some(lost), Some(world)) = (self.heartbeat.tick(), &mut self.world) else {
            return;
        };
        if !self.is_leaving && self.finish.is_none() {
            self.heartbeat.peers().for_each(|peer| world.send(peer, Vec::new()));
        }
        let (Some(&first), timeout_s) = (lost.first(), self.heartbeat.timeout_s) else {
            return;
        };
        if !self.is_master() {
            // One message is enough, and MPI cannot be relied on to end anything now.
            if self.rank == 1 {
                stdio::error(&format!(
                    "rank 1 has not heard from the master for over {timeout_s} s"
                ));
            }
            tee::finish(|| false);
            exit_now(status_after_loss());
        }
        let others =
            if lost.len() > 1 { format!(" and {} more", lost.len() - 1) } else { String::new() };
        let host = Some(&self.hosts[first]).filter(|host| !host.is_empty());
        let host = host.map_or(String::new(), |host| format!(" ({host})"));
        let cause = format!("nothing was heard from rank {first}{host}{others} for {timeout_s} s");
        self.halt.get_or_insert(Error::failure(&cause).into());
        self.loss.get_or_insert(cause);
        self.is_broken = true;
        self.lost.extend(lost);
        self.abandon_collectives();
    }

    /// The other ranks may be waiting in one for the rank that is gone.
    fn abandon_collectives(&mut self) {
        if !std::mem::replace(&mut self.is_abandoned, true) {
            self.tell_others(&DownFrame::Abandon);
        }
    }

    fn sort_frame(&mut self, sender: usize, bytes: &[u8]) -> Result<(), Error> {
        if self.is_master() {
            match decode::<UpFrame<Up>>(bytes)? {
                UpFrame::Failed(error) => {
                    self.halt.get_or_insert(error.into());
                    self.failed.push(sender);
                    self.abandon_collectives();
                }
                UpFrame::Bye => self.heartbeat.forget(sender),
                UpFrame::Departed(departure) => self.departures.note(sender, departure),
                UpFrame::Meeting(number, word) => self.meetings.note(number, word),
                UpFrame::Packet(packet) => {
                    packet.host().inspect(|host| self.hosts[sender] = (*host).into());
                    self.signal = packet.signal().map(String::from).or(self.signal.take());
                    self.for_master.push_back((sender, packet));
                }
            }
        } else {
            match decode(bytes)? {
                DownFrame::Finish(code) => {
                    self.finish = Some(code);
                    self.heartbeat.forget(sender);
                }
                DownFrame::Abandon => self.is_abandoned = true,
                DownFrame::Departed(departure) => self.departures.note(sender, departure),
                DownFrame::Meeting(number, word) => self.meetings.note(number, word),
                DownFrame::Packet(packet) => self.for_rank.push_back(packet),
            }
        }
        Ok(())
    }

    /// The next packet for the master that [`Self::pump`] has brought in, and its sender.
    pub fn take_up(&mut self) -> Option<(usize, Up)> {
        self.for_master.pop_front()
    }

    /// The next packet for this rank that [`Self::pump`] has brought in.
    pub fn take_down(&mut self) -> Option<Down> {
        self.for_rank.pop_front()
    }

    /// Sleeps until `poll` gives something.
    pub(crate) fn wait<T>(
        &mut self,
        mut poll: impl FnMut(&mut Self) -> Option<T>,
    ) -> Result<T, Halt> {
        let backoff = Backoff::new();
        loop {
            self.pump()?;
            match poll(self) {
                Some(value) => return Ok(value),
                None => backoff.sleep(),
            }
        }
    }

    /// Runs `work` on another thread, so that this one keeps up the heartbeats. This one first
    /// does `meanwhile`.
    pub fn keep_alive_during<T: Send>(
        &mut self,
        work: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<T, Halt> {
        self.keep_alive_until(work, meanwhile, |_, halt| Err(halt))
    }

    /// The same on the master, for `work` that may never end, such as reading a pipe. If the job
    /// ends first, so does this process.
    pub fn keep_alive_or_exit<T: Send>(
        &mut self,
        work: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce(&mut Self) -> Result<(), Halt>,
    ) -> Result<T, Halt> {
        self.keep_alive_until(work, meanwhile, |comm, halt| comm.exit(Err(halt)))
    }

    /// Calls `heed` if the job ends before `work` does.
    fn keep_alive_until<T: Send>(
        &mut self,
        work: impl FnOnce() -> T + Send,
        meanwhile: impl FnOnce(&mut Self) -> Result<(), Halt>,
        on_halt: impl Fn(&mut Self, Halt) -> Result<(), Halt>,
    ) -> Result<T, Halt> {
        let (sender, results) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(move || drop(sender.send(work())));
            let mut outcome = meanwhile(self);
            loop {
                match results.recv_timeout(4 * SLEEP_MAX) {
                    Ok(value) => return outcome.map(|()| value),
                    Err(_) => {
                        outcome = outcome.and(self.pump()).or_else(|halt| on_halt(self, halt))
                    }
                }
            }
        })
    }

    /// Sends a packet to every rank, this one included.
    pub fn send_to_all(&mut self, packet: impl Fn() -> Down) {
        (0..self.size).for_each(|rank| self.send_down(rank, packet()));
    }

    /// Waits for one packet from each rank that `pick` accepts, and returns them by rank.
    /// `pick` may do as it likes with other packets.
    pub fn gather<T>(&mut self, mut pick: impl FnMut(Up) -> Option<T>) -> Result<Vec<T>, Halt> {
        let mut answers: Vec<Option<T>> = (0..self.size).map(|_| None).collect();
        let mut missing = self.size;
        while missing > 0 {
            let (rank, packet) = self.wait(Self::take_up)?;
            if let Some(answer) = pick(packet) {
                missing -= usize::from(answers[rank].replace(answer).is_none());
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    pub(crate) fn complete<T>(&mut self, mut pending: Pending<T>) -> Result<[Vec<T>; 2], Halt> {
        let (backoff, mut yielder, mut finished) = (Backoff::new(), Yielder::new(), None);
        loop {
            // MPI moves a few kilobytes for each call, so a transfer needs calls back to back.
            // No worker is computing yet, or any more.
            let burst = Instant::now();
            while burst.elapsed() < TRANSFER_BURST {
                if let Some(buffers) = (0..16).find_map(|_| pending.test()) {
                    return Ok(buffers);
                }
                yielder.offer_core();
            }
            let mut outcome = self.pump();
            if self.is_abandoned {
                outcome = outcome.and(Err(Error::failure("another rank is gone").into()));
            } else if self.finish == Some(0)
                && finished.get_or_insert_with(Instant::now).elapsed() < LAST_TRANSFER
            {
                // The master can have the result before MPI tells this rank that its part is sent.
                outcome = Ok(());
            }
            outcome.inspect_err(|_| self.is_broken = true)?;
            backoff.sleep();
        }
    }

    /// Copies the master's `bytes` to every rank. All ranks call this, with the same length.
    pub fn broadcast(&mut self, bytes: &mut Vec<u8>) -> Result<(), Halt> {
        if let Some(world) = &self.world {
            [*bytes, _] = self.complete(world.broadcast(std::mem::take(bytes)))?;
        }
        Ok(())
    }

    /// Joins the `terms` of all ranks into the master's `sums`. All ranks call this, with the
    /// same lengths.
    pub(crate) fn reduce(
        &mut self,
        terms: &mut Vec<f64>,
        sums: &mut Vec<f64>,
        join: Join,
    ) -> Result<(), Halt> {
        match &self.world {
            Some(world) => {
                toggle_order(terms, join);
                let pending = world.reduce([&mut *terms, sums].map(std::mem::take), join, false);
                [*terms, *sums] = self.complete(pending)?;
                [terms, sums].into_iter().for_each(|values| toggle_order(values, join));
            }
            None => sums.copy_from_slice(terms),
        }
        Ok(())
    }
}
