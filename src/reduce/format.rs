//! Conversions between the storage formats of values and the types that the loops compute with.

use std::marker::PhantomData;

use bytemuck::Pod;
use half::{bf16, f16};

use super::arithmetic::SplitSum;

/// Loads and stores `N` values at a time, at any alignment. For the 16-bit formats, `N` is 1 or a multiple of
/// 8. `F16C` states that the processor has the x86 feature of that name.
pub trait Format<V> {
    /// The bytes that one value takes in memory.
    const SIZE: usize;

    /// # Safety
    /// `N * SIZE` bytes must be readable, and `F16C` may be true only if the processor supports it.
    unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [V; N];

    /// A 16-bit float is rounded to nearest, ties to even.
    ///
    /// # Safety
    /// `N * SIZE` bytes must be writable, and `F16C` may be true only if the processor supports it.
    unsafe fn store<const N: usize, const F16C: bool>(values: [V; N], target: *mut u8);
}

/// Values that are stored in their compute type.
pub struct Plain;

impl<V: Pod> Format<V> for Plain {
    const SIZE: usize = size_of::<V>();

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [V; N] {
        // SAFETY: the caller guarantees a valid pointer, and every bit pattern is a valid `V`.
        unsafe { source.cast::<[V; N]>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(values: [V; N], target: *mut u8) {
        // SAFETY: the caller guarantees a valid pointer.
        unsafe { target.cast::<[V; N]>().write_unaligned(values) }
    }
}

/// Like `array::map`, but always inlined, so that it is vectorised with its caller's target features.
#[inline(always)]
fn map_array<T: Copy, U: Pod, const N: usize>(values: [T; N], convert: impl Fn(T) -> U) -> [U; N] {
    let mut converted = [U::zeroed(); N];
    for lane in 0..N {
        converted[lane] = convert(values[lane]);
    }
    converted
}

/// An integer `T` with a wider compute type.
pub struct Widened<T>(PhantomData<T>);

macro_rules! widened {
    ($($type:ty),* => $wide:ty, $widen:expr, $narrow:expr) => {$(
        impl Format<$wide> for Widened<$type> {
            const SIZE: usize = size_of::<$type>();

            #[inline(always)]
            unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [$wide; N] {
                // SAFETY: guaranteed by the caller.
                map_array::<$type, $wide, N>(unsafe { Plain::load::<N, F16C>(source) }, $widen)
            }

            #[inline(always)]
            unsafe fn store<const N: usize, const F16C: bool>(values: [$wide; N], target: *mut u8) {
                let narrow: fn($wide) -> i128 = $narrow;
                // SAFETY: guaranteed by the caller.
                unsafe { Plain::store::<N, F16C>(values.map(|value| narrow(value) as $type), target) }
            }
        }
    )*};
}
widened!(u8, i8, u16, i16 => i32, i32::from, i128::from);
widened!(u32, i32 => i64, i64::from, i128::from);
widened!(u64, i64 => i128, i128::from, i128::from);
widened!(
    u128, i128 => SplitSum,
    |value| [bytemuck::cast(value >> 64), (value as u64).into()],
    |[high, low]| (high << 64).wrapping_add(low)
);

/// Adds the bias that rounds the upper half of `bits` to the nearest bf16. May not preserve a NaN.
#[inline(always)]
fn add_bf16_bias(bits: u32) -> u32 {
    bits.wrapping_add(0x7fff + (bits >> 16 & 1))
}

impl Format<f32> for bf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [f32; N] {
        // SAFETY: guaranteed by the caller.
        let bits: [u16; N] = unsafe { Plain::load::<N, F16C>(source) };
        map_array(bits, |bits| f32::from_bits(u32::from(bits) << 16))
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(values: [f32; N], target: *mut u8) {
        // A NaN becomes all ones. With an `if`, the loop would not be vectorised.
        let get_nan_mask = |value: f32| u32::from(value.is_nan()).wrapping_neg();
        let narrow = |value: f32| ((add_bf16_bias(value.to_bits()) | get_nan_mask(value)) >> 16) as u16;
        // SAFETY: guaranteed by the caller.
        unsafe { Plain::store::<N, F16C>(map_array(values, narrow), target) }
    }
}

/// bf16 for loops that both read and write it.
///
/// A block holds the even elements and then the odd ones, which needs no shuffles. Every NaN comes from a
/// bf16 or is the processor's default NaN, so its lower half is zero and rounding preserves it.
pub struct PairedBf16;

const UPPER_HALF: u32 = 0xffff_0000;

impl Format<f32> for PairedBf16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [f32; N] {
        if N == 1 {
            // SAFETY: guaranteed by the caller.
            return unsafe { bf16::load::<N, F16C>(source) };
        }
        let mut values = [0.0; N];
        for lane in 0..N / 2 {
            // SAFETY: the pair lies within the caller's `2 * N` bytes.
            let pair = unsafe { source.cast::<u32>().add(lane).read_unaligned() };
            values[lane] = f32::from_bits(pair << 16);
            values[N / 2 + lane] = f32::from_bits(pair & UPPER_HALF);
        }
        values
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(values: [f32; N], target: *mut u8) {
        if N == 1 {
            // SAFETY: guaranteed by the caller.
            return unsafe { bf16::store::<N, F16C>(values, target) };
        }
        for lane in 0..N / 2 {
            let lower = add_bf16_bias(values[lane].to_bits()) >> 16;
            let upper = add_bf16_bias(values[N / 2 + lane].to_bits()) & UPPER_HALF;
            // SAFETY: the pair lies within the caller's `2 * N` bytes.
            unsafe { target.cast::<u32>().add(lane).write_unaligned(lower | upper) };
        }
    }
}

/// Converts `$input` with `$convert`, which takes eight values at a time.
macro_rules! convert_in_groups {
    ($input:ident, $convert:path) => {{
        let mut output = [Default::default(); N];
        let width = if N == 1 { 1 } else { 8 };
        for group in 0..N / width {
            let mut padded = [Default::default(); 8];
            padded[..width].copy_from_slice(&$input[group * width..][..width]);
            // SAFETY: the caller sets `F16C` only if the processor supports it.
            let converted = unsafe { $convert(padded, F16C) };
            output[group * width..][..width].copy_from_slice(&converted[..width]);
        }
        output
    }};
}

impl Format<f32> for f16 {
    const SIZE: usize = 2;

    #[inline(always)]
    unsafe fn load<const N: usize, const F16C: bool>(source: *const u8) -> [f32; N] {
        // SAFETY: guaranteed by the caller.
        let bits: [u16; N] = unsafe { Plain::load::<N, F16C>(source) };
        convert_in_groups!(bits, hardware::widen)
    }

    #[inline(always)]
    unsafe fn store<const N: usize, const F16C: bool>(values: [f32; N], target: *mut u8) {
        let bits: [u16; N] = convert_in_groups!(values, hardware::narrow);
        // SAFETY: guaranteed by the caller.
        unsafe { Plain::store::<N, F16C>(bits, target) }
    }
}

/// The `half` crate checks for F16C in every call, which would keep its conversions out of line.
#[cfg(target_arch = "x86_64")]
mod hardware {
    use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

    use bytemuck::cast;
    use half::f16;

    #[inline(always)]
    pub unsafe fn widen(bits: [u16; 8], f16c: bool) -> [f32; 8] {
        // SAFETY: the caller sets `f16c` only if the processor supports it.
        if f16c { cast(unsafe { _mm256_cvtph_ps(cast(bits)) }) } else { widen_in_software(bits) }
    }

    #[inline(always)]
    pub unsafe fn narrow(values: [f32; 8], f16c: bool) -> [u16; 8] {
        if !f16c {
            return narrow_in_software(values);
        }
        // SAFETY: the caller sets `f16c` only if the processor supports it.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }

    #[inline(never)]
    fn widen_in_software(bits: [u16; 8]) -> [f32; 8] {
        bits.map(|bits| f16::from_bits(bits).to_f32_const())
    }

    #[inline(never)]
    fn narrow_in_software(values: [f32; 8]) -> [u16; 8] {
        values.map(|value| f16::from_f32_const(value).to_bits())
    }
}

/// Inline assembly, which does not depend on stable f16 intrinsics for NEON.
#[cfg(target_arch = "aarch64")]
mod hardware {
    use std::arch::aarch64::{float32x4_t, uint16x8_t};
    use std::arch::asm;

    use bytemuck::cast;

    #[inline(always)]
    pub unsafe fn widen(bits: [u16; 8], _f16c: bool) -> [f32; 8] {
        let (low, high): (float32x4_t, float32x4_t);
        // SAFETY: every aarch64 processor has these instructions, and they touch only registers.
        unsafe {
            asm!(
                "fcvtl {low:v}.4s, {bits:v}.4h",
                "fcvtl2 {high:v}.4s, {bits:v}.8h",
                bits = in(vreg) cast::<_, uint16x8_t>(bits),
                low = out(vreg) low,
                high = lateout(vreg) high,
                options(pure, nomem, nostack),
            );
        }
        cast([low, high])
    }

    #[inline(always)]
    pub unsafe fn narrow(values: [f32; 8], _f16c: bool) -> [u16; 8] {
        let [low, high]: [float32x4_t; 2] = cast(values);
        let bits: uint16x8_t;
        // SAFETY: every aarch64 processor has these instructions, and they touch only registers.
        unsafe {
            asm!(
                "fcvtn {bits:v}.4h, {low:v}.4s",
                "fcvtn2 {bits:v}.8h, {high:v}.4s",
                low = in(vreg) low,
                high = in(vreg) high,
                bits = out(vreg) bits,
                options(pure, nomem, nostack),
            );
        }
        cast(bits)
    }
}
