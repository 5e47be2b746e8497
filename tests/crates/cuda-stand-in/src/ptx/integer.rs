//! Integer, bit and predicate operations.

use super::syntax::{Kind, Modifiers, Type};
use super::{Operation, Update, lanewise};

#[inline]
fn high_product(of: Type, a: u64, b: u64) -> u64 {
    (of.integer(a).wrapping_mul(of.integer(b)) >> of.bits) as u64
}

#[inline]
fn least(of: Type, a: u64, b: u64) -> u64 {
    if of.rank(a) < of.rank(b) { a } else { b }
}

#[inline]
fn greatest(of: Type, a: u64, b: u64) -> u64 {
    if of.rank(a) > of.rank(b) { a } else { b }
}

fn low_bits(count: u32) -> u64 {
    !u64::MAX.unbounded_shl(count)
}

pub fn operation(name: &str, modifiers: &mut Modifiers, of: Type) -> Option<Operation> {
    let (mask, bits, is_signed) = (of.mask(), of.bits, of.kind == Kind::Signed);
    Some(match name {
        "add" if modifiers.take("sat") => {
            lanewise(move |a, b, _, _| of.saturate(of.integer(a) + of.integer(b)))
        }
        "sub" if modifiers.take("sat") => {
            lanewise(move |a, b, _, _| of.saturate(of.integer(a) - of.integer(b)))
        }
        "add" => lanewise(|a, b, _, _| a.wrapping_add(b)),
        "sub" => lanewise(|a, b, _, _| a.wrapping_sub(b)),
        "mul" | "mad" => match modifiers.take_any(&["lo", "hi", "wide"])? {
            "lo" => lanewise(|a, b, c, _| a.wrapping_mul(b).wrapping_add(c)),
            "hi" => lanewise(move |a, b, c, _| high_product(of, a, b).wrapping_add(c)),
            _ => {
                lanewise(move |a, b, c, _| of.extend(a).wrapping_mul(of.extend(b)).wrapping_add(c))
            }
        },
        "mul24" | "mad24" => {
            let shift = if modifiers.take_any(&["lo", "hi"])? == "hi" { 16 } else { 0 };
            let of = Type { bits: 24, ..of };
            lanewise(move |a, b, c, _| {
                (of.extend(a).wrapping_mul(of.extend(b)) >> shift).wrapping_add(c)
            })
        }
        // PTX leaves the result of a division by zero open.
        "div" => lanewise(move |a, b, _, _| {
            of.integer(a).checked_div(of.integer(b)).unwrap_or(-1) as u64
        }),
        "rem" => lanewise(move |a, b, _, _| {
            of.integer(a).checked_rem(of.integer(b)).unwrap_or(-1) as u64
        }),
        "sad" => lanewise(move |a, b, c, _| of.rank(a).abs_diff(of.rank(b)).wrapping_add(c)),
        "abs" => lanewise(move |a, _, _, _| (of.extend(a) as i64).unsigned_abs()),
        "neg" => lanewise(|a, _, _, _| a.wrapping_neg()),
        "min" => lanewise(move |a, b, _, _| least(of, a, b)),
        "max" => lanewise(move |a, b, _, _| greatest(of, a, b)),
        "and" => lanewise(|a, b, _, _| a & b),
        "or" => lanewise(|a, b, _, _| a | b),
        "xor" => lanewise(|a, b, _, _| a ^ b),
        "not" => lanewise(|a, _, _, _| !a),
        "cnot" => lanewise(move |a, _, _, _| (a & mask == 0).into()),
        "lop3" => lanewise(|a, b, c, table| {
            let pick = |value: u64, is_set: u64| if is_set != 0 { value } else { !value };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |all, row| all | pick(a, row & 4) & pick(b, row & 2) & pick(c, row & 1))
        }),
        "shl" => lanewise(|a, b, _, _| a.unbounded_shl(b as u32)),
        "shr" if is_signed => {
            lanewise(move |a, b, _, _| (of.extend(a) as i64).unbounded_shr(b as u32) as u64)
        }
        "shr" => lanewise(move |a, b, _, _| (a & mask).unbounded_shr(b as u32)),
        "shf" => {
            let is_left = modifiers.take_any(&["l", "r"])? == "l";
            let wraps = modifiers.take_any(&["wrap", "clamp"])? == "wrap";
            lanewise(move |a, b, c, _| {
                let count = if wraps { c & 31 } else { (c & mask).min(32) };
                (b << 32 | a & mask) >> if is_left { 32 - count } else { count }
            })
        }
        "popc" => lanewise(move |a, _, _, _| (a & mask).count_ones().into()),
        "clz" => lanewise(move |a, _, _, _| ((a & mask).leading_zeros() + bits - 64).into()),
        "brev" => lanewise(move |a, _, _, _| a.reverse_bits() >> (64 - bits)),
        "bfind" => {
            let as_shift = modifiers.take("shiftamt");
            lanewise(move |a, _, _, _| {
                let value = of.integer(a).max(!of.integer(a));
                let place =
                    value.checked_ilog2().map(|at| if as_shift { bits - 1 - at } else { at });
                place.map_or(u64::MAX, u64::from)
            })
        }
        "bfe" => lanewise(move |a, start, length, _| {
            let field = (of.integer(a) >> (start & 255).min(127)) as u64;
            match length as u32 & 255 {
                0 => 0,
                length => Type { bits: length.min(64), ..of }.extend(field),
            }
        }),
        "bfi" => lanewise(|a, b, start, length| {
            let start = start as u32 & 255;
            let field = low_bits(length as u32 & 255).unbounded_shl(start);
            b & !field | a.unbounded_shl(start) & field
        }),
        "prmt" => lanewise(move |a, b, selectors, _| {
            let bytes = (b << 32 | a & mask).to_le_bytes();
            let pick = |index: u32| {
                let selector = (selectors >> (4 * index)) as usize;
                let byte = bytes[selector & 7];
                if selector & 8 == 0 { byte } else { (byte >> 7) * 255 }
            };
            u32::from_le_bytes([0, 1, 2, 3].map(pick)).into()
        }),
        _ => return None,
    })
}

/// The result and the carry out of a step in a carry chain. The fourth operand is the carry in.
pub fn carrying(name: &str, modifiers: &mut Modifiers, of: Type) -> Option<[Operation; 2]> {
    let terms: fn(Type, u64, u64, u64) -> (u64, u64) = match name {
        "add" | "addc" | "sub" | "subc" => |_, a, b, _| (a, b),
        "mad" | "madc" if modifiers.take("lo") => |_, a, b, c| (a.wrapping_mul(b), c),
        "mad" | "madc" if modifiers.take("hi") => |of, a, b, c| (high_product(of, a, b), c),
        _ => return None,
    };
    let (sign, carry_mask) =
        (if name.starts_with("sub") { -1 } else { 1 }, name.ends_with('c').into());
    Some([0, of.bits].map(|shift| {
        lanewise(move |a, b, c, carry| {
            let (first, second) = terms(of, a, b, c);
            let part = |value: u64, mask: u64| i128::from(value & mask);
            let total =
                part(first, of.mask()) + sign * (part(second, of.mask()) + part(carry, carry_mask));
            (total >> shift) as u64
        })
    }))
}

pub fn update(modifiers: &mut Modifiers, of: Type) -> Option<Update> {
    let names = ["add", "exch", "cas", "min", "max", "and", "or", "xor", "inc", "dec"];
    let mask = of.mask();
    Some(match modifiers.take_any(&names)? {
        "add" => Box::new(|old, b, _| old.wrapping_add(b)),
        "exch" => Box::new(|_, b, _| b),
        "cas" => Box::new(move |old, b, c| if (old ^ b) & mask == 0 { c } else { old }),
        "min" => Box::new(move |old, b, _| least(of, old, b)),
        "max" => Box::new(move |old, b, _| greatest(of, old, b)),
        "and" => Box::new(|old, b, _| old & b),
        "or" => Box::new(|old, b, _| old | b),
        "xor" => Box::new(|old, b, _| old ^ b),
        "inc" => Box::new(move |old, b, _| if old >= b & mask { 0 } else { old + 1 }),
        _ => Box::new(move |old, b, _| if old == 0 || old > b & mask { b } else { old - 1 }),
    })
}

/// Gives the value, and in bit 32 whether the source lane was in range.
pub fn shuffle(modifiers: &mut Modifiers) -> Option<Operation> {
    let mode = modifiers.take_any(&["up", "down", "bfly", "idx"])?.to_owned();
    Some(Box::new(move |out, [values, b, c, _], active| {
        for (lane, out) in out.iter_mut().enumerate() {
            let [own, b, clamp, segment] =
                [lane as u64, b[lane], c[lane], c[lane] >> 8].map(|it| it as i32 & 31);
            let limit = own & segment | clamp & !segment;
            let source = match mode.as_str() {
                "up" => own - b,
                "down" => own + b,
                "bfly" => own ^ b,
                _ => own & segment | b & !segment,
            };
            let is_valid = if mode == "up" { source >= limit } else { source <= limit };
            let source = if is_valid { source as usize } else { lane };
            let poison = u32::from_ne_bytes([crate::memory::POISON; 4]);
            let value = if active >> source & 1 != 0 { values[source] as u32 } else { poison };
            *out = u64::from(value) | u64::from(is_valid) << 32;
        }
    }))
}
