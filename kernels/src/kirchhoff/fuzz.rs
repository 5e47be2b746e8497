//! Damaged SEG-Y files and velocity tables, taken all the way to an image.

use clap::Parser;
use hetrun::Tile;
use hetrun_fuzz::{Kind, fuzz};

use super::*;

const TEXT_BYTES: usize = 3200;
const SAMPLES: usize = 4;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    image: ImageOptions,

    #[command(flatten)]
    velocity: VelocityOptions,
}

/// All of a file but its text header. Each trace has its source and receiver about a `midpoint`.
fn file(midpoints: &[[i32; 2]], offset: i32, is_extended: bool) -> Vec<u8> {
    let put = |bytes: &mut [u8], byte: usize, field: &[u8]| {
        bytes[byte - 1..][..field.len()].copy_from_slice(field);
    };
    let mut file = vec![0; segy::FILE_HEADER_BYTES];
    let extra = i16::from(is_extended);
    for (byte, value) in
        [(3217, 4000), (3221, SAMPLES as i16), (3225, 5), (3229, 7), (3501, 512), (3509, extra)]
    {
        put(&mut file, byte, &value.to_be_bytes());
    }
    for &[x, y] in midpoints {
        let mut trace = vec![0; if is_extended { 480 } else { 240 }];
        let places =
            [(73, x - offset / 2), (77, y), (81, x + offset / 2), (85, y), (181, x), (185, y)];
        for (byte, value) in
            places.into_iter().chain([(37, offset), (21, x), (189, y / 20), (193, x / 20)])
        {
            put(&mut trace, byte, &value.to_be_bytes());
        }
        if is_extended {
            put(&mut trace, 473, b"SEG00001");
        }
        file.extend(trace.into_iter().chain(0.5_f32.to_be_bytes().repeat(SAMPLES)));
    }
    file.split_off(TEXT_BYTES)
}

/// The steps of [`Kirchhoff::prepare`], and a worker's for the first columns.
fn migrate(rest: &[u8], command: &Command, trace_spacing: Option<f64>) -> Result<(), Error> {
    let file = [&[b' '; TEXT_BYTES], rest].concat();
    let scan = segy::scan(&file, &Overrides::default())?;
    let trace_spacing = trace_spacing.map(|spacing| [spacing; 2]);
    let geometry = GeometryOptions { trace_spacing, ..GeometryOptions::default() };
    let survey = Survey::find(&scan, &geometry, None)?;
    let velocity = &command.velocity.read(&scan, &mut Vec::new())?;
    let image = command.image.cover(&scan, &survey.bins)?;
    let settings = Settings { aperture: None, antialias: 1.0, is_reproducible: false };
    let operator = Operator::new(&scan, &survey, &image, velocity, settings)?;
    let gain = traces::gain_for(check_samples(&scan, &file)?);
    let summary = Summary { scan: &scan, survey: &survey, image: &image, velocity };
    drop((
        summary.traces(),
        summary.geometry(),
        summary.image(),
        summary.warning(None),
        summary.result(),
    ));
    let scales = operator::scales(&scan, &survey, &image, velocity);
    assert!(scales.iter().all(|scale| scale.is_finite()));

    let (layout, placement) = (scan.layout.clone(), survey.placement);
    let reader =
        Reader { layout, placement, frame: image.frame, interval_s: scan.interval_s, gain };
    let mut sums = vec![0.0; image.columns().min(2) * image.counts[2]];
    // A worker's cache has a slot for so many traces, which would take most of the time.
    let plan = Plan { reader, operator }.encode();
    if xxhash_rust::xxh3::xxh3_64(&plan).is_multiple_of(8) {
        let mut worker = Worker::new(Isa::choose()?, &file);
        worker.start_round(&plan).map_err(Error::failure)?;
        worker.add(0..scan.headers.len(), &mut Tile::new(0, &mut sums));
    }
    assert!(sums.iter().all(|sum| sum.is_finite()));
    Ok(())
}

const LINE: [[i32; 2]; 4] = [[100, 20], [120, 20], [140, 20], [160, 20]];

#[test]
fn fuzzed_traces_are_refused_or_give_a_finite_image() {
    let area = [[100, 20], [120, 20], [140, 20], [100, 40], [120, 40], [140, 40]];
    let samples = vec![file(&LINE, 0, false), file(&LINE[..3], 10, true), file(&area, 10, false)];
    let command = Command::parse_from(["", "--velocity=2000"]);
    fuzz(Kind::Binary, samples, 4000, move |rest| {
        [None, Some(25.0)].map(|spacing| migrate(rest, &command, spacing).is_ok())[0]
    });
}

#[test]
fn fuzzed_velocities_are_too() {
    let samples =
        ["twt (ms),vrms\n0,1500\n8,1800.5\n2000,3000\n", "0 1500\n0.004 1600\n1.5 2500\n"];
    let (table, traces) = (tempfile::NamedTempFile::new().unwrap(), file(&LINE, 10, false));
    let command =
        Command::parse_from(["", "--time-unit=s", "--velocity", table.path().to_str().unwrap()]);
    let words = &["time", "v", "depth", "s", ";", "(km/s)", "# "];
    fuzz(Kind::Text(words), samples.map(Vec::from).into(), 1500, move |text| {
        std::fs::write(table.path(), text).unwrap();
        migrate(&traces, &command, None).is_ok()
    });
}
