//! `shohin convert`, and `shohin quantize`, which does the same with fewer options.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, anyhow};
use indicatif::HumanBytes;
use shohin_engine::{
    ModelLoader, Projector, Vocabulary, check_drafter_vocabulary, check_lone_drafter, is_attached_drafter,
};
use shohin_formats::{Adapter, BlockType, Container, Error as FileError, ModelFile, Packing};
use shohin_hub::{Role, progress};
use shohin_runtime::{error, files};

use crate::model_args::{HubArgs, thread_count};
use crate::output_file::OutputFile;

#[derive(clap::Args)]
pub struct ConvertArgs {
    /// A folder, a file or a hub repository: safetensors, an MLX pack, an ONNX export, a DFlash checkpoint or an old GGUF
    source: PathBuf,
    /// The GGUF file to write
    #[arg(short, long, alias = "outfile", value_name = "PATH")]
    output: PathBuf,
    /// q2_0, pq2_0, ptq1_0, q1_0, q8_0, q4_0, q4_1, f16, bf16 or f32 [default: q1_0 or q2_0 if that loses nothing, else as stored]
    #[arg(long = "type", alias = "outtype", value_name = "TYPE", value_parser = parse_type)]
    kind: Option<BlockType>,
    /// Leave out a checkpoint's vision tower, which otherwise becomes mmproj-NAME beside the output
    #[arg(long)]
    no_mmproj: bool,
    /// A PEFT LoRA adapter to merge in
    #[arg(long, value_name = "PATH|REPO")]
    lora: Option<PathBuf>,
    /// The model that this is to draft for. The drafter gets that model's tokenizer and number of tokens
    #[arg(long, value_name = "PATH|REPO", conflicts_with = "tokenizer")]
    match_vocab: Option<PathBuf>,
    /// A tokenizer.json, a SentencePiece model, or a folder or hub repository with one, in place of the model's
    #[arg(long, value_name = "PATH|REPO")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
pub struct QuantizeArgs {
    /// A GGUF file, or anything else that convert takes
    input: PathBuf,
    /// The GGUF file to write
    output: PathBuf,
    /// q2_0, pq2_0, ptq1_0 or q1_0, without loss; or q8_0, q4_0, q4_1, f16, bf16 or f32
    #[arg(value_name = "TYPE", value_parser = parse_type)]
    kind: BlockType,
    #[command(flatten)]
    common: CommonArgs,
}

#[derive(clap::Args)]
struct CommonArgs {
    /// Round to a low-bit type even weights that are not binary or ternary. That ruins a model
    #[arg(long)]
    force: bool,
    /// Replace the output if it exists
    #[arg(long)]
    overwrite: bool,
    /// Threads; -1 is one for each physical performance core
    #[arg(short, long, value_name = "N", default_value_t = -1, value_parser = ..=1024)]
    threads: i64,
    #[command(flatten)]
    hub: HubArgs,
}

fn parse_type(text: &str) -> Result<BlockType, String> {
    let name = if text.eq_ignore_ascii_case("q2_0_g64") { "q2_0" } else { text };
    let found = BlockType::ENCODABLE.into_iter().find(|kind| kind.to_string().eq_ignore_ascii_case(name));
    found.ok_or_else(|| {
        format!(
            "expected one of {}",
            BlockType::ENCODABLE.map(|kind| kind.to_string().to_lowercase()).join(", ")
        )
    })
}

pub fn quantize(QuantizeArgs { input, output, kind, common }: QuantizeArgs) -> Result<()> {
    convert(&ConvertArgs {
        source: input,
        output,
        kind: Some(kind),
        no_mmproj: false,
        lora: None,
        match_vocab: None,
        tokenizer: None,
        common,
    })
}

pub fn convert(args: &ConvertArgs) -> Result<()> {
    let ConvertArgs { output, common: CommonArgs { force, overwrite, threads, hub }, .. } = args;
    let out = OutputFile::begin(output, *overwrite)?;
    let source = hub.locate(&args.source, Role::Model)?;
    let unpacked = args.prepare(&source)?;
    let projector = args.prepare_projector(&source, &unpacked)?;
    let start = Instant::now();
    let read_bytes = unpacked.tensor_bytes();
    if *force && args.kind.is_some_and(BlockType::is_low_bit) {
        log::warn!("with --force, any weights that do not fit the type are rounded to it");
    }
    let pack = |check_all_rows| {
        let mut file = unpacked.clone();
        file.pack(Packing { wanted: args.kind, fallback: None, force: *force, check_all_rows }).map(|()| file)
    };
    let write = |file: ModelFile| {
        let bar = progress::bytes_bar(file.tensor_bytes());
        file.write(out.file(), thread_count(*threads), |bytes| bar.inc(bytes)).map(|()| file)
    };
    let written = match write(pack(false).map_err(loading_error(&source))?) {
        Err(FileError::Lossy(_)) => {
            log::info!("some rows are not like those that were sampled, so all are looked at first");
            pack(true).and_then(write)
        }
        written => written,
    };
    let file = written.map_err(|error| match error {
        FileError::Output(cause) => anyhow!("cannot write {}: {cause}", output.display()),
        other => loading_error(&source)(other).into(),
    })?;
    let is_verified = !force && !file.is_rounded && file.main_type().is_some_and(BlockType::is_low_bit);
    let bytes = HumanBytes(file.tensor_bytes());
    let packing = files::packing(&file);
    // The output may be the source, and Windows cannot replace a file that is open.
    drop((file, unpacked));
    out.finish()?;
    let seconds = start.elapsed().as_secs_f64();
    log::info!(
        "wrote {}: {bytes} of {packing}{}, in {seconds:.1} s ({:.0} MB read a second)",
        output.display(),
        if is_verified { ", verified to be without loss" } else { "" },
        read_bytes as f64 / seconds / 1e6
    );
    if let Some((file, path, out)) = projector {
        file.write(out.file(), thread_count(*threads), |_| {})
            .map_err(|error| anyhow!("cannot write {}: {error}", path.display()))?;
        out.finish()?;
        log::info!(
            "wrote the vision projector {}: {} of {}",
            path.display(),
            HumanBytes(file.tensor_bytes()),
            files::packing(&file)
        );
    }
    Ok(())
}

/// Makes a function that names `path` in an error.
fn loading_error<E: Into<shohin_engine::Error>>(path: &Path) -> impl Fn(E) -> shohin_runtime::Error {
    move |error| error::of_loading(path, error)
}

impl ConvertArgs {
    /// The vision tower of the checkpoint that `model` came from, with the path and the file that it is to be written to.
    fn prepare_projector(
        &self,
        source: &Path,
        model: &ModelFile,
    ) -> Result<Option<(ModelFile, PathBuf, OutputFile)>> {
        let open = || -> shohin_engine::Result<_> {
            let Some(mut file) = ModelFile::open_own_projector(source)? else { return Ok(None) };
            file.pack(Packing { wanted: Some(files::projector_type(self.kind)), ..Packing::default() })?;
            Projector::new(file.clone(), &ModelLoader::new(model)?.config).map(|_| Some(file))
        };
        let found = if self.no_mmproj { Ok(None) } else { open() };
        let unusable =
            |error| anyhow!("the vision tower of {}: {error}; --no-mmproj leaves it out", source.display());
        let Some(file) = found.map_err(unusable)? else { return Ok(None) };
        let path = self
            .output
            .with_file_name(format!("mmproj-{}", self.output.file_name().unwrap_or_default().display()));
        let out = OutputFile::begin(&path, self.common.overwrite)?;
        Ok(Some((file, path, out)))
    }

    /// Opens the source, applies the adapter and the tokenizer, and checks the result as loading would. The tensors
    /// still have their stored types.
    fn prepare(&self, source: &Path) -> Result<ModelFile> {
        let locate = |name: &Option<PathBuf>, role| {
            name.as_deref().map(|name| self.common.hub.locate(name, role)).transpose()
        };
        let adapter = locate(&self.lora, Role::Adapter)?
            .map(|path| Adapter::open(&path).map_err(loading_error(&path)))
            .transpose()?;
        let mut file = ModelFile::open_with(source, adapter.as_ref()).map_err(loading_error(source))?;
        if file.original.is_some() {
            log::info!("the drafter is of an older schema, and is rewritten as dflash");
        }
        files::find_tokenizer(&mut file, source, locate(&self.tokenizer, Role::Tokenizer)?.as_deref())?;

        match locate(&self.match_vocab, Role::Model)? {
            Some(path) => {
                let target = files::open(&path, None, None)?;
                let mut loader = ModelLoader::new(&target).map_err(loading_error(&path))?;
                check_drafter_vocabulary(&target.metadata, &file.metadata).map_err(loading_error(source))?;
                let before = file.vocabulary();
                file.match_vocabulary(&target).map_err(loading_error(source))?;
                if let Some((before, after)) =
                    before.zip(file.vocabulary()).filter(|(before, after)| before != after)
                {
                    log::info!("the vocabulary goes from {before} tokens to the target's {after}");
                }
                loader.attach(&file).map_err(loading_error(source))?;
            }
            None if is_attached_drafter(&file) => check_lone_drafter(&file).map_err(loading_error(source))?,
            None => {
                _ = ModelLoader::new(&file)
                    .and_then(|mut loader| loader.attach_embedded_mtp())
                    .map_err(|error| match error {
                        shohin_engine::Error::File(FileError::Malformed(fault))
                            if file.container == Container::Checkpoint =>
                        {
                            FileError::Malformed(format!("config.json and the tensors disagree: {fault}"))
                                .into()
                        }
                        other => other,
                    })
                    .map_err(loading_error(source))?
            }
        }
        Vocabulary::read(&file.metadata, usize::MAX).map_err(loading_error(source))?;
        if !file.has_tokenizer() {
            let remedy = if is_attached_drafter(&file) {
                "llama.cpp needs its model's, from --match-vocab"
            } else {
                "name one with --tokenizer"
            };
            log::warn!("the file will have no tokenizer; {remedy}");
            let key = format!("{}.vocab_size", file.metadata.require::<&str>("general.architecture")?);
            if let Some(rows) = file.vocabulary() {
                file.metadata.insert(key, rows);
            }
            file.metadata.insert("tokenizer.ggml.model", "none");
        }
        Ok(file)
    }
}
