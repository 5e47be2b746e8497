use hetrun_fuzz::{Kind, fuzz};

use super::*;
use crate::map::options::Skip;

/// Each task's one argument, or the refusal.
fn read_as(bytes: &[u8], word: &str, dialect: &Dialect) -> Result<Vec<String>, String> {
    let table = Table::read(bytes, &["echo".into(), word.into()], dialect, Programs::Required);
    let table = table.map_err(|error| error.to_string())?;
    let argument = |row| table.command(row).unwrap()[1].to_str().unwrap().to_owned();
    Ok((0..table.len() as u32).map(argument).collect())
}

fn read(bytes: &[u8], word: &str) -> Result<Vec<String>, String> {
    read_as(bytes, word, &Dialect::default())
}

const SAVED: [&str; 11] = [
    "a,b\n1,é x\n2,\"y,\"\"z\"\"\"\n",
    "a,b\n1,é x\n2,\"y,\"\"z\"\"\"",
    "\u{feff}b,a\r\né x,1\r\n\"y,\"\"z\"\"\",2\r\n",
    "a,b\r1,é x\r2,\"y,\"\"z\"\"\"\r",
    "\"a\";\"b\"\n1;é x\n2;y,\"z\"\n;\n;\n",
    "a\tb\n1\té x\n\n  \n2\ty,\"z\"\n\n",
    "sep=|\na|b\n1|é x\n2|y,\"z\"\n",
    "\n,\n# a,b\n1,é x,\n2,\"y,\"\"z\"\"\",,\n",
    "a;b;mass, kg\n1;é x;0,5\n2;y,\"z\";1,5\n",
    ",a,b,c,c\n0,1,é x,,\n1,2,\"y,\"\"z\"\"\",,\n",
    "a, b\n1,é x\n2,\"y,\"\"z\"\"\"\n",
];

#[test]
fn a_table_is_read_as_people_save_it() {
    let expected = ["1 é x", "2 y,\"z\""];
    for text in SAVED {
        assert_eq!(read(text.as_bytes(), "{a} {b}").expect(text), expected, "{text}");
    }
    let wide: Vec<u8> = SAVED[2].encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read(&wide, "{a} {b}").unwrap(), expected);
}

#[test]
fn a_cell_is_not_changed() {
    let cells = read(b"a\n 007 \n\"x\r\n\ny\"\n\"\"\n\"#1\"\n1;2\nNA\n", "{a}").unwrap();
    assert_eq!(cells, [" 007 ", "x\r\n\ny", "", "#1", "1;2", "NA"]);
    assert_eq!(read(b"a,b\n", "{a}").unwrap(), [""; 0]);
}

#[test]
fn a_table_with_no_meaning_or_two_is_refused_with_its_line() {
    for (text, word, cause) in [
        (&b"\n\n"[..], "{a}", "it is empty"),
        (b"a\r\n\r\n\"x\r\ny\"\r\n\"open\r\nz\r\n", "{a}", "line 5: a cell starts with a quote"),
        (b"a\n\"x\" y\n", "{a}", "line 2: a cell starts with a quote"),
        (b"a\nx\n\xe9\n", "{a}", "line 3: it is not UTF-8"),
        (b"a\nx\0\n", "{a}", "line 2: it holds NUL"),
        (b"a,b\n1\n", "{a}", "line 2: it has 1 cell, and the first row 2"),
        (b"a\n1,5\n", "{a}", "--delimiter tab"),
        (b"a,b\n1,2\n,\n3,4\n", "{a}", "line 3 has only empty cells"),
        (b"a,b\n#1,2\n", "{a}", "line 2 may be a comment"),
        (b"a,b\n1,2\na,b\n", "{a}", "line 3 repeats the header"),
        (b"a,b\n-,[kg]\nx,2\n", "{a}", "line 2 may hold units"),
        (b"a,b\nTotal,1\nx,2\nTotal,3\n,\n", "{a}", "line 4 may be a total"),
        (b"Runs\na,b\n1,2\n", "{a}", "--skip-rows"),
        (b"a, b\n1, 2\n", "{b}", "line 2: the spaces around"),
        (b"1\n2\n3\n", "{1}", "--no-header"),
        (b"x,0.5\ny,1\n", "{#}", "--no-header"),
        (b"a,b;c\n1,2;3\n", "{#}", "--delimiter ',' or --delimiter ';'"),
    ] {
        let refusal = read(text, word).unwrap_err();
        assert!(refusal.contains(cause), "{}: {refusal}", text.escape_ascii());
    }
}

#[test]
fn the_options_settle_each_doubt() {
    let plain = Dialect::default;
    let skipping = |skip_rows: &[Skip]| Dialect { skip_rows: skip_rows.into(), ..plain() };
    for (text, dialect, expected) in [
        ("1\n2\n", Dialect { no_header: true, ..plain() }, &["1", "2"][..]),
        ("1\n2\n", Dialect { header: true, ..plain() }, &["2"]),
        ("1,5\n", Dialect { no_header: true, delimiter: Some(b'\t'), ..plain() }, &["1,5"]),
        (
            "1,b\n,\n#x,y\n \n,\n",
            Dialect { header: true, ..skipping(&[Skip::NoOther]) },
            &["", "#x"],
        ),
        ("Runs\n\nx\n", Dialect { no_header: true, ..skipping(&[Skip::Lines(1..=1)]) }, &["x"]),
    ] {
        assert_eq!(read_as(text.as_bytes(), "{1}", &dialect).unwrap(), expected, "{text}");
    }
}

#[test]
fn the_options_lose_no_task_and_no_part_of_one() {
    let no_header = Dialect { no_header: true, ..Dialect::default() };
    let commands = b"cd a; make\ncd b; make\n";
    assert!(read_as(commands, "{1}", &no_header).unwrap_err().contains("--delimiter tab"));
    assert_eq!(read_as(commands, "{1}{2}", &no_header).unwrap(), ["cd a make", "cd b make"]);

    let skipping = |lines| Dialect { skip_rows: vec![Skip::Lines(lines)], ..Dialect::default() };
    let refusal = read_as(b"n,t\n1,a\n2,\"12 inch\n3,c\n", "{n}", &skipping(3..=3)).unwrap_err();
    assert!(refusal.contains("line 3 opens a quote that runs to line 4"), "{refusal}");
    let quoted = b"n,t\r\n1,\"a\r\nb\"\r\n2,c\r\n";
    assert_eq!(read_as(quoted, "{n}", &skipping(2..=3)).unwrap(), ["2"]);
}

#[test]
fn fuzz_damaged_tables() {
    let samples = SAVED.map(|text| text.as_bytes().to_vec()).into();
    fuzz(Kind::Text(&["\"", "sep=;", "#", "\u{feff}"]), samples, 3000, |bytes| {
        read(bytes, "{a} {b}").is_ok()
    });
}
