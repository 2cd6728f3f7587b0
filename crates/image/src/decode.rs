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
    if format == ImageFormat::Jpeg && !is_whole_jpeg(bytes) {
        return Err("the image cannot be decoded: its file is cut short".to_owned());
    }
    let orientation = decoder.orientation().map_err(damaged)?;
    let mut image = DynamicImage::from(on_white(DynamicImage::from_decoder(decoder).map_err(damaged)?));
    image.apply_orientation(orientation);
    Ok(image.into_rgb8())
}

/// Whether the marker that ends a JPEG image follows its pixels. Without it, the decoder would make up the rest in grey.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xda;
    const END_OF_IMAGE: [u8; 2] = [0xff, 0xd9];
    // The segments before the pixels are skipped, since one of them may be a thumbnail with an end of its own.
    let mut rest = &bytes[2..];
    while let [0xff, marker, high, low, ..] = *rest
        && marker != START_OF_SCAN
    {
        let length = if marker == 0xff { 1 } else { 2 + usize::from(u16::from_be_bytes([high, low])) };
        rest = rest.get(length..).unwrap_or_default();
    }
    rest.windows(2).any(|pair| pair == END_OF_IMAGE)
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
