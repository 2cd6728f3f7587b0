//! The flags that say which model to use, and how to load it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use shohin_engine::DrafterKind;

use super::device_args::DeviceArgs;
use super::ignored_args::IgnoredArgs;
use super::kv_args::KvArgs;
use crate::hub::{Hub, Role, Wanted};
use crate::loading::{self, Loaded};
use crate::{Isa, Options, WeightType};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct SourceArgs {
    /// A GGUF file, or a folder of safetensors, MLX or ONNX. With no model named, Ternary-Bonsai-1.7B is fetched
    #[arg(short, long, value_name = "PATH", conflicts_with_all = ["hf_repo", "hf_file"])]
    pub model: Option<PathBuf>,
    /// [-hf] A hub repository; the tag picks one of its GGUF files
    #[arg(long, aliases = ["hf", "hfr"], value_name = "REPO[:TAG]")]
    pub hf_repo: Option<String>,
    /// [-hff] An exact file in that repository
    #[arg(long, alias = "hff", value_name = "FILE")]
    hf_file: Option<String>,
    /// A tokenizer.json, a SentencePiece model, or a folder or hub repository with one, in place of the model's
    #[arg(long, value_name = "PATH|REPO")]
    tokenizer: Option<PathBuf>,
    #[command(flatten)]
    pub hub: HubArgs,
}

#[derive(Args, Clone)]
pub struct HubArgs {
    /// [-hft] A hub token, in place of HF_TOKEN
    #[arg(long, alias = "hft", value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what is in the hub cache
    #[arg(long)]
    offline: bool,
}

impl HubArgs {
    /// A path as it is if it exists, or cannot be a repository's name; and otherwise what the hub has.
    pub fn locate(&self, name: &Path, role: Role) -> Result<PathBuf> {
        let is_file_name = name.extension().is_some_and(|end| {
            ["gguf", "json", "model", "onnx", "safetensors"].iter().any(|known| end == *known)
        });
        let is_local = name.exists() || is_file_name || name.parent().is_some_and(Path::is_dir);
        match name.to_str().and_then(|name| Wanted::parse(name).ok()).filter(|_| !is_local) {
            Some(wanted) => Ok(self.open().fetch(&Wanted { role, ..wanted })?),
            None => Ok(name.to_owned()),
        }
    }

    pub fn open(&self) -> Hub {
        Hub::new(self.hf_token.clone(), self.offline)
    }
}

/// A model on disk, and what to call it.
pub struct Source {
    pub path: PathBuf,
    pub name: String,
}

impl SourceArgs {
    pub fn resolve(&self) -> Result<Source> {
        self.resolve_as(Role::Model)
    }

    pub fn resolve_as(&self, role: Role) -> Result<Source> {
        let file_name =
            |path: &Path| path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        if let Some(path) = &self.model {
            return Ok(Source { name: file_name(path), path: path.clone() });
        }
        let hub = self.hub.open();
        let (path, wanted) = match &self.hf_repo {
            Some(name) => {
                let wanted = Wanted { file: self.hf_file.clone(), role, ..Wanted::parse(name)? };
                (hub.fetch(&wanted)?, wanted)
            }
            None => {
                ensure!(self.hf_file.is_none(), "-hff names a file in a repository; name that with -hf");
                hub.fetch_default()?
            }
        };
        Ok(Source { name: if path.is_dir() { wanted.repo } else { file_name(&path) }, path })
    }

    /// Another file, from the same hub.
    pub fn fetch_beside(&self, name: &str, role: Role) -> Result<PathBuf> {
        Ok(self.hub.open().fetch(&Wanted { role, ..Wanted::parse(name)? })?)
    }

    /// A drafter from the model's repository, if it came from one. The model's tag says nothing of it.
    pub fn fetch_companion(&self, kind: DrafterKind) -> Result<Option<PathBuf>> {
        let repo = self.hf_repo.as_deref().and_then(|name| name.split(':').next());
        repo.map(|repo| self.fetch_beside(repo, Role::Companion(kind))).transpose()
    }

    pub fn tokenizer(&self) -> Result<Option<PathBuf>> {
        self.tokenizer.as_deref().map(|name| self.hub.locate(name, Role::Tokenizer)).transpose()
    }
}

#[derive(Args, Clone)]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// What to load a checkpoint as [default: binary or ternary if it is, else q8_0]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = weight_type_parser())]
    pub weight_type: Option<WeightType>,
    #[command(flatten)]
    pub kv: KvArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Force a set of the CPU's kernels, and the CPU unless --device is given: avx512, avxvnni, avx512bw, avx2 or portable
    #[arg(long)]
    isa: Option<Isa>,
    /// [-ub] The most prompt tokens in one step [default: 256]
    #[arg(long, alias = "ub", value_name = "N")]
    ubatch_size: Option<usize>,
    #[command(flatten)]
    ignored: IgnoredArgs,
}

impl ModelArgs {
    /// `threads` and `context` are as llama.cpp takes them: anything below 1 means the default.
    pub fn options(&self, threads: i64, context: usize) -> Result<Options> {
        self.ignored.give_notice();
        let types = self.kv.types();
        let mut options = Options {
            tokenizer: self.source.tokenizer()?,
            context: (context > 0).then_some(context),
            threads: Some(thread_count(threads)),
            isa: self.isa,
            step_tokens: self.ubatch_size,
            weight_type: self.weight_type,
            key_type: types.keys,
            value_type: types.values,
            ..Options::default()
        };
        self.device.apply(&mut options);
        Ok(options)
    }

    pub fn load(&self, source: &Source, threads: i64, context: usize) -> Result<Loaded> {
        let loaded = loading::load(&source.path, &self.options(threads, context)?)?;
        self.device.give_notice(loaded.model.info());
        Ok(loaded)
    }

    /// These flags, with those of `base` for whatever they leave open.
    pub fn over(self, base: &Self) -> Self {
        let (own, other) = (&self.source, &base.source);
        let same_model = own.model.is_none() && own.hf_repo.is_none();
        let hub = HubArgs {
            hf_token: own.hub.hf_token.clone().or(other.hub.hf_token.clone()),
            offline: own.hub.offline || other.hub.offline,
        };
        let hf_file = own.hf_file.clone().or(other.hf_file.clone().filter(|_| same_model));
        let tokenizer = own.tokenizer.clone().or(other.tokenizer.clone());
        Self {
            source: SourceArgs {
                hf_file,
                tokenizer,
                hub,
                ..if same_model { other.clone() } else { self.source }
            },
            weight_type: self.weight_type.or(base.weight_type.filter(|_| same_model)),
            kv: self.kv.over(&base.kv),
            device: self.device.over(&base.device),
            isa: self.isa.or(base.isa),
            ubatch_size: self.ubatch_size.or(base.ubatch_size),
            ignored: self.ignored,
        }
    }
}

/// The threads that `-t` asks for.
pub fn thread_count(flag: i64) -> usize {
    usize::try_from(flag).ok().filter(|&threads| threads > 0).unwrap_or_else(shohin_platform::default_threads)
}

fn weight_type_parser() -> impl TypedValueParser<Value = WeightType> {
    use WeightType::*;
    const TYPES: [(&str, WeightType); 5] =
        [("q8_0", Q8_0), ("q4_0", Q4_0), ("f16", F16), ("bf16", Bf16), ("f32", F32)];
    PossibleValuesParser::new(TYPES.map(|(name, _)| name)).try_map(|given| {
        TYPES
            .into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&given))
            .map(|(_, kind)| kind)
            .ok_or("unknown type")
    })
}
