//! The metadata of the DFlash family.

use shohin_backend::AttentionMask;
use shohin_formats::ModelFile;

use crate::model::keys::MetadataKeys;
use crate::model::{Config, DrafterKind};
use crate::{Error, Result, Token};

/// Keys that would change the drafts, each with its neutral value. Any other value is refused.
const UNIMPLEMENTED_SETTINGS: [(&str, f32); 6] = [
    ("embedding_scale", 1.0),
    ("logit_scale", 1.0),
    ("final_logit_softcapping", 0.0),
    ("attn_logit_softcapping", 0.0),
    ("attention.scale", 0.0),
    ("attention.value_scale", 1.0),
];

#[derive(Clone)]
pub struct DflashParams {
    pub kind: DrafterKind,
    block_size: usize,
    pub mask_token: Token,
    /// The model's blocks whose inputs the drafter reads. An index one past the last block means that block's output.
    pub taps: Vec<usize>,
    /// The row of a block that gives the first draft token: 1 if rows predict their own position, 0 if they predict
    /// the next.
    pub first_draft_row: usize,
    /// Whether DSpark's confidence head takes the Markov table's row as well as the stack's output.
    pub confidence_reads_markov: bool,
    /// Whether the input rows get a noise-level (log signal-to-noise ratio) embedding.
    pub has_log_snr: bool,
    pub dflash2: Option<Dflash2Params>,
    /// Each block's sliding window; empty if no block has one.
    windows: Vec<Option<usize>>,
    causal: Option<bool>,
}

/// The sizes of DFlash 2's convolutions and candidate selector.
#[derive(Clone, Copy)]
pub struct Dflash2Params {
    pub convolution_taps: usize,
    pub convolution_groups: usize,
    pub selector_rank: usize,
    pub candidates: usize,
}

impl DflashParams {
    pub fn read(file: &ModelFile, kind: DrafterKind, config: &Config, target: &Config) -> Result<Self> {
        let keys = MetadataKeys::new(&file.metadata, &config.architecture);
        refuse_unimplemented(&keys)?;

        let mask_token: usize = match keys.get("mask_token_id")? {
            Some(id) => id,
            None => file.metadata.require("tokenizer.ggml.mask_token_id")?,
        };
        if mask_token >= target.vocabulary {
            return Err(Error::DrafterMismatch(format!(
                "this {kind} masks with token {mask_token}, and the model has {}",
                target.vocabulary
            )));
        }
        let from_anchor = kind == DrafterKind::Dspark && keys.get("sample_from_anchor")?.unwrap_or(true);
        let block_size = keys.get("block_size")?.unwrap_or(16);
        let first_draft_row = usize::from(!from_anchor);
        if block_size <= first_draft_row {
            return Err(keys.malformed("block_size", "leaves no room for a guess").into());
        }
        Ok(Self {
            kind,
            block_size,
            mask_token: mask_token as Token,
            taps: read_taps(file, &keys, kind, target)?,
            first_draft_row,
            confidence_reads_markov: keys.get("confidence_head_with_markov")?.unwrap_or(true),
            has_log_snr: keys.get("log_snr_conditioning")?.unwrap_or(false),
            dflash2: (kind == DrafterKind::Dflash2)
                .then(|| Dflash2Params::read(&keys, config.width))
                .transpose()?,
            windows: read_windows(&keys, config.blocks)?,
            causal: keys.get("attention.causal")?,
        })
    }

    pub fn max_draft_len(&self) -> usize {
        self.block_size - self.first_draft_row
    }

    /// The attention mask of a block. If the file has no `attention.causal`, only the sliding-window blocks of plain
    /// DFlash are causal, as in its authors' code.
    pub fn attention_mask(&self, block: usize) -> AttentionMask {
        let window = self.windows.get(block).copied().flatten();
        AttentionMask {
            window,
            bidirectional: !self.causal.unwrap_or(self.kind == DrafterKind::Dflash && window.is_some()),
        }
    }
}

impl Dflash2Params {
    fn read(keys: &MetadataKeys<'_>, width: usize) -> Result<Self> {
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

fn refuse_unimplemented(keys: &MetadataKeys<'_>) -> Result<()> {
    keys.refuse_unless_neutral(&UNIMPLEMENTED_SETTINGS)?;
    if let Some(activation) = keys.get::<&str>("hidden_act")?.filter(|&activation| activation != "silu") {
        return Err(keys.unsupported("hidden_act", format!("{activation:.60?}")).into());
    }
    if keys.get("hidden_correction")? == Some(true) {
        return Err(keys.unsupported("hidden_correction", true).into());
    }
    Ok(())
}

fn read_windows(keys: &MetadataKeys<'_>, blocks: usize) -> Result<Vec<Option<usize>>> {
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

fn read_taps(
    file: &ModelFile,
    keys: &MetadataKeys<'_>,
    kind: DrafterKind,
    target: &Config,
) -> Result<Vec<usize>> {
    let taps: Vec<usize> = keys.get("target_layers")?.unwrap_or_default();
    let missing = || keys.malformed("target_layers", "is missing or empty");
    let &deepest = taps.iter().max().ok_or_else(missing)?;
    let blocks = target.blocks;
    if deepest > blocks {
        return Err(Error::DrafterMismatch(format!(
            "this {kind} reads the output of {deepest} blocks, and the model has {blocks}"
        )));
    }
    // These are the authors' usual taps in the old numbering. A file that was upgraded on opening is known to be right.
    if file.original.is_none() && taps.len() > 2 && taps[0] == 1 && deepest + 3 == blocks {
        log::warn!(
            "the drafter's taps run from 1 to {deepest}, as if it was renamed from an older schema without adding 1 to \
             them; if few drafts are accepted, use the original file"
        );
    }
    Ok(taps)
}
