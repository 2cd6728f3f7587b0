//! `shohin inspect`.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use indicatif::{HumanBytes, HumanCount};
use shohin_cpu::Cpu;
use shohin_engine::{Config, DrafterKind, Vocabulary, is_attached_drafter};
use shohin_formats::{BlockType, IntegerTensor, ModelFile, Tensor};
use shohin_runtime::gpu::{self, GpuMemory, MemoryPlan};
use shohin_runtime::{ModelFiles, Workload, error};

use crate::model_args::ModelArgs;
use crate::speculation_args::SpeculationArgs;

#[derive(clap::Args)]
pub struct Args {
    /// The same as -m
    #[arg(value_name = "PATH", conflicts_with_all = ["model", "hf_repo"], required_unless_present_any = ["model", "hf_repo"])]
    path: Option<PathBuf>,
    /// List every tensor too
    #[arg(long)]
    tensors: bool,
    /// Plan for a GPU with this much free memory, in place of this machine's
    #[arg(long, value_name = "MiB", value_parser = clap::value_parser!(u32).range(1..))]
    gpu_memory: Option<u32>,
    /// The context to plan for; 0 is the model's own length
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    ctx_size: usize,
    /// [-np] The requests to plan for; -1 is the default
    #[arg(long, alias = "np", value_name = "N", default_value_t = -1)]
    parallel: i64,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    speculation: SpeculationArgs,
}

/// Shows what the file holds even if it cannot run, and then fails with the reason.
pub fn main(
    Args { path, tensors, gpu_memory, ctx_size, parallel, mut model, speculation }: Args,
) -> Result<()> {
    model.source.model = path.or(model.source.model);
    let path = model.source.resolve()?.path;
    let mut options = model.options(-1, ctx_size)?;
    options.parallel = parallel.try_into().unwrap_or(options.parallel);
    speculation.apply(&model.source, &path, &mut options)?;
    let files = ModelFiles::open(&path, &options)?;
    let file = &files.model.file;

    let stored = file.original.as_deref().unwrap_or(file);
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
    if is_attached_drafter(file) {
        let kind = DrafterKind::of(file, file).map_err(|error| error::of_loading(&path, error))?;
        return Ok(writeln!(out, "Kind\n  {kind}: name it with -md, beside the model that it was made for")?);
    }
    if file.metadata.has("clip.projector_type") {
        return Ok(writeln!(
            out,
            "Kind\n  vision projector: put it beside its model, or name it with --mmproj"
        )?);
    }
    let workload = files.workload(&options)?;
    let config = &workload.model.config;
    Vocabulary::read(&file.metadata, config.vocabulary).map_err(|error| error::of_loading(&path, error))?;
    write_memory(&mut out, file, config)?;
    let gpus = match gpu_memory {
        Some(mebibytes) => {
            vec![("a GPU".to_owned(), Ok(GpuMemory::of_card((mebibytes as usize).saturating_mul(1 << 20))))]
        }
        None => gpu::memories(&options.device)?,
    };
    let small_model = workload.small_model.clone().filter(|_| !options.drafter_on_cpu);
    let workload = Workload { small_model, ..workload };
    gpus.into_iter().try_for_each(|(name, memory)| Ok(write_plan(&mut out, &name, &workload, memory)?))
}

fn write_plan(
    out: &mut impl Write,
    gpu: &str,
    workload: &Workload<'_>,
    memory: shohin_backend::Result<GpuMemory>,
) -> io::Result<()> {
    writeln!(out, "On {gpu}")?;
    let plan = match memory.map_err(Into::into).and_then(|memory| MemoryPlan::new(workload, memory)) {
        Ok(plan) => plan,
        Err(error) => return writeln!(out, "  it cannot run: {error}"),
    };
    writeln!(out, "  {plan}")?;
    if plan.fits() {
        writeln!(
            out,
            "  it fits, with a context of {} tokens",
            HumanCount(plan.tokens.min(workload.context()) as u64)
        )
    } else {
        writeln!(out, "  it does not fit")
    }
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
    if config.is_encoder() {
        return Ok(());
    }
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
