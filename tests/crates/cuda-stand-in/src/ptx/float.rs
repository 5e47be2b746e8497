//! Floating-point operations and conversions. Both precisions are computed as f64: rounding a sum,
//! product, quotient or root of f32 values twice gives what rounding once does.

use std::cmp::Ordering;

use super::rounding::{Rounding, compare};
use super::syntax::{Kind, Modifiers, Type};
use super::{Operation, Space, Update, lanewise};

#[derive(Clone, Copy)]
pub struct Format {
    bits: u32,
    /// Whether subnormal f32 values count as zero.
    flushes: bool,
    saturates: bool,
}

impl Format {
    pub fn new(modifiers: &mut Modifiers, of: Type) -> Self {
        Self { bits: of.bits, flushes: modifiers.take("ftz"), saturates: modifiers.take("sat") }
    }

    #[inline]
    fn flush(self, bits: u32) -> u32 {
        if self.flushes && bits & 0x7f80_0000 == 0 { bits & 1 << 31 } else { bits }
    }

    #[inline]
    pub fn read(self, bits: u64) -> f64 {
        if self.bits == 32 {
            f32::from_bits(self.flush(bits as u32)).into()
        } else {
            f64::from_bits(bits)
        }
    }

    #[inline]
    fn write(self, mut value: f64) -> u64 {
        if self.saturates {
            value = if value > 0.0 { value.min(1.0) } else { 0.0 };
        }
        if self.bits == 32 { self.flush((value as f32).to_bits()).into() } else { value.to_bits() }
    }

    #[inline]
    fn nearest(self, value: f64) -> f64 {
        if self.bits == 32 { (value as f32).into() } else { value }
    }

    fn fused(self, a: f64, b: f64, c: f64) -> f64 {
        if self.bits == 32 {
            (a as f32).mul_add(b as f32, c as f32).into()
        } else {
            a.mul_add(b, c)
        }
    }

    fn map(self, each: impl Fn(f64, f64, f64) -> f64 + Send + Sync + 'static) -> Operation {
        // The usual formats get loops of their own, which the compiler can vectorise.
        #[inline]
        const fn usual(bits: u32, flushes: bool) -> Format {
            Format { bits, flushes, saturates: false }
        }
        let apply = move |it: Self, a, b, c| it.write(each(it.read(a), it.read(b), it.read(c)));
        match (self.bits, self.flushes) {
            _ if self.saturates => lanewise(move |a, b, c, _| apply(self, a, b, c)),
            (32, false) => lanewise(move |a, b, c, _| apply(usual(32, false), a, b, c)),
            (32, true) => lanewise(move |a, b, c, _| apply(usual(32, true), a, b, c)),
            _ => lanewise(move |a, b, c, _| apply(usual(64, false), a, b, c)),
        }
    }
}

pub fn operation(name: &str, modifiers: &mut Modifiers, of: Type) -> Option<Operation> {
    let format = Format::new(modifiers, of);
    let is_approximate = modifiers.take_any(&["approx", "full"]).is_some();
    if let Some(rounding) = Rounding::take(modifiers, "").filter(|&it| it != Rounding::Nearest) {
        return directed(name, format, rounding);
    }
    let sign = 1 << (of.bits - 1);
    Some(match name {
        "add" => format.map(|a, b, _| a + b),
        "sub" => format.map(|a, b, _| a - b),
        "mul" => format.map(|a, b, _| a * b),
        "div" => format.map(|a, b, _| a / b),
        "fma" | "mad" if of.bits == 64 => format.map(f64::mul_add),
        "fma" | "mad" => format.map(|a, b, c| (a as f32).mul_add(b as f32, c as f32).into()),
        "sqrt" => format.map(|a, _, _| a.sqrt()),
        // These read and write only the upper half of a double.
        "rcp" | "rsqrt" if of.bits == 64 && is_approximate && format.flushes => {
            let is_root = name == "rsqrt";
            let upper =
                move |bits: u64| if bits << 1 >> 53 == 0 { bits & sign } else { bits >> 32 << 32 };
            lanewise(move |a, _, _, _| {
                let a = f64::from_bits(upper(a));
                upper(if is_root { a.sqrt() } else { a }.recip().to_bits())
            })
        }
        "rcp" => format.map(|a, _, _| a.recip()),
        "rsqrt" => format.map(|a, _, _| a.sqrt().recip()),
        "ex2" => format.map(|a, _, _| a.exp2()),
        "lg2" => format.map(|a, _, _| a.log2()),
        "sin" => format.map(|a, _, _| a.sin()),
        "cos" => format.map(|a, _, _| a.cos()),
        "tanh" => format.map(|a, _, _| a.tanh()),
        "abs" if format.flushes => format.map(|a, _, _| a.abs()),
        "neg" if format.flushes => format.map(|a, _, _| -a),
        "abs" => lanewise(move |a, _, _, _| a & !sign),
        "neg" => lanewise(move |a, _, _, _| a ^ sign),
        "copysign" => lanewise(move |a, b, _, _| a & sign | b & !sign),
        // Of two zeros the negative one is the less.
        "min" => {
            format.map(
                |a, b, _| if a == b { f64::from_bits(a.to_bits() | b.to_bits()) } else { a.min(b) },
            )
        }
        "max" => {
            format.map(
                |a, b, _| if a == b { f64::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) },
            )
        }
        "testp" => {
            let least = if of.bits == 32 { f32::MIN_POSITIVE.into() } else { f64::MIN_POSITIVE };
            let names = ["finite", "infinite", "number", "notanumber", "normal", "subnormal"];
            let test: fn(f64, f64) -> bool = match modifiers.take_any(&names)? {
                "finite" => |a, _| a.is_finite(),
                "infinite" => |a, _| a.is_infinite(),
                "number" => |a, _| !a.is_nan(),
                "notanumber" => |a, _| a.is_nan(),
                "normal" => |a, least| a == 0.0 || a.is_finite() && a >= least,
                _ => |a, least| a > 0.0 && a < least,
            };
            lanewise(move |a, _, _, _| test(format.read(a).abs(), least).into())
        }
        _ => return None,
    })
}

fn directed(name: &str, format: Format, rounding: Rounding) -> Option<Operation> {
    let fused = move |a: f64, b: f64, c: f64| {
        // A sum that cancels is -0 when rounding down.
        let nearest = match (format.fused(a, b, c), rounding) {
            (0.0, Rounding::Down) => -format.fused(-a, b, -c),
            (nearest, _) => nearest,
        };
        if ![a, b, c].iter().all(|value| value.is_finite()) {
            return nearest;
        }
        rounding.correct(nearest, format.bits, compare(a, b, c, nearest))
    };
    let divide = move |a: f64, b: f64| {
        let nearest = format.nearest(a / b);
        let truth = match nearest.is_infinite() {
            _ if !a.is_finite() || !b.is_finite() || b == 0.0 => Ordering::Equal,
            true => 0_f64.total_cmp(&nearest),
            false => compare(-nearest, b.abs(), a * b.signum(), 0.0),
        };
        rounding.correct(nearest, format.bits, truth)
    };
    let root = move |a: f64| match format.nearest(a.sqrt()) {
        nearest if !nearest.is_finite() => nearest,
        nearest => rounding.correct(nearest, format.bits, compare(-nearest, nearest, a, 0.0)),
    };
    let each: Box<dyn Fn(f64, f64, f64) -> f64 + Send + Sync> = match name {
        "add" => Box::new(move |a, b, _| fused(a, 1.0, b)),
        "sub" => Box::new(move |a, b, _| fused(a, 1.0, -b)),
        "mul" => Box::new(move |a, b, _| fused(a, b, 0_f64.copysign(a * b))),
        "fma" | "mad" => Box::new(fused),
        "div" => Box::new(move |a, b, _| divide(a, b)),
        "rcp" => Box::new(move |a, _, _| divide(1.0, a)),
        "sqrt" => Box::new(move |a, _, _| root(a)),
        _ => return None,
    };
    Some(format.map(each))
}

pub fn convert(modifiers: &mut Modifiers, to: Type, from: Type) -> Option<Operation> {
    let target = Format::new(modifiers, to);
    let source = Format { bits: from.bits, ..target };
    let whole = Rounding::take(modifiers, "i");
    let rounding = Rounding::take(modifiers, "").unwrap_or(Rounding::Nearest);
    Some(match (to.kind, from.kind) {
        (Kind::Float, Kind::Float) => lanewise(move |a, _, _, _| {
            let exact = whole.map_or(source.read(a), |whole| whole.to_integer(source.read(a)));
            let nearest = target.nearest(exact);
            let truth = exact.partial_cmp(&nearest).unwrap_or(Ordering::Equal);
            target.write(rounding.correct(nearest, to.bits, truth))
        }),
        (Kind::Float, _) if rounding == Rounding::Nearest && from.bits < 64 => {
            lanewise(move |a, _, _, _| target.write(from.extend(a) as i64 as f64))
        }
        (Kind::Float, _) => lanewise(move |a, _, _, _| {
            let exact = from.integer(a);
            let nearest = if to.bits == 32 { (exact as f32).into() } else { exact as f64 };
            target.write(rounding.correct(nearest, to.bits, exact.cmp(&(nearest as i128))))
        }),
        (_, Kind::Float) => {
            let whole = whole?;
            let from_nan =
                if from.bits == 64 || to.bits == 64 { to.extend(1 << (to.bits - 1)) } else { 0 };
            lanewise(move |a, _, _, _| match source.read(a) {
                value if value.is_nan() => from_nan,
                value => to.saturate(whole.to_integer(value) as i128),
            })
        }
        _ if target.saturates => lanewise(move |a, _, _, _| to.saturate(from.integer(a))),
        _ => lanewise(move |a, _, _, _| to.extend(from.extend(a))),
    })
}

pub fn update(modifiers: &mut Modifiers, of: Type, space: Space) -> Option<Update> {
    let format = Format { bits: of.bits, flushes: space != Space::Shared, saturates: false };
    modifiers.take("add").then(|| -> Update {
        Box::new(move |old, b, _| format.write(format.read(old) + format.read(b)))
    })
}
