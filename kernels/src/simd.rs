//! Vectors of `f32` for each instruction set, so that one kernel source serves them all.
//!
//! The portable SIMD crates lack the reciprocal square root estimate, on which the speed rests.
//!
//! A vector type is private to this module and reaches a kernel only through [`Isa::run`], which
//! has checked that the CPU has its instructions. That is why its methods are safe.

use hetrun::Error;

/// Names an instruction set to use in place of the best one.
const VARIABLE: &str = "HETRUN_SIMD";

/// The most lanes of any vector.
pub const LANES_MAX: usize = 16;

/// A vector of `f32`. Operations are correctly rounded unless they say otherwise.
pub trait Lanes: Copy {
    const COUNT: usize;
    /// How many such vectors the registers hold.
    const REGISTERS: usize;
    /// The largest relative error of [`Self::rsqrt_estimate`].
    const ESTIMATE_ERROR: f32;

    fn splat(value: f32) -> Self;
    /// The first lanes of `values`.
    fn load(values: &[f32]) -> Self;
    fn store(self, values: &mut [f32]);
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// Neither may be NaN.
    fn max(self, other: Self) -> Self;
    /// Neither may be NaN.
    fn min(self, other: Self) -> Self;
    /// A bit for each lane, set where it is less than that of `other`.
    fn below(self, other: Self) -> u32;
    /// The lanes of `then` where `self` is less than `other`, and elsewhere those of `or_else`.
    fn if_below(self, other: Self, then: Self, or_else: Self) -> Self;
    /// `self * factor + term`, rounded once.
    fn fused_mul_add(self, factor: Self, term: Self) -> Self;
    /// `self * factor + term`, rounded once or twice.
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.fused_mul_add(factor, term)
    }
    /// `term - self * factor`, rounded once or twice.
    fn neg_mul_add(self, factor: Self, term: Self) -> Self;
    /// Nearly `1/√self`, with bits that depend on the CPU.
    fn rsqrt_estimate(self) -> Self;
    /// The number whose bits are `magic - (bits >> 1)`.
    fn rsqrt_seed(self, magic: u32) -> Self;
}

/// Work that can be done with any kind of vector.
pub trait Vectorised {
    /// Mark this, and all that it calls, `#[inline(always)]`: only code that is inlined into
    /// [`Isa::run`] is compiled for the instruction set.
    fn run<V: Lanes>(self);
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy)]
pub struct Isa(&'static str);

impl Isa {
    /// All that this CPU has, the best first.
    pub fn available() -> Vec<Self> {
        let mut names = Vec::new();
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("bmi1")
        {
            names.extend(is_x86_feature_detected!("avx512f").then_some("avx512"));
            names.push("avx2");
        }
        #[cfg(target_arch = "aarch64")]
        names.push("neon");
        // The kernels' own tests then cover AVX-512's shapes on any CPU.
        #[cfg(test)]
        names.push("wide");
        names.into_iter().chain(["portable"]).map(Self).collect()
    }

    /// The best one, or the one that `HETRUN_SIMD` names.
    pub fn choose() -> Result<Self, Error> {
        let (all, wanted) = (Self::available(), std::env::var(VARIABLE).unwrap_or_default());
        all.iter().copied().find(|isa| wanted.is_empty() || isa.0 == wanted).ok_or_else(|| {
            let names: Vec<&str> = all.iter().map(|isa| isa.0).collect();
            Error::input(format!(
                "{VARIABLE} is '{wanted}', but this CPU has only {}",
                names.join(", ")
            ))
        })
    }

    /// Runs `work` with the vectors of this instruction set.
    pub fn run(self, work: impl Vectorised) {
        match self.0 {
            // SAFETY: `available` alone makes an `Isa`, and it found these instructions.
            #[cfg(target_arch = "x86_64")]
            "avx512" => unsafe { x86::run_avx512(work) },
            // SAFETY: as above.
            #[cfg(target_arch = "x86_64")]
            "avx2" => unsafe { x86::run_avx2(work) },
            #[cfg(target_arch = "aarch64")]
            "neon" => work.run::<arm::Neon>(),
            #[cfg(test)]
            "wide" => work.run::<Portable<16>>(),
            _ => work.run::<Portable<4>>(),
        }
    }
}

/// Turns the rows of a square into its columns.
#[inline(always)]
pub fn transposed(rows: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    #[cfg(target_arch = "x86_64")]
    {
        let [mut a, mut b, mut c, mut d] = bytemuck::cast(rows);
        // SAFETY: every x86-64 CPU has SSE.
        unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
        bytemuck::cast([a, b, c, d])
    }
    #[cfg(not(target_arch = "x86_64"))]
    std::array::from_fn(|column| rows.map(|row| row[column]))
}

/// Asks for the cache line of `byte`, without waiting for it.
#[inline(always)]
pub fn prefetch(byte: &u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and the address is valid.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(std::ptr::from_ref(byte).cast());
    }
    let _ = byte;
}

/// Implements [`Lanes`] for `Name(register; lanes; registers)` from each operation's intrinsics.
macro_rules! lanes {
    (
        $name:ident($register:ty; $count:literal; $registers:literal), error: $error:literal, load: $load:ident, store: $store:ident,
        splat: $splat:ident, seed: |$seed_of:ident, $magic:ident| $seed:expr,
        below: |$left:ident, $right:ident| $below:expr,
        $($method:ident: |$first:ident $(, $other:ident)*| $body:expr,)*
    ) => {
        #[derive(Clone, Copy)]
        pub(super) struct $name($register);

        impl super::Lanes for $name {
            const COUNT: usize = $count;
            const REGISTERS: usize = $registers;
            const ESTIMATE_ERROR: f32 = $error;

            #[inline(always)]
            fn splat(value: f32) -> Self {
                // SAFETY: the CPU has the instruction; see the module's comment.
                Self(unsafe { $splat(value) })
            }

            #[inline(always)]
            fn load(values: &[f32]) -> Self {
                // SAFETY: as for `splat`, and the slice has just been checked to be long enough.
                Self(unsafe { $load(values[..$count].as_ptr()) })
            }

            #[inline(always)]
            fn store(self, values: &mut [f32]) {
                // SAFETY: as for `load`.
                unsafe { $store(values[..$count].as_mut_ptr(), self.0) }
            }

            #[inline(always)]
            fn rsqrt_seed(self, $magic: u32) -> Self {
                let $seed_of = self.0;
                // SAFETY: as for `splat`.
                Self(unsafe { $seed })
            }

            #[inline(always)]
            fn below(self, other: Self) -> u32 {
                let ($left, $right) = (self.0, other.0);
                // SAFETY: as for `splat`.
                unsafe { $below }
            }

            $(
                #[inline(always)]
                fn $method(self $(, $other: Self)*) -> Self {
                    let ($first, $($other,)*) = (self.0, $($other.0,)*);
                    // SAFETY: as for `splat`.
                    Self(unsafe { $body })
                }
            )*
        }
    };
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    #[target_feature(enable = "avx512f,avx2,fma,bmi1")]
    pub(super) fn run_avx512(work: impl super::Vectorised) {
        work.run::<Avx512>();
    }

    #[target_feature(enable = "avx2,fma,bmi1")]
    pub(super) fn run_avx2(work: impl super::Vectorised) {
        work.run::<Avx2>();
    }

    lanes! {
        Avx512(__m512; 16; 32), error: 6.2e-5, load: _mm512_loadu_ps, store: _mm512_storeu_ps,
        splat: _mm512_set1_ps,
        seed: |a, magic| _mm512_castsi512_ps(_mm512_sub_epi32(
            _mm512_set1_epi32(magic as i32),
            _mm512_srli_epi32::<1>(_mm512_castps_si512(a)),
        )),
        below: |a, b| _mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b).into(),
        if_below: |a, b, c, d| _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), d, c),
        add: |a, b| _mm512_add_ps(a, b),
        sub: |a, b| _mm512_sub_ps(a, b),
        min: |a, b| _mm512_min_ps(a, b),
        mul: |a, b| _mm512_mul_ps(a, b),
        max: |a, b| _mm512_max_ps(a, b),
        fused_mul_add: |a, b, c| _mm512_fmadd_ps(a, b, c),
        neg_mul_add: |a, b, c| _mm512_fnmadd_ps(a, b, c),
        rsqrt_estimate: |a| _mm512_rsqrt14_ps(a),
    }

    lanes! {
        Avx2(__m256; 8; 16), error: 3.7e-4, load: _mm256_loadu_ps, store: _mm256_storeu_ps,
        splat: _mm256_set1_ps,
        seed: |a, magic| _mm256_castsi256_ps(_mm256_sub_epi32(
            _mm256_set1_epi32(magic as i32),
            _mm256_srli_epi32::<1>(_mm256_castps_si256(a)),
        )),
        below: |a, b| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_LT_OQ>(a, b)) as u32,
        if_below: |a, b, c, d| _mm256_blendv_ps(d, c, _mm256_cmp_ps::<_CMP_LT_OQ>(a, b)),
        add: |a, b| _mm256_add_ps(a, b),
        sub: |a, b| _mm256_sub_ps(a, b),
        min: |a, b| _mm256_min_ps(a, b),
        mul: |a, b| _mm256_mul_ps(a, b),
        max: |a, b| _mm256_max_ps(a, b),
        fused_mul_add: |a, b, c| _mm256_fmadd_ps(a, b, c),
        neg_mul_add: |a, b, c| _mm256_fnmadd_ps(a, b, c),
        rsqrt_estimate: |a| _mm256_rsqrt_ps(a),
    }
}

#[cfg(target_arch = "aarch64")]
mod arm {
    use std::arch::aarch64::*;

    lanes! {
        Neon(float32x4_t; 4; 32), error: 2.5e-5, load: vld1q_f32, store: vst1q_f32, splat: vdupq_n_f32,
        seed: |a, magic| vreinterpretq_f32_u32(vsubq_u32(
            vdupq_n_u32(magic),
            vshrq_n_u32::<1>(vreinterpretq_u32_f32(a)),
        )),
        below: |a, b| vaddvq_u32(vandq_u32(vcltq_f32(a, b), vld1q_u32([1, 2, 4, 8].as_ptr()))),
        if_below: |a, b, c, d| vbslq_f32(vcltq_f32(a, b), c, d),
        add: |a, b| vaddq_f32(a, b),
        sub: |a, b| vsubq_f32(a, b),
        min: |a, b| vminq_f32(a, b),
        mul: |a, b| vmulq_f32(a, b),
        max: |a, b| vmaxq_f32(a, b),
        fused_mul_add: |a, b, c| vfmaq_f32(c, a, b),
        neg_mul_add: |a, b, c| vfmsq_f32(c, a, b),
        // The instruction gives only eight bits, so one Newton step belongs to the estimate.
        rsqrt_estimate: |a| {
            let rough = vrsqrteq_f32(a);
            vmulq_f32(rough, vrsqrtsq_f32(vmulq_f32(a, rough), rough))
        },
    }
}

/// Plain arrays, which the compiler vectorises as far as the target allows.
#[derive(Clone, Copy)]
struct Portable<const N: usize>([f32; N]);

impl<const N: usize> Portable<N> {
    #[inline(always)]
    fn each(lane: impl Fn(usize) -> f32) -> Self {
        Self(std::array::from_fn(lane))
    }
}

impl<const N: usize> Lanes for Portable<N> {
    const COUNT: usize = N;
    const REGISTERS: usize = if N == LANES_MAX { 32 } else { 16 };
    const ESTIMATE_ERROR: f32 = 2e-7;

    fn splat(value: f32) -> Self {
        Self([value; N])
    }

    fn load(values: &[f32]) -> Self {
        Self::each(|lane| values[lane])
    }

    fn store(self, values: &mut [f32]) {
        values[..N].copy_from_slice(&self.0);
    }

    fn add(self, other: Self) -> Self {
        Self::each(|lane| self.0[lane] + other.0[lane])
    }

    fn sub(self, other: Self) -> Self {
        Self::each(|lane| self.0[lane] - other.0[lane])
    }

    fn min(self, other: Self) -> Self {
        Self::each(|lane| self.0[lane].min(other.0[lane]))
    }

    fn below(self, other: Self) -> u32 {
        (0..N).map(|lane| u32::from(self.0[lane] < other.0[lane]) << lane).sum()
    }

    fn if_below(self, other: Self, then: Self, or_else: Self) -> Self {
        Self::each(|lane| if self.0[lane] < other.0[lane] { then.0[lane] } else { or_else.0[lane] })
    }

    fn mul(self, other: Self) -> Self {
        Self::each(|lane| self.0[lane] * other.0[lane])
    }

    fn max(self, other: Self) -> Self {
        Self::each(|lane| self.0[lane].max(other.0[lane]))
    }

    fn fused_mul_add(self, factor: Self, term: Self) -> Self {
        Self::each(|lane| self.0[lane].mul_add(factor.0[lane], term.0[lane]))
    }

    /// Without the instruction, fusing is a slow library call.
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.mul(factor).add(term)
    }

    fn neg_mul_add(self, factor: Self, term: Self) -> Self {
        Self::each(|lane| term.0[lane] - self.0[lane] * factor.0[lane])
    }

    fn rsqrt_estimate(self) -> Self {
        Self::each(|lane| self.0[lane].sqrt().recip())
    }

    fn rsqrt_seed(self, magic: u32) -> Self {
        Self::each(|lane| f32::from_bits(magic.wrapping_sub(self.0[lane].to_bits() >> 1)))
    }
}
