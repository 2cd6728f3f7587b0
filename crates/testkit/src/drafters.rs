//! Drafters with random weights that attach to a [`TinyModel`].

use shohin_formats::{Metadata, Value};
use shohin_standin::TensorShapes;

use crate::weights::fill;
use crate::{GgufFile, RawTensor, TinyModel};

/// A member of the DFlash family. Each test drafter has two blocks, and the first has a sliding window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "they go by these names")]
pub enum Family {
    Dflash,
    Dflash2,
    Dspark,
}

impl Family {
    /// All three.
    pub const ALL: [Self; 3] = [Self::Dflash, Self::Dflash2, Self::Dspark];
    /// The rows in a draft block.
    pub const BLOCK: usize = 5;
    /// The mask token, which fills every row of a draft block but the first.
    pub const MASK: u32 = 266;
    /// The size of the sliding window.
    pub const WINDOW: usize = 10;
    /// The rank of the selector's tables and of the Markov tables.
    pub const RANK: usize = 8;
    /// The number of candidate tokens that the selector rescores.
    pub const CANDIDATES: usize = 12;
    /// The number of channels that share one shift of a convolution's kernel, which has two taps.
    pub const GROUP: usize = 16;
}

impl TinyModel {
    /// A file with only the model's MTP block. The model must have been made with [`mtp`](Self::mtp).
    pub fn mtp_block(&self) -> GgufFile {
        let mut file = self.gguf();
        file.tensors.retain(|tensor| tensor.name.starts_with(&format!("blk.{}.", self.layers)));
        file
    }

    /// A tensor called `name`, with the stored rows of the model's head for `tokens`.
    pub fn pruned_head(&self, name: &str, tokens: &[u32]) -> RawTensor {
        let head =
            self.gguf().tensor(if self.tied_head { "token_embd.weight" } else { "output.weight" }).clone();
        let rows: Vec<_> = head.data.chunks(head.data.len() / Self::VOCABULARY).collect();
        let data = tokens.iter().flat_map(|&token| rows[token as usize]).copied().collect();
        RawTensor { name: name.to_owned(), dims: vec![self.width, tokens.len()], type_id: head.type_id, data }
    }

    /// The shape of the blocks in the model's [`dflash`](Self::dflash) drafters, which differs from the model's.
    pub fn dflash_shape(&self) -> Self {
        Self {
            architecture: "dflash",
            layers: 2,
            heads: 4,
            kv_heads: 2,
            head_size: 32,
            mtp: false,
            ..self.clone()
        }
    }

    /// A drafter in llama.cpp's schema, which reads the input of block 1 and the output of the last.
    pub fn dflash(&self, family: Family) -> GgufFile {
        let own = self.dflash_shape();
        let width = self.width;
        let rank = Family::RANK;
        let mut file = GgufFile { metadata: own.metadata(), ..GgufFile::default() };
        file.metadata.insert("tokenizer.ggml.mask_token_id", Family::MASK as usize);
        let mut keys: Vec<(_, Value)> = vec![
            ("block_size", Family::BLOCK.into()),
            ("target_layers", vec![1, self.layers].into()),
            ("attention.sliding_window", Family::WINDOW.into()),
            ("attention.sliding_window_pattern", vec![true, false].into()),
        ];
        let mut shapes: TensorShapes = (0..2).flat_map(|layer| own.shape().block_tensors(layer)).collect();
        let mut add = |name: &str, dims: &[usize]| _ = shapes.insert(name.to_owned(), dims.to_vec());
        add("fc.weight", &[2 * width, width]);
        add("enc.output_norm.weight", &[width]);
        add("output_norm.weight", &[width]);
        if family == Family::Dflash2 {
            let sizes = [
                ("conv_kernel_size", 2),
                ("conv_group_size", Family::GROUP),
                ("selector_rank", rank),
                ("selector_top_k", Family::CANDIDATES),
            ];
            keys.extend(sizes.map(|(key, size)| (key, size.into())));
            for layer in ["blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn"] {
                add(&format!("{layer}_conv_base"), &[width, 2, 2]);
                add(&format!("{layer}_conv_proj.weight"), &[width, 4 * width / Family::GROUP]);
            }
            add("selector_predecessor.weight", &[rank, Self::VOCABULARY]);
            add("selector_successor.weight", &[rank, Self::VOCABULARY]);
            add("selector_hidden.weight", &[width, rank]);
        }
        if family == Family::Dspark {
            keys.extend(
                ["log_snr_conditioning", "confidence_head_with_markov"].map(|key| (key, true.into())),
            );
            add("markov_w1.weight", &[rank, Self::VOCABULARY]);
            add("markov_w2.weight", &[rank, Self::VOCABULARY]);
            for (layer, columns, rows) in
                [("conf_proj", width + rank, 1), ("log_snr_fc1", 128, width), ("log_snr_fc2", width, width)]
            {
                add(&format!("{layer}.weight"), &[columns, rows]);
                add(&format!("{layer}.bias"), &[rows]);
            }
        }
        keys.into_iter().for_each(|(key, value)| _ = file.metadata.insert(format!("dflash.{key}"), value));
        fill(&mut file, shapes, &self.types, self.seed + 1);
        file
    }

    /// The same drafter in the older `dflash-draft` or `dspark` schema, where a tap names a block's output.
    pub fn old_dflash(&self, family: Family) -> GgufFile {
        let (architecture, own_prefix, taps, names): (_, _, _, &[_]) = match family {
            Family::Dspark => (
                "dspark",
                "dspark.dspark",
                "target_layers",
                &[
                    ("fc.", "dspark.fc."),
                    ("enc.output_norm", "dspark.hidden_norm"),
                    ("markov_w1", "dspark.markov_head_a"),
                    ("markov_w2", "dspark.markov_head_b"),
                    ("conf_proj", "dspark.confidence_head"),
                    ("log_snr", "dspark.log_snr"),
                ],
            ),
            _ => (
                "dflash-draft",
                "dflash-draft.dflash",
                "target_layer_ids",
                &[
                    ("fc.", "dflash_fc."),
                    ("enc.output_norm", "dflash_hidden_norm"),
                    ("ffn_norm", "post_attention_norm"),
                ],
            ),
        };
        let mut file = self.dflash(family);
        let mut metadata = Metadata::default();
        for (key, value) in
            file.metadata.iter().filter_map(|(key, value)| Some((key.strip_prefix("dflash.")?, value)))
        {
            let is_own = ["block_size", "log_snr_conditioning", "confidence_head_with_markov"].contains(&key);
            metadata
                .insert(format!("{}.{key}", if is_own { own_prefix } else { architecture }), value.clone());
        }
        metadata.remove(&format!("{architecture}.target_layers"));
        metadata.insert(format!("{own_prefix}.{taps}"), vec![0, self.layers - 1]);
        metadata.insert(format!("{own_prefix}.mask_token_id"), Family::MASK as usize);
        metadata.insert(format!("{architecture}.attention.causal"), false);
        metadata.insert("general.architecture", architecture);
        file.metadata = metadata;
        for tensor in &mut file.tensors {
            tensor.name = names.iter().fold(tensor.name.clone(), |name, (new, old)| name.replace(new, old));
        }
        file
    }
}
