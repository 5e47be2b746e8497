//! The top level of a PTX file: its target, its variables and its functions.

use std::collections::HashMap;

use super::syntax::{Cursor, Declaration, Parsed};

/// An `id` is the place of the declaration, so all inlined copies of a function share storage.
#[derive(Clone, Copy)]
pub enum Symbol<'a> {
    Register {
        id: usize,
    },
    /// `%r<count>`, under the name `%r`.
    Registers {
        id: usize,
        count: usize,
    },
    Address(u64),
    /// Takes storage when it is first used.
    Variable(Declaration<'a>),
    Targets(&'a [&'a str]),
}

pub type Scope<'a> = HashMap<&'a str, Symbol<'a>>;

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
    pub data: Vec<(Declaration<'a>, &'a [&'a str])>,
    pub cuda_major: i32,
    pub capability: i32,
}

pub fn parse(mut cursor: Cursor) -> Parsed<Module> {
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
