//! Walks an entry's body: scopes, registers, variables and labels. Calls are inlined.

use std::collections::HashMap;

use super::module::{Function, Module, Scope, Symbol};
use super::syntax::{Cursor, Parsed, Type, split_list};
use super::{
    Action, Kernel, Label, Register, SCRATCH, SPECIAL, Space, Step, VARIABLE_BITS, Variable,
};

pub type Operand<'a> = &'a [&'a str];

struct Frame<'a> {
    function: &'a str,
    scopes: Vec<Scope<'a>>,
    labels: HashMap<&'a str, Label>,
}

/// The label after a function's last instruction. No PTX name has a space.
pub const END: &str = "the end";

pub struct Decoder<'a> {
    module: &'a Module<'a>,
    kernel: Kernel,
    frames: Vec<Frame<'a>>,
    registers: HashMap<(usize, usize), Register>,
    constants: HashMap<u64, Register>,
    addresses: HashMap<usize, u64>,
    /// Those of the instruction being decoded.
    guard: Option<(Register, bool)>,
    source: String,
}

pub fn kernel<'a>(module: &'a Module<'a>, entry: &Function<'a>) -> Parsed<Kernel> {
    let kernel = Kernel {
        name: entry.name.into(),
        required_block: entry.required_block,
        registers: vec![0; SCRATCH + 1],
        ..Kernel::default()
    };
    let mut decoder = Decoder {
        module,
        kernel,
        frames: Vec::new(),
        registers: HashMap::new(),
        constants: HashMap::new(),
        addresses: HashMap::new(),
        guard: None,
        source: String::new(),
    };
    let mut scope = Scope::new();
    for param in &entry.params {
        scope.insert(param.name, Symbol::Address(decoder.place(Space::Param, param.bytes)?));
    }
    decoder.inline(entry, scope).map_err(|cause| format!("{cause} in `{}`", decoder.source))?;
    decoder.emit(Action::Exit);
    Ok(decoder.kernel)
}

impl<'a> Decoder<'a> {
    fn frame(&mut self) -> &mut Frame<'a> {
        self.frames.last_mut().expect("a function is being decoded")
    }

    fn declare(&mut self, name: &'a str, symbol: Symbol<'a>) {
        self.frame().scopes.last_mut().expect("a block is open").insert(name, symbol);
    }

    pub fn emit(&mut self, action: Action) {
        self.kernel.steps.push(Step { guard: self.guard, action });
        self.kernel.sources.push(self.source.clone());
    }

    fn inline(&mut self, function: &Function<'a>, params: Scope<'a>) -> Parsed<()> {
        if self.frames.iter().any(|frame| frame.function == function.name) {
            return Err("recursion is not supported".into());
        }
        self.frames.push(Frame {
            function: function.name,
            scopes: vec![params],
            labels: HashMap::new(),
        });
        let mut cursor = function.body;
        while cursor.at == function.body.at || self.frame().scopes.len() > 1 {
            self.statement(&mut cursor)?;
        }
        self.guard = None;
        self.mark(END)?;
        let labels = self.frames.pop().into_iter().flat_map(|frame| frame.labels);
        let mut missing = labels.filter(|&(_, label)| self.kernel.labels[label].is_none());
        missing.next().map_or(Ok(()), |(name, _)| Err(format!("{name} is not defined")))
    }

    fn statement(&mut self, cursor: &mut Cursor<'a>) -> Parsed<()> {
        if matches!(cursor.peek(), ".local" | ".shared" | ".param") {
            let variable = cursor.declaration()?;
            self.declare(variable.name, Symbol::Variable(variable));
            return cursor.expect(";");
        }
        let first = cursor.at;
        match cursor.next()? {
            "{" => self.frame().scopes.push(Scope::new()),
            "}" => _ = self.frame().scopes.pop(),
            ";" => {}
            ".pragma" => _ = cursor.until(";")?,
            word if word == ".reg" || word.starts_with(".reg.") => {
                cursor.at += usize::from(word == ".reg");
                while !cursor.eat(";") {
                    let (id, name) = (cursor.at, cursor.next()?);
                    let mut symbol = Symbol::Register { id };
                    if cursor.eat("<") {
                        symbol = Symbol::Registers { id, count: cursor.count()? };
                        cursor.expect(">")?;
                    }
                    self.declare(name, symbol);
                    cursor.eat(",");
                }
            }
            name if cursor.eat(":") => match cursor.eat(".branchtargets") {
                true => self.declare(name, Symbol::Targets(cursor.until(";")?)),
                false => self.mark(name)?,
            },
            _ => {
                cursor.at = first;
                self.source = { *cursor }.until(";")?.join(" ");
                self.guard = None;
                if cursor.eat("@") {
                    let wanted = !cursor.eat("!");
                    self.guard = Some((self.register(cursor.next()?)?, wanted));
                }
                let (opcode, operands) = (cursor.next()?, split_list(cursor.until(";")?));
                self.instruction(opcode, &operands)?;
            }
        }
        Ok(())
    }

    /// The callee's parameters become other names for the caller's `.param` variables.
    pub fn call(&mut self, operands: &[Operand<'a>]) -> Parsed<()> {
        let (results, name, params): (Operand, _, Operand) = match *operands {
            [&[name]] => (&[], name, &[]),
            [&[name], params] => (&[], name, params),
            [results, &[name]] => (results, name, &[]),
            [results, &[name], params] => (results, name, params),
            _ => return Err("indirect calls are not supported".into()),
        };
        let function = self.module.functions.get(name).ok_or(format!("{name} has no body"))?;
        let actual = results.iter().chain(params).filter(|token| !"(,)".contains(**token));
        let mut scope = Scope::new();
        for (formal, actual) in function.results.iter().chain(&function.params).zip(actual) {
            scope.insert(formal.name, self.find(actual)?.0);
        }
        let after = self.new_label();
        if let Some((predicate, wanted)) = self.guard {
            self.guard = Some((predicate, !wanted));
            self.emit(Action::Branch(after));
        }
        self.inline(function, scope)?;
        self.kernel.labels[after] = Some(self.kernel.steps.len());
        Ok(())
    }

    fn new_label(&mut self) -> Label {
        self.kernel.labels.push(None);
        self.kernel.labels.len() - 1
    }

    pub fn label(&mut self, name: &'a str) -> Label {
        self.frame().labels.get(name).copied().unwrap_or_else(|| {
            let label = self.new_label();
            self.frame().labels.insert(name, label);
            label
        })
    }

    fn mark(&mut self, name: &'a str) -> Parsed<()> {
        let label = self.label(name);
        let earlier = self.kernel.labels[label].replace(self.kernel.steps.len());
        earlier.map_or(Ok(()), |_| Err(format!("{name} is defined twice")))
    }

    /// A name's symbol, and its number if it is one of a range of registers.
    pub fn find(&self, name: &str) -> Parsed<(Symbol<'a>, usize)> {
        let stem = name.trim_end_matches(|character: char| character.is_ascii_digit());
        let number = name[stem.len()..].parse().unwrap_or(usize::MAX);
        let scopes = self.frames.last().into_iter().flat_map(|frame| frame.scopes.iter().rev());
        let found = scopes.chain([&self.module.scope]).find_map(|scope| match scope.get(stem) {
            Some(&symbol @ Symbol::Registers { count, .. }) if number < count => {
                Some((symbol, number))
            }
            _ => scope.get(name).map(|&symbol| (symbol, 0)),
        });
        found.ok_or_else(|| format!("unknown name {name}"))
    }

    fn place(&mut self, space: Space, bytes: Option<usize>) -> Parsed<u64> {
        let (kernel, size) = (&mut self.kernel, bytes.unwrap_or(0));
        let offset = match space {
            Space::Shared => kernel.shared_bytes,
            Space::Local => kernel.local_bytes,
            _ => kernel.param_sizes.iter().sum(),
        };
        match space {
            Space::Shared => kernel.shared_bytes += size,
            Space::Local => kernel.local_bytes += size,
            _ => kernel.param_sizes.push(size),
        }
        kernel.variables.push(Variable { space, offset, bytes });
        let address = (kernel.variables.len() as u64) << VARIABLE_BITS;
        if address > u32::MAX.into() || size >> VARIABLE_BITS > 0 {
            return Err("too many variables, or too large a one".into());
        }
        Ok(address)
    }

    pub fn constant(&mut self, bits: u64) -> Register {
        *self.constants.entry(bits).or_insert_with(|| {
            self.kernel.registers.push(bits);
            self.kernel.registers.len() - 1
        })
    }

    pub fn register(&mut self, name: &str) -> Parsed<Register> {
        if name == "_" {
            return Ok(SCRATCH);
        }
        let (Symbol::Register { id } | Symbol::Registers { id, .. }, number) = self.find(name)?
        else {
            return Err(format!("{name} is not a register"));
        };
        Ok(*self.registers.entry((id, number)).or_insert_with(|| {
            self.kernel.registers.push(u64::from_ne_bytes([crate::memory::POISON; 8]));
            self.kernel.registers.len() - 1
        }))
    }

    fn address(&mut self, name: &str) -> Parsed<Option<u64>> {
        Ok(match self.find(name)?.0 {
            Symbol::Address(address) => Some(address),
            Symbol::Variable(variable) => {
                if !self.addresses.contains_key(&variable.id) {
                    let space =
                        if variable.space == ".shared" { Space::Shared } else { Space::Local };
                    let address = self.place(space, variable.bytes)?;
                    self.addresses.insert(variable.id, address);
                }
                Some(self.addresses[&variable.id])
            }
            _ => None,
        })
    }

    /// The register that holds a source operand: a literal, an address or a register.
    pub fn value(&mut self, operand: &[&str], expected: Type) -> Parsed<Register> {
        if let Some(bits) = expected.literal(operand) {
            return Ok(self.constant(bits));
        }
        let (name, offset) = Self::displaced(operand)?;
        if let Some(special) = SPECIAL.iter().position(|&special| special == name) {
            return Ok(special);
        }
        match self.address(name)? {
            Some(address) => Ok(self.constant(address.wrapping_add(offset))),
            None if offset == 0 => self.register(name),
            None => Err(format!("{name} cannot take an offset")),
        }
    }

    /// Reads `name` or `name+offset`.
    pub fn displaced<'b>(operand: &[&'b str]) -> Parsed<(&'b str, u64)> {
        let found = match *operand {
            [name] => Some((name, 0)),
            [name, "+", ref offset @ ..] => Type::U64.literal(offset).map(|offset| (name, offset)),
            _ => None,
        };
        found.ok_or_else(|| format!("cannot read the operand `{}`", operand.join(" ")))
    }
}
