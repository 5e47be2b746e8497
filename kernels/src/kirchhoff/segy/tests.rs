use proptest::prelude::*;

use super::fields::Order;
use super::write::Writer;
use super::*;

fn decoded(code: u16, order: Order, bytes: &[u8]) -> Vec<f64> {
    let mut values = Vec::new();
    Format::from_code(code).unwrap().decode(order, bytes, &mut values);
    values
}

#[test]
fn ibm_floats_cover_more_than_an_f32_and_need_not_be_normalised() {
    let words = [0xC276_A000_u32, 0x4110_0000, 0x4300_1000, 0x7F10_0000, 0x0010_0000, 0];
    let expected = [-118.625, 1.0, 1.0, 16_f64.powi(62), 16_f64.powi(-65), 0.0];
    assert_eq!(decoded(1, Order::Big, words.map(u32::to_be_bytes).as_flattened()), expected);
    assert_eq!(decoded(1, Order::Little, words.map(u32::to_le_bytes).as_flattened()), expected);
}

/// segyio writes the other formats in the whole-program tests.
#[test]
fn integers_of_three_bytes() {
    let bytes = [0xff, 0xff, 0xfe, 0x01, 0x00, 0x02];
    assert_eq!(decoded(7, Order::Big, &bytes), [-2.0, 65_538.0]);
    assert_eq!(decoded(7, Order::Little, &bytes), [-65_537.0, 131_073.0]);
    assert_eq!(decoded(15, Order::Big, &bytes), [16_777_214.0, 65_538.0]);
}

#[test]
fn text_is_read_in_either_encoding() {
    let lines = ["Line 7: a|b [x]".to_owned(), "é\n".into()];
    assert_eq!(text::cards(&text::encode(&lines, "R"))[..3], ["Line 7: a|b [x]", "??", "R"]);
    assert_eq!(text::cards(format!("{:80}{:80}", "C 1 plain\0", "C 2").as_bytes()), ["plain"]);
}

/// Three traces of revision 2, whose interval and first time are no whole numbers.
fn small_file() -> Vec<u8> {
    let (writer, mut file) =
        (Writer::new([3, 4], [0.0125, 62.5e-6], 9.0, Unit::Feet).unwrap(), vec![]);
    writer.write_header(&mut file, &[]).unwrap();
    for index in 0..3 {
        writer.write_trace(&mut file, (index, [index as f64, -0.25], [1, 2]), &[0.5; 4]).unwrap();
    }
    file
}

#[test]
fn fractional_times_survive_writing() {
    let scan = scan(&small_file(), &Overrides::default()).unwrap();
    assert_eq!((scan.interval_s, scan.headers[2].delay_s), (62.5e-6, 0.0125));
    assert_eq!((scan.headers[2].cdp, scan.file.unit), ([2.0, -0.25], Unit::Feet));
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn a_damaged_file_is_refused_or_can_be_read_whole(
        changes in prop::collection::vec((3200..4368_usize, any::<u8>()), 0..40),
        length in prop_oneof![3 => Just(4368), 1 => 0..4368_usize],
    ) {
        let mut file = small_file();
        changes.iter().for_each(|(index, byte)| file[*index] = *byte);
        let (file, mut values) = (&file[..length], Vec::new());
        if let Ok(scan) = scan(file, &Overrides::default()) {
            for (trace, header) in scan.live() {
                scan.layout.samples(file, trace, &mut values);
                prop_assert_eq!(values.len(), scan.layout.sample_count(trace));
                prop_assert_eq!(scan.layout.header(file, trace).lines, header.lines);
            }
        }
    }
}
