//! The size at which each family of projector takes an image. The rounding is that of transformers. Sizes are a width and
//! then a height.

use std::ops::RangeInclusive;

/// Qwen's: the nearest size in whole tokens of `side` pixels, scaled if the number of those is outside `tokens`.
pub fn whole_tokens(size: [u32; 2], side: u32, tokens: &RangeInclusive<usize>) -> [u32; 2] {
    let (size, side) = (size.map(f64::from), f64::from(side));
    let [least, most] = [*tokens.start(), *tokens.end()].map(|count| count as f64);
    let area = |[columns, rows]: [f64; 2]| columns * rows;
    let nearest = size.map(|length| (length / side).round_ties_even());
    let grid = if area(nearest) > most {
        let shrink = (area(size) / (most * side * side)).sqrt();
        size.map(|length| (length / shrink / side).floor())
    } else if area(nearest) < least {
        let growth = (least * side * side / area(size)).sqrt();
        size.map(|length| (length * growth / side).ceil())
    } else {
        nearest
    };
    // Rounding up a short side, as of a very thin image, must not take it past the limit.
    let short = grid[0].min(grid[1]).clamp(1.0, most.sqrt().floor());
    let long = grid[0].max(grid[1]).clamp(1.0, (most / short).floor());
    (if grid[0] >= grid[1] { [long, short] } else { [short, long] }).map(|count| (count * side) as u32)
}

/// Idefics3's first size: the longer side becomes `longest`, and the other an even length in proportion.
pub fn with_longer_side([width, height]: [u32; 2], longest: u32) -> [u32; 2] {
    let ratio = f64::from(width) / f64::from(height);
    let even = |length: f64| (length as u32).next_multiple_of(2).max(1);
    if width >= height {
        [longest, even(f64::from(longest) / ratio)]
    } else {
        [even(f64::from(longest) * ratio), longest]
    }
}

/// Idefics3's second size: each side is rounded up to whole tiles.
pub fn whole_tiles(size: [u32; 2], tile: u32) -> [u32; 2] {
    size.map(|length| length.next_multiple_of(tile))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn qwen_sizes_are_those_of_transformers() {
        assert_eq!(whole_tokens([400, 300], 32, &(8..=4096)), [384, 288]);
        assert_eq!(whole_tokens([1920, 1080], 32, &(8..=4096)), [1920, 1088]);
        assert_eq!(whole_tokens([1920, 1080], 32, &(8..=1024)), [1344, 768]);
        assert_eq!(whole_tokens([1, 1], 32, &(8..=1024)), [96, 96]);
    }

    #[test]
    fn no_shape_passes_the_limit() {
        for size in [[65_535, 1], [1, 65_535], [65_535, 40], [1, 1], [33, 31]] {
            for limits in [8..=1024, 8..=8, 1..=1] {
                let [width, height] = whole_tokens(size, 32, &limits);
                assert!(
                    (1..=*limits.end()).contains(&((width * height / 1024) as usize)),
                    "{size:?} {limits:?}"
                );
            }
        }
    }
}
