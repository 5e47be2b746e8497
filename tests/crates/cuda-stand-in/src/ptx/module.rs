//! The top level of a PTX file: its target, its variables and its functions.

use std::collections::HashMap;

use super::decode::{self, Scope, Symbol};
use super::syntax::{self, Cursor, Declaration, Type};
use super::{Kernel, Parsed};
use crate::memory::Memory;
use crate::settings::{SHARED_BYTES_MAX, Settings};
use crate::status::{Outcome, Status};

pub struct Function<'a> {
    pub name: &'a str,
    pub is_entry: bool,
    pub results: Vec<Declaration<'a>>,
    pub params: Vec<Declaration<'a>>,
    pub threads_max: Option<u32>,
    pub required_block: Option<[u32; 3]>,
    /// At the opening brace.
    pub body: Cursor<'a>,
}

#[derive(Default)]
pub struct Module<'a> {
    pub functions: HashMap<&'a str, Function<'a>>,
    pub scope: Scope<'a>,
    /// Global and constant variables, each with the tokens of its initialiser.
    data: Vec<(Declaration<'a>, &'a [&'a str])>,
    cuda_major: i32,
    capability: i32,
}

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

fn parse(mut cursor: Cursor) -> Parsed<Module> {
    let mut module = Module::default();
    let number = |text: &str| {
        let digits = text.split(|character: char| !character.is_ascii_digit()).next();
        digits.and_then(|digits| digits.parse::<i32>().ok()).ok_or(format!("cannot read `{text}`"))
    };
    while !cursor.peek().is_empty() {
        if matches!(cursor.peek(), ".global" | ".const" | ".shared") {
            let (variable, values) = (cursor.declaration()?, cursor.until(";")?);
            match variable.space {
                ".shared" => _ = module.scope.insert(variable.name, Symbol::Variable(variable)),
                _ => module.data.push((variable, values)),
            }
            continue;
        }
        match cursor.next()? {
            // PTX 7 came with CUDA 11, and the two have counted in step since.
            ".version" => module.cuda_major = number(cursor.next()?)? + 4,
            ".target" => module.capability = number(cursor.next()?.trim_start_matches("sm_"))?,
            ".address_size" => cursor.expect("64")?,
            ".visible" | ".extern" | ".weak" => {}
            ".section" => _ = cursor.until("}")?,
            ".pragma" => _ = cursor.until(";")?,
            kind @ (".entry" | ".func") => {
                let function = function(&mut cursor, kind == ".entry")?;
                module.functions.extend(function.map(|function| (function.name, function)));
            }
            other => return Err(format!("unknown directive `{other}`")),
        }
    }
    Ok(module)
}

/// None for a prototype.
fn function<'a>(cursor: &mut Cursor<'a>, is_entry: bool) -> Parsed<Option<Function<'a>>> {
    let (results, name, params) = (params(cursor)?, cursor.next()?, params(cursor)?);
    let (mut threads_max, mut required_block) = (None, None);
    while cursor.peek() != "{" {
        match cursor.next()? {
            ";" => return Ok(None),
            ".noreturn" => {}
            ".minnctapersm" | ".maxnreg" => _ = cursor.count()?,
            kind @ (".maxntid" | ".reqntid") => {
                let mut sides = [cursor.count()? as u32, 1, 1];
                for side in &mut sides[1..] {
                    *side = if cursor.eat(",") { cursor.count()? as u32 } else { 1 };
                }
                threads_max = Some(sides.iter().product());
                required_block = (kind == ".reqntid").then_some(sides);
            }
            other => return Err(format!("unknown directive `{other}` on {name}")),
        }
    }
    let body = *cursor;
    let mut depth = 0;
    while depth > 0 || cursor.at == body.at {
        let token = cursor.next()?;
        depth += i32::from(token == "{") - i32::from(token == "}");
    }
    Ok(Some(Function { name, is_entry, results, params, threads_max, required_block, body }))
}

fn params<'a>(cursor: &mut Cursor<'a>) -> Parsed<Vec<Declaration<'a>>> {
    let mut params = Vec::new();
    if cursor.eat("(") {
        while !cursor.eat(")") {
            params.push(cursor.declaration()?);
            cursor.eat(",");
        }
    }
    Ok(params)
}
