//! Refuses traces that are no seismic data in time, going by their identification codes.

use hetrun::Error;

use super::scan::Scan;

/// What revision 2 calls a trace that time migration cannot use.
fn foreign_kind(code: i16) -> Option<&'static str> {
    Some(match code {
        23 => "time-depth pairs",
        24 => "depth-velocity pairs",
        25 => "seismic data in depth",
        26 => "a gravity potential",
        27..=32 => "an electric field",
        33..=38 => "a magnetic field",
        _ => return None,
    })
}

/// The pressure, an axis of motion or an axis of rotation. The sum of two of them means nothing.
fn is_component(code: i16) -> bool {
    matches!(code, 11..=17 | 39..=41)
}

pub fn check(scan: &Scan) -> Result<(), Error> {
    let codes = || scan.live().map(|(trace, header)| (trace + 1, header.code));
    if let Some((trace, code, kind)) =
        codes().find_map(|(n, code)| Some((n, code, foreign_kind(code)?)))
    {
        return Err(Error::input(format!(
            "trace {trace} holds {kind} (code {code} in bytes 29-30), and time migration needs \
             seismic data in time; give --any-trace-code if the code is wrong"
        )));
    }
    let mut components = codes().filter(|(_, code)| is_component(*code));
    let Some((first, usual)) = components.next() else { return Ok(()) };
    components.find(|(_, code)| *code != usual).map_or(Ok(()), |(trace, code)| {
        Err(Error::input(format!(
            "traces {first} and {trace} are different components of a sensor (codes {usual} and \
             {code} in bytes 29-30); keep one component, or give --any-trace-code to add them up"
        )))
    })
}
