//! Damaged tables.

use std::io::{Cursor, Write};

use hetrun_fuzz::{Kind, fuzz};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use super::tests::parse_bytes;
use super::*;

fn is_read(file: &[u8]) -> bool {
    let names = ["y".into(), "1".into()];
    let selections = [
        Selection { splits_complex: true, ..Selection::default() },
        Selection { columns: Some(&names), drop_missing: true, ..Selection::default() },
    ];
    let [all, some] = selections.map(|selection| parse_bytes(file, None, &selection).ok());
    for table in all.iter().chain(&some) {
        assert!(table.rows > 0 && table.values.iter().all(|value| value.is_finite()));
        assert_eq!(table.rows * table.sources.len(), table.values.len());
    }
    all.is_some()
}

#[test]
fn fuzzed_text_is_refused_or_gives_whole_rows() {
    let samples = [
        "Survey 2020\n\nname,x,y\n\"b,\"\"c\"\"\n1\",1.5,-2\nd,30.25,4\ne,\"1,234.5\",6\n",
        "sep=;\r\nx;y;\r\nmm;kg;\r\n1,5;−2;\r\n30,25;4;\r\n1.234,5;6;\r\n",
        "# x y\n  1.5  -2\n 30.25   4\n# pause\n1.2345D+03 6 \n",
        ",0,1\n0,1.5,-2\n1,30.25,4\n2,1234.5,6\n",
        "x\ty\n1\t2\n3\t4\n",
    ];
    let words =
        &[";", "|", "#", "sep=", "NA", "%", "\"\"", "\n\n", "Total", "'", "e", "$", "\u{a0}"];
    fuzz(Kind::Text(words), samples.map(Vec::from).into(), 20_000, is_read);
}

/// The header's length and the data's are made to fit, so that the header gets past both checks.
#[test]
fn fuzzed_array_headers_are_too() {
    let samples = [
        "{'descr': '<f8', 'fortran_order': False, 'shape': (3, 2), }\n",
        "{'descr': '<c8', 'fortran_order': True, 'shape': (2, 3), }\n",
        "{'descr': '>i2', 'fortran_order': True, 'shape': (4, 6), }\n",
        "{'descr': [('x', '<f2', (2,)), ('', '|V3'), ('s', '<U1'), ('y', '|b1')], \
         'fortran_order': False, 'shape': (4,), }\n",
    ];
    let words =
        &["(", ")", "]", "'", "0", "4", "8", "f", "U", "V0", "(0,)", "True", "('z','<f4',(0,)),"];
    fuzz(Kind::Text(words), samples.map(Vec::from).into(), 10_000, |header| {
        let start = [npy::MAGIC, &[2, 0], &(header.len() as u32).to_le_bytes(), header].concat();
        let lengths = [0, 8, 12, 16, 24, 32, 48, 56, 64, 96];
        lengths.into_iter().any(|bytes| is_read(&[&start[..], &[0x3c; 96][..bytes]].concat()))
    });
}

fn array_file() -> Vec<u8> {
    let mut file = Vec::new();
    npy::write_header(&mut file, "<f4", &[8, 2]).unwrap();
    file.extend([0x3c; 64]);
    file
}

#[test]
fn fuzzed_array_files_are_too() {
    fuzz(Kind::Binary, vec![array_file()], 5000, is_read);
}

#[test]
fn fuzzed_archives_are_too() {
    let samples = [CompressionMethod::Stored, CompressionMethod::Deflated].map(|method| {
        let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default().compression_method(method).large_file(true);
        archive.start_file("rows.npy", options).unwrap();
        archive.write_all(&array_file()).unwrap();
        archive.finish().unwrap().into_inner()
    });
    fuzz(Kind::Binary, samples.into(), 5000, is_read);
}

/// h5py wrote these in its default format, which has no checksums to stop the damage early.
#[test]
fn fuzzed_hdf5_files_are_too() {
    let samples: [&[u8]; 3] = [
        include_bytes!("../../../../tests/fixtures/hdf5/compound.h5"),
        include_bytes!("../../../../tests/fixtures/hdf5/gzip.h5"),
        include_bytes!("../../../../tests/fixtures/hdf5/lzf.h5"),
    ];
    fuzz(Kind::Binary, samples.map(Vec::from).into(), 5000, is_read);
}
