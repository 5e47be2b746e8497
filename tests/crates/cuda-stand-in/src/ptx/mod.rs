//! A PTX interpreter. `module` reads the declarations, `decode` and `instruction` turn each entry
//! into a flat list of steps, and `machine` runs each step for a warp at a time.

mod decode;
mod float;
mod instruction;
mod integer;
mod load;
mod machine;
mod module;
mod rounding;
mod syntax;
#[cfg(test)]
mod tests;

pub use load::load;

use crate::settings::{GRID_MAX, SHARED_BYTES_MAX, Settings};
use crate::status::{Outcome, Status};

const WARP: usize = 32;

/// One register of a warp. The bits above a value's type are arbitrary; readers drop them.
type Lanes = [u64; WARP];
/// An index into a warp's registers. Constants have registers too.
type Register = usize;
type Label = usize;

/// The first registers of every kernel, in the order in which the machine fills them.
#[rustfmt::skip]
const SPECIAL: [&str; 14] = [
    "%tid.x", "%tid.y", "%tid.z", "%ntid.x", "%ntid.y", "%ntid.z",
    "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z",
    "%laneid", "%warpid",
];
const CARRY: Register = SPECIAL.len();
/// Holds a value between the steps of one instruction, and results that nobody wants.
const SCRATCH: Register = CARRY + 1;

/// Variable `i` of a kernel lies at `(i + 1) << VARIABLE_BITS` in its own space and in the generic
/// one. So each has its own bounds, `cvta` changes nothing, and shared addresses fit 32 bits.
const VARIABLE_BITS: u32 = 20;

/// Computes all lanes from four operands and the mask of the active lanes.
type Operation = Box<dyn Fn(&mut Lanes, [&Lanes; 4], u32) + Send + Sync>;
/// Gives the new content of memory from the old one and two operands.
type Update = Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>;

/// Inactive lanes are computed too, so `each` must accept any bits.
fn lanewise(each: impl Fn(u64, u64, u64, u64) -> u64 + Send + Sync + 'static) -> Operation {
    #[inline(always)]
    fn all(each: &impl Fn(u64, u64, u64, u64) -> u64, out: &mut Lanes, [a, b, c, d]: [&Lanes; 4]) {
        for lane in 0..WARP {
            out[lane] = each(a[lane], b[lane], c[lane], d[lane]);
        }
    }

    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn wide(each: &impl Fn(u64, u64, u64, u64) -> u64, out: &mut Lanes, from: [&Lanes; 4]) {
            all(each, out, from);
        }
        // SAFETY: the CPU has these instructions.
        return Box::new(move |out, from, _| unsafe { wide(&each, out, from) });
    }
    Box::new(move |out, from, _| all(&each, out, from))
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Space {
    Generic,
    /// Constant memory too.
    Global,
    Shared,
    /// The parameters of calls too.
    Local,
    Param,
}

struct Variable {
    space: Space,
    offset: usize,
    /// None for shared memory that the launch sizes.
    bytes: Option<usize>,
}

struct Access {
    space: Space,
    base: Register,
    offset: u64,
    element: syntax::Type,
}

enum Action {
    Compute {
        to: Register,
        from: [Register; 4],
        operation: Operation,
    },
    /// Holds lanes until all those of a mask have come.
    Converge {
        members: Register,
    },
    Load {
        access: Access,
        to: Vec<Register>,
    },
    Store {
        access: Access,
        from: Vec<Register>,
    },
    Atomic {
        access: Access,
        to: Register,
        from: [Register; 2],
        update: Update,
    },
    Branch(Label),
    BranchTable {
        index: Register,
        labels: Vec<Label>,
    },
    Barrier,
    Exit,
    Trap,
}

struct Step {
    /// A predicate, and the value that lets a lane act.
    guard: Option<(Register, bool)>,
    action: Action,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    pub threads_max: u32,
    pub shared_bytes: usize,
    pub param_sizes: Vec<usize>,
    required_block: Option<[u32; 3]>,
    local_bytes: usize,
    variables: Vec<Variable>,
    /// The first value of each register.
    registers: Vec<u64>,
    steps: Vec<Step>,
    /// The PTX of each step, for messages.
    sources: Vec<String>,
    /// The step that each label stands before.
    labels: Vec<Option<usize>>,
}

pub struct Launch {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_bytes: usize,
    /// The parameters, end to end.
    pub params: Vec<u8>,
}

impl Kernel {
    pub fn check(&self, launch: &Launch, settings: &Settings) -> Outcome {
        let Launch { grid, block, dynamic_bytes, .. } = *launch;
        let fits =
            |sides: [u32; 3], max: [u32; 3]| (0..3).all(|at| (1..=max[at]).contains(&sides[at]));
        let is_valid = fits(grid, GRID_MAX)
            && fits(block, settings.block_max())
            && block.iter().product::<u32>() <= self.threads_max
            && self.required_block.is_none_or(|required| required == block)
            && self.shared_bytes + dynamic_bytes <= SHARED_BYTES_MAX;
        is_valid.then_some(()).ok_or_else(|| {
            Status::InvalidValue.because(format!(
                "{} cannot run with grid {grid:?}, block {block:?} and {dynamic_bytes} more shared bytes",
                self.name
            ))
        })
    }
}
