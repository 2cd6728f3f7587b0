//! The three schemas of the DFlash family, and rewriting the older two as the current one.

use shohin_formats::{ModelFile, Result, Value};

/// What one generation of files calls things.
pub struct Schema {
    /// The prefixes of the family's own keys.
    pub prefixes: [&'static str; 2],
    pub taps: &'static str,
    /// 1 if a tap names the block whose output it is, and 0 if the one whose input.
    pub tap_shift: usize,
    pub fuse: &'static str,
    pub fused_norm: &'static str,
    pub markov: [&'static str; 2],
    pub confidence: &'static str,
    pub log_snr: [&'static str; 2],
    /// Whether its `token_embd` and `output` are only copies of the model's.
    pub copies_ends: bool,
    /// Unless the file says otherwise.
    pub confidence_reads_markov: bool,
    /// The converter of one schema wrote `attention.causal` as false whatever the truth.
    pub knows_causality: bool,
}

const UPSTREAM: Schema = Schema {
    prefixes: ["dflash", "dflash"],
    taps: "target_layers",
    tap_shift: 0,
    fuse: "fc",
    fused_norm: "enc.output_norm",
    markov: ["markov_w1", "markov_w2"],
    confidence: "conf_proj",
    log_snr: ["log_snr_fc1", "log_snr_fc2"],
    copies_ends: false,
    confidence_reads_markov: true,
    knows_causality: true,
};
const OLD_DFLASH: Schema = Schema {
    prefixes: ["dflash-draft.dflash", "dflash-draft"],
    taps: "target_layer_ids",
    tap_shift: 1,
    fuse: "dflash_fc",
    fused_norm: "dflash_hidden_norm",
    knows_causality: false,
    ..UPSTREAM
};
const OLD_DSPARK: Schema = Schema {
    prefixes: ["dspark.dspark", "dspark"],
    taps: "target_layers",
    tap_shift: 1,
    fuse: "dspark.fc",
    fused_norm: "dspark.hidden_norm",
    markov: ["dspark.markov_head_a", "dspark.markov_head_b"],
    confidence: "dspark.confidence_head",
    log_snr: ["dspark.log_snr_fc1", "dspark.log_snr_fc2"],
    copies_ends: true,
    confidence_reads_markov: false,
    knows_causality: true,
};

impl Schema {
    pub fn of(architecture: &str) -> &'static Self {
        match architecture {
            "dflash-draft" => &OLD_DFLASH,
            "dspark" => &OLD_DSPARK,
            _ => &UPSTREAM,
        }
    }

    fn tensors(&self) -> [&'static str; 7] {
        [
            self.fuse,
            self.fused_norm,
            self.markov[0],
            self.markov[1],
            self.confidence,
            self.log_snr[0],
            self.log_snr[1],
        ]
    }
}

/// Rewrites a `dflash-draft` or `dspark` file as `dflash`, which drafts the same, and says whether it was one.
pub fn upgrade_drafter(file: &mut ModelFile) -> Result<bool> {
    let old = Schema::of(file.metadata.require("general.architecture")?);
    if old.tap_shift == 0 {
        return Ok(false);
    }
    let metadata = &mut file.metadata;
    metadata.insert("general.architecture", "dflash");
    if file.tensors.contains_key(&format!("{}.weight", old.confidence)) {
        metadata.insert("dflash.confidence_head_with_markov", old.confidence_reads_markov);
    }
    // The longer prefix goes before the shorter, so it is taken first and set last.
    let keys = old.prefixes.map(|prefix| (prefix.len() + 1, metadata.take(&format!("{prefix}."))));
    for (key, value) in
        keys.iter().rev().flat_map(|(start, keys)| keys.iter().map(|(key, value)| (&key[*start..], value)))
    {
        let shift = |tap: &Value| {
            if let Value::Int(block) = tap { Value::Int(block.saturating_add(1)) } else { tap.clone() }
        };
        match (key, value) {
            (_, Value::Array(taps)) if key == old.taps => {
                metadata.insert("dflash.target_layers", Value::Array(taps.iter().map(shift).collect()))
            }
            ("mask_token_id", _) => metadata.insert("tokenizer.ggml.mask_token_id", value.clone()),
            ("attention.causal", _) if !old.knows_causality => None,
            _ => metadata.insert(format!("dflash.{key}"), value.clone()),
        };
    }
    for (name, mut tensor) in std::mem::take(&mut file.tensors) {
        let renamed = old
            .tensors()
            .into_iter()
            .zip(UPSTREAM.tensors())
            .find_map(|(from, to)| Some(to.to_owned() + name.strip_prefix(from)?));
        tensor.name = renamed.unwrap_or_else(|| name.replace("post_attention_norm", "ffn_norm"));
        if !old.copies_ends || !["token_embd.weight", "output.weight"].contains(&name.as_str()) {
            file.tensors.insert(tensor.name.clone(), tensor);
        }
    }
    Ok(true)
}
