//! Notices samples that are not in the format that the binary header names.
//!
//! IBM floats, IEEE floats and 32-bit integers all take four bytes, so the file's size cannot tell
//! them apart, and floats of the one kind still look like a seismic trace when read as the other.

use hetrun::Error;

use super::fields::Order;
use super::layout::Layout;
use super::samples::Format;
use super::scan::Scan;

/// So many traces are looked at, spread over the file, and so many samples in each at most.
const TRACES: usize = 128;
const SAMPLES: usize = 2048;
/// Fewer samples than this prove nothing.
const WORDS_MIN: usize = 20;

/// Samples as they are stored, without zeros.
fn words(scan: &Scan, file: &[u8]) -> Vec<u32> {
    let Layout { order, .. } = scan.layout;
    let traces = scan.live().step_by(scan.live().count().div_ceil(TRACES));
    let stored = traces.flat_map(|(trace, _)| {
        let samples = scan.layout.parts(file, trace).1.as_chunks::<4>().0;
        samples.iter().filter(|word| **word != [0; 4]).take(SAMPLES)
    });
    let read = if order == Order::Big { u32::from_be_bytes } else { u32::from_le_bytes };
    stored.map(|word| read(*word)).filter(|word| word << 1 != 0).collect()
}

/// An IBM float's exponent, which is also the upper seven bits of an IEEE float's.
fn exponent(word: u32) -> u32 {
    word >> 24 & 0x7f
}

/// The first hexadecimal digit of an IBM float's fraction. Writers shift the fraction until the
/// digit is not 0. In IEEE floats it is 0 about once in twelve, and 1 a little less often.
fn first_digit(word: u32) -> u32 {
    word >> 20 & 0xf
}

/// The format that `words` seem to have in place of `stated`, and the reason to think so.
fn contradiction(stated: Format, words: &mut Vec<u32>) -> Option<(&'static str, &'static str)> {
    let share = |has: fn(u32) -> bool| {
        words.iter().filter(|word| has(**word)).count() as f64 / words.len() as f64
    };
    let is_float = matches!(stated, Format::Ibm | Format::Ieee(_));
    if is_float && share(|word| matches!(word >> 24, 0 | 0xff)) > 0.9 {
        return Some(("int32", "nearly all lie at the ends of that format's range"));
    }
    // Some writers of IBM floats leave the exponent's bias on a zero.
    let unnormalised = share(|word| first_digit(word) == 0 && word << 1 != 0x8000_0000);
    let floats = if unnormalised > 0.0 { "ieee" } else { "ibm" };
    match stated {
        Format::Ibm if unnormalised > 0.01 => Some(("ieee", "some are not normalised")),
        Format::Ieee(_) if unnormalised == 0.0 => {
            // Values above the lowest exponent have passed the place where that digit is 0.
            let lowest = words.iter().map(|word| exponent(*word)).min()?;
            words.retain(|word| first_digit(*word) == 1 && exponent(*word) > lowest);
            words.sort_unstable();
            words.dedup();
            (words.len() >= WORDS_MIN).then_some(("ibm", "all are normalised as IBM floats are"))
        }
        Format::Signed(_) if share(|word| (0x20..0x60).contains(&exponent(word))) > 0.75 => {
            Some((floats, "most have the exponent of a float"))
        }
        _ => None,
    }
}

/// Refuses a file whose samples contradict its format code.
pub fn check(scan: &Scan, file: &[u8]) -> Result<(), Error> {
    let stated = scan.layout.format;
    let name = match stated {
        Format::Ibm => "ibm",
        Format::Ieee(4) => "ieee",
        Format::Signed(4) => "int32",
        _ => return Ok(()),
    };
    let mut words = words(scan, file);
    let found = (words.len() >= WORDS_MIN).then(|| contradiction(stated, &mut words)).flatten();
    found.map_or(Ok(()), |(likely, reason)| {
        Err(Error::input(format!(
            "bytes 3225-3226 say that the samples are {stated}, but {reason}; give --sample-format \
             {likely} if the header is wrong, or --sample-format {name} if it is right"
        )))
    })
}
