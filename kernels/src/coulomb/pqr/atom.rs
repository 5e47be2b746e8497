//! What the kernels need of an atom.

/// The largest coordinate, in Å. With it, no squared distance overflows an `f32`.
pub const COORDINATE_MAX: f64 = 1e6;

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct Atom {
    pub position: [f64; 3],
    pub charge: f64,
}

impl Atom {
    pub fn distance(&self, other: &Self) -> f64 {
        let squares = [0, 1, 2].map(|axis| (self.position[axis] - other.position[axis]).powi(2));
        squares.iter().sum::<f64>().sqrt()
    }
}
