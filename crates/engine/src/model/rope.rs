//! The angles of rotary position embedding, with linear scaling and YaRN.
//!
//! They are worked out in f64 by `libm`, so they neither drift at long positions nor vary by platform.

use std::f64::consts::TAU;

use shohin_backend::RotaryPairs;
use shohin_formats::{Error, Result};

use super::keys::MetadataKeys;

/// YaRN keeps the frequencies that turn more than 32 times in the original context, scales those that
/// turn less than once, and blends the ones between.
const YARN_TURNS: [f64; 2] = [32.0, 1.0];

#[derive(Clone, Debug)]
pub struct Rope {
    pub pairs: RotaryPairs,
    /// How many elements of a head are rotated.
    pub dimensions: usize,
    base: f64,
    factor: f64,
    /// The original context, if the scaling is YaRN.
    yarn_context: Option<usize>,
    magnitude: f64,
    /// For M-RoPE, the number of pairs that turn with a picture's rows, and with its columns.
    picture_pairs: Option<[usize; 2]>,
}

impl Rope {
    pub fn read(
        keys: &MetadataKeys<'_>,
        pairs: RotaryPairs,
        head_size: usize,
        trained_context: usize,
    ) -> Result<Self> {
        let dimensions = keys.positive("rope.dimension_count", Some(head_size))?;
        if dimensions > head_size || !dimensions.is_multiple_of(2) {
            return Err(Error::Malformed(format!(
                "{dimensions} rotary dimensions do not suit heads of {head_size}"
            )));
        }
        let factor =
            keys.get::<f32>("rope.scaling.factor")?.filter(|&factor| factor > 0.0).map_or(1.0, f64::from);
        let (factor, yarn_context) = match keys.get("rope.scaling.type")?.unwrap_or("linear") {
            "none" => (1.0, None),
            "linear" => (factor, None),
            "yarn" => {
                (factor, Some(keys.positive("rope.scaling.original_context_length", Some(trained_context))?))
            }
            other => {
                return Err(Error::Unsupported(format!(
                    "the rope scaling {other:.60?} is not supported; use a model with none, linear or yarn"
                )));
            }
        };
        let yarn_magnitude = if yarn_context.is_some() { 1.0 + 0.1 * libm::log(factor) } else { 1.0 };
        let magnitude = yarn_magnitude * f64::from(keys.positive("rope.scaling.attn_factor", Some(1f32))?);
        let base = keys.positive("rope.freq_base", Some(10_000f32))?.into();
        let sections: Vec<usize> = keys.get("rope.dimension_sections")?.unwrap_or_default();
        let picture_pairs = sections.get(1..).and_then(<[usize]>::first_chunk).copied();
        Ok(Self { pairs, dimensions, base, factor, yarn_context, magnitude, picture_pairs })
    }

    /// Whether a picture's tokens have positions in two dimensions (M-RoPE), rather than following each other like text.
    pub fn is_multimodal(&self) -> bool {
        self.picture_pairs.is_some()
    }

    /// `divisors` has one frequency factor for each pair, which is how Llama 3 scales its context.
    pub fn angles(&self, divisors: Option<&[f32]>) -> Angles {
        let frequency = |pair: usize| {
            let divisor = divisors.map_or(1.0, |divisors| divisors[pair].into());
            let unscaled = libm::pow(self.base, -2.0 * pair as f64 / self.dimensions as f64) / divisor;
            let scaled_share = self.yarn_context.map_or(1.0, |context| {
                let [first, last] = self.yarn_ramp(context);
                ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0)
            });
            let [rows, columns] = self.picture_pairs.unwrap_or_default();
            // The three axes take turns, while they have pairs left.
            let axis = if pair / 3 < [0, rows, columns][pair % 3] { pair % 3 } else { 0 };
            (unscaled * (1.0 - scaled_share + scaled_share / self.factor), axis)
        };
        Angles { frequencies: (0..self.dimensions / 2).map(frequency).collect(), magnitude: self.magnitude }
    }

    /// The pairs at which blending starts and ends.
    fn yarn_ramp(&self, original_context: usize) -> [f64; 2] {
        let dimensions = self.dimensions as f64;
        let [first, last] = YARN_TURNS.map(|turns| {
            dimensions * libm::log(original_context as f64 / (TAU * turns)) / (2.0 * libm::log(self.base))
        });
        [first.floor().max(0.0), last.ceil().min(dimensions - 1.0)]
    }
}

/// The position that a row's queries and keys are rotated by. It is a type of its own so that a KV index, which says
/// where the row is stored, cannot be passed for it.
///
/// It has three axes: time, row and column. They are equal for text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RopePosition([usize; 3]);

/// Where a picture's tokens start in a sequence, and their rows and columns.
#[derive(Clone, Copy)]
pub struct PictureGrid {
    pub index: usize,
    pub grid: [usize; 2],
}

impl RopePosition {
    /// A token of text advances the position by one. A whole picture advances it only by its longer side.
    pub fn new(kv_index: usize, pictures: &[PictureGrid]) -> Self {
        let mut skipped = 0;
        for &PictureGrid { index, grid: [rows, columns] } in
            pictures.iter().take_while(|picture| picture.index <= kv_index)
        {
            let (start, within) = (index - skipped, kv_index - index);
            if within < rows * columns {
                return Self([start, start + within / columns, start + within % columns]);
            }
            skipped += rows * columns - rows.max(columns);
        }
        Self([kv_index - skipped; 3])
    }
}

pub struct Angles {
    /// For each pair, with the axis that turns it.
    frequencies: Vec<(f64, usize)>,
    magnitude: f64,
}

impl Angles {
    /// Appends every pair's cosine at `position`, then every pair's sine.
    pub fn append_cos_sin(&self, RopePosition(position): RopePosition, cos_sin: &mut Vec<f32>) {
        for function in [libm::cos, libm::sin] {
            cos_sin.extend(self.frequencies.iter().map(|&(frequency, axis)| {
                (function(position[axis] as f64 * frequency) * self.magnitude) as f32
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bonsai(base: f64) -> Rope {
        Rope {
            pairs: RotaryPairs::Halves,
            dimensions: 128,
            base,
            factor: 4.0,
            yarn_context: Some(16384),
            magnitude: 1.0,
            picture_pairs: None,
        }
    }

    #[test]
    fn yarn_ramps_are_those_of_the_three_dense_models() {
        assert_eq!(bonsai(1e6).yarn_ramp(8192), [17.0, 34.0]);
        assert_eq!(bonsai(5e6).yarn_ramp(8192), [15.0, 30.0]);
        assert_eq!(bonsai(1e6).yarn_ramp(16384), [20.0, 37.0]);
    }

    #[test]
    fn a_picture_advances_the_position_by_its_longer_side() {
        let pictures = [PictureGrid { index: 2, grid: [2, 3] }, PictureGrid { index: 9, grid: [2, 1] }];
        let positions = [1, 2, 4, 7, 8, 10, 11].map(|index| RopePosition::new(index, &pictures).0);
        assert_eq!(positions, [[1; 3], [2; 3], [2, 2, 4], [2, 3, 4], [5; 3], [6, 7, 6], [8; 3]]);
    }

    #[test]
    fn yarn_keeps_fast_pairs_and_slows_slow_ones() {
        let frequencies = bonsai(1e6).angles(None).frequencies;
        let slowdown = |pair: usize| 1e6f64.powf(-(pair as f64) / 64.0) / frequencies[pair].0;
        assert!((slowdown(20) - 1.0).abs() < 1e-12 && (slowdown(37) - 4.0).abs() < 1e-12);
        assert!((1.1..3.9).contains(&slowdown(28)));
    }
}
