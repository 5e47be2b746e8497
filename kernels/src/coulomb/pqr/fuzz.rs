//! Damaged PQR files.

use std::io::Write;

use hetrun_fuzz::{Kind, fuzz};

use super::*;

const FREE: &str = "REMARK 1.0 2.0 3.0\nMODEL 1\n\
    ATOM      1  N   ALA A   1      11.104   6.134  -6.504 -0.3000 1.8240\n\
    HETATM10570  O   HOH B1052A     1.000-110.250-120.125 -0.8340 1.7\nENDMDL\nMODEL 2\n\
    ATOM  ***** CL-  CL-  ****    1001.5001002.2501003.125 -1.0000 2.5 CL\nENDMDL\nEND\n";
const COLUMNS: &str = "ATOM      1  N   ALA A   1    1011.1041006.1341006.504 -0.30  1.82\n";

fn read(file: &[u8], model: Option<u64>) -> Option<Vec<Atom>> {
    parse(Lines::new(file).ok()?, &Choice { model, ..Choice::default() }).ok()
}

fn is_read(file: &[u8]) -> bool {
    let [first, second] = [Some(1), None].map(|model| read(file, model));
    for Atom { position, charge } in first.iter().chain(&second).flatten() {
        assert!(position.iter().chain([charge]).all(|number| number.abs() <= 1e6));
    }
    first.inspect(|atoms| assert!(!atoms.is_empty())).is_some()
}

#[test]
fn fuzzed_atoms_are_refused_or_within_the_limits() {
    let words = &["ATOM", "HETATM", "MODEL", "ENDMDL\n", "TER", "END", "REMARK", "e", "*", "A"];
    fuzz(Kind::Text(words), vec![FREE.into(), COLUMNS.into()], 20_000, is_read);
}

#[test]
fn fuzzed_gzip_and_utf_16_are_too() {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(FREE.as_bytes()).unwrap();
    let wide = format!("\u{feff}{FREE}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    fuzz(Kind::Binary, vec![packed.finish().unwrap(), wide], 3000, is_read);
}

#[test]
fn the_limits_hold_in_fixed_columns() {
    assert_eq!(read(COLUMNS.as_bytes(), None).unwrap()[0].position, [1011.104, 1006.134, 1006.504]);
    for (good, bad) in [("1011.104", "   1.e99"), (" -0.30", " -1.e9")] {
        assert_eq!(read(COLUMNS.replace(good, bad).as_bytes(), None), None, "{bad}");
    }
}
