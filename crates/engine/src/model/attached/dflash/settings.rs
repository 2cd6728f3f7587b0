//! The metadata of the DFlash family.

use shohin_backend::Sight;
use shohin_formats::{Error as FileError, FromValue, ModelFile};

use super::schema::Schema;
use crate::model::keys::Keys;
use crate::model::{Config, DrafterKind};
use crate::{Error, Result, Token};

/// Keys that would change the drafts, each with the value at which it does not.
const UNIMPLEMENTED_SETTINGS: [(&str, f32); 6] = [
    ("embedding_scale", 1.0),
    ("logit_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("attention.scale", 0.0),
    ("attention.value_scale", 1.0),
];

#[derive(Clone)]
pub struct Settings {
    pub kind: DrafterKind,
    pub schema: &'static Schema,
    block_size: usize,
    pub mask: Token,
    /// The model's blocks whose inputs it reads. One past the last stands for that one's output.
    pub taps: Vec<usize>,
    /// The row of a block that gives the first guess: 1 if rows predict their own position, 0 if the next.
    pub first_guess_row: usize,
    pub confidence_reads_markov: bool,
    pub has_log_snr: bool,
    pub dflash2: Option<Dflash2Settings>,
    /// By block; empty if none slides.
    windows: Vec<Option<usize>>,
    causal: Option<bool>,
}

/// What DFlash 2 adds.
#[derive(Clone, Copy)]
pub struct Dflash2Settings {
    pub convolution_taps: usize,
    pub convolution_groups: usize,
    pub selector_rank: usize,
    pub candidates: usize,
}

impl Settings {
    pub fn read(file: &ModelFile, kind: DrafterKind, config: &Config, target: &Config) -> Result<Self> {
        let schema = Schema::of(&config.architecture);
        let (keys, own) = (
            Keys::new(&file.metadata, &config.architecture),
            schema.prefixes.map(|prefix| Keys::new(&file.metadata, prefix)),
        );
        refuse_unimplemented(&keys, own)?;

        let mask: usize = match get(own, "mask_token_id")? {
            Some(id) => id,
            None => file.metadata.require("tokenizer.ggml.mask_token_id")?,
        };
        if mask >= target.vocabulary {
            return Err(Error::DrafterMismatch(format!(
                "this {kind} masks with token {mask}, and the model has {}",
                target.vocabulary
            )));
        }
        let from_anchor = kind == DrafterKind::Dspark && get(own, "sample_from_anchor")?.unwrap_or(true);
        let (block_size, first_guess_row) =
            (get(own, "block_size")?.unwrap_or(16), usize::from(!from_anchor));
        if block_size <= first_guess_row {
            return Err(own[0].malformed("block_size", "leaves no room for a guess").into());
        }
        Ok(Self {
            kind,
            schema,
            block_size,
            mask: mask as Token,
            taps: read_taps(own, schema, kind, target)?,
            first_guess_row,
            confidence_reads_markov: get(own, "confidence_head_with_markov")?
                .unwrap_or(schema.confidence_reads_markov),
            has_log_snr: get(own, "log_snr_conditioning")?.unwrap_or(false),
            dflash2: (kind == DrafterKind::Dflash2)
                .then(|| Dflash2Settings::read(&keys, config.width))
                .transpose()?,
            windows: read_windows(&keys, config.blocks)?,
            causal: keys.get("attention.causal")?.filter(|_| schema.knows_causality),
        })
    }

    pub fn most_guesses(&self) -> usize {
        self.block_size - self.first_guess_row
    }

    /// Where the file is silent, the sliding blocks of plain DFlash are causal, as in its authors' code.
    pub fn sight(&self, block: usize) -> Sight {
        let window = self.windows.get(block).copied().flatten();
        Sight { window, ahead: !self.causal.unwrap_or(self.kind == DrafterKind::Dflash && window.is_some()) }
    }
}

impl Dflash2Settings {
    fn read(keys: &Keys<'_>, width: usize) -> Result<Self> {
        let size = |key| keys.positive::<usize>(key, None);
        let group = size("conv_group_size")?;
        if !width.is_multiple_of(group) {
            return Err(keys
                .malformed("conv_group_size", &format!("does not divide the width of {width}"))
                .into());
        }
        Ok(Self {
            convolution_taps: size("conv_kernel_size")?,
            convolution_groups: width / group,
            selector_rank: size("selector_rank")?,
            candidates: size("selector_top_k")?,
        })
    }
}

fn get<'a, T: FromValue<'a>>([first, second]: [Keys<'a>; 2], key: &str) -> Result<Option<T>> {
    Ok(first.get(key)?.or(second.get(key)?))
}

fn refuse_unimplemented(keys: &Keys<'_>, own: [Keys<'_>; 2]) -> Result<()> {
    keys.refuse_unless_neutral(&UNIMPLEMENTED_SETTINGS)?;
    if let Some(activation) = keys.get::<&str>("hidden_act")?.filter(|&activation| activation != "silu") {
        return Err(keys.unsupported("hidden_act", format!("{activation:.60?}")).into());
    }
    if get(own, "hidden_correction")? == Some(true) {
        return Err(own[0].unsupported("hidden_correction", true).into());
    }
    Ok(())
}

fn read_windows(keys: &Keys<'_>, blocks: usize) -> Result<Vec<Option<usize>>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    let Some(window) = keys.get::<usize>("attention.sliding_window")?.filter(|&window| window > 0) else {
        return Ok(Vec::new());
    };
    match keys.get::<Vec<bool>>(PATTERN)? {
        Some(pattern) if pattern.len() < blocks => {
            Err(keys.malformed(PATTERN, "does not cover every block").into())
        }
        Some(pattern) => Ok(pattern.into_iter().map(|slides| slides.then_some(window)).collect()),
        None => {
            log::warn!("the drafter has a sliding window and does not say for which blocks, so none uses it");
            Ok(Vec::new())
        }
    }
}

fn read_taps(own: [Keys<'_>; 2], schema: &Schema, kind: DrafterKind, target: &Config) -> Result<Vec<usize>> {
    let stored: Vec<usize> = get(own, schema.taps)?.unwrap_or_default();
    let taps: Vec<_> = stored.iter().map(|tap| tap + schema.tap_shift).collect();
    let missing =
        || FileError::Malformed(format!("the key {}.{} is missing or empty", own[0].prefix, schema.taps));
    let (&deepest, blocks) = (taps.iter().max().ok_or_else(missing)?, target.blocks);
    if deepest > blocks {
        return Err(Error::DrafterMismatch(format!(
            "this {kind} reads the output of {deepest} blocks, and the model has {blocks}"
        )));
    }
    // The authors' usual spread, as it is numbered before a converter adds 1.
    if schema.tap_shift == 0 && taps.len() > 2 && taps[0] == 1 && deepest + 3 == blocks {
        log::warn!(
            "the drafter's taps run from 1 to {deepest}, as if it was renamed from an older schema without adding 1 to \
             them; if few drafts are accepted, use the original file"
        );
    }
    Ok(taps)
}
