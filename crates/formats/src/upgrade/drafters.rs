//! Rewrites drafters in the older `dflash-draft` and `dspark` schemas in llama.cpp's `dflash` schema.

use crate::{Error, ModelFile, Result, Value};

/// How an old schema differs from `dflash`.
struct Schema {
    /// Its `general.architecture`, which is also the prefix of its ordinary keys.
    architecture: &'static str,
    /// The prefix of its drafter-specific keys, which take precedence over the ordinary ones.
    drafter_prefix: &'static str,
    /// The key that lists the blocks whose outputs are read. `dflash` lists those whose inputs are read.
    taps_key: &'static str,
    /// Parts of tensor names, each with its replacement.
    renames: &'static [(&'static str, &'static str)],
}

const DFLASH_DRAFT: Schema = Schema {
    architecture: "dflash-draft",
    drafter_prefix: "dflash-draft.dflash.",
    taps_key: "target_layer_ids",
    renames: &[
        ("dflash_fc", "fc"),
        ("dflash_hidden_norm", "enc.output_norm"),
        ("post_attention_norm", "ffn_norm"),
    ],
};

const DSPARK: Schema = Schema {
    architecture: "dspark",
    drafter_prefix: "dspark.dspark.",
    taps_key: "target_layers",
    renames: &[
        ("dspark.fc", "fc"),
        ("dspark.hidden_norm", "enc.output_norm"),
        ("dspark.markov_head_a", "markov_w1"),
        ("dspark.markov_head_b", "markov_w2"),
        ("dspark.confidence_head", "conf_proj"),
        ("dspark.log_snr", "log_snr"),
        ("post_attention_norm", "ffn_norm"),
    ],
};

/// Upgrades `file` if it is an old drafter, and keeps the stored form in [`ModelFile::original`].
pub fn upgrade(file: &mut ModelFile) -> Result<()> {
    match file.metadata.get("general.architecture") {
        Ok(Some("dflash-draft")) => {
            DFLASH_DRAFT.rewrite(file);
            // This schema's converter wrote `false` for every drafter, causal or not.
            file.metadata.remove("dflash.attention.causal");
        }
        Ok(Some("dspark")) => {
            // In the `dflash` schema, only this tensor tells DSpark from DFlash.
            const MARKOV_TABLE: &str = "dspark.markov_head_a.weight";
            if !file.tensors.contains_key(MARKOV_TABLE) {
                return Err(Error::Malformed(format!("tensor {MARKOV_TABLE} is missing")));
            }
            DSPARK.rewrite(file);
            // The embedding and the head are only copies of the model's.
            file.tensors.remove("token_embd.weight");
            file.tensors.remove("output.weight");
            // The two schemas have opposite defaults for this key.
            const READS_MARKOV: &str = "dflash.confidence_head_with_markov";
            if file.tensors.contains_key("conf_proj.weight") && !file.metadata.has(READS_MARKOV) {
                file.metadata.insert(READS_MARKOV, false);
            }
        }
        _ => {}
    }
    Ok(())
}

impl Schema {
    fn rewrite(&self, file: &mut ModelFile) {
        file.original = Some(Box::new(file.clone()));
        let metadata = &mut file.metadata;
        metadata.insert("general.architecture", "dflash");

        let ordinary_prefix = format!("{}.", self.architecture);
        let drafter_keys = metadata.take(self.drafter_prefix);
        let ordinary_keys = metadata.take(&ordinary_prefix);
        for (prefix, keys) in [(ordinary_prefix.as_str(), ordinary_keys), (self.drafter_prefix, drafter_keys)]
        {
            for (key, value) in keys {
                match (&key[prefix.len()..], value) {
                    (key, Value::Array(taps)) if key == self.taps_key => metadata
                        .insert("dflash.target_layers", Vec::from_iter(taps.into_iter().map(next_block))),
                    ("mask_token_id", value) => metadata.insert("tokenizer.ggml.mask_token_id", value),
                    (key, value) => metadata.insert(format!("dflash.{key}"), value),
                };
            }
        }

        const ROTATED: &str = "prism.hadamard.weight_names";
        if let Ok(Some(names)) = metadata.get::<Vec<&str>>(ROTATED) {
            let names = Vec::from_iter(names.into_iter().map(|name| self.rename(name)));
            metadata.insert(ROTATED, names);
        }
        for (name, mut tensor) in std::mem::take(&mut file.tensors) {
            tensor.name = self.rename(&name);
            file.tensors.insert(tensor.name.clone(), tensor);
        }
    }

    fn rename(&self, tensor: &str) -> String {
        self.renames.iter().fold(tensor.to_owned(), |name, (old, new)| name.replace(old, new))
    }
}

/// One block's output is the next block's input.
fn next_block(tap: Value) -> Value {
    match tap {
        Value::Int(block) => Value::Int(block.saturating_add(1)),
        other => other,
    }
}
