//! Turns one instruction into steps.

use super::decode::{Decoder, END, Operand};
use super::module::Symbol;
use super::syntax::{Kind, Modifiers, Parsed, Type, split_list};
use super::{
    Access, Action, CARRY, Operation, Register, SCRATCH, Space, WARP, float, integer, lanewise,
};

const UNKNOWN: &str = "unknown instruction";

/// Caching and ordering mean nothing where one warp runs at a time.
#[rustfmt::skip]
const HINTS: [&str; 20] = [
    "volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "gpu", "gl", "sys",
    "nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "uni",
];

fn elements<'a>(operand: Operand<'a>) -> Vec<Operand<'a>> {
    match operand {
        ["{", inner @ .., "}"] => split_list(inner),
        _ => vec![operand],
    }
}

fn space(modifiers: &mut Modifiers) -> Space {
    match modifiers.take_any(&["global", "const", "shared", "local", "param"]) {
        Some("shared") => Space::Shared,
        Some("local") => Space::Local,
        Some("param") => Space::Param,
        Some(_) => Space::Global,
        None => Space::Generic,
    }
}

impl<'a> Decoder<'a> {
    pub fn instruction(&mut self, opcode: &'a str, operands: &[Operand<'a>]) -> Parsed<()> {
        let mut words = opcode.split('.');
        let name = words.next().unwrap_or_default();
        let modifiers = &mut Modifiers(words.filter(|word| !HINTS.contains(word)).collect());
        match (name, operands) {
            ("bra", &[&[target]]) => {
                let label = self.label(target);
                self.emit(Action::Branch(label));
            }
            ("brx", &[index, &[list]]) if modifiers.take("idx") => {
                let Symbol::Targets(targets) = self.find(list)?.0 else {
                    return Err(UNKNOWN.into());
                };
                let labels = targets.iter().step_by(2).map(|name| self.label(name)).collect();
                let index = self.value(index, Type::U64)?;
                self.emit(Action::BranchTable { index, labels });
            }
            ("ret", []) => {
                let label = self.label(END);
                self.emit(Action::Branch(label));
            }
            ("call", _) => self.call(operands)?,
            ("exit", []) => self.emit(Action::Exit),
            ("trap", []) => self.emit(Action::Trap),
            ("membar" | "fence", []) => {}
            ("bar" | "barrier", &[operand]) if modifiers.take("sync") => {
                modifiers.take("aligned");
                let members = self.value(operand, Type::U64)?;
                let is_warp = modifiers.take("warp");
                self.emit(if is_warp { Action::Converge { members } } else { Action::Barrier });
            }
            _ => {
                let first_type = modifiers.take_type().ok_or(UNKNOWN)?;
                match name {
                    "ld" | "ldu" | "st" | "atom" | "red" => {
                        self.memory(name, modifiers, first_type, operands)?
                    }
                    "shfl" | "vote" | "activemask" => self.exchange(name, modifiers, operands)?,
                    _ => self.arithmetic(name, modifiers, first_type, operands)?,
                }
            }
        }
        if modifiers.0.is_empty() { Ok(()) } else { Err(UNKNOWN.into()) }
    }

    fn target(&mut self, operand: Operand) -> Parsed<Register> {
        let [name] = operand else { return Err(UNKNOWN.into()) };
        self.register(name)
    }

    fn values(&mut self, operands: &[Operand], expected: Type) -> Parsed<Vec<Register>> {
        operands.iter().map(|operand| self.value(operand, expected)).collect()
    }

    /// Operands that are left out read as zero.
    fn compute(&mut self, to: Register, from: &[Register], operation: Operation) {
        let zero = self.constant(0);
        let from = std::array::from_fn(|index| from.get(index).copied().unwrap_or(zero));
        self.emit(Action::Compute { to, from, operation });
    }

    /// A predicate operand, which may be negated.
    fn condition(&mut self, operand: Operand) -> Parsed<(Register, u64)> {
        let plain = operand.strip_prefix(&["!"]);
        Ok((self.value(plain.unwrap_or(operand), Type::U64)?, plain.is_some().into()))
    }

    fn memory(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        element: Type,
        operands: &[Operand<'a>],
    ) -> Parsed<()> {
        let at = usize::from(!matches!(name, "st" | "red"));
        let Some(["[", address @ .., "]"]) = operands.get(at) else { return Err(UNKNOWN.into()) };
        let (base, offset) = Self::displaced(address)?;
        let access = Access {
            space: space(modifiers),
            base: self.value(&[base], Type::U64)?,
            offset,
            element,
        };
        modifiers.take_any(&["v2", "v4"]);
        let action = match (name, operands) {
            ("ld" | "ldu", &[to, _]) => {
                let to =
                    elements(to).into_iter().map(|to| self.target(to)).collect::<Parsed<_>>()?;
                Action::Load { access, to }
            }
            ("st", &[_, from]) => {
                Action::Store { access, from: self.values(&elements(from), element)? }
            }
            ("atom" | "red", _) => {
                let to = if name == "atom" { self.target(operands[0])? } else { SCRATCH };
                let from = match self.values(&operands[at + 1..], element)?[..] {
                    [only] => [only, only],
                    [first, second] => [first, second],
                    _ => return Err(UNKNOWN.into()),
                };
                let update = match element.kind {
                    Kind::Float => float::update(modifiers, element, access.space),
                    _ => integer::update(modifiers, element),
                };
                Action::Atomic { access, to, from, update: update.ok_or(UNKNOWN)? }
            }
            _ => return Err(UNKNOWN.into()),
        };
        self.emit(action);
        Ok(())
    }

    /// Instructions whose lanes read each other.
    fn exchange(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        operands: &[Operand],
    ) -> Parsed<()> {
        if let ("activemask", &[to]) = (name, operands) {
            let to = self.target(to)?;
            self.compute(to, &[], Box::new(|out, _, active| out.fill(active.into())));
            return Ok(());
        }
        let (true, &[to, ref from @ .., members]) = (modifiers.take("sync"), operands) else {
            return Err(UNKNOWN.into());
        };
        let members = self.value(members, Type::U64)?;
        self.emit(Action::Converge { members });
        if let ("vote", &[condition]) = (name, from) {
            let (to, (condition, flip)) = (self.target(to)?, self.condition(condition)?);
            let decide: fn(u64, u64) -> u64 =
                match modifiers.take_any(&["all", "any", "ballot"]).ok_or(UNKNOWN)? {
                    "all" => |ayes, voters| (ayes == voters).into(),
                    "any" => |ayes, _| (ayes != 0).into(),
                    _ => |ayes, _| ayes,
                };
            let operation: Operation = Box::new(move |out, [votes, members, ..], active| {
                let ayes: u64 = (0..WARP).map(|lane| ((votes[lane] ^ flip) & 1) << lane).sum();
                *out = members
                    .map(|mask| mask & u64::from(active))
                    .map(|mask| decide(ayes & mask, mask));
            });
            self.compute(to, &[condition, members], operation);
            return Ok(());
        }
        let from = self.values(from, Type { bits: 32, ..Type::U64 })?;
        self.compute(SCRATCH, &from, integer::shuffle(modifiers).ok_or(UNKNOWN)?);
        self.unpack(&to.split(|&token| token == "|").collect::<Vec<_>>(), 32)
    }

    /// Deals out the scratch register in fields, lowest first.
    fn unpack(&mut self, targets: &[Operand], field_bits: u32) -> Parsed<()> {
        for (index, target) in (0..).zip(targets).filter(|(_, target)| **target != ["_"]) {
            let to = self.target(target)?;
            self.compute(to, &[SCRATCH], lanewise(move |a, _, _, _| a >> (index * field_bits)));
        }
        Ok(())
    }

    fn arithmetic(
        &mut self,
        name: &str,
        modifiers: &mut Modifiers,
        of: Type,
        operands: &[Operand<'a>],
    ) -> Parsed<()> {
        let &[to, first, ..] = operands else { return Err(UNKNOWN.into()) };
        let mut from = operands[1..].to_vec();
        let mut source = of;
        let copy = || lanewise(|a, _, _, _| a);
        let operation = match name {
            "setp" => return self.set_predicate(modifiers, of, operands),
            "mov" if to[0] == "{" => {
                let (from, targets) = (self.value(first, of)?, elements(to));
                self.compute(SCRATCH, &[from], copy());
                return self.unpack(&targets, of.bits / targets.len() as u32);
            }
            "mov" if first[0] == "{" => {
                from = elements(first);
                source.bits /= from.len() as u32;
                let field = move |value: u64, index| {
                    (value & source.mask()).unbounded_shl(index * source.bits)
                };
                Some(lanewise(move |a, b, c, d| {
                    field(a, 0) | field(b, 1) | field(c, 2) | field(d, 3)
                }))
            }
            "mov" => Some(copy()),
            "cvta" => {
                modifiers.take("to");
                let mask =
                    if space(modifiers) == Space::Shared { u32::MAX.into() } else { u64::MAX };
                Some(lanewise(move |a, _, _, _| a & mask))
            }
            "selp" => Some(lanewise(|a, b, c, _| if c & 1 != 0 { a } else { b })),
            "cvt" => {
                source = modifiers.take_type().ok_or(UNKNOWN)?;
                float::convert(modifiers, of, source)
            }
            "set" => {
                source = modifiers.take_type().ok_or(UNKNOWN)?;
                let (to, from) = (self.target(to)?, self.values(&from, source)?);
                let yes = if of.kind == Kind::Float { 1_f32.to_bits().into() } else { u64::MAX };
                self.compute(SCRATCH, &from, comparison(modifiers, source)?);
                self.compute(to, &[SCRATCH], lanewise(move |a, _, _, _| a * yes));
                return Ok(());
            }
            _ if of.kind == Kind::Float => float::operation(name, modifiers, of),
            _ if matches!(name, "addc" | "subc" | "madc") || modifiers.0.contains(&"cc") => {
                let (to, mut from) = (self.target(to)?, self.values(&from, of)?);
                let writes_carry = modifiers.take("cc");
                let [value, carry] = integer::carrying(name, modifiers, of).ok_or(UNKNOWN)?;
                from.resize(4, CARRY);
                self.compute(SCRATCH, &from, value);
                if writes_carry {
                    self.compute(CARRY, &from, carry);
                }
                self.compute(to, &[SCRATCH], copy());
                return Ok(());
            }
            _ => integer::operation(name, modifiers, of),
        };
        let operation = operation.filter(|_| from.len() <= 4).ok_or(UNKNOWN)?;
        let (to, from) = (self.target(to)?, self.values(&from, source)?);
        self.compute(to, &from, operation);
        Ok(())
    }

    fn set_predicate(
        &mut self,
        modifiers: &mut Modifiers,
        of: Type,
        operands: &[Operand],
    ) -> Parsed<()> {
        let &[to, a, b, ref rest @ ..] = operands else { return Err(UNKNOWN.into()) };
        let (from, compare) = (self.values(&[a, b], of)?, comparison(modifiers, of)?);
        if let ([to], []) = (to, rest) {
            let to = self.register(to)?;
            self.compute(to, &from, compare);
            return Ok(());
        }
        let combine: fn(u64, u64) -> u64 = match modifiers.take_any(&["and", "or", "xor"]) {
            Some("and") => |a, b| a & b,
            Some("or") => |a, b| a | b,
            _ => |a, b| a ^ b,
        };
        let (other, flip) = self.condition(rest.first().copied().unwrap_or(&["0"]))?;
        self.compute(SCRATCH, &from, compare);
        // The second target gets the negated comparison.
        let both = move |a, b, _, _| combine(a, b ^ flip) & 1 | combine(!a, b ^ flip) << 1;
        self.compute(SCRATCH, &[SCRATCH, other], lanewise(both));
        self.unpack(&to.split(|&token| token == "|").collect::<Vec<_>>(), 1)
    }
}

fn comparison(modifiers: &mut Modifiers, of: Type) -> Parsed<Operation> {
    // One bit each for less, equal, greater and unordered.
    #[rustfmt::skip]
    const TESTS: [(&str, u64); 18] = [
        ("lt", 1), ("eq", 2), ("le", 3), ("gt", 4), ("ne", 5), ("ge", 6), ("num", 7), ("nan", 8),
        ("ltu", 9), ("equ", 10), ("leu", 11), ("gtu", 12), ("neu", 13), ("geu", 14),
        ("lo", 1), ("ls", 3), ("hi", 4), ("hs", 6),
    ];
    #[inline]
    fn test<T: PartialOrd>(accepted: u64, a: T, b: T) -> u64 {
        let found = u64::from(a < b) | u64::from(a == b) << 1 | u64::from(a > b) << 2;
        (if found == 0 { 8 } else { found } & accepted != 0).into()
    }
    let (_, accepted) = TESTS.into_iter().find(|(name, _)| modifiers.take(name)).ok_or(UNKNOWN)?;
    Ok(if of.kind == Kind::Float {
        let format = float::Format::new(modifiers, of);
        lanewise(move |a, b, _, _| test(accepted, format.read(a), format.read(b)))
    } else {
        lanewise(move |a, b, _, _| test(accepted, of.rank(a), of.rank(b)))
    })
}
