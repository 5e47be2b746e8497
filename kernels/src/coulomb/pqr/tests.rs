use std::io::Write;

use proptest::prelude::*;

use super::*;

const GOOD: &str = "ATOM      1  N   ALA A   1      11.104   6.134  -6.504 -0.3000 1.8240\n";

fn read_bytes(bytes: &[u8], model: Option<u64>) -> Result<Vec<[f64; 4]>, Flaw> {
    let atoms = parse(Lines::new(bytes).unwrap(), &Choice { model, ..Choice::default() })?;
    Ok(atoms.iter().map(|a| [a.position[0], a.position[1], a.position[2], a.charge]).collect())
}

fn charges(text: &str, model: Option<u64>) -> Result<Vec<f64>, String> {
    let atoms = read_bytes(text.as_bytes(), model).map_err(|flaw| flaw.cause)?;
    Ok(atoms.iter().map(|atom| atom[3]).collect())
}

#[test]
fn every_style_of_record_gives_its_numbers() {
    let cases = [
        ("ATOM 1 NA ION 1 0 0 0 1 1", [0.0, 0.0, 0.0, 1.0]),
        ("ATOM 1 N ALA 1 0 2.125 3.125 0.125 1.875", [0.0, 2.125, 3.125, 0.125]),
        ("TERATOM 1 N ALA AAAA 1.0 2.0 3.0 0.5 1.8", [1.0, 2.0, 3.0, 0.5]),
        ("  atom\t1\tO5'\tDA\t-2\t1.5\t+2e-1\t-3.E+1\t-1e-3\t2", [1.5, 0.2, -30.0, -0.001]),
        (
            "HETATM10570  O   HOH B1052A     1.000-110.250-120.125 -0.8340 1.7",
            [1.0, -110.25, -120.125, -0.834],
        ),
        (
            "ATOM  ***** CL-  CL-  ****    1001.5001002.2501003.125 -1.0000 2.5",
            [1001.5, 1002.25, 1003.125, -1.0],
        ),
        (
            "HETATMA0001  C   UNL     1       1.000   2.000   3.000  0.12345678  1.700  C",
            [1.0, 2.0, 3.0, 0.12345678],
        ),
        (
            "ATOM      1  O   GLU     1       1.000   2.000   3.000 -0.8000 1.7000 PROA O1-",
            [1.0, 2.0, 3.0, -0.8],
        ),
        (
            "ATOM      1  O   GLU A   1       1.000   2.000   3.000 -0.80  1.70           O",
            [1.0, 2.0, 3.0, -0.8],
        ),
    ];
    for (line, numbers) in cases {
        assert_eq!(read_bytes(line.as_bytes(), None), Ok(vec![numbers]), "{line}");
    }
}

#[test]
fn a_damaged_record_is_named_with_its_line() {
    let cases = [
        ("ATOM", "ATMO", "not ATOM or HETATM"),
        ("ATOM ", "ATOMM", "not ATOM or HETATM"),
        ("ATOM", "", "not ATOM or HETATM"),
        (" 1.8240", "", "cut off or lacks a field"),
        (GOOD.trim_end(), "ATOM 2 O5* DC5 1 28.079 38.768 51.244 -0.63", "lacks a field"),
        (GOOD.trim_end(), "ATOM 2 N ALA 2 1 11.104 6.134 -6.504 -0.3000", "lacks a field"),
        (GOOD.trim_end(), "ATMO      2  N   AL", "not ATOM or HETATM"),
        ("-0.3000", "NaN", "the charge is NaN"),
        ("1.8240", "inf", "the radius is inf"),
        ("6.134", "1e999", "the y is 1e999"),
        ("6.134", "6,134", "\"6,134\" is not a number"),
        ("6.134", "6.1.4", "\"6.1.4\" is not a number"),
        ("6.134", "abc", "\"abc\" is not a number"),
        ("6.134", "2e6", "the limit is"),
        ("1.8240\n", &format!("1.8240 {GOOD}"), "more than the five numbers"),
        ("ALA", "A\0A", "NUL bytes"),
    ];
    for (from, to, cause) in cases {
        let text = format!("REMARK 1.0 2.0 3.0\n{GOOD}{}{GOOD}", GOOD.replace(from, to));
        let Flaw { line, cause: message } = read_bytes(text.as_bytes(), None).unwrap_err();
        assert!(line == Some(3) && message.contains(cause), "{to}: {message}");
    }
}

#[test]
fn a_file_cut_anywhere_inside_a_record_is_refused() {
    for length in 1..GOOD.len() - 1 {
        let text = GOOD.repeat(PATTERN_ATOMS) + &GOOD[..length];
        let line = read_bytes(text.as_bytes(), None).unwrap_err().line;
        assert_eq!(line, Some(PATTERN_ATOMS + 1), "{}", &GOOD[..length]);
    }
}

#[test]
fn a_pdb_file_is_recognised() {
    let pdb = "ATOM      1  N   MET A   1      27.340  24.430   2.614  1.00  9.67           N\n\
               ATOM      2  CA  MET A   1      26.266  25.413   2.842  0.50110.38           C\n";
    let with_odd_line = pdb.repeat(9) + &pdb.replace("1.00", "1.02");
    let squeezed = "ATOM 1 N MET A 1 27.340 24.430 2.614 1.00 9.67 N\n";
    for text in [pdb, &with_odd_line, squeezed] {
        assert!(charges(text, None).unwrap_err().contains("this is a PDB file"));
    }
}

#[test]
fn encodings_and_line_ends_change_nothing() {
    let other = GOOD.replace("ALA A", "ALA B");
    let clean = format!("REMARK Å\n{GOOD}TER\n{other}END\n");
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(clean.as_bytes()).unwrap();
    let gzip = gzip.finish().unwrap();
    let forms = [
        clean.replace('\n', "\r\n").into_bytes(),
        clean.replace('\n', "\r").into_bytes(),
        format!("\u{feff}{GOOD}\u{feff}{other}").into_bytes(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        clean.chars().map(|latin1| latin1 as u8).collect(),
        gzip.clone(),
    ];
    for bytes in forms {
        assert_eq!(read_bytes(&bytes, None), Ok(vec![[11.104, 6.134, -6.504, -0.3]; 2]));
    }
    assert!(read_bytes(&gzip[..gzip.len() - 5], None).unwrap_err().cause.contains("cut off"));
}

#[test]
fn one_model_is_read() {
    let atom = |charge: u8| format!("ATOM 1 NA ION {charge} 0 0 0 {charge} 1\n");
    let [a, b, c] = [1, 2, 3].map(atom);
    let models = format!("MODEL 4\n{a}ENDMDL\nMODEL 7\n{b}ENDMDL\n{c}");
    assert!(charges(&models, None).unwrap_err().contains("it has 2 models"));
    assert_eq!(charges(&models, Some(4)), Ok(vec![1.0, 3.0]));
    assert_eq!(charges(&models, Some(7)), Ok(vec![2.0, 3.0]));
    assert!(charges(&models, Some(2)).unwrap_err().contains("2 models run from 4 to 7"));
    assert_eq!(charges(&format!("{a}ENDMDL\n{b}ENDMDL\n"), Some(2)), Ok(vec![2.0]));
    let joined = format!("MODEL 1\n{a}ENDMDL\nMODEL 1\n{b}ENDMDL\n");
    assert_eq!(charges(&joined, None), Ok(vec![1.0, 2.0]));
    assert_eq!(charges(&format!("{a}END\n{b}END\n"), Some(1)), Ok(vec![1.0, 2.0]));
}

proptest! {
    #[test]
    fn fixed_columns_give_back_what_was_printed(
        position in prop::array::uniform3(-999_999..9_999_999_i32),
        charge in -99_999..99_999_i32,
    ) {
        let ([x, y, z], q) = (position.map(|n| f64::from(n) / 1e3), f64::from(charge) / 1e4);
        let line = format!("ATOM  12345 HD21 ASN A 999B   {x:8.3}{y:8.3}{z:8.3}{q:8.4}{:7.4}", 0.6);
        prop_assert_eq!(read_bytes(line.as_bytes(), None), Ok(vec![[x, y, z, q]]));
    }

    #[test]
    fn no_edit_makes_the_reader_panic(at in 0..GOOD.len(), length in 0..9_usize, new in ".{0,6}") {
        let mut line = GOOD.to_owned();
        line.replace_range(at..(at + length).min(GOOD.len()), &new);
        prop_assert!(charges(&line, None).map_or(true, |charges| charges[0].is_finite()));
    }
}
