//! `shohin inspect`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use shohin_cpu::Cpu;
use shohin_engine::{Config, DrafterKind, ModelLoader, Vocabulary, is_attached_drafter};
use shohin_formats::{BlockType, IntegerTensor, ModelFile, Tensor};
use shohin_runtime::{error, files};

use crate::model_args::ModelArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The same as -m
    #[arg(value_name = "PATH", conflicts_with_all = ["model", "hf_repo"], required_unless_present_any = ["model", "hf_repo"])]
    path: Option<PathBuf>,
    /// List every tensor too
    #[arg(long)]
    tensors: bool,
    #[command(flatten)]
    model: ModelArgs,
}

/// Shows what the file holds even if it cannot run, and then fails with the reason.
pub fn main(Args { path, tensors, mut model }: Args) -> Result<()> {
    model.source.model = path.or(model.source.model);
    let path = model.source.resolve()?.path;
    let file = files::open(&path, model.weight_type, model.source.tokenizer()?.as_deref())?;

    let stored = file.original.as_deref().unwrap_or(&file);
    let mut out = io::stdout().lock();
    writeln!(out, "Metadata")?;
    for (key, value) in stored.metadata.iter() {
        writeln!(out, "  {key} = {value}")?;
    }
    if tensors {
        writeln!(out, "Tensors")?;
        for Tensor { name, block_type, dims, .. } in stored.tensors.values() {
            writeln!(out, "  {name:32} {block_type:10} {dims:?}")?;
        }
        for IntegerTensor { name, value_bytes, dims, .. } in stored.integers.values() {
            writeln!(out, "  {name:32} {:10} {dims:?}", format!("I{}", 8 * value_bytes))?;
        }
    }
    write_packing(&mut out, stored)?;
    if is_attached_drafter(&file) {
        let kind = DrafterKind::of(&file, &file).map_err(|error| error::of_loading(&path, error))?;
        return Ok(writeln!(out, "Kind\n  {kind}: name it with -md, beside the model that it was made for")?);
    }
    let runnable = ModelLoader::new(&file).and_then(|mut loader| {
        loader.set_kv_types(model.kv.types())?;
        Vocabulary::read(&file.metadata, loader.config.vocabulary)?;
        Ok(loader.config)
    });
    Ok(write_memory(&mut out, &file, &runnable.map_err(|error| error::of_loading(&path, error))?)?)
}

fn write_packing(out: &mut impl Write, file: &ModelFile) -> io::Result<()> {
    writeln!(out, "Packing ({} weights in {})", HumanCount(file.weights()), HumanBytes(file.tensor_bytes()))?;
    for (block_type, tensors) in file.tensors_by_type() {
        let bits = 8.0 * block_type.block_bytes() as f64 / block_type.block_weights() as f64;
        let bytes = HumanBytes(tensors.iter().map(|tensor| tensor.bytes()).sum());
        let meaning = match block_type {
            BlockType::Q2_0 => ", llama.cpp's groups of 64",
            BlockType::Q2_0_G128 => ", PrismML's first groups of 128",
            BlockType::TQ2_0_G128 => ", OxiBonsai's groups of 128 with the scale last",
            _ => "",
        };
        let id = block_type.id();
        let count = tensors.len();
        writeln!(out, "  {block_type} (type {id}{meaning}): {count} tensors, {bits} bits a weight, {bytes}")?;
    }
    Ok(())
}

fn write_memory(out: &mut impl Write, file: &ModelFile, config: &Config) -> io::Result<()> {
    let loaded_bytes = |tensor: &Tensor| {
        if tensor.dims.len() == 1 || tensor.name.contains("conv1d") {
            4 * tensor.weights() as usize
        } else {
            Cpu::packed_bytes(tensor)
        }
    };
    let weights = file.tensors.values().map(loaded_bytes).sum::<usize>() as u64;
    let per_token = config.attention.kv_bytes_per_token() as u64;
    writeln!(out, "Memory needed")?;
    writeln!(out, "  weights: {}, or less on some processors", HumanBytes(weights))?;
    writeln!(
        out,
        "  KV cache: {} a token as {}, taken as used",
        HumanBytes(per_token),
        config.attention.types
    )?;
    let state = config.state_bytes() as u64;
    if state > 0 {
        writeln!(
            out,
            "  recurrent state: {} for each request, and for each snapshot in the cache",
            HumanBytes(state)
        )?;
    }
    for tokens in
        [4096].into_iter().filter(|&tokens| tokens < config.trained_context).chain([config.trained_context])
    {
        writeln!(
            out,
            "  in all, at {tokens} tokens: {}",
            HumanBytes(weights + state + per_token * tokens as u64)
        )?;
    }
    Ok(())
}
