use std::io::Write;

use clap::Parser;
use proptest::prelude::*;

use super::*;
use crate::formats::table::{Access, Dialect};
use crate::formats::{Number, Output};

const CLEAN: [f64; 6] = [1.5, -2.0, 30.25, 4.0, 1234.5, 6.0];

/// Reads the array of that `name` in `file`, which comes through a pipe.
pub fn parse_bytes(file: &[u8], name: Option<&str>, selection: &Selection) -> Result<Table, Error> {
    let mut values = Vec::new();
    super::parse(file, None, name, selection, &mut values).map(|table| Table { values, ..table })
}

/// Parses as the apps do, and gives a refusal as its message.
fn parse(source: &[u8], selection: &Selection) -> Result<Table, String> {
    parse_bytes(source, None, selection).map_err(|error| {
        assert!(error.is_input(), "{error}");
        error.to_string()
    })
}

fn table(bytes: impl AsRef<[u8]>) -> Result<Table, String> {
    parse(bytes.as_ref(), &Selection::default())
}

#[track_caller]
fn check(text: &str, columns: usize, values: &[f64]) -> String {
    let found = table(text).unwrap_or_else(|cause| panic!("{text:?}: {cause}"));
    assert_eq!((found.columns, &found.values[..]), (columns, values), "{text:?}");
    found.notes.join("\n")
}

#[derive(Parser)]
struct Options {
    #[arg(long, value_delimiter = ',')]
    columns: Option<Vec<String>>,
    #[command(flatten)]
    dialect: Dialect,
}

/// Reads `text` as `selection` does, with the options of a command line.
fn with(text: &str, options: &str, selection: Selection) -> Result<Table, String> {
    let Options { columns, dialect } =
        Options::parse_from(["test"].into_iter().chain(options.split_whitespace()));
    parse(text.as_bytes(), &Selection { columns: columns.as_deref(), dialect, ..selection })
}

/// `text` is refused with a message that has each of the options, and each gives its values.
#[track_caller]
fn check_doubt(text: &str, readings: &[(&str, &[f64])]) {
    let by_place = || Selection { access: Access::ByPlace, ..Selection::default() };
    let cause = with(text, "", by_place()).expect_err(text).replace('\'', "");
    for (options, values) in readings {
        assert!(cause.contains(options), "{text:?}: {cause}");
        assert_eq!(
            with(text, options, by_place()).map(|t| t.values).as_deref(),
            Ok(*values),
            "{text:?}"
        );
    }
}

fn npy(descr: &str, is_fortran: bool, shape: &str, data: &[u8]) -> Vec<u8> {
    let order = if is_fortran { "True" } else { "False" };
    let header = format!("{{'descr': {descr}, 'fortran_order': {order}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x02\x00", &(header.len() as u32).to_le_bytes()[..], header.as_bytes(), data]
        .concat()
}

#[test]
fn every_way_of_saving_gives_the_clean_table() {
    for text in [
        "1.5,-2\n30.25,4\n1234.5,6",
        "x,y\r\n1.5,-2\r\n30.25,4\r\n1234.5,6\r\n",
        "\u{feff}x, y\r1.5, -2\r30.25, +4\r1.2345e3, 6\r",
        "Survey 2020\n\nx,y\n1.5,-2\n\n30.25,4\n,\n1234.5,6\n\n",
        "Survey 2020\n1.5,-2\n30.25,4\n1234.5,6\n",
        "Survey,,\nYear,2020,\n,,\nx,y,\n1.5,-2,\n30.25,4,\n1234.5,6,\n",
        "Survey, May, draft\nx;y\n1,5;-2\n30,25;4\n1234,5;6\n",
        "x,y\nmm,kg\n1.5,-2\n30.25,4\n1234.5,6\n",
        "1,5;−2\n30,25;4\n1.234,5;6\n",
        "1,5;-2;\n30,25;4;\n1 234,5;6;\n",
        "1,5 -2\n30,25 4\n1234,5 6\n",
        "x,y\n\"1,5\",-2\n\"30,25\",4\n\"1234,5\",6\n",
        "x,y\n1.5,-2\n30.25,4\n\"1,234.5\",6\n",
        "sep=:\nx:y\n1.5:-2\n30.25:4\n1234.5:6\n",
        "room\tx\ty\nRoom 1\t1.5\t-2\nRoom 2\t30.25\t4\nRoom 3\t1234.5\t6\n",
        "1.5\t\t-2\n30.25\t4\n1234.5\t6\t\n",
        "# made by \"me\n# x y\n  1.5  -2\n 30.25   4\n# pause\n1.2345D+03 6 \n",
        "a,x,y\n\"b,\"\"c\"\"\n1,2,3\",1.5,-2\n5\" pipe,30.25,4\n#ff0000,1234.5,6\n",
        ",x,y\n0,1.5,-2\n1,30.25,4\n2,1234.5,6\n",
        "\"\",\"x\",\"y\"\n\"1\",1.5,-2\n\"2\",30.25,4\n\"3\",1234.5,6\n",
        "\"x\" \"y\"\n\"1\" 1.5 -2\n\"2\" 30.25 4\n\"3\" 1234.5 6\n",
        ",400,410\n0,1.5,-2\n1,30.25,4\n2,1234.5,6\n",
        "My data\nx y\n1.5 -2\n30.25 4\n1234.5 6\n",
        "id,x,y\n,[m],\"kg\"\na,1.5,-2\nb,30.25,4\nc,1234.5,6\n",
        "\"7\",\"3\"\n1.5,-2\n30.25,4\n1234.5,6\n",
        "day,x,y\n2020-01-30,1.5,-2\n31.01.2020,30.25,4\n1 Feb 2020,1234.5,6\n",
        "| x | y |\n|---|--:|\n| 1.5 | -2 |\n| 30.25 | 4 |\n| 1234.5 | 6 |\n",
        ",Unnamed: 0,x,y\n0,0,1.5,-2\n1,1,30.25,4\n2,2,1234.5,6\n",
        ",,x,y\n0,0,1.5,-2\n0,1,30.25,4\n1,0,1234.5,6\n",
        "tag,x,y\n#0,1.5,-2\n# well, so, far\n# pause,,\nn,30.25,4\n#2,1234.5,6\n",
        "x,y\n1.5,-2\n# 7,8\n30.25,4\n1234.5,6\n",
        ",0,1\n0,1.5,-2\n1,30.25,4\n2,1234.5,6\n",
        ",2019,2020\nA,1.5,-2\nB,30.25,4\nC,1234.5,6\n",
        "x,y,remark\n1.5,-2,\n30.25,4,\n1234.5,6,\n",
        ",x,,y\n,1.5,,-2\n,30.25,,4\n,1234.5,,6\n",
    ] {
        check(text, 2, &CLEAN);
    }
}

#[test]
fn small_and_narrow_tables_are_read() {
    check("7", 1, &[7.0]);
    check("x\n1\n2\n", 1, &[1.0, 2.0]);
    check("the mass\n1,5\n2\n", 1, &[1.5, 2.0]);
    check("1,5\n2,5\n", 2, &[1.0, 5.0, 2.0, 5.0]);
    check("sep=;\nx\n1,5\n2,5\n", 1, &[1.5, 2.5]);
    check("room,x\nRoom 12,5\nRoom 13,6\n", 1, &[5.0, 6.0]);
    check("0 1500\n2.5 3000\n", 2, &[0.0, 1500.0, 2.5, 3000.0]);
    let wide = vec!["0.125"; 50_000].join(",");
    check(&format!("{wide}\n{wide}\n"), 50_000, &vec![0.125; 100_000]);
}

#[test]
fn notes_say_what_was_passed_over() {
    assert!(check("\"1,234\",0.5\n", 2, &[1234.0, 0.5]).contains("1,234 on line 1 for 1234"));
    let notes = check("Title\nname,x\nA,1\n", 1, &[1.0]);
    assert!(notes.contains("line 1 (\"Title\")") && notes.contains("\"name\" (text)"), "{notes}");
    let found = table("t,v\nms,ft/s\n1,2\n").unwrap();
    assert_eq!(
        (found.units, found.sources[1].name.as_str()),
        (vec!["ms".into(), "ft/s".into()], "v")
    );
}

fn numbers(text: &str) -> Vec<f64> {
    text.split([',', '\n']).filter_map(|field| field.parse().ok()).collect()
}

#[test]
fn a_first_row_that_may_be_names_needs_an_option() {
    let counts = "31,77\n52,18\n40,95\n12,64\n88,23\n70,51\n29,36\n61,84";
    let levels = "0.3\n1.2\n0.8\n2.5\n0.1\n1.9\n0.6\n1.4";
    for (first, rows) in [
        ("400,410,420", "1.5,2.5,9.5"),
        ("0.25,0.5,0.75", "310,312,311\n309,313,310"),
        ("400.0,433.3333333333333,466.6666666666667", "420.5,380.5,490.5"),
        ("2019,2020", "1500,2500\n2600,1400"),
        ("land,2010,2020", "A,1.5,2.5\nB,3000.5,4.5"),
        ("1043,877", counts.replace(',', ".5,").as_str()),
        ("1,2", counts),
        ("1990,2020", counts),
        ("1", levels),
        ("1,2,5,10,20,50,100", "4,9,3,70,2,8,5"),
        ("0", "87\n86"),
        ("0", "0.5\n1.0\n1.5"),
        ("0,1", "1,0.5\n2,0.25"),
        ("0,1,2,3", "9,4,7,1"),
        ("name,0", "a,5\nb,7"),
    ] {
        let text = format!("{first}\n{rows}\n");
        check_doubt(&text, &[("--header", &numbers(rows)), ("--no-header", &numbers(&text))]);
    }
    for text in [
        "0,1,2",
        "0\n1",
        "0\n1\n2\n3",
        "0\n0.5\n1\n1.5",
        "0,1\n1,2\n2,3",
        "0,0\n0.5,0.7\n0.2,0.1",
        "1\n2.5\n3.5",
        "0.0,1.0,2.0\n1.5,2.5,9.5",
        "1,2,3\n4,5,6",
        "100,200\n300,400\n400,500",
        "0,1500\n0.5,2000\n0.8,2100",
        "# from,to\n0,1\n5,3",
        counts,
    ] {
        assert_eq!(table(text).expect(text).values, numbers(text));
    }
}

#[test]
fn the_header_option_never_costs_a_row() {
    let read = |text, options| with(text, options, Selection::default()).map(|found| found.values);
    assert_eq!(read("Title\nx,y\n7,3\n5,9\n", "--header").unwrap(), [7.0, 3.0, 5.0, 9.0]);
    assert_eq!(read("# x,y\n7,3\n5,9\n", "--header").unwrap(), [7.0, 3.0, 5.0, 9.0]);
    assert_eq!(read("7,3\n5,9\n", "--header").unwrap(), [5.0, 9.0]);
    assert!(read("# x y\n7 3\n5 9\n", "--header").unwrap_err().contains("--skip-rows 1 "));
    assert_eq!(read("# x y\n7 3\n5 9\n", "--header --skip-rows 1").unwrap(), [5.0, 9.0]);
    assert!(read("x,y\n7,3\n", "--no-header").unwrap_err().contains("\"x\" is not a number"));
    assert!(read("7,3\n", "--header").unwrap_err().contains("no rows"));
    check_doubt("x,7\n5,9\n6,1\n", &[("--header", &[5.0, 9.0, 6.0, 1.0])]);
    check_doubt(
        "x,y\n4,5,8\n9,7,4\n",
        &[("--header", &[5.0, 8.0, 7.0, 4.0]), ("--skip-rows 1", &[4.0, 5.0, 8.0, 9.0, 7.0, 4.0])],
    );
    check_doubt(" 0 1\n4 5 8\n9 7 4\n", &[("--header", &[5.0, 8.0, 7.0, 4.0])]);
    let rows = "1,5,8\n2,7,4\n3,9,6\n";
    for (top, separator) in [("x y", " "), ("    x y", " "), ("Sample A, annealed", ",")] {
        check_doubt(
            &format!("{top}\n{}", rows.replace(',', separator)),
            &[("--header", &[5.0, 8.0, 7.0, 4.0, 9.0, 6.0]), ("--skip-rows 1", &numbers(rows))],
        );
    }
    check_doubt(
        "v,v\n10,20\n0.5,0.25\n",
        &[("--skip-rows 2", &[0.5, 0.25]), ("--skip-rows none", &[10.0, 20.0, 0.5, 0.25])],
    );
}

#[test]
fn doubtful_marks_need_an_option() {
    check_doubt(
        "4,5\n2,07\n",
        &[("--decimal ,", &[4.5, 2.07]), ("--delimiter ,", &[4.0, 5.0, 2.0, 7.0])],
    );
    check_doubt(
        "x\n1,5\n2,5\n",
        &[("--decimal ,", &[1.5, 2.5]), ("--delimiter ,", &[1.0, 5.0, 2.0, 5.0])],
    );
    check_doubt(
        "7,250\n3,000\n",
        &[("--decimal ,", &[7.25, 3.0]), ("--decimal .", &[7250.0, 3000.0])],
    );
    check_doubt(
        "7 250\n3 000\n",
        &[("--decimal ,", &[7250.0, 3000.0]), ("--delimiter space", &[7.0, 250.0, 3.0, 0.0])],
    );
    check_doubt(
        "x\n7.250\n800\n",
        &[("--decimal .", &[7.25, 800.0]), ("--decimal ,", &[7250.0, 800.0])],
    );
    check_doubt(
        "1,234;5,678\n",
        &[("--decimal ,", &[1.234, 5.678]), ("--decimal .", &[1234.0, 5678.0])],
    );
    check("7.250\t1\n3.125\t2\n", 2, &[7.25, 1.0, 3.125, 2.0]);
    assert_eq!(with("1,5\n2,5\n", "--decimal ,", Selection::default()).unwrap().values, [1.5, 2.5]);
    assert_eq!(
        with("25,170\n", "--decimal .", Selection::default()).unwrap().values,
        [25.0, 170.0]
    );

    let whole = "7;7\n".repeat(1500);
    assert_eq!(table(format!("{whole}1,5;1.234\n")).unwrap().values[3000..], [1.5, 1234.0]);
    assert!(
        table(format!("{whole}1,234;7\n")).unwrap_err().contains("line 1501, column 1: 1,234 may")
    );
}

#[test]
fn a_total_needs_an_option() {
    for (text, line, all) in [
        ("n,a,b\np,1,5\nq,3,4\nAll,4,9\n", 4, [1.0, 5.0, 3.0, 4.0, 4.0, 9.0]),
        ("n;a;b\n;4;9\np;1;5\nq;3;4\n", 2, [4.0, 9.0, 1.0, 5.0, 3.0, 4.0]),
        ("a,b,n\n1,5,p\n3,-4,q\n4,1,合計\n", 4, [1.0, 5.0, 3.0, -4.0, 4.0, 1.0]),
        (",a,b\n0,1,5\n1,3,4\n\nAll,4,9\n", 5, [1.0, 5.0, 3.0, 4.0, 4.0, 9.0]),
        ("n,a,b\np,10.33,5\nq,20.33,4\nSuma,30.67,9\n", 4, [10.33, 5.0, 20.33, 4.0, 30.67, 9.0]),
        ("n,a,b\np,1,5\nq,3,3\nMean,2,4\n", 4, [1.0, 5.0, 3.0, 3.0, 2.0, 4.0]),
        ("n,a,b\np,1,5\nq,3,3\n# 9,2,4\n", 4, [1.0, 5.0, 3.0, 3.0, 2.0, 4.0]),
        ("# 9,2.5,4\np,1,5\nq,3,3\n", 1, [2.5, 4.0, 1.0, 5.0, 3.0, 3.0]),
    ] {
        let others = if line < 3 { &all[2..] } else { &all[..4] };
        check_doubt(text, &[(&format!("--skip-rows {line}"), others), ("--skip-rows none", &all)]);
    }
    for foot in ["Mean,2,5\nSD,1,1\n", "Max,3,6\nAvg (n=3),2,5\n", "Sum,6,15\nN,3,3\n"] {
        let text = format!("n,a,b\np,1,4\nq,2,6\nr,3,5\n{foot}");
        check_doubt(&text, &[("--skip-rows 5-6", &[1.0, 4.0, 2.0, 6.0, 3.0, 5.0])]);
    }
    check_doubt(
        "n,a,b\np,1,4\nq,2,6\nr,3,5\nGesamt,6,15\nAnzahl,3,3\n",
        &[("--skip-rows 5", &[1.0, 4.0, 2.0, 6.0, 3.0, 5.0, 3.0, 3.0])],
    );
    check("n,a\nGood,4\nAverage,9\nPoor,2\n", 1, &[4.0, 9.0, 2.0]);
    check_doubt("n,a\np,1\nq,2\nr,3\nAll,6\n", &[("--skip-rows 5", &[1.0, 2.0, 3.0])]);
    check_doubt("a\n3\n1\n4\n1\n5\n14\n", &[("--skip-rows 7", &[3.0, 1.0, 4.0, 1.0, 5.0])]);
    for text in ["1\n2\n3\n", ",a\n0,1\n1,2\n2,3\n", "a,remark\n1,\n2,\n3,\n"] {
        check(text, 1, &[1.0, 2.0, 3.0]);
    }
    check("n,a,b\np,1,5\nq,3,4\nr,4,8\n", 2, &[1.0, 5.0, 3.0, 4.0, 4.0, 8.0]);

    let refusal = |text, options, drop_missing| {
        with(text, options, Selection { drop_missing, ..Selection::default() }).unwrap_err()
    };
    let priced = "n,sold,price\np,1,5\nq,2,5\nr,3,5\ns,4,5\nt,5,5\nAlle,15,5\n";
    assert!(refusal(priced, "", false).contains("line 7 (\"Alle\") equals the sums"));
    assert!(refusal("n,a,b\np,1,\nq,3,4\nr,5,2\nAll,9,6\n", "", true).contains("line 5"));
    assert!(refusal("year,a\n2019,1\n2020,3\nAll,4\n", "--columns a", false).contains("line 4"));
    assert!(
        refusal("T\nn,a,b\np,1,5\nq,3,4\nAll,4,9\n", "--skip-rows 1", false).contains("rows 1,5 ")
    );
    assert!(refusal("1\n2\n", "--skip-rows 3", false).contains("the file has 2 lines"));
}

#[test]
fn no_column_is_lost_in_silence() {
    for [a, b] in [
        ["5%", "7.5%"],
        ["$5", "-$7.50"],
        ["\"5,00 €\"", "\"7,50 €\""],
        ["USD 5", "USD 7"],
        ["<0.1", "<0.1"],
        ["12 kg", "500 g"],
        ["12kg", "5kg"],
        ["3 apples", "4 pears"],
        ["1.2k", "3M"],
        ["(500)", "(70)"],
        ["1.5±0.1", "2.5±0.1"],
        ["(1-2j)", "(3+4j)"],
        ["True", "False"],
    ] {
        for text in [format!("w,x\n{a},1\n{b},5\n"), format!("x,w\n1,{a}\n5,{b}\n")] {
            check_doubt(&text, &[("--columns x", &[1.0, 5.0])]);
            assert!(table(&text).is_err(), "{text}");
        }
    }
    for [a, b] in [["red", "blue"], ["", ""], ["NA", "NA"], ["2020-01-01", "2020-01-02"]] {
        let text = format!("x,w,y\n1,{a},2\n5,{b},7\n");
        check_doubt(&text, &[("--columns x,y", &[1.0, 2.0, 5.0, 7.0])]);
        check(&text, 2, &[1.0, 2.0, 5.0, 7.0]);
    }
    check_doubt("w,x\n,1\n,5\n", &[("--columns x", &[1.0, 5.0])]);
    check_doubt("w,x\nlow,1\nlow,5\n0.4,7\n", &[("--columns x", &[1.0, 5.0, 7.0])]);
    check_doubt("1,a,2,3\n5,b,7,8\n", &[("--columns 1,3-4", &[1.0, 2.0, 3.0, 5.0, 7.0, 8.0])]);
    check_doubt(",x\n0.0,1\n0.5,5\n", &[("--columns x", &[1.0, 5.0])]);
    let both = with(",400\n0.0,1.5\n0.5,5.5\n", "--header --columns ,400", Selection::default());
    assert_eq!(both.unwrap().values, [0.0, 1.5, 0.5, 5.5]);
    for [a, b] in [
        ["Room 12", "Room 13"],
        ["1abc", "2xyz"],
        ["2020Q1", "2020Q2"],
        ["9:30", "9:45"],
        ["#1", "#2"],
        ["12 Main St", "7 High St"],
    ] {
        let by_place = Selection { access: Access::ByPlace, ..Selection::default() };
        let text = format!("n,x,remark\n{a},1,{a}\n{b},5,{b}\n");
        assert_eq!(with(&text, "", by_place).expect(&text).values, [1.0, 5.0]);
    }
}

#[test]
fn rows_keep_their_places() {
    let text = "a,b\n,\n1,2\n,\n\n,\n3,4\n,\n";
    check(text, 2, &[1.0, 2.0, 3.0, 4.0]);
    let per_row = || Selection { has_result_per_row: true, ..Selection::default() };
    assert!(with(text, "", per_row()).unwrap_err().contains("line 2 has nothing but separators"));
    assert_eq!(with(text, "--skip-rows none", per_row()).unwrap().rows, 2);
    let dropping = Selection { drop_missing: true, ..per_row() };
    assert_eq!(parse(text.as_bytes(), &dropping).unwrap().dropped, [0, 2, 3]);
    assert_eq!(parse(&b"n,a\nx,1\n#7,NA\nz,2\n"[..], &dropping).unwrap().dropped, [1]);
    check_doubt("a\nabout 5\n1\n2\n", &[("--skip-rows 2", &[1.0, 2.0])]);
    check_doubt("n,a,b\np,low,high\nq,1,2\nr,3,4\n", &[("--skip-rows 2", &[1.0, 2.0, 3.0, 4.0])]);
    for row in ["error,error", "<0.1,ND", "5%,7%"] {
        check_doubt(
            &format!("a,b\n{row}\n1,2\n3,4\n"),
            &[("--skip-rows 2", &[1.0, 2.0, 3.0, 4.0])],
        );
    }
}

#[test]
fn integers_that_would_be_rounded_are_refused() {
    let read = |text: &str, is_f32| with(text, "", Selection { is_f32, ..Selection::default() });
    assert!(read("t\n-9007199254740993\n", false).unwrap_err().contains("to -9007199254740992"));
    assert!(read("t\n\"16,777,217\"\n", true).unwrap_err().contains("--precision f64"));
    for text in ["16777218", "16777217.0", "6.02e23", "1e20", "602000000000000000000000"] {
        assert_eq!(read(text, true).unwrap().values, [text.parse::<f64>().unwrap()]);
    }
    let narrow = npy("'>i4'", false, "(2,)", &[5, (1 << 24) + 1].map(i32::to_be_bytes).concat());
    assert_eq!(table(&narrow).unwrap().values, [5.0, 16_777_217.0]);
    let cause =
        parse(&narrow[..], &Selection { is_f32: true, ..Selection::default() }).unwrap_err();
    assert!(cause.contains("row 2, column 1: f32 would round the integer 16777217"), "{cause}");
    assert!(
        table(npy("'<u8'", false, "(1,)", &[255; 8])).unwrap_err().contains("18446744073709551615")
    );
}

#[test]
fn numbers_choose_no_columns_where_names_are_numbers() {
    let read = |options| with("0,1,2\n1.5,2.5,3.5\n", options, Selection::default());
    assert_eq!(read("--header --columns 1").unwrap().values, [2.5]);
    assert!(read("--header --columns 3").unwrap_err().contains("no column \"3\""));
}

#[test]
fn faults_are_named_with_their_line() {
    let late_numbers = format!("x,y\n{}{}", "1,\n".repeat(2000), "1,2\n");
    let late_word = format!("{}1,x\n", "1,2\n".repeat(2000));
    for (text, message) in [
        ("", "no rows"),
        ("x,y\n", "no column of numbers"),
        ("x,y\n1,2\n3,abc\n5,6\n", "line 3, column \"y\": \"abc\" is not a number"),
        ("x,y\n1,abc\n3,4\n", "line 2, column \"y\""),
        ("1,abc\n3,4\n5,6\n", "line 1, column 2"),
        ("n,x\nA,abc\nB,4\nC,5\n", "line 2, column \"x\""),
        ("x,y\n1,2\nx,y\n3,4\n", "line 3, column \"x\""),
        ("x,y\n1,2\n3,NA\n", "line 3, column \"y\": the value is missing (NA)"),
        ("NA,NA\n1,2\n", "line 1, column 1: the value is missing"),
        ("x\n1\n\"\"\n2\n", "line 3, column \"x\": the value is missing"),
        ("x,y\n1,2\n#DIV/0!,3\n4,5\n", "line 3, column \"x\""),
        ("x,y\n#VALUE!,#VALUE!\n4,5\n", "line 2, column \"x\": \"#VALUE!\" is not"),
        ("#VALUE!,#REF!\n4,5\n", "line 1, column 1"),
        ("1,2\n3,1e999\n", "line 2, column 2: 1e999 is not a finite"),
        ("1,2,3\n4,5\n6,7,8\n", "line 2 has 2 fields, but the table has 3"),
        ("1,2\n3,4,5\n6,7,8\n", "line 1 has 2 fields"),
        ("1 2\n3 4\n5 6 7\n", "line 3 has 3 fields"),
        ("x,y\n1,234.5,2\n2,345.5,3\n", "line 1 has 2 fields, but the rows below it have 3"),
        ("x,y\n\"1,234\",2\n950,3\n", "line 2, column \"x\": 1,234 may be a fraction or"),
        ("x;y\n1.234;2\n950;3\n", "line 2, column \"x\": 1.234 may be a fraction or"),
        ("1,5;2,5\n3.5;4,5\n", "line 2, column 1: 3.5 has another decimal mark"),
        ("1,a\n2,\"b\n3,c\n", "line 2: a quote is not closed"),
        ("1,a\n2,\"b\n3,\"c\"\n", "line 2: a quote is not closed"),
        ("1,2\n\0\0", "line 2: it holds NUL"),
        ("PK\x03\x04....", "zip archive is damaged"),
        (&late_numbers, "line 2, column \"y\": there is no number here"),
        (&late_word, "line 2001, column 2"),
    ] {
        let cause = table(text).expect_err(text);
        assert!(cause.contains(message), "{text:.60?}: {cause}");
    }
}

#[test]
fn columns_are_chosen_and_rows_dropped() {
    let read = |names: &[&str]| {
        let names: Vec<_> = names.iter().map(|name| name.to_string()).collect();
        let selection =
            Selection { columns: Some(&names), drop_missing: true, ..Selection::default() };
        parse(&b"a,b,c,c\n1,2,x,0\nNA,4,y,0\n5,6,z,NA\n7,,w,0\n"[..], &selection)
    };
    let found = read(&["B", "1"]).unwrap();
    assert_eq!((found.values, found.dropped), (vec![2.0, 1.0, 6.0, 5.0], vec![1, 3]));
    assert!(read(&["d"]).unwrap_err().contains("no column \"d\", only \"a\", \"b\""));
    assert!(read(&["c"]).unwrap_err().contains("columns 3 and 4 are both named"));
    assert!(read(&["3"]).unwrap_err().contains("\"x\" is not a number"));
    assert!(read(&["a", "1"]).unwrap_err().contains("twice"));
}

#[test]
fn utf16_and_gzip_are_unpacked() {
    let text = "\u{feff}x\ty\r\n1.5\t-2\r\n30.25\t4\r\n1234.5\t6\r\n";
    let utf16: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for plain in [utf16, npy("'<f8'", false, "(3, 2)", &CLEAN.map(f64::to_le_bytes).concat())] {
        let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        packer.write_all(&plain).unwrap();
        let packed = packer.finish().unwrap();
        assert_eq!(table(&packed).unwrap().values, CLEAN);
        assert!(table(&packed[..packed.len() - 9]).unwrap_err().contains("cut off"));
    }
}

#[test]
fn arrays_of_any_type_and_order_are_read() {
    let values = |descr, is_fortran, shape, data: &[u8]| {
        table(npy(descr, is_fortran, shape, data))
            .map(|found| (found.columns, found.values))
            .unwrap()
    };
    assert_eq!(
        values("'>i2'", true, "(2, 2)", &[0, 1, 0, 2, 255, 253, 1, 0]),
        (2, vec![1.0, -3.0, 2.0, 256.0])
    );
    assert_eq!(values("'<f2'", false, "(2,)", &[0, 0x3c, 0, 0xc1]), (1, vec![1.0, -2.5]));
    assert_eq!(values("'|b1'", false, "(1, 2)", &[0, 1]), (2, vec![0.0, 1.0]));
    assert_eq!(
        values("'<u8'", false, "(1,)", &(1_u64 << 63).to_le_bytes()),
        (1, vec![2f64.powi(63)])
    );
    let fields = "[('n', '|S2'), ('a', '|i1'), ('', '|V1'), ('b', '|u1', (2,))]";
    assert_eq!(values(fields, false, "(1,)", b"ab\xff\0\x02\x03"), (3, vec![-1.0, 2.0, 3.0]));
}

#[test]
fn a_long_file_keeps_its_rows_and_its_total_is_found() {
    let numbers = || (1..=40_000_u32).flat_map(|row| [row % 977, row % 13 + 1]).map(f64::from);
    let values: Vec<_> = numbers().collect();
    let rows: String = values.chunks(2).map(|row| format!("a,{},{}\n", row[0], row[1])).collect();
    assert_eq!(table(format!("name,x,y\n{rows}")).unwrap().values, values);
    let [x, y] = [0, 1].map(|column| numbers().skip(column).step_by(2).sum::<f64>());
    for text in [format!("name,x,y\n{rows}all,{x},{y}\n"), format!("name,x,y\nall,{x},{y}\n{rows}")]
    {
        assert!(table(text).unwrap_err().contains("equals the sums of the other rows"));
    }
}

#[test]
fn arrays_that_are_no_tables_are_refused() {
    let nan = [1.0, f32::NAN].map(f32::to_le_bytes).concat();
    for (descr, shape, data, message) in [
        ("'<f4'", "(3, 1)", &[0; 9][..], "cut off in row 3 of the 3"),
        ("'<f4'", "(4611686018427387904, 4)", &[], "cut off in row 1"),
        ("'<f4'", "(1, 4611686018427387904)", &[], "columns"),
        ("'<f4'", "(-1, 4)", &[], "damaged"),
        (&"[".repeat(60), "(1,)", &[], "damaged"),
        ("'<f4'", "(0, 4)", &[], "empty"),
        ("'<f4'", "(1,)", &[0; 8], "4 bytes follow"),
        ("'<f4'", "(1, 1, 1)", &[0; 4], "3 dimensions"),
        ("'<c8'", "(1,)", &[0; 8], "complex"),
        ("'|O'", "(1,)", &[0; 8], "Python objects"),
        ("'<f4'", "(2,)", &nan, "row 2, column 1: the value is missing"),
    ] {
        let cause = table(npy(descr, false, shape, data)).unwrap_err();
        assert!(cause.contains(message), "{shape}: {cause}");
    }
}

#[test]
fn what_is_written_reads_back() {
    let folder = tempfile::tempdir().unwrap();
    let values = [0.1, -1e300, 5e-324, 1.0 / 3.0, 0.0, 1e15];
    for name in ["a.csv", "a.npy"] {
        let path = folder.path().join(name);
        Output::new(&path, &[]).unwrap().write(&[2, 3], &values, Number::F64).unwrap();
        let found = read_table(&path, &Selection::default()).unwrap();
        assert_eq!((found.columns, &found.values[..]), (3, &values[..]));
        assert!(Output::new(&path, &[&path]).unwrap_err().to_string().contains("is an input"));
    }
    let path = folder.path().join("b.csv");
    Output::new(&path, &[]).unwrap().write(&[3], &[0.0, 0.1, 1e-7], Number::F32).unwrap();
    assert_eq!(std::fs::read_to_string(path).unwrap(), "0.0\n0.1\n1e-7\n");
    assert!(Output::new(&folder.path().join("a.txt"), &[]).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn names_read_back_and_are_no_formulas(
        names in prop::collection::vec("[0-9]{1,4}|[a0,;|\"#'=@+ \n\té-]{0,6}|Unnamed: 0", 1..5),
        rows in 1..4_usize,
    ) {
        let folder = tempfile::tempdir().unwrap();
        let (path, width) = (folder.path().join("a.csv"), names.len());
        let values: Vec<_> = (0..rows * width).map(|n| n as f64).collect();
        let given: Vec<_> = names.iter().map(String::as_str).collect();
        let output = Output::new(&path, &[]).unwrap();
        output.write_with_names(&given, &[rows, width], &values, Number::F64).unwrap();
        let text = std::fs::read_to_string(&path).unwrap();
        let found = read_table(&path, &Selection::default()).expect(&text);
        prop_assert_eq!(found.values, values);
        for (column, name) in found.sources.iter().zip(&names) {
            let expected = name.replace(['\n', '\t'], " ");
            prop_assert_eq!(&column.name, expected.trim(), "{}", text);
        }
        for cell in text.lines().next().unwrap().split([',', ';']) {
            prop_assert!(!cell.trim_start_matches([' ', '"']).starts_with(['=', '+', '-', '@']));
        }
    }

    #[test]
    fn no_text_causes_a_panic(text in "([0-2]{1,4}|[,;\t \"#.x−é-]|\n|\n|NA){0,40}") {
        if let Ok(found) = table(text) {
            prop_assert!(found.rows > 0 && found.values.iter().all(|value| value.is_finite()));
        }
    }

    #[test]
    fn no_damage_to_an_array_causes_a_panic(at in 6..100_usize, byte: u8) {
        let mut file = npy("[('a', '<f4'), ('b', '>i2', (2,))]", false, "(2,)", &[0; 16]);
        let at = at % file.len();
        file[at] = byte;
        prop_assert!(table(file).map_or(true, |found| found.rows == 2));
    }
}
