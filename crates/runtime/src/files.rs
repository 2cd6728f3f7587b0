//! Opening a model's file as it is to be run.

use std::fs;
use std::path::{Path, PathBuf};

use indicatif::HumanBytes;
use shohin_engine::{ModelInfo, is_attached_drafter};
use shohin_formats::{BlockType, Container, ModelFile, Packing, SplitName, read_tokenizer};

use crate::{ErrorKind, Result, WeightType, error};

/// Opens a model, packs it as `weight_type` if it is a checkpoint, and [finds its tokenizer](find_tokenizer).
pub fn open(path: &Path, weight_type: Option<WeightType>, tokenizer: Option<&Path>) -> Result<ModelFile> {
    let wanted = weight_type.map(block_type);
    let mut file = ModelFile::open(path).map_err(|error| error::of_loading(path, error))?;
    match file.container {
        Container::Checkpoint => {
            // BERT's activations have outliers, and eight bits move its vectors visibly: MiniLM's by a cosine of 0.9987.
            let is_bert = matches!(file.metadata.get("general.architecture"), Ok(Some("bert")));
            let fallback = Some(if is_bert { BlockType::F16 } else { BlockType::Q8_0 });
            let packing = Packing { wanted, fallback, ..Packing::default() };
            file.pack(packing).map_err(|error| error::of_loading(path, error))?;
            log::info!(
                "reading the checkpoint as {} (--weight-type chooses another type)",
                self::packing(&file)
            )
        }
        Container::Gguf if weight_type.is_some() => log::warn!("--weight-type has no effect on a GGUF file"),
        Container::Gguf => {}
    }
    find_tokenizer(&mut file, path, tokenizer)?;
    Ok(file)
}

pub(crate) fn block_type(weight_type: WeightType) -> BlockType {
    match weight_type {
        WeightType::Q8_0 => BlockType::Q8_0,
        WeightType::Q4_0 => BlockType::Q4_0,
        WeightType::F16 => BlockType::F16,
        WeightType::Bf16 => BlockType::BF16,
        WeightType::F32 => BlockType::F32,
    }
}

/// The type for a checkpoint's projector, when its language model is to have this type. It never has fewer than 8 bits.
pub fn projector_type(of_model: Option<BlockType>) -> BlockType {
    of_model.filter(|kind| kind.is_float()).unwrap_or(BlockType::Q8_0)
}

/// Gives `file` the tokenizer that is `named`, or if it has none, any that lies beside its `path`.
pub fn find_tokenizer(file: &mut ModelFile, path: &Path, named: Option<&Path>) -> Result<()> {
    let beside =
        || file.tokenizer_beside(path).filter(|_| !file.has_tokenizer() && !is_attached_drafter(file));
    let Some(source) = named.map(Path::to_owned).or_else(beside) else { return Ok(()) };
    let keys = read_tokenizer(&source, file.vocabulary().unwrap_or(0))
        .map_err(|error| error::of_loading(&source, error))?;
    let tokens =
        keys.get::<Vec<&str>>("tokenizer.ggml.tokens").ok().flatten().map_or(0, |tokens| tokens.len());
    if let Some(rows) = file.vocabulary().filter(|&rows| tokens > rows) {
        let fault = format!(
            "{} has {tokens} tokens, and the model only {rows}; name the model's own with --tokenizer",
            source.display()
        );
        return Err(error::new(ErrorKind::Model, fault));
    }
    if named.is_none() && file.container == Container::Gguf {
        log::info!("the file has no tokenizer, so {} is used", source.display());
    }
    file.set_tokenizer(&keys);
    Ok(())
}

/// The files that the model at `path` is read from: the parts of a GGUF model, or all that a checkpoint's folder holds.
pub fn parts(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if let Some(part) = SplitName::of(&name) {
        return part.names().map(|name| path.with_file_name(name)).collect();
    }
    if !path.is_dir() {
        return vec![path.to_owned()];
    }
    let entries = [path, &path.join("onnx")].map(fs::read_dir).into_iter().flatten().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.is_file()).collect();
    files.sort();
    files
}

/// A text that changes whenever the model at `path` does.
pub fn version(path: &Path) -> String {
    format!(
        "{:?}",
        Vec::from_iter(parts(path).iter().map(|part| (part, shohin_platform::file_version(part).ok())))
    )
}

/// A model's architecture, packing and sizes, for the log.
pub(crate) fn describe(file: &ModelFile, info: &ModelInfo) -> String {
    if info.config.is_encoder() {
        return format!(
            "{} {}: {} of weights",
            info.config.architecture,
            packing(file),
            HumanBytes(info.weight_bytes as u64)
        );
    }
    let state = match info.config.state_bytes() {
        0 => String::new(),
        bytes => format!(" and {} of state a request", HumanBytes(bytes as u64)),
    };
    format!(
        "{} {}: {} of weights, {} of {} KV a token{state}",
        info.config.architecture,
        packing(file),
        HumanBytes(info.weight_bytes as u64),
        HumanBytes(info.config.attention.kv_bytes_per_token() as u64),
        info.config.attention.types,
    )
}

/// The type that most of a file's weights have.
pub fn packing(file: &ModelFile) -> String {
    file.main_type().map_or_else(String::new, |block_type| block_type.to_string())
}
