//! The result of a check, and the comparisons that most checks end with.

use serde_json::Value;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// The largest difference between `found` and `expected`, over the largest value.
pub fn difference(found: &[f64], expected: &[f64], tolerance: f64) -> Outcome<String> {
    let largest = expected.iter().fold(0.0, |most, value| value.abs().max(most));
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs() / largest);
    let worst =
        errors.max_by(f64::total_cmp).filter(|_| found.len() == expected.len()).unwrap_or(f64::NAN);
    let finding = format!("differs by {worst:.1e}");
    if worst <= tolerance { Ok(finding) } else { Err(finding.into()) }
}

/// The numbers of a JSON array, with NaN for anything else in it.
pub fn numbers(list: &Value) -> Vec<f64> {
    list.as_array().into_iter().flatten().map(|it| it.as_f64().unwrap_or(f64::NAN)).collect()
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
