//! Runs a kernel: block after block, and in a block each warp up to the next barrier.
//!
//! Lanes that have parted are rejoined by always running those that are furthest behind.

use std::array::from_fn;

use super::{Access, Action, Kernel, Lanes, Launch, SPECIAL, Space, VARIABLE_BITS, WARP};
use crate::memory::{self, Memory, POISON};
use crate::status::{Outcome, Status};

struct Warp {
    registers: Vec<Lanes>,
    local: Vec<u8>,
    /// The next step of each lane that is not running.
    places: [usize; WARP],
    live: u32,
    at_barrier: u32,
}

struct Failure {
    status: Status,
    step: usize,
    cause: String,
}

/// What all the warps of a launch share.
struct Machine<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    memory: &'a mut Memory,
    shared: Vec<u8>,
    params: Vec<u8>,
}

#[inline]
fn lanes_of(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros() as usize % WARP);
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[inline]
fn mask_where(test: impl Fn(usize) -> bool) -> u32 {
    (0..WARP).fold(0, |mask, lane| mask | u32::from(test(lane)) << lane)
}

fn coordinates(index: u64, sides: [u32; 3]) -> [u64; 3] {
    let [x, y, _] = sides.map(u64::from);
    [index % x, index / x % y, index / x / y]
}

#[inline]
fn read(bytes: &[u8]) -> u64 {
    match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        [a, b, c, d, e, f, g, h] => u64::from_le_bytes([a, b, c, d, e, f, g, h]),
        _ => bytes.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)),
    }
}

#[inline]
fn write(bytes: &mut [u8], value: u64) {
    bytes.copy_from_slice(&value.to_le_bytes()[..bytes.len()]);
}

impl Kernel {
    pub fn run(&self, launch: &Launch, memory: &mut Memory) -> Outcome {
        let shared = vec![POISON; self.shared_bytes + launch.dynamic_bytes];
        let mut machine =
            Machine { kernel: self, launch, memory, shared, params: launch.params.clone() };
        let mut spare = Vec::new();
        for block in 0..launch.grid.map(u64::from).iter().product() {
            machine.run_block(block, &mut spare).map_err(|Failure { status, step, cause }| {
                status.because(format!(
                    "{cause}, in block {block} of {} at `{}`",
                    self.name, self.sources[step]
                ))
            })?;
        }
        Ok(())
    }
}

impl Machine<'_> {
    /// Warps that have ended go to `spare`, as their registers are costly to set up.
    fn run_block(&mut self, block: u64, spare: &mut Vec<Warp>) -> Result<(), Failure> {
        self.shared.fill(POISON);
        let threads = self.launch.block.iter().product::<u32>() as usize;
        let mut waiting = Vec::new();
        for index in 0..threads.div_ceil(WARP) {
            let mut warp = self.start_warp(spare.pop(), block, index);
            warp.live = mask_where(|lane| index * WARP + lane < threads);
            self.run_warp(&mut warp)?;
            if warp.live == 0 { spare.push(warp) } else { waiting.push(warp) }
        }
        loop {
            let mut places =
                waiting.iter().flat_map(|warp| lanes_of(warp.live).map(|lane| warp.places[lane]));
            let Some(place) = places.next() else { break };
            let arrived = 1 + places.filter(|&other| other == place).count();
            if arrived < threads {
                let cause = format!("divergent barrier: {arrived} of {threads} threads reached it");
                return Err(Failure { status: Status::LaunchFailed, step: place - 1, cause });
            }
            waiting.iter_mut().try_for_each(|warp| self.run_warp(warp))?;
        }
        spare.append(&mut waiting);
        Ok(())
    }

    fn start_warp(&self, spare: Option<Warp>, block: u64, index: usize) -> Warp {
        let mut warp = spare.unwrap_or_else(|| Warp {
            registers: self.kernel.registers.iter().map(|&first| [first; WARP]).collect(),
            local: vec![0; WARP * self.kernel.local_bytes],
            places: [0; WARP],
            live: 0,
            at_barrier: 0,
        });
        warp.local.fill(POISON);
        warp.places.fill(0);
        let Launch { grid, block: sides, .. } = *self.launch;
        let block = coordinates(block, grid);
        for lane in 0..WARP {
            let thread = coordinates((index * WARP + lane) as u64, sides);
            let values = [
                thread,
                sides.map(u64::from),
                block,
                grid.map(u64::from),
                [lane as u64, index as u64, 0],
            ];
            for (register, &value) in
                warp.registers[..SPECIAL.len()].iter_mut().zip(values.as_flattened())
            {
                register[lane] = value;
            }
        }
        warp
    }

    /// Until every lane has ended or is at a barrier.
    fn run_warp(&mut self, warp: &mut Warp) -> Result<(), Failure> {
        warp.at_barrier = 0;
        // Lanes that wait for others of their warp.
        let mut held = 0;
        loop {
            let free = warp.live & !warp.at_barrier;
            let first_place = |mask| lanes_of(mask).map(|lane| warp.places[lane]).min();
            let Some(place) = first_place(free & !held) else {
                let cause = "lanes that the mask names never arrive";
                let stuck =
                    |step| Err(Failure { status: Status::LaunchFailed, step, cause: cause.into() });
                return first_place(held).map_or(Ok(()), stuck);
            };
            let lanes = free & mask_where(|lane| warp.places[lane] == place);
            let limit = first_place(free & !held & !lanes).unwrap_or(usize::MAX);
            let (now_held, has_moved) = self.run_lanes(warp, lanes, place, limit)?;
            held = now_held | if has_moved { 0 } else { held };
        }
    }

    /// Runs lanes together until they part, stop or come to `limit`. Returns those that must wait
    /// for others, and whether any step was taken.
    fn run_lanes(
        &mut self,
        warp: &mut Warp,
        lanes: u32,
        first: usize,
        limit: usize,
    ) -> Result<(u32, bool), Failure> {
        let kernel = self.kernel;
        let target = |label: usize| kernel.labels[label].expect("the decoder checks labels");
        let park = |places: &mut [usize; WARP], mask, place| {
            lanes_of(mask).for_each(|lane| places[lane] = place)
        };
        let mut result = [0; WARP];
        let mut place = first;
        while place < limit {
            let step = &kernel.steps[place];
            let registers = &mut warp.registers;
            let fail = |status, cause| Failure { status, step: place, cause };
            let active = step.guard.map_or(lanes, |(predicate, wanted)| {
                let predicate = &registers[predicate];
                lanes & mask_where(|lane| (predicate[lane] & 1 != 0) == wanted)
            });
            match &step.action {
                _ if active == 0 => {}
                Action::Compute { to, from, operation } => {
                    operation(&mut result, from_fn(|index| &registers[from[index]]), active);
                    let to = &mut registers[*to];
                    if active == u32::MAX {
                        *to = result;
                    } else {
                        lanes_of(active).for_each(|lane| to[lane] = result[lane]);
                    }
                }
                Action::Load { access, .. }
                | Action::Store { access, .. }
                | Action::Atomic { access, .. } => {
                    self.access(warp, &step.action, access, active)
                        .map_err(|(status, cause)| fail(status, cause))?;
                }
                Action::Converge { members } => {
                    let named = lanes_of(active)
                        .fold(0, |all, lane| all | registers[*members][lane] as u32);
                    if named & warp.live & !lanes != 0 {
                        park(&mut warp.places, lanes, place);
                        return Ok((lanes, place != first));
                    }
                }
                Action::Branch(label) if active == lanes => {
                    place = target(*label);
                    continue;
                }
                Action::Trap => return Err(fail(Status::LaunchFailed, "a trap".into())),
                parting => {
                    park(&mut warp.places, lanes, place + 1);
                    match parting {
                        Action::Branch(label) => park(&mut warp.places, active, target(*label)),
                        Action::BranchTable { index, labels } => {
                            for lane in lanes_of(active) {
                                let label = labels.get(registers[*index][lane] as u32 as usize);
                                let outside = || {
                                    fail(Status::LaunchFailed, "an index outside the table".into())
                                };
                                warp.places[lane] = target(*label.ok_or_else(outside)?);
                            }
                        }
                        Action::Barrier => warp.at_barrier |= active,
                        _ => warp.live &= !active,
                    }
                    return Ok((0, true));
                }
            }
            place += 1;
        }
        park(&mut warp.places, lanes, place);
        Ok((0, true))
    }

    /// The variable or allocation that starts at `start`, as a lane sees it, if `space` can reach it.
    fn region<'a>(
        &'a mut self,
        local: &'a mut [u8],
        space: Space,
        start: u64,
        writes: bool,
    ) -> Option<(&'a mut [u8], usize, usize)> {
        if start >= memory::FIRST_ADDRESS {
            let all = self
                .memory
                .allocation(start)
                .filter(|_| matches!(space, Space::Generic | Space::Global))?;
            let bytes = all.len();
            return Some((all, bytes, 0));
        }
        let variable =
            self.kernel.variables.get(((start >> VARIABLE_BITS) as usize).checked_sub(1)?)?;
        let (all, stride) = match (variable.space, space) {
            (Space::Shared, Space::Shared | Space::Generic) => (&mut self.shared[..], 0),
            (Space::Local, Space::Local | Space::Param | Space::Generic) => {
                (local, self.kernel.local_bytes)
            }
            (Space::Param, Space::Param | Space::Generic) if !writes => (&mut self.params[..], 0),
            _ => return None,
        };
        let dynamic = (self.kernel.shared_bytes, self.launch.dynamic_bytes);
        let (offset, bytes) = variable.bytes.map_or(dynamic, |bytes| (variable.offset, bytes));
        Some((all.get_mut(offset..)?, bytes, stride))
    }

    fn access(
        &mut self,
        warp: &mut Warp,
        action: &Action,
        access: &Access,
        active: u32,
    ) -> Result<(), (Status, String)> {
        let Warp { registers, local, .. } = warp;
        let size = access.element.bytes();
        let (bytes, writes) = match action {
            Action::Load { to, .. } => (size * to.len(), false),
            Action::Store { from, .. } => (size * from.len(), true),
            _ => (size, true),
        };
        let width = if access.space == Space::Shared { u32::MAX.into() } else { u64::MAX };
        // Most lanes use the region that the last one did.
        let (mut known, mut region) = (None, None);
        for lane in lanes_of(active) {
            let address = registers[access.base][lane].wrapping_add(access.offset) & width;
            let fail = |status| {
                (status, format!("{bytes} bytes at {address:#x} in the {:?} space", access.space))
            };
            let (start, offset) = match address {
                memory::FIRST_ADDRESS.. => memory::split(address),
                _ => (
                    address >> VARIABLE_BITS << VARIABLE_BITS,
                    address as usize % (1 << VARIABLE_BITS),
                ),
            };
            if known != Some(start) {
                (known, region) = (Some(start), self.region(local, access.space, start, writes));
            }
            let Some((all, _, stride)) =
                region.as_mut().filter(|region| offset + bytes <= region.1)
            else {
                return Err(fail(Status::IllegalAddress));
            };
            if offset & (bytes - 1) != 0 {
                return Err(fail(Status::MisalignedAddress));
            }
            let place = &mut all[lane * *stride + offset..][..bytes];
            match action {
                Action::Load { to, .. } => {
                    for (index, &to) in to.iter().enumerate() {
                        registers[to][lane] =
                            access.element.extend(read(&place[index * size..][..size]));
                    }
                }
                Action::Store { from, .. } => {
                    for (index, &from) in from.iter().enumerate() {
                        write(&mut place[index * size..][..size], registers[from][lane]);
                    }
                }
                Action::Atomic { to, from: [b, c], update, .. } => {
                    let old = read(place);
                    write(place, update(old, registers[*b][lane], registers[*c][lane]));
                    registers[*to][lane] = old;
                }
                _ => unreachable!("only memory steps come here"),
            }
        }
        Ok(())
    }
}
