//! One line of a PQR file.
//!
//! Programs disagree on the columns and on which fields there are, but all end an atom with a
//! residue number and five numbers, and perhaps an element. So a record is read from the right.

use hetrun::Error;

use super::atom::{Atom, COORDINATE_MAX};
use super::names::Names;

const CHARGE_MAX: f64 = 1e6;
const FIELDS: [&str; 5] = ["x", "y", "z", "charge", "radius"];
/// The other records of the PDB format that may hold three decimal numbers or more.
const RECORDS_WITH_NUMBERS: [&str; 16] = [
    "REMARK", "CRYST1", "ORIGX", "SCALE", "MTRIX", "ANISOU", "SIGATM", "SIGUIJ", "TVECT", "HEADER",
    "TITLE", "COMPND", "SOURCE", "AUTHOR", "JRNL", "USER",
];

pub enum Record<'a> {
    Atom(AtomRecord<'a>),
    Model(Option<u64>),
    EndModel,
    /// TER.
    EndChain,
    /// END.
    EndFile,
    Other,
}

pub struct AtomRecord<'a> {
    pub atom: Atom,
    pub radius: f64,
    pub names: Names<'a>,
    /// Whether the charge and the radius stand exactly where PDB has an occupancy and a B-factor.
    pub is_in_pdb_columns: bool,
    /// The decimals of x, y, z, the charge and the radius.
    pub decimals: [usize; 5],
}

pub fn parse(line: &str) -> Result<Record<'_>, Error> {
    let line = line.trim();
    let name = line.split(char::is_whitespace).next().unwrap_or_default();
    let after = |prefix: &str| {
        let (start, rest) = line.split_at_checked(prefix.len())?;
        start.eq_ignore_ascii_case(prefix).then_some(rest)
    };
    // A serial number may touch the name. Past 99,999 it is stars, or five letters and digits.
    let is_serial = |rest: &&str| {
        let serial = rest.split(char::is_whitespace).next().unwrap_or_default();
        serial.len() == 5 || serial.bytes().all(|byte| byte.is_ascii_digit() || byte == b'*')
    };
    if let Some(rest) = after("ATOM").or_else(|| after("HETATM")).filter(is_serial) {
        return pdb_columns(line, rest)
            .map_or_else(|| free_fields(line, rest), Ok)
            .map(Record::Atom);
    }
    if let Some(rest) = after("MODEL").filter(|rest| !rest.starts_with(char::is_alphabetic)) {
        return Ok(Record::Model(rest.split_whitespace().next().and_then(|n| n.parse().ok())));
    }
    if after("ENDMDL").is_some() {
        return Ok(Record::EndModel);
    }
    // `cat` glues a file's first line to a last one that has no end.
    if let Some(rest) = after("TER").or_else(|| after("END")).filter(|r| r.starts_with(['A', 'H']))
    {
        return parse(rest);
    }
    if name.eq_ignore_ascii_case("TER") {
        return Ok(Record::EndChain);
    }
    if name.eq_ignore_ascii_case("END") {
        return Ok(Record::EndFile);
    }
    if line.starts_with(['#', '!', ';']) || RECORDS_WITH_NUMBERS.iter().any(|r| after(r).is_some())
    {
        return Ok(Record::Other);
    }
    if !line.is_empty() && ["ATOM", "HETATM"].iter().any(|whole| whole.starts_with(line)) {
        return Err(Error::input("the record is cut off"));
    }
    // Passing over a damaged atom would give a wrong map without a word.
    let is_misspelt = ["ATOM", "HETATM"].iter().any(|whole| is_one_slip_from(name, whole));
    if is_misspelt || pieces(line).iter().filter(|piece| is_decimal(piece)).count() >= 3 {
        let name: String = name.chars().take(20).collect();
        return Err(Error::input(format!(
            "{name:?} is not ATOM or HETATM, but the line looks like an atom"
        )));
    }
    Ok(Record::Other)
}

/// Whether `name` is `whole` with a letter missing, added or wrong, or with two swapped.
fn is_one_slip_from(name: &str, whole: &str) -> bool {
    let start = name.bytes().zip(whole.bytes()).take_while(|(a, b)| a == b).count();
    let (name, whole) = (&name.as_bytes()[start..], &whole.as_bytes()[start..]);
    let end = name.iter().rev().zip(whole.iter().rev()).take_while(|(a, b)| a == b).count();
    match (&name[..name.len() - end], &whole[..whole.len() - end]) {
        ([a, b], [c, d]) => (a, b) == (d, c),
        (name, whole) => name.len() <= 1 && whole.len() <= 1,
    }
}

/// A record in the exact columns of the PDB format, where a field may fill its width. `text` is
/// what follows the record's name in `line`.
fn pdb_columns<'a>(line: &'a str, text: &'a str) -> Option<AtomRecord<'a>> {
    let field = |start: usize, end: usize, decimals: usize| {
        let text = line.get(start..end)?.trim_start();
        // Without an exponent, no field is wide enough to pass a limit.
        let is_fixed = count_decimals(text) == decimals && !text.contains(['e', 'E']);
        is_fixed.then(|| text.parse::<f64>().ok())?
    };
    let (radius, charge) = (field(60, 66, 2)?, field(54, 60, 2)?);
    let position = [field(30, 38, 3)?, field(38, 46, 3)?, field(46, 54, 3)?];
    let rest = &line[66..];
    let has_more_numbers = rest.starts_with(|c: char| !c.is_whitespace()) || rest.contains('.');
    let names = Names::new(line, line.get(line.len() - text.len()..30)?, rest);
    let (atom, decimals) = (Atom { position, charge }, [3, 3, 3, 2, 2]);
    let record = AtomRecord { atom, radius, names, is_in_pdb_columns: true, decimals };
    (!has_more_numbers && line.get(..30)?.ends_with(' ')).then_some(record)
}

fn free_fields<'a>(line: &'a str, whole: &'a str) -> Result<AtomRecord<'a>, Error> {
    let mut text = whole;
    // An element, and before it perhaps a segment's name.
    for _ in 0..2 {
        if let Some((start, last)) = text.rsplit_once(char::is_whitespace)
            && last.starts_with(char::is_alphabetic)
            && last.parse::<f64>().is_err()
        {
            text = start.trim_end();
        }
    }
    let pieces = pieces(text);
    let incomplete = || {
        Error::input(
            "the record is cut off or lacks a field: it must end with a residue number, x, y, z, a \
         charge and a radius",
        )
    };
    let ([names @ .., residue], fields) = pieces.split_last_chunk::<5>().ok_or_else(incomplete)?
    else {
        return Err(incomplete());
    };
    let mut numbers = [0.0_f64; 5];
    for (index, field) in fields.iter().enumerate().rev() {
        numbers[index] =
            field.parse().map_err(|_| match field.starts_with(char::is_alphabetic) {
                true if !fields[..index].iter().any(|earlier| is_decimal(earlier)) => incomplete(),
                _ => Error::input(format!(
                    "{:?} is not a number",
                    field.chars().take(20).collect::<String>()
                )),
            })?;
    }
    if let Some(index) = numbers.iter().position(|number| !number.is_finite()) {
        let (name, field) = (FIELDS[index], fields[index]);
        return Err(Error::input(format!("the {name} is {field}, which is not a finite number")));
    }
    if is_decimal(residue) || names.iter().any(|name| is_decimal(name)) {
        return Err(Error::input(
            "the record has more than the five numbers x, y, z, charge and radius",
        ));
    }
    // With the radius gone, the residue number would be read as x, and the field before it as the
    // residue number.
    if names.is_empty() || !(fields[0].contains('.') || residue.parse::<i64>().is_ok()) {
        return Err(incomplete());
    }
    let [x, y, z, charge, radius] = numbers;
    let limits = [COORDINATE_MAX, COORDINATE_MAX, COORDINATE_MAX, CHARGE_MAX];
    if let Some(index) = (0..4).find(|index| numbers[*index].abs() > limits[*index]) {
        let (name, limit) = (FIELDS[index], limits[index]);
        return Err(Error::input(format!(
            "the {name} is {:e}; the limit is ±{limit}",
            numbers[index]
        )));
    }
    let atom = Atom { position: [x, y, z], charge };
    let decimals = fields.map(count_decimals);
    let x_start = fields[0].as_ptr().addr() - whole.as_ptr().addr();
    let names = Names::new(line, &whole[..x_start], &whole[text.len()..]);
    Ok(AtomRecord { atom, radius, names, is_in_pdb_columns: false, decimals })
}

/// The words of `text`, with numbers that touch taken apart.
fn pieces<'a>(text: &'a str) -> Vec<&'a str> {
    let mut pieces = Vec::with_capacity(12);
    let split = |mut word: &'a str| {
        while let Some(length) = first_number_length(word) {
            let (number, rest) = word.split_at(length);
            pieces.push(number);
            word = rest;
        }
        pieces.push(word);
    };
    // Splitting ASCII is faster, but only the Unicode split sees a no-break space.
    match text.is_ascii() {
        true => text.split_ascii_whitespace().for_each(split),
        false => text.split_whitespace().for_each(split),
    }
    pieces
}

/// Where the first number of `word` ends, if another follows it.
fn first_number_length(word: &str) -> Option<usize> {
    let bytes = word.as_bytes();
    let is_sign = |at: &usize| bytes[*at] == b'-' && bytes[*at - 1].is_ascii_digit();
    let sign = (1..bytes.len().saturating_sub(1)).find(is_sign);
    let mut points = (0..sign.unwrap_or(bytes.len())).filter(|at| bytes[*at] == b'.');
    // With no sign between them, the second fills its eight columns: `dddd.ddd`. So the first
    // has three decimals, and its end is known.
    match (points.next(), points.next()) {
        (Some(first), Some(second)) if second - first == 8 && word.is_ascii() => Some(first + 4),
        _ => sign,
    }
}

fn is_decimal(piece: &str) -> bool {
    piece.as_bytes().contains(&b'.') && piece.parse::<f64>().is_ok()
}

fn count_decimals(number: &str) -> usize {
    number.bytes().rev().position(|byte| byte == b'.').unwrap_or(0)
}
