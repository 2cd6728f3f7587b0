//! From a file's bytes to upright 8-bit RGB.

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits, RgbImage};

/// Above the 200 million pixels of the largest phone cameras.
const MAX_PIXELS: u64 = 256_000_000;
/// JPEG's own limit.
const MAX_SIDE: u32 = 65_535;
/// Enough for the most pixels, at four bytes each.
const MAX_DECODED_BYTES: u64 = 1 << 30;
const FORMATS: [ImageFormat; 4] = [ImageFormat::Png, ImageFormat::Jpeg, ImageFormat::WebP, ImageFormat::Gif];

/// The first frame of an image, turned as its EXIF data says, and with any transparency on white.
pub fn decode(bytes: &[u8]) -> Result<RgbImage, String> {
    let format = image::guess_format(bytes).ok().filter(|format| FORMATS.contains(format));
    let format =
        format.ok_or("the image is not a PNG, JPEG, WebP or GIF file; convert it to one of those")?;
    let damaged =
        |error: ImageError| format!("the image cannot be decoded: {}", error.to_string().trim_end());
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    let mut limits = Limits::default();
    limits.max_alloc = Some(MAX_DECODED_BYTES);
    reader.limits(limits);
    let mut decoder = reader.into_decoder().map_err(damaged)?;

    let (width, height) = decoder.dimensions();
    let pixels = u64::from(width) * u64::from(height);
    if !(1..=MAX_PIXELS).contains(&pixels)
        || width.max(height) > MAX_SIDE
        || decoder.total_bytes() > MAX_DECODED_BYTES
    {
        return Err(format!(
            "the image has {width} by {height} pixels; the limits are {} million pixels, {MAX_SIDE} on a side, and 1 GiB when decoded",
            MAX_PIXELS / 1_000_000
        ));
    }
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder).map_err(damaged)?));
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

fn on_white(image: DynamicImage) -> RgbImage {
    if !image.has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        [red, green, blue].map(|value| ((value * alpha + 255 * (255 - alpha) + 127) / 255) as u8).into()
    })
}
