//! Chooses the [`Placement`], and refuses headers that can be read in two ways.

use hetrun::Error;

use super::evidence::Live;
use super::options::{Coordinates, GeometryOptions, Side};
use super::placement::{Anchor, Placement, midpoint};
use super::plane::{Frame, Point, dot, minus};
use crate::kirchhoff::segy::{Header, Scan, Sorting};

/// A stack has one trace at each place. From this mean number on, the traces are gathers.
const GATHER_FOLD: f64 = 1.25;
/// A stacked trace keeps the source and the group of one trace of its gather, so a few neighbours
/// share them. From this mean number on, the traces are a shot's or a receiver's own.
const SHOT_TRACES: f64 = 12.0;

struct Chooser<'a> {
    scan: &'a Scan,
    live: Live<'a>,
    options: &'a GeometryOptions,
}

pub fn choose(scan: &Scan, options: &GeometryOptions) -> Result<Placement, Error> {
    let chooser = Chooser { scan, live: Live(scan.live().map(|(_, h)| h).collect()), options };
    let anchor = match options.trace_spacing {
        Some(spacing) => chooser.anchor_in_numbers(spacing)?,
        None => chooser.anchor_in_coordinates()?,
    };
    match anchor {
        Anchor::SourceAndGroup => {
            Ok(Placement { anchor: chooser.with_both_ends()?, offsets: None })
        }
        _ => Ok(Placement { anchor, offsets: chooser.offsets(anchor)? }),
    }
}

impl Chooser<'_> {
    fn is_marked_stacked(&self) -> bool {
        self.scan.file.sorting == Sorting::Stacked
    }

    fn anchor_in_numbers(&self, [spacing, across]: [f64; 2]) -> Result<Anchor, Error> {
        let live = &self.live;
        if !self.options.line && live.varies(|h| h.lines[0]) && live.varies(|h| h.lines[1]) {
            if let Some(grid) = live.grid() {
                let increments = [grid.increments[0], grid.increments[1] * (spacing / across)];
                return Ok(Anchor::Lines { first: grid.first, increments, spacing });
            }
            if !(live.is_monotonic(|h| h.lines[0]) && live.is_monotonic(|h| h.lines[1])) {
                return Err(Error::input(
                    "the inline and crossline numbers in bytes 189-196 fill no grid; give \
                            --line if the traces are one 2-D line",
                ));
            }
        }
        if spacing != across {
            return Err(Error::input(
                "the traces are one line, so --trace-spacing takes one length",
            ));
        }
        Ok(match live.0.iter().map(|header| header.ensemble).min() {
            Some(first) if live.has_cmp_gathers() => Anchor::Ensemble { first, spacing },
            _ => Anchor::Index(spacing),
        })
    }

    fn anchor_in_coordinates(&self) -> Result<Anchor, Error> {
        let live = &self.live;
        let is_placed = |h: &Header| [h.source, h.group, h.cdp] != [[0.0; 2]; 3];
        if let Some((trace, _)) = self.scan.live().find(|(_, h)| h.is_geographic && is_placed(h)) {
            return Err(Error::input(format!(
                "trace {} has geographic coordinates (see bytes 89-90); project them to metres or \
                 feet, or give --trace-spacing",
                trace + 1
            )));
        }
        let (source, group, cdp) =
            (live.has(|h| h.source), live.has(|h| h.group), live.has(|h| h.cdp));
        let anchor = match self.options.coordinates {
            None => self.likely_anchor([source, group, cdp])?,
            Some(Coordinates::SourceGroup) if source || group => Anchor::SourceAndGroup,
            Some(Coordinates::Source) if source => Anchor::Source,
            Some(Coordinates::Group) if group => Anchor::Group,
            Some(Coordinates::Cdp) if cdp => Anchor::Cdp,
            Some(_) => {
                return Err(Error::input("the fields that --coordinates names are all zero"));
            }
        };
        if live.0.len() > 1 && !live.varies(|h| ([h.source, h.group, h.cdp], h.offset)) {
            return Err(Error::input(
                "all traces have the same coordinates; give the distance between them with \
                        --trace-spacing",
            ));
        }
        Ok(anchor)
    }

    fn likely_anchor(&self, [source, group, cdp]: [bool; 3]) -> Result<Anchor, Error> {
        let (live, options) = (&self.live, self.options);
        let is_stack = options.stacked || self.is_marked_stacked() && !options.says_prestack();
        if live.varies(|h| h.cdp) && (is_stack || !live.varies(|h| [h.source, h.group])) {
            return Ok(Anchor::Cdp);
        }
        if source && group || (source || group) && live.confirms_zero_end() {
            let is_one_a_cdp = || live.varies(|h| h.cdp) && live.fold(|h| h.cdp) < GATHER_FOLD;
            return match live.cdp_gap().filter(|_| is_one_a_cdp()) {
                Some(gap) => Err(Error::input(format!(
                    "CDP X/Y are about {gap:.0} from the midpoints of source and group X/Y; give \
                     --coordinates cdp or --coordinates source-group"
                ))),
                None => Ok(Anchor::SourceAndGroup),
            };
        }
        let is_one_gather = || {
            live.varies(|h| h.offset)
                && !(is_stack || live.varies(|h| h.record) || live.has_cmp_gathers())
        };
        match () {
            () if cdp => Ok(Anchor::Cdp),
            () if source => Ok(Anchor::Source),
            () if group && !is_stack && !live.has_offsets() => Err(Error::input(
                "only the groups have coordinates, and there are no offsets; give --stacked if this \
                 is a stack, or --coordinates source-group if it is one shot from 0,0",
            )),
            () if group => Ok(Anchor::Group),
            () if is_one_gather() => Ok(Anchor::Gather),
            () => Err(Error::input(
                "it has no coordinates, and no offsets that make one gather; give the \
                       distance between traces or CDPs with --trace-spacing",
            )),
        }
    }

    /// Whether the offsets count. A stack often keeps those of some trace in each gather.
    fn is_prestack(&self, is_gathered: bool, may_be_stack: bool) -> Result<bool, Error> {
        let doubt = match self.scan.file.sorting {
            _ if self.options.stacked => return Ok(false),
            _ if self.options.says_prestack() => return Ok(true),
            Sorting::Stacked if is_gathered => {
                "bytes 3229-3230 say that it is stacked, but its traces come in gathers with offsets"
            }
            Sorting::Stacked => return Ok(false),
            Sorting::SingleFold => return Ok(true),
            Sorting::Other if is_gathered || !may_be_stack => return Ok(true),
            Sorting::Other => "it has one trace at each midpoint, as a stack has, but also offsets",
        };
        Err(Error::input(format!(
            "{doubt}; give --stacked if the offsets are left over from stacking, or --prestack if \
             the traces were recorded at them"
        )))
    }

    fn with_both_ends(&self) -> Result<Anchor, Error> {
        let live = &self.live;
        if self.options.receivers.is_some() {
            return Err(Error::input(
                "source and group X/Y place the receivers; leave out --receivers, or name \
                        one field with --coordinates",
            ));
        }
        if !live.has(|h| minus(h.group, h.source)) {
            return self.with_equal_ends();
        }
        let shot_traces = SHOT_TRACES.min(live.0.len() as f64).max(2.0);
        let is_gathered = live.fold(|h| h.source) >= shot_traces
            || live.fold(|h| h.group) >= shot_traces
            || live.fold(|h| midpoint([h.source, h.group])) >= GATHER_FOLD
            || live.varies(|h| h.cdp) && live.fold(|h| h.cdp) >= GATHER_FOLD;
        // Traces that were never assigned to CDPs cannot have been stacked.
        let is_binned = live.varies(|h| (h.cdp, h.ensemble));
        let is_prestack = self.is_prestack(is_gathered, is_binned)?;
        let is_open = is_prestack && self.options.coordinates.is_none();
        if let Some([offset, distance]) = live.offset_conflict().filter(|_| is_open) {
            return Err(Error::input(format!(
                "the offsets in bytes 37-40 are about {offset:.0}, but source and group X/Y lie about \
                 {distance:.0} apart; check the scalar in bytes 71-72, or give --coordinates \
                 source-group to go by both X/Y, or --coordinates source or group to go by one and \
                 the offsets"
            )));
        }
        Ok(if is_prestack { Anchor::SourceAndGroup } else { Anchor::Midpoint })
    }

    /// Some programs copy one place to both fields, even for a gather.
    fn with_equal_ends(&self) -> Result<Anchor, Error> {
        let GeometryOptions { stacked, prestack, .. } = *self.options;
        let is_gathered = || self.live.fold(|h| h.source) >= 2.0;
        if !stacked && (prestack || self.live.varies(|h| h.offset) && is_gathered()) {
            return Err(Error::input(
                "source and group X/Y are equal, which leaves no room for offsets; give \
                        --stacked to ignore the offsets, or say which place the fields hold with \
                        --coordinates source, group or cdp",
            ));
        }
        Ok(Anchor::SourceAndGroup)
    }

    /// For traces with one place: the direction of a positive offset, if the offsets count.
    fn offsets(&self, anchor: Anchor) -> Result<Option<Point>, Error> {
        let (live, unmoved) = (&self.live, Placement { anchor, offsets: None });
        let fold = match anchor {
            Anchor::Index(_) => 1.0,
            _ => live.fold(|header| unmoved.ends(0, header)[0]),
        };
        // segyio gives every trace of a stack the offset 1.
        let has_offsets = live.has_offsets()
            && (self.options.says_prestack() || live.0.iter().any(|h| h.offset != 1.0));
        if !has_offsets {
            return match () {
                () if self.options.says_prestack() => {
                    Err(Error::input("it cannot be prestack: bytes 37-40 hold no offsets"))
                }
                () if fold >= 2.0 && !self.options.stacked => Err(Error::input(format!(
                    "{fold:.0} traces share each place, as in gathers, but bytes 37-40 hold no \
                     offsets; fill them in, or give --stacked to take each trace at zero offset"
                ))),
                () => Ok(None),
            };
        }
        let one_shot = match anchor {
            Anchor::Cdp => live.way_from_one_source(|h| h.cdp, 0.5),
            Anchor::Group => live.way_from_one_source(|h| h.group, 1.0),
            _ => None,
        };
        let is_gathered = fold >= GATHER_FOLD || one_shot.is_some() || anchor == Anchor::Gather;
        if !self.is_prestack(is_gathered, true)? {
            return Ok(None);
        }
        match one_shot.filter(|_| self.options.receivers.is_none()) {
            Some(way) => Ok(Some(way)),
            None => self.way_of_offsets(unmoved).map(Some),
        }
    }

    fn way_of_offsets(&self, unmoved: Placement) -> Result<Point, Error> {
        let (live, anchor) = (&self.live, unmoved.anchor);
        let points: Vec<Point> = self.scan.live().map(|(i, h)| unmoved.ends(i, h)[0]).collect();
        let direction = Frame::principal(&points).direction;
        let moves_backward = dot(direction, minus(points[points.len() - 1], points[0])) < 0.0
            && !matches!(anchor, Anchor::Ensemble { .. });
        let are_negative = live.0.iter().all(|h| h.offset <= 0.0);
        let has_one_sign = are_negative || live.0.iter().all(|h| h.offset >= 0.0);
        // About a midpoint, an offset's sign only swaps source and receiver, which changes nothing.
        let is_at_an_end = matches!(anchor, Anchor::Source | Anchor::Group);
        let is_turned = match self.options.receivers {
            Some(Side::Towards(way)) => return Ok(way),
            Some(side) => (side == Side::Behind) != are_negative,
            None if (is_at_an_end || anchor == Anchor::Gather)
                && has_one_sign
                && live.has_folded_spread() =>
            {
                return Err(Error::input(
                    "a shot's offsets shrink and grow again, as in a split spread, but all \
                            have one sign; make those of one side negative in bytes 37-40, or give \
                            --receivers ahead or --receivers behind if all lie on one side",
                ));
            }
            None if is_at_an_end && has_one_sign => {
                return Err(Error::input(format!(
                    "it has only {unmoved}, and offsets that all have one sign; give --receivers \
                     behind if the receivers follow the source, as a towed streamer does, or \
                     --receivers ahead"
                )));
            }
            // The standard counts an offset along the shooting, and many programs along x.
            None if is_at_an_end && moves_backward => {
                return Err(Error::input(format!(
                    "it has only {unmoved}, which fall from trace to trace; give --receivers ahead \
                     if a positive offset points the way that the survey moves, or else --receivers \
                     behind"
                )));
            }
            None => false,
        };
        Ok(direction.map(|part| if moves_backward != is_turned { -part } else { part }))
    }
}
