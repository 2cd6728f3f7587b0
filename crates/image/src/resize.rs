//! Resizing that gives the same bytes as Pillow's, which is what the models saw in training. It is done in integers, so
//! every machine gets those bytes too.

use std::f64::consts::PI;

use image::RgbImage;

/// The fractional bits of a weight.
const PRECISION: u32 = 22;

#[derive(Clone, Copy)]
pub enum Filter {
    Bicubic,
    Lanczos,
}

impl Filter {
    /// How far it reaches to each side, in pixels.
    fn support(self) -> f64 {
        match self {
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { libm::sin(PI * x) / (PI * x) };
        match self {
            _ if x >= self.support() => 0.0,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The input pixels that make one output pixel, along one axis.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

fn windows(filter: Filter, from: u32, to: u32) -> Vec<Window> {
    let scale = f64::from(from) / f64::from(to);
    // When shrinking, the filter is widened so that every input pixel counts.
    let stretch = scale.max(1.0);
    let window = |index: u32| {
        let centre = (f64::from(index) + 0.5) * scale;
        let [first, end] = [-1.0, 1.0]
            .map(|side| ((centre + side * filter.support() * stretch + 0.5) as usize).min(from as usize));
        let weights =
            Vec::from_iter((first..end).map(|pixel| filter.weight((pixel as f64 - centre + 0.5) / stretch)));
        let total: f64 = weights.iter().sum();
        Window {
            first,
            weights: weights
                .iter()
                .map(|weight| (weight / total * f64::from(1 << PRECISION)).round() as i32)
                .collect(),
        }
    };
    (0..to).map(window).collect()
}

fn to_byte(sum: i32) -> u8 {
    ((sum + (1 << (PRECISION - 1))) >> PRECISION).clamp(0, 255) as u8
}

/// Stretches `image` to a size: first along its lines, and then along its columns.
pub fn resize(mut image: RgbImage, [width, height]: [u32; 2], filter: Filter) -> RgbImage {
    if width != image.width() {
        image = resize_lines(&image, &windows(filter, image.width(), width));
    }
    if height != image.height() {
        image = resize_columns(&image, &windows(filter, image.height(), height));
    }
    image
}

fn resize_lines(image: &RgbImage, windows: &[Window]) -> RgbImage {
    let mut out = RgbImage::new(windows.len() as u32, image.height());
    for (line, out) in
        image.chunks_exact(3 * image.width() as usize).zip(out.chunks_exact_mut(3 * windows.len()))
    {
        let pixels = line.as_chunks::<3>().0;
        for (window, out) in windows.iter().zip(out.as_chunks_mut().0) {
            let mut sums = [0; 3];
            for (pixel, weight) in pixels[window.first..].iter().zip(&window.weights) {
                sums.iter_mut().zip(pixel).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
            }
            *out = sums.map(to_byte);
        }
    }
    out
}

fn resize_columns(image: &RgbImage, windows: &[Window]) -> RgbImage {
    let line_len = 3 * image.width() as usize;
    let mut out = RgbImage::new(image.width(), windows.len() as u32);
    for (window, out) in windows.iter().zip(out.chunks_exact_mut(line_len)) {
        let mut sums = vec![0; line_len];
        for (line, weight) in image.chunks_exact(line_len).skip(window.first).zip(&window.weights) {
            sums.iter_mut().zip(line).for_each(|(sum, &value)| *sum += i32::from(value) * weight);
        }
        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = to_byte(sum));
    }
    out
}
