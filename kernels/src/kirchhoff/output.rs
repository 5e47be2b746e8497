//! The file that the image goes to.

use std::io::{BufWriter, Write};
use std::path::Path;

use hetrun::{Error, OutputFile};

use super::image::Image;
use super::segy::Unit;
use super::segy::write::Writer;
use crate::arguments::{cannot_write, is_among, output_format};
use crate::formats::npy;

const BUFFER_BYTES: usize = 1 << 20;

pub struct Output {
    pub file: OutputFile,
    /// `None` for `.npy`.
    segy: Option<Writer>,
    is_segy: bool,
}

impl Output {
    pub fn new(file: OutputFile, inputs: [&Path; 2]) -> Result<Self, Error> {
        let path = file.path();
        let is_segy = output_format(path, &[("sgy", true), ("segy", true), ("npy", false)])?;
        if is_among(path, &inputs) {
            return Err(cannot_write(path, "it is an input"));
        }
        Ok(Self { file, segy: None, is_segy })
    }

    /// Refuses an image that the format cannot describe.
    pub fn accept(&mut self, path: &Path, image: &Image, unit: Unit) -> Result<(), Error> {
        if self.is_segy {
            let (shape, times) =
                ([image.columns(), image.counts[2]], [image.start_s, image.spacing[2]]);
            let writer = Writer::new(shape, times, image.reach(), unit);
            self.segy = Some(writer.map_err(|cause| cannot_write(path, &cause))?);
        }
        Ok(())
    }

    /// Writes each column of `sum` times `scales`. `text` is for the text header.
    pub fn write(
        &self,
        image: &Image,
        text: &[String],
        sum: &[f64],
        scales: &[f64],
    ) -> Result<(), Error> {
        self.file.write(|file| {
            let file = &mut BufWriter::with_capacity(BUFFER_BYTES, file);
            match &self.segy {
                Some(writer) => writer.write_header(file, text)?,
                None => npy::write_header(file, "<f4", &image.counts)?,
            }
            let mut values = Vec::new();
            for (column, sums) in sum.chunks(scales.len()).enumerate() {
                values.clear();
                // Adding zero turns -0 into 0.
                values
                    .extend(sums.iter().zip(scales).map(|(sum, scale)| (sum * scale) as f32 + 0.0));
                match &self.segy {
                    Some(writer) => {
                        let place = (column, image.position(column), image.numbers(column));
                        writer.write_trace(file, place, &values)?;
                    }
                    None => {
                        let bytes: Vec<_> =
                            values.iter().map(|value| value.to_le_bytes()).collect();
                        file.write_all(bytes.as_flattened())?;
                    }
                }
            }
            file.flush()
        })
    }
}
