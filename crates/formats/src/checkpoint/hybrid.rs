//! Where a `qwen35` GGUF differs from its checkpoint in more than names.
//!
//! transformers stores the value heads that share a key head next to each other: they are *grouped*. GGUF stores the
//! first head of each group, then the second of each, and so on: they are *tiled*.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value as Json;

use super::keys::{Keys, parse, unsupported};
use crate::{Error, Result, Tensor};

#[derive(Clone, Deserialize)]
pub struct HybridConfig {
    #[serde(rename = "linear_num_key_heads")]
    key_heads: u16,
    #[serde(rename = "linear_num_value_heads")]
    value_heads: u16,
    #[serde(rename = "linear_key_head_dim")]
    key_size: u16,
    #[serde(rename = "linear_value_head_dim")]
    value_size: u16,
    #[serde(rename = "linear_conv_kernel_dim")]
    conv_kernel: usize,
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<usize>,
}

/// Converts the tensors of one checkpoint.
pub struct Converter<'a> {
    hybrid: &'a HybridConfig,
    /// Whether the norm weights are the scale factor itself. transformers stores the factor minus 1.
    norms_include_one: bool,
}

impl HybridConfig {
    pub fn read(json: &Json) -> Result<Self> {
        let hybrid: Self = parse(json)?;
        if json["attn_output_gate"] == false {
            return Err(unsupported("attn_output_gate to false"));
        }
        if hybrid.value_heads == 0
            || hybrid.value_size == 0
            || !hybrid.value_heads.is_multiple_of(hybrid.key_heads)
        {
            let fault = format!(
                "config.json has {} DeltaNet value heads of {} for {} key heads",
                hybrid.value_heads, hybrid.value_size, hybrid.key_heads
            );
            return Err(Error::Malformed(fault));
        }
        Ok(hybrid)
    }

    pub fn has_groups(&self) -> bool {
        self.value_heads > self.key_heads
    }

    pub fn keys(&self, blocks: usize, has_mtp_block: bool) -> Result<Keys> {
        let listed = self
            .layer_types
            .as_ref()
            .map(|kinds| Vec::from_iter(kinds.iter().map(|kind| kind == "linear_attention")));
        if let Some(listed) = listed.as_ref().filter(|listed| listed.len() != blocks) {
            return Err(Error::Malformed(format!(
                "config.json has {} layer_types for {blocks} layers",
                listed.len()
            )));
        }
        let first_attention =
            listed.as_ref().and_then(|listed| listed.iter().position(|is_recurrent| !is_recurrent));
        let interval = first_attention.map(|block| block + 1).or(self.full_attention_interval).unwrap_or(4);
        let is_irregular = |listed: &Vec<bool>| {
            listed
                .iter()
                .zip(1usize..)
                .any(|(&is_recurrent, count)| is_recurrent == count.is_multiple_of(interval))
        };
        let listed =
            listed.filter(is_irregular).map(|listed| [listed, vec![false; has_mtp_block.into()]].concat());
        let number = |number: u16| Some(usize::from(number).into());
        Ok(vec![
            ("full_attention_interval", Some(interval.into())),
            ("attention.recurrent_layers", listed.map(Into::into)),
            ("ssm.conv_kernel", Some(self.conv_kernel.into())),
            ("ssm.state_size", number(self.key_size)),
            ("ssm.group_count", number(self.key_heads)),
            ("ssm.time_step_rank", number(self.value_heads)),
            ("ssm.inner_size", Some((usize::from(self.value_heads) * usize::from(self.value_size)).into())),
        ])
    }

    /// A converter for these tensors. MLX packs are recognised by the convolution's axis order, and have had 1 added
    /// to their norm weights already.
    pub fn converter(&self, tensors: &BTreeMap<String, Tensor>) -> Converter<'_> {
        let is_moved = |(name, tensor): (&String, &Tensor)| {
            name.ends_with("conv1d.weight")
                && matches!(tensor.dims[..], [1, conv_kernel, _] if conv_kernel > 1)
        };
        Converter { hybrid: self, norms_include_one: tensors.iter().any(is_moved) }
    }

    /// Maps a value head's index in tiled order to its index in grouped order.
    fn untile(&self) -> impl Fn(usize) -> usize + Send + Sync + use<> {
        let [keys, values] = [self.key_heads, self.value_heads].map(usize::from);
        move |head| head % keys * (values / keys) + head / keys
    }
}

impl Converter<'_> {
    /// Converts a tensor that already has its GGUF name. The columns of a rotated tensor cannot be reordered, so they
    /// stay grouped.
    pub fn convert(&self, tensor: Tensor, is_rotated: bool) -> Result<Tensor> {
        let HybridConfig { key_heads, value_heads, key_size, value_size, .. } = *self.hybrid;
        let [key_heads, heads, key_size, size] =
            [key_heads, value_heads, key_size, value_size].map(usize::from);
        let check = |tensor: &Tensor, found: usize, expected: usize| match found == expected {
            true => Ok(()),
            false => Err(Error::Malformed(format!(
                "tensor {} has the shape {:?}, where config.json calls for {expected}",
                tensor.name, tensor.dims
            ))),
        };
        let tile_rows = |tensor: &Tensor, first: usize, run: usize| {
            let untile = self.hybrid.untile();
            let rows = first + heads * run;
            let source = move |row: usize| {
                row.checked_sub(first).map_or(row, |row| first + untile(row / run) * run + row % run)
            };
            check(tensor, tensor.rows(), rows).map(|()| tensor.with_rows(rows, source))
        };
        let tile_columns = |tensor: &Tensor, run: usize| {
            check(tensor, tensor.columns(), heads * run)
                .map(|()| tensor.with_columns(run, self.hybrid.untile()))
        };
        let each = |tensor: &Tensor, change: fn(f32) -> f32| {
            tensor.with_values(move |_, values| {
                values.iter_mut().for_each(|value| *value = change(*value));
                Ok(())
            })
        };
        let name = tensor.name.clone();
        match name.split('.').nth(2).unwrap_or_default() {
            "attn_qkv" => tile_rows(&tensor, 2 * key_heads * key_size, size),
            "ssm_conv1d" => tile_rows(&without_unit_axis(&tensor), 2 * key_heads * key_size, size),
            "attn_gate" => tile_rows(&tensor, 0, size),
            "ssm_alpha" | "ssm_beta" => tile_rows(&tensor, 0, 1),
            "ssm_a" => tile_columns(&each(&tensor, |log| -libm::expf(log)), 1),
            "ssm_dt" => tile_columns(&tensor, 1),
            "ssm_out" if !is_rotated && self.hybrid.has_groups() => tile_columns(&tensor, size),
            "ssm_norm" => Ok(tensor),
            _ if name.ends_with("norm.weight") && !self.norms_include_one => {
                Ok(each(&tensor, |weight| weight + 1.0))
            }
            _ => Ok(tensor),
        }
    }
}

fn without_unit_axis(tensor: &Tensor) -> Tensor {
    let ([1, conv_kernel, channels] | [conv_kernel, 1, channels]) = tensor.dims[..] else {
        return tensor.clone();
    };
    let inner = tensor.clone();
    let rows_each = tensor.rows() / channels;
    Tensor::new(&tensor.name, vec![conv_kernel, channels], tensor.block_type, move |rows, out| {
        inner.bytes_of(rows.start * rows_each..rows.end * rows_each).map(|bytes| out.copy_from_slice(&bytes))
    })
}
