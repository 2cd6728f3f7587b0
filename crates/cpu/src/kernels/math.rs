//! Maths functions with fixed rounding, since each platform's library rounds differently.

use crate::simd::Simd;

/// Below this, `exp` is 0. Above it, results are normal numbers.
const EXP_CUTOFF: f32 = -87.0;
const EXP_CEILING: f32 = 88.0;

/// `e^x` to within two units in the last place, as `2^n * e^r` with `|r| <= ln(2) / 2`.
#[inline(always)]
pub fn exp<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    // ln(2) in two parts, the first short enough that `n` times it is exact.
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let clamped = s.min(s.splat(EXP_CEILING), s.max(s.splat(EXP_CUTOFF), x));
    let n = s.round(s.mul(clamped, s.splat(std::f32::consts::LOG2_E)));
    let r = s.fma(n, s.splat(-LN_2_LOW), s.fma(n, s.splat(-LN_2_HIGH), clamped));
    let mut series = s.splat(1.0 / 5040.0);
    for coefficient in TAYLOR {
        series = s.fma(series, r, s.splat(coefficient));
    }
    s.zero_if_less(x, s.splat(EXP_CUTOFF), s.mul(series, s.pow2(n)))
}

#[inline(always)]
pub fn silu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    times_sigmoid(s, x, x)
}

/// `x * Φ(x)`, where `Φ` is the normal distribution function. Its tail is formula 7.1.26 of Abramowitz and Stegun, whose
/// error is below 1.5e-7.
#[inline(always)]
pub fn gelu<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const STRETCH: f32 = 0.327_591_1 * std::f32::consts::FRAC_1_SQRT_2;
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];

    let magnitude = s.abs(x);
    let t = s.div(s.splat(1.0), s.fma(magnitude, s.splat(STRETCH), s.splat(1.0)));
    let mut series = s.splat(0.0);
    for coefficient in SERIES {
        series = s.fma(series, t, s.splat(0.5 * coefficient));
    }
    let tail = s.mul(s.mul(series, t), exp(s, s.mul(s.mul(x, x), s.splat(-0.5))));
    s.sub(s.max(s.splat(0.0), x), s.mul(magnitude, tail))
}

/// `x * (1 + tanh(u)) / 2` with `u = sqrt(2 / π) * (x + 0.044715 x³)`, which equals `x * sigmoid(2u)`.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const LINEAR: f32 = std::f32::consts::SQRT_2 * std::f32::consts::FRAC_2_SQRT_PI;
    times_sigmoid(s, x, s.mul(x, s.fma(s.mul(x, x), s.splat(0.044_715 * LINEAR), s.splat(LINEAR))))
}

/// `value * sigmoid(gate)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(s: S, value: S::Floats, gate: S::Floats) -> S::Floats {
    s.div(value, s.add(s.splat(1.0), exp(s, s.sub(s.splat(0.0), gate))))
}

/// The sum of `a * b`, over whole vectors.
#[inline(always)]
pub fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut total = s.splat(0.0);
    for (a, b) in a.as_chunks().0.iter().zip(b.as_chunks().0) {
        total = s.fma(s.load(a), s.load(b), total);
    }
    s.sum_lanes(total)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::Portable;

    #[test]
    fn exp_is_accurate_down_to_its_cutoff_and_zero_below() {
        let exp_of = |x: f32| exp(Portable, [x; 16])[0];
        for x in (-87_000..88_000).map(|i| i as f32 / 1000.0) {
            let error = f64::from(exp_of(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "exp({x}) is off by {error}");
        }
        assert_eq!([0.0, -87.001, f32::NEG_INFINITY].map(exp_of), [1.0, 0.0, 0.0]);
        assert!(exp_of(1e30).is_finite() && exp_of(f32::NAN).is_nan());
    }
}
