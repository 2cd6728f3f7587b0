//! From transformers' names for tensors to GGUF's.

use super::config::{Architecture, Config};

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

const OUTSIDE_BLOCKS: [(&str, &str); 11] = [
    ("lm_head", "output"),
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("model.fc", "fc"),
    ("model.hidden_norm", "enc.output_norm"),
    ("model.markov_head.markov_w1", "markov_w1"),
    ("model.markov_head.markov_w2", "markov_w2"),
    ("model.confidence_head.proj", "conf_proj"),
    ("model.candidate_selector.predecessor_codebook", "selector_predecessor.weight"),
    ("model.candidate_selector.successor_codebook", "selector_successor.weight"),
    ("model.candidate_selector.hidden_projection", "selector_hidden"),
];
const IN_BLOCKS: [(&str, &str); 23] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.out_proj", "ssm_out"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("attention_conv.base_kernel", "attn_conv_base"),
    ("attention_conv.kernel_projection", "attn_conv_proj"),
    ("mlp_conv.base_kernel", "ffn_conv_base"),
    ("mlp_conv.kernel_projection", "ffn_conv_proj"),
];
const IN_MTP_BLOCK: [(&str, &str); 4] = [
    ("mtp.fc", "nextn.eh_proj"),
    ("mtp.pre_fc_norm_embedding", "nextn.enorm"),
    ("mtp.pre_fc_norm_hidden", "nextn.hnorm"),
    ("mtp.norm", "nextn.shared_head_norm"),
];

/// The name that a text-only transformers model would give the tensor. `None` for tensors that the model's GGUF leaves
/// out: a vision tower's, and tables that are computed at load time.
pub fn canonical(name: &str) -> Option<String> {
    if vision_name(name).is_some() {
        return None;
    }
    let wrappers = ["language_model.", "model.", "language_model.", "text_model."];
    let name = wrappers.iter().fold(name, |name, wrapper| name.strip_prefix(wrapper).unwrap_or(name));
    match name.split('.').next() {
        Some("t2d") => None,
        _ if name.ends_with("rotary_emb.inv_freq") => None,
        Some("lm_head" | "mtp") => Some(name.to_owned()),
        _ => Some(format!("model.{name}")),
    }
}

/// A tensor's name within the vision tower, if it belongs to that.
pub fn vision_name(name: &str) -> Option<&str> {
    let (tower, within) = name.strip_prefix("model.").unwrap_or(name).split_once('.')?;
    ["visual", "vision_tower", "vision_model", "connector"].contains(&tower).then_some(within)
}

/// Renames a weight or a bias by a table of modules, in which `N` stands for a block's number.
pub fn rename(name: &str, table: &[(&str, &str)]) -> Option<String> {
    let (module, part) = name.rsplit_once('.')?;
    let number = module.split('.').find(|word| word.parse::<usize>().is_ok()).unwrap_or("N");
    let numbered = |pattern: &str| pattern.replace(".N.", &format!(".{number}."));
    table.iter().find(|(from, _)| numbered(from) == module).map(|(_, to)| format!("{}.{part}", numbered(to)))
}

/// The GGUF name for a [`canonical`] name, if the tensor is a known one.
pub fn to_gguf(name: &str, config: &Config) -> Option<String> {
    let split =
        [".weight", ".bias"].into_iter().find_map(|suffix| Some((name.strip_suffix(suffix)?, suffix)));
    let (module, suffix) = split.unwrap_or((name, ""));
    let find = |table: &[(&str, &'static str)], module: &str| {
        table.iter().find(|row| row.0 == module).map(|row| row.1)
    };
    if let Some(renamed) = find(&OUTSIDE_BLOCKS, module) {
        return Some(format!("{renamed}{}", if renamed.ends_with(suffix) { "" } else { suffix }));
    }
    let in_block = |part: &str| match (part, config.architecture) {
        ("post_attention_layernorm", Architecture::Qwen35) => Some("post_attention_norm"),
        ("post_attention_layernorm", _) => Some("ffn_norm"),
        _ => find(&IN_BLOCKS, part),
    };
    let (block, part) = match module.strip_prefix("model.layers.") {
        Some(rest) => {
            rest.split_once('.').and_then(|(block, part)| Some((block.parse().ok()?, in_block(part)?)))?
        }
        None => (
            config.blocks(),
            find(&IN_MTP_BLOCK, module).or_else(|| in_block(module.strip_prefix("mtp.layers.0.")?))?,
        ),
    };
    Some(format!("blk.{block}.{part}{suffix}"))
}
