//! The files of OxiBonsai's converter, which have keys of their own and leave some out.

use crate::{BlockType, Error, ModelFile, Result};

/// The head size of every model that OxiBonsai converts.
const HEAD_SIZE: usize = 128;
const YARN_FACTOR: usize = 4;

/// Gives `file` the standard keys if it is OxiBonsai's, and warns about any value that had to be assumed.
pub fn upgrade(file: &mut ModelFile) -> Result<()> {
    let metadata = &mut file.metadata;
    if !metadata.has("llm.block_count") {
        return Ok(());
    }
    if let Some(tensor) = file.tensors.values().find(|tensor| tensor.block_type == BlockType::TQ2_0) {
        let fault = format!(
            "tensor {} has type 35, which OxiBonsai orders in a way of its own; use a file in its TQ2_0_g128",
            tensor.name
        );
        return Err(Error::Unsupported(fault));
    }
    let architecture = metadata.get("general.architecture")?.unwrap_or("qwen3").to_owned();
    let key = |name: &str| format!("{architecture}.{name}");
    metadata.insert("general.architecture", architecture.as_str());
    for (name, value) in metadata.take("llm.") {
        if !metadata.has(&key(&name["llm.".len()..])) {
            metadata.insert(key(&name["llm.".len()..]), value);
        }
    }

    let mut assumed = Vec::new();
    let head_size = metadata.get(&key("attention.key_length"))?.unwrap_or_else(|| {
        let size = file.tensors.get("blk.0.attn_q_norm.weight").map_or(HEAD_SIZE, |norm| norm.columns());
        assumed.push(format!("heads of {size}"));
        size
    });
    metadata.insert(key("attention.key_length"), head_size);
    metadata.insert(key("attention.value_length"), head_size);
    if !metadata.has(&key("rope.scaling.type")) {
        let original = metadata.require::<usize>(&key("context_length"))? / YARN_FACTOR;
        metadata.insert(key("rope.scaling.type"), "yarn");
        metadata.insert(key("rope.scaling.factor"), YARN_FACTOR as f64);
        metadata.insert(key("rope.scaling.original_context_length"), original);
        assumed
            .push(format!("YaRN by {YARN_FACTOR} from {original} tokens, as every dense Bonsai model has"));
    }
    if !assumed.is_empty() {
        log::warn!(
            "this file is OxiBonsai's, which leaves settings out; assuming {}",
            assumed.join(", and ")
        );
    }
    if head_is_a_copy(file)? {
        file.tensors.remove("output.weight");
    }
    Ok(())
}

fn head_is_a_copy(file: &ModelFile) -> Result<bool> {
    let tables = file.tensors.get("output.weight").zip(file.tensors.get("token_embd.weight"));
    tables.map_or(Ok(false), |(head, table)| head.is_copy_of(table))
}
