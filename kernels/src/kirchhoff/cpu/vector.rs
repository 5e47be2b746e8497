//! The vector operations that this kernel needs beyond [`Lanes`].

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;
use std::marker::PhantomData;

use crate::kirchhoff::operator::{SEED_MAGIC, SEED_STEP};
use crate::simd::{LANES_MAX, Lanes};

/// The vectors in a [`Bundle`].
pub const BUNDLED: usize = 4;

/// Vectors that go through each operation together. One alone would leave the core waiting for
/// its last result most of the time. With `REPRODUCIBLE`, every device gives the same bits.
#[derive(Clone, Copy)]
pub struct Bundle<V, const REPRODUCIBLE: bool>([V; BUNDLED]);

/// A bundle of `$body` for each `$index`. A closure might not be inlined, and would then not be
/// compiled for the instruction set.
macro_rules! bundle {
    (|$index:ident| $body:expr) => {{
        let mut vectors = [V::splat(0.0); BUNDLED];
        let mut $index = 0;
        while $index < BUNDLED {
            vectors[$index] = $body;
            $index += 1;
        }
        Self(vectors)
    }};
}

macro_rules! pairwise {
    ($($name:ident)*) => {$(
        #[inline(always)]
        pub fn $name(self, other: Self) -> Self {
            bundle!(|i| self.0[i].$name(other.0[i]))
        }
    )*};
}

impl<V: Lanes, const REPRODUCIBLE: bool> Bundle<V, REPRODUCIBLE> {
    pub const COUNT: usize = BUNDLED * V::COUNT;

    pairwise!(add sub mul min max);

    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        Self([V::splat(value); BUNDLED])
    }

    #[inline(always)]
    pub fn load(values: &[f32]) -> Self {
        let values = &values[..Self::COUNT];
        bundle!(|i| V::load(&values[i * V::COUNT..]))
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32]) {
        let values = &mut values[..Self::COUNT];
        for i in 0..BUNDLED {
            self.0[i].store(&mut values[i * V::COUNT..]);
        }
    }

    /// Goes lane by lane through an array, which the compiler turns into vector instructions.
    #[inline(always)]
    pub fn each(self, change: impl Fn(f32) -> f32) -> Self {
        bundle!(|i| {
            let mut lanes = [0.0; LANES_MAX];
            self.0[i].store(&mut lanes);
            for lane in &mut lanes[..V::COUNT] {
                *lane = change(*lane);
            }
            V::load(&lanes)
        })
    }

    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        bundle!(|i| mul_add::<V, REPRODUCIBLE>(self.0[i], factor.0[i], term.0[i]))
    }

    /// `2/√self`, to within 8e-7. `gpu/kernel.c` has the same operations.
    #[inline(always)]
    pub fn double_rsqrt(self) -> Self {
        if REPRODUCIBLE {
            let seed = bundle!(|i| self.0[i].rsqrt_seed(SEED_MAGIC));
            let step = self.mul(seed).mul_add(seed, Self::splat(SEED_STEP[1]));
            let y = seed.mul(Self::splat(SEED_STEP[0])).mul(step);
            y.mul(self.mul(y).each(|x| -x).mul_add(y, Self::splat(3.0)))
        } else {
            let y = bundle!(|i| self.0[i].rsqrt_estimate());
            let product = self.mul(y);
            y.mul(bundle!(|i| product.0[i].neg_mul_add(y.0[i], V::splat(3.0))))
        }
    }
}

/// `a * b + c`, with the same bits on every device if `REPRODUCIBLE`.
#[inline(always)]
pub fn mul_add<V: Lanes, const REPRODUCIBLE: bool>(a: V, b: V, c: V) -> V {
    if REPRODUCIBLE { a.fused_mul_add(b, c) } else { a.mul_add(b, c) }
}

/// Reads the values at a vector of indices that lie close together, with one load and one
/// permutation. A gather takes several times as long.
#[derive(Clone, Copy)]
pub struct Permuter<V>(PhantomData<V>);

impl<V: Lanes> Permuter<V> {
    /// `None` if there are no such instructions for `V`.
    #[inline(always)]
    pub fn new() -> Option<Self> {
        #[cfg(target_arch = "x86_64")]
        match V::COUNT {
            8 if is_x86_feature_detected!("avx2") => return Some(Self(PhantomData)),
            16 if is_x86_feature_detected!("avx512f") => return Some(Self(PhantomData)),
            _ => {}
        }
        None
    }

    /// Each index less `first`, if all of those are lanes of a vector.
    #[inline(always)]
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut, unused_variables))]
    pub fn lanes(self, indices: &[u32], first: u32) -> Option<[u32; LANES_MAX]> {
        let (indices, mut lanes) = (&indices[..V::COUNT], [0; LANES_MAX]);
        let are_near = match V::COUNT {
            // SAFETY: `new` found the instructions, and both arrays hold a whole vector.
            #[cfg(target_arch = "x86_64")]
            8 => unsafe {
                let indices = _mm256_loadu_si256(indices.as_ptr().cast());
                let steps = _mm256_sub_epi32(indices, _mm256_set1_epi32(first as i32));
                _mm256_storeu_si256(lanes.as_mut_ptr().cast(), steps);
                _mm256_testz_si256(steps, _mm256_set1_epi32(!7)) != 0
            },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            16 => unsafe {
                let indices = _mm512_loadu_si512(indices.as_ptr().cast());
                let steps = _mm512_sub_epi32(indices, _mm512_set1_epi32(first as i32));
                _mm512_storeu_si512(lanes.as_mut_ptr().cast(), steps);
                _mm512_test_epi32_mask(steps, _mm512_set1_epi32(!15)) == 0
            },
            _ => false,
        };
        are_near.then_some(lanes)
    }

    /// `window[lanes[i]]` for each lane.
    #[inline(always)]
    pub fn pick(self, window: &[f32], lanes: &[u32; LANES_MAX]) -> V {
        let (window, mut picked) = (&window[..V::COUNT], [0.0; LANES_MAX]);
        match V::COUNT {
            // SAFETY: `new` found the instructions, and all three arrays hold a whole vector.
            #[cfg(target_arch = "x86_64")]
            8 => unsafe {
                let lanes = _mm256_loadu_si256(lanes.as_ptr().cast());
                let values = _mm256_permutevar8x32_ps(_mm256_loadu_ps(window.as_ptr()), lanes);
                _mm256_storeu_ps(picked.as_mut_ptr(), values);
            },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            16 => unsafe {
                let lanes = _mm512_loadu_si512(lanes.as_ptr().cast());
                let values = _mm512_permutexvar_ps(lanes, _mm512_loadu_ps(window.as_ptr()));
                _mm512_storeu_ps(picked.as_mut_ptr(), values);
            },
            _ => (0..V::COUNT).for_each(|lane| picked[lane] = window[lanes[lane] as usize]),
        }
        V::load(&picked)
    }
}
