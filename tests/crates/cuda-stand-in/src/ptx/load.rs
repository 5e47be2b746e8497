//! Loads a PTX file: checks its target, allocates its variables and decodes its entries.

use super::module::{Scope, Symbol, parse};
use super::syntax::{self, Cursor, Type};
use super::{Kernel, decode};
use crate::memory::Memory;
use crate::settings::{SHARED_BYTES_MAX, Settings};
use crate::status::{Outcome, Status};

/// The entries of a module, and the device memory that its variables took.
pub fn load(
    text: &str,
    settings: &Settings,
    memory: &mut Memory,
) -> Outcome<(Vec<Kernel>, Vec<u64>)> {
    let invalid = |cause| Status::InvalidPtx.because(cause);
    let tokens = syntax::tokenize(text);
    let mut module = parse(Cursor { tokens: &tokens, at: 0 }).map_err(invalid)?;

    let (built, device) = (module.capability, settings.capability);
    if built / 10 != device / 10 || built > device {
        return Err(
            Status::NoBinaryForGpu.because(format!("sm_{built} code on an sm_{device} device"))
        );
    }
    if module.cuda_major > settings.driver_version / 1000 {
        let cause =
            format!("CUDA {} code on driver {}", module.cuda_major, settings.driver_version);
        return Err(Status::InvalidImage.because(cause));
    }

    let mut allocations = Vec::new();
    for (variable, values) in &module.data {
        let bytes =
            variable.bytes.ok_or_else(|| invalid(format!("{} has no size", variable.name)))?;
        let address = memory.allocate(bytes)?;
        allocations.push(address);
        module.scope.insert(variable.name, Symbol::Address(address));
        initialise(memory.range(address, bytes)?, variable.element, values, &module.scope)
            .ok_or_else(|| invalid(format!("cannot initialise {}", variable.name)))?;
    }
    let mut kernels = Vec::new();
    for entry in module.functions.values().filter(|function| function.is_entry) {
        let mut kernel = decode::kernel(&module, entry).map_err(invalid)?;
        if kernel.shared_bytes > SHARED_BYTES_MAX {
            return Err(invalid(format!("{} uses too much shared memory", kernel.name)));
        }
        kernel.threads_max = entry.threads_max.unwrap_or(u32::MAX).min(settings.threads_max);
        kernels.push(kernel);
    }
    Ok((kernels, allocations))
}

fn initialise(bytes: &mut [u8], element: Type, values: &[&str], scope: &Scope) -> Option<()> {
    bytes.fill(0);
    let values: Vec<&str> = values.iter().copied().filter(|token| !"={}".contains(token)).collect();
    let mut places = bytes.chunks_exact_mut(element.bytes());
    let address = |name| match scope.get(name)? {
        Symbol::Address(address) => Some(*address),
        _ => None,
    };
    for value in syntax::split_list(&values) {
        let bits = element.literal(value).or_else(|| match *value {
            ["generic", "(", name, ")"] | [name] => address(name),
            ["generic", "(", name, ")", "+", offset] | [name, "+", offset] => {
                Some(address(name)? + element.literal(&[offset])?)
            }
            _ => None,
        })?;
        places.next()?.copy_from_slice(&bits.to_le_bytes()[..element.bytes()]);
    }
    Some(())
}
