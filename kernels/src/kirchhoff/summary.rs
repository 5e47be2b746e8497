//! Tells the user what was found in the file, and what is made of it.

use serde_json::{Value, json};

use super::image::{Image, tidy};
use super::segy::{Scan, Unit};
use super::survey::plane::{Point, length};
use super::survey::{Survey, midpoint};
use super::velocity::Velocity;
use crate::formats::table::count;

pub struct Summary<'a> {
    pub scan: &'a Scan,
    pub survey: &'a Survey,
    pub image: &'a Image,
    pub velocity: &'a Velocity,
}

/// Keeps four digits, or the whole part if that has more.
fn short(value: f64) -> f64 {
    if value.abs() >= 1e3 { value.round() } else { format!("{value:.3e}").parse().unwrap_or(value) }
}

impl Summary<'_> {
    fn unit(&self) -> &'static str {
        self.scan.file.unit.symbol()
    }

    pub fn traces(&self) -> String {
        let scan = self.scan;
        let mut text = format!(
            "{} of {} at {} ms",
            count(scan.headers.len(), "trace"),
            count(scan.samples(), "sample"),
            tidy(scan.interval_s * 1e3)
        );
        if let first_s @ (..0.0 | 1e-12..) = scan.times_s()[0] {
            text += &format!(" from {} ms", tidy(first_s * 1e3));
        }
        text += &format!(", {}", scan.encoding());
        match scan.headers.len() - scan.live().count() {
            0 => text,
            skipped => format!("{text}; skipping {skipped} dead or auxiliary"),
        }
    }

    pub fn geometry(&self) -> String {
        let (survey, unit) = (self.survey, self.unit());
        let [du, dv] = survey.bins.sides.map(short);
        let [least, most] = survey.offsets.map(short);
        let (kind, bin) = match survey.bins.is_area() {
            true => ("3-D survey", format!("{du} x {dv}")),
            false => ("2-D line", du.to_string()),
        };
        let (placement, fold) = (survey.placement, short(survey.bins.fold));
        match survey.is_prestack() {
            true => format!(
                "a prestack {kind} by {placement}: offsets {least} to {most} {unit}, bins of \
                 {bin} {unit}, fold {fold}"
            ),
            false => format!("a stacked {kind} by {placement}: bins of {bin} {unit}"),
        }
    }

    pub fn velocity(&self) -> String {
        format!("velocity in {}/s: {}", self.unit(), self.velocity)
    }

    /// Gives the options that name the image, since an `.npy` file does not record them.
    pub fn image(&self) -> String {
        let Image { counts: [nx, ny, nt], spacing, frame, start_s, bend, .. } = self.image;
        let ([dx, dy, dt], [x, y]) = (spacing.map(tidy), frame.origin);
        let mut text =
            format!("{nx} x {ny} x {nt} points, origin {x},{y},{start_s}, spacing {dx},{dy},{dt}");
        if frame.direction != [1.0, 0.0] {
            let degrees = frame.direction[1].atan2(frame.direction[0]).to_degrees();
            text += &format!(", turned {} degrees from x towards y", short(degrees));
        }
        if bend.iter().any(|bend| bend.abs() > 0.1 * dx) {
            text += ", following the line's bends";
        }
        text
    }

    /// Tells of options that are valid, but give an image of zeros.
    pub fn warning(&self, aperture: Option<f64>) -> Option<String> {
        let text = "no trace reaches the image, so it is empty; check --origin, --aperture and \
                    --velocity";
        (!self.is_reached(aperture)).then(|| text.into())
    }

    /// Whether any trace lasts long enough, and is near enough, to add to the box around the image.
    fn is_reached(&self, aperture: Option<f64>) -> bool {
        let Image { counts, spacing, frame, start_s, bend, .. } = self.image;
        let [length_u, length_v] = [0, 1].map(|axis| (counts[axis] - 1) as f64 * spacing[axis]);
        let (low, high) = bend.iter().fold((0.0, 0.0), |(low, high), v| (v.min(low), v.max(high)));
        let distance = |point: Point| {
            let [u, v] = frame.local(point);
            length([u - u.clamp(0.0, length_u), v - v.clamp(low, high + length_v)])
        };
        let ([_, fastest], [_, last_s]) = (self.velocity.range(), self.scan.times_s());
        let leg_s = |end: Point| length([start_s / 2.0, distance(end) / fastest]);
        self.scan.live().map(|(i, header)| self.survey.placement.ends(i, header)).any(|ends| {
            leg_s(ends[0]) + leg_s(ends[1]) <= last_s
                && aperture.is_none_or(|radius| distance(midpoint(ends)) < radius)
        })
    }

    pub fn result(&self) -> Value {
        let Self { scan, survey, image, .. } = self;
        let dimensions = if survey.bins.is_area() { 3 } else { 2 };
        json!({
            "traces": scan.live().count(),
            "samples": scan.samples(),
            "unit": (scan.file.unit != Unit::Unstated).then(|| self.unit()),
            "prestack": survey.is_prestack(),
            "dimensions": dimensions,
            "bin": survey.bins.sides[..dimensions - 1].iter().map(|x| tidy(*x)).collect::<Vec<_>>(),
            "fold": tidy(survey.bins.fold),
            "origin": [image.frame.origin[0], image.frame.origin[1], image.start_s],
            "direction": image.frame.direction,
            "spacing": image.spacing.map(tidy),
            "counts": image.counts,
        })
    }
}
