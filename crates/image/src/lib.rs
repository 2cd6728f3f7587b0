//! Turns an image file into the tokens and the pictures that stand for it in a prompt.

mod decode;
mod resize;
mod sizes;

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use image::{RgbImage, imageops};
use shohin_chat::{ImageProcessor, Placeholder};
use shohin_engine::{Error, Input, Picture, PlacedPicture, Projector, ProjectorKind, Result, Token};
use shohin_text::{Specials, Tokenizer};

use self::resize::{Filter, resize};

/// The fewest tokens for an image by default, as in llama.cpp.
const DEFAULT_MIN_TOKENS: usize = 8;
/// The most by default, as in PrismML's launchers. Encoding takes nine times as long for four times as many.
const DEFAULT_MAX_TOKENS: usize = 1024;
/// The most that Qwen's models were made for.
const MAX_TOKENS: usize = 16_384;
/// Idefics3 has control tokens for a grid of tiles up to this size.
const MAX_TILES_ACROSS: usize = 6;
const AROUND_TILE: &str = "<fake_token_around_image>";

/// A large photo takes hundreds of megabytes until it has been resized, so the process decodes one at a time.
static DECODING: Mutex<()> = Mutex::new(());

/// The user's bounds on the tokens of one image.
#[derive(Clone, Copy, Default)]
pub struct TokenLimits {
    /// A smaller image is enlarged. Idefics3 ignores it, since it enlarges every image.
    pub min: Option<usize>,
    /// A larger image is shrunk.
    pub max: Option<usize>,
}

/// Prepares images for one projector.
pub struct Preprocessor {
    projector: Projector,
    tokenizer: Arc<Tokenizer>,
    placeholder: Placeholder,
    tokens: RangeInclusive<usize>,
    /// That of the projector's file. It takes reading the weights, so it waits for the first image.
    fingerprint: OnceLock<u128>,
}

impl TokenLimits {
    /// The bounds that apply to `projector`.
    pub fn resolve(self, projector: &Projector) -> Result<RangeInclusive<usize>> {
        let default_max =
            if projector.config.kind == ProjectorKind::Qwen { DEFAULT_MAX_TOKENS } else { MAX_TOKENS };
        let max = self.max.unwrap_or(default_max.max(self.min.unwrap_or(0)));
        let min = self.min.unwrap_or(DEFAULT_MIN_TOKENS.min(max));
        if min == 0 || min > max || max > MAX_TOKENS {
            let fault = format!(
                "an image cannot have from {min} to {max} tokens; the bounds must be in order, from 1 to {MAX_TOKENS}"
            );
            return Err(Error::InvalidRequest(fault));
        }
        Ok(min..=max)
    }
}

impl Preprocessor {
    /// `tokenizer` is the language model's, which must have the control tokens that mark an image.
    pub fn new(projector: Projector, tokenizer: Arc<Tokenizer>, limits: TokenLimits) -> Result<Self> {
        let (text, spelling) = match projector.config.kind {
            ProjectorKind::Qwen => ("<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"),
            ProjectorKind::Idefics3 => ("<image>", "<image>"),
        };
        let [token] = tokenizer.encode(spelling, Specials::Parse)[..] else {
            let fault = format!("the model has no token {spelling}, so the projector was not made for it");
            return Err(Error::InvalidRequest(fault));
        };
        let tokens = limits.resolve(&projector)?;
        Ok(Self {
            projector,
            tokenizer,
            placeholder: Placeholder { text, token },
            tokens,
            fingerprint: OnceLock::new(),
        })
    }

    fn fingerprint(&self) -> std::result::Result<u128, String> {
        if let Some(&known) = self.fingerprint.get() {
            return Ok(known);
        }
        let read = self
            .projector
            .file
            .fingerprint()
            .map_err(|error| format!("the projector cannot be read: {error}"))?;
        Ok(*self.fingerprint.get_or_init(|| read))
    }

    fn append_picture(&self, image: RgbImage, fingerprint: u128, input: &mut Input) {
        let grid = [image.height(), image.width()]
            .map(|length| length as usize / self.projector.config.token_side());
        let picture = Arc::new(Picture::new(image.into_raw(), grid, fingerprint));
        let tokens = vec![self.placeholder.token; picture.tokens()];
        input.append(&Input { tokens, pictures: vec![PlacedPicture { index: 0, picture }] });
    }

    fn marks(&self, text: &str) -> Vec<Token> {
        self.tokenizer.encode(text, Specials::Parse)
    }

    /// Idefics3 sees an image as tiles, each after a mark for its place, and then once more as a whole.
    fn append_tiles(&self, image: RgbImage, fingerprint: u128, input: &mut Input) {
        let tile = self.projector.config.image_side as u32;
        let scaled = self.size_to_tile(image.dimensions().into());
        let size @ [width, height] = sizes::whole_tiles(scaled, tile);
        let image = resize(resize(image, scaled, Filter::Lanczos), size, Filter::Lanczos);
        let mut breaks = "";
        for row in (0..height / tile).filter(|_| size != [tile; 2]) {
            for column in 0..width / tile {
                let start = if column == 0 && row > 0 { "\n" } else { "" };
                input.tokens.extend(self.marks(&format!(
                    "{start}{AROUND_TILE}<row_{}_col_{}>",
                    row + 1,
                    column + 1
                )));
                self.append_picture(
                    imageops::crop_imm(&image, column * tile, row * tile, tile, tile).to_image(),
                    fingerprint,
                    input,
                );
            }
            breaks = "\n\n";
        }
        input.tokens.extend(self.marks(&format!("{breaks}{AROUND_TILE}<global-img>")));
        self.append_picture(resize(image, [tile; 2], Filter::Lanczos), fingerprint, input);
        input.tokens.extend(self.marks(AROUND_TILE));
    }

    /// The largest size whose tiles, with the whole, stay within the limit on tokens. One tile is the least.
    fn size_to_tile(&self, size: [u32; 2]) -> [u32; 2] {
        let config = &self.projector.config;
        let tile = config.image_side as u32;
        let tile_tokens = (config.image_side / config.token_side()).pow(2);
        let fits = |scaled: &[u32; 2]| {
            (scaled[0].div_ceil(tile) * scaled[1].div_ceil(tile) + 1) as usize * tile_tokens
                <= *self.tokens.end()
        };
        let most_across = (config.longest_side / config.image_side).min(MAX_TILES_ACROSS) as u32;
        let mut larger = (2..=most_across).rev().map(|across| sizes::with_longer_side(size, across * tile));
        larger.find(fits).unwrap_or_else(|| sizes::with_longer_side(size, tile))
    }
}

impl ImageProcessor for Preprocessor {
    fn placeholder(&self) -> &Placeholder {
        &self.placeholder
    }

    fn prepare(&self, bytes: &[u8]) -> std::result::Result<Input, String> {
        let _turn = DECODING.lock().unwrap_or_else(PoisonError::into_inner);
        let image = decode::decode(bytes)?;
        let fingerprint = self.fingerprint()?;
        let mut input = Input::from(Vec::new());
        match self.projector.config.kind {
            ProjectorKind::Idefics3 => self.append_tiles(image, fingerprint, &mut input),
            ProjectorKind::Qwen => {
                let size = sizes::whole_tokens(
                    image.dimensions().into(),
                    self.projector.config.token_side() as u32,
                    &self.tokens,
                );
                self.append_picture(resize(image, size, Filter::Bicubic), fingerprint, &mut input);
            }
        }
        Ok(input)
    }
}
