//! Writes an image as SEG-Y: big-endian IEEE floats, in revision 1 wherever that can hold it.

use std::io::{self, Write};

use hetrun::Error;

use super::file_header::{FILE_HEADER_BYTES, ORDER_MARK, Unit};
use super::text;
use super::trace_header::TRACE_HEADER_BYTES;

/// What the traces of one file share.
#[derive(Debug)]
pub struct Writer {
    traces: usize,
    samples: usize,
    interval_us: f64,
    unit: Unit,
    /// The time of the first sample in ms, and its scalar.
    delay: (i16, i16),
    coordinate_scalar: i16,
}

fn put<const N: usize>(header: &mut [u8], byte: usize, value: [u8; N]) {
    header[byte - 1..][..N].copy_from_slice(&value);
}

/// The number that gives `value` under a header's `scalar`.
fn unscaled(value: f64, scalar: i16) -> f64 {
    if scalar < 0 { value * -f64::from(scalar) } else { value / f64::from(scalar) }
}

impl Writer {
    /// Refuses what the headers cannot hold. No coordinate is larger than `reach`.
    pub fn new(
        [traces, samples]: [usize; 2],
        [start_s, interval_s]: [f64; 2],
        reach: f64,
        unit: Unit,
    ) -> Result<Self, Error> {
        if i32::try_from(traces).is_err() {
            return Err(Error::input(format!("SEG-Y cannot number {traces} traces")));
        }
        let delay =
            [1, -10, -100, -1000, -10_000, 10, 100, 1000, 10_000].into_iter().find_map(|s| {
                let steps = unscaled(start_s * 1e3, s);
                let fits = (steps - steps.round()).abs() < 1e-6 && steps.abs() <= i16::MAX.into();
                fits.then_some((steps.round() as i16, s))
            });
        let delay = delay.ok_or_else(|| {
            Error::input(format!("SEG-Y cannot record a first time of {start_s} s"))
        })?;
        let coordinate_scalar = [-10_000, -1000, -100, -10, 1, 10]
            .into_iter()
            .find(|scalar| unscaled(reach, *scalar) < i32::MAX.into())
            .ok_or_else(|| Error::input(format!("SEG-Y cannot record a coordinate of {reach}")))?;
        // The rounding drops the error of the conversion to seconds and back.
        let interval_us = (interval_s * 1e15).round() / 1e9;
        Ok(Self { traces, samples, interval_us, unit, delay, coordinate_scalar })
    }

    /// The fields of 16 bits, which hold zero for what they cannot express.
    fn narrow_samples_and_interval(&self) -> [[u8; 2]; 2] {
        let narrow = |value: f64| u16::try_from(value.round() as u64).unwrap_or(0).to_be_bytes();
        [narrow(self.samples as f64), narrow(self.interval_us)]
    }

    pub fn write_header(&self, file: &mut impl Write, lines: &[String]) -> io::Result<()> {
        // Revision 1 has signed fields of 16 bits.
        let is_narrow = |value: f64| value.fract() == 0.0 && value <= i16::MAX.into();
        let is_wide = !(is_narrow(self.samples as f64) && is_narrow(self.interval_us));
        let mut header = text::encode(lines, if is_wide { "SEG-Y_REV2.0" } else { "SEG Y REV1" });
        header.resize(FILE_HEADER_BYTES, 0);
        let [samples, interval] = self.narrow_samples_and_interval();
        put(&mut header, 3217, interval);
        put(&mut header, 3221, samples);
        let unit = match self.unit {
            Unit::Unstated => 0,
            Unit::Metres => 1,
            Unit::Feet => 2,
        };
        // One trace in each ensemble; IEEE floats; a fold of one; stacked; traces of one length.
        for (byte, value) in [(3213, 1), (3225, 5), (3227, 1), (3229, 4), (3255, unit), (3503, 1)] {
            put(&mut header, byte, i16::to_be_bytes(value));
        }
        put(&mut header, 3501, [if is_wide { 2 } else { 1 }, 0]);
        if is_wide {
            put(&mut header, 3269, (self.samples as u32).to_be_bytes());
            put(&mut header, 3273, self.interval_us.to_be_bytes());
            put(&mut header, 3297, ORDER_MARK.to_be_bytes());
            put(&mut header, 3513, (self.traces as u64).to_be_bytes());
        }
        file.write_all(&header)
    }

    /// Writes trace `index`, which lies at `position` and has these inline and crossline numbers.
    pub fn write_trace(
        &self,
        file: &mut impl Write,
        (index, position, [inline, crossline]): (usize, [f64; 2], [i32; 2]),
        values: &[f32],
    ) -> io::Result<()> {
        let mut trace = vec![0; TRACE_HEADER_BYTES + self.samples * size_of::<f32>()];
        let number = index as i32 + 1;
        let [x, y] = position.map(|value| unscaled(value, self.coordinate_scalar).round() as i32);
        let numbers = [(1, number), (5, number), (21, number), (25, 1)];
        // The source, the group and the CDP are in one place, since readers differ in their choice.
        let places = [(73, x), (77, y), (81, x), (85, y), (181, x), (185, y)];
        for (byte, value) in [&numbers[..], &places, &[(189, inline), (193, crossline)]].concat() {
            put(&mut trace, byte, value.to_be_bytes());
        }
        // Seismic data, with coordinates that are lengths.
        let (delay, time_scalar) = self.delay;
        for (byte, value) in
            [(29, 1), (71, self.coordinate_scalar), (89, 1), (109, delay), (215, time_scalar)]
        {
            put(&mut trace, byte, value.to_be_bytes());
        }
        let [samples, interval] = self.narrow_samples_and_interval();
        put(&mut trace, 115, samples);
        put(&mut trace, 117, interval);
        for (bytes, value) in trace[TRACE_HEADER_BYTES..].as_chunks_mut().0.iter_mut().zip(values) {
            *bytes = value.to_be_bytes();
        }
        file.write_all(&trace)
    }
}
