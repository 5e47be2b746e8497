//! As much of the `.npy` format as the checks need.

/// A table of `float32`, with its rows one after another in `values`.
pub fn table(values: &[f32], columns: usize) -> Vec<u8> {
    let shape = format!("({}, {columns})", values.len() / columns);
    let fields = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}");
    let header = format!("{fields:117}\n");
    [b"\x93NUMPY\x01\x00\x76\x00", header.as_bytes(), bytemuck::cast_slice(values)].concat()
}

/// The values of a file of `float32`, `complex64`, `float64` or `int64`.
pub fn values(bytes: &[u8]) -> Vec<f64> {
    let (header, data) = bytes.split_at(10 + usize::from(u16::from_le_bytes([bytes[8], bytes[9]])));
    match String::from_utf8_lossy(header) {
        header if header.contains("<f8") => bytemuck::pod_collect_to_vec(data),
        header if header.contains("<i8") => {
            bytemuck::pod_collect_to_vec::<u8, i64>(data).into_iter().map(|n| n as f64).collect()
        }
        _ => bytemuck::pod_collect_to_vec::<u8, f32>(data).into_iter().map(f64::from).collect(),
    }
}
