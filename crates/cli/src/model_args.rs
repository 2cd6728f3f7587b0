//! The flags that say which model to use, and how to load it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use shohin_cpu::Isa;
use shohin_engine::DrafterKind;
use shohin_hub::{Hub, RepoSpec, Role};
use shohin_runtime::{BareModel, ModelFiles, Options, Runtime, WeightType};

use crate::device_args::DeviceArgs;
use crate::ignored_args::IgnoredArgs;
use crate::kv_args::KvArgs;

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
    /// Resolves an argument that is either a local path or a hub repository, and fetches the repository if it is one.
    pub fn locate(&self, name: &Path, role: Role) -> Result<PathBuf> {
        let is_file_name = name.extension().is_some_and(|end| {
            ["gguf", "json", "model", "onnx", "safetensors"].iter().any(|known| end == *known)
        });
        let is_address = name.to_string_lossy().contains("://");
        let is_local =
            !is_address && (name.exists() || is_file_name || name.parent().is_some_and(Path::is_dir));
        match name.to_str().and_then(|name| RepoSpec::parse(name).ok()) {
            Some(wanted) if !is_local => Ok(self.open().fetch(&RepoSpec { role, ..wanted })?),
            Some(wanted) if name.is_dir() => {
                log::warn!(
                    "the folder {} is used; for the repository of that name, write hf.co/{wanted}",
                    name.display()
                );
                Ok(name.to_owned())
            }
            _ => Ok(name.to_owned()),
        }
    }

    pub fn open(&self) -> Hub {
        Hub::new(self.hf_token.clone(), self.offline)
    }
}

/// A model's path, and the name under which it is shown and served.
pub struct Source {
    pub path: PathBuf,
    pub name: String,
}

impl SourceArgs {
    /// Reads the model's header, after fetching it if need be.
    pub fn open(&self, options: &Options) -> Result<ModelFiles> {
        Ok(ModelFiles::open(&self.resolve()?.path, options)?)
    }

    pub fn resolve(&self) -> Result<Source> {
        self.resolve_as(Role::Model, &self.hub.open())
    }

    pub fn resolve_as(&self, role: Role, hub: &Hub) -> Result<Source> {
        let file_name =
            |path: &Path| path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        if let Some(path) = &self.model {
            return Ok(Source { name: file_name(path), path: path.clone() });
        }
        let (path, wanted) = match &self.hf_repo {
            Some(name) => {
                let named = RepoSpec::parse(name)?;
                let wanted = RepoSpec { file: self.hf_file.clone().or(named.file), role, ..named };
                (hub.fetch(&wanted)?, wanted)
            }
            None => {
                ensure!(self.hf_file.is_none(), "-hff names a file in a repository; name that with -hf");
                hub.fetch_default()?
            }
        };
        Ok(Source { name: if path.is_dir() { wanted.repo } else { file_name(&path) }, path })
    }

    /// Fetches from the repository `name`, with the same hub settings as the model.
    pub fn fetch_other(&self, name: &str, role: Role) -> Result<PathBuf> {
        Ok(self.hub.open().fetch(&RepoSpec { role, ..RepoSpec::parse(name)? })?)
    }

    /// Fetches a drafter from the model's repository, if the model came from the hub. The model's tag is ignored.
    pub fn fetch_companion(&self, kind: DrafterKind) -> Result<Option<PathBuf>> {
        let named = self.hf_repo.as_deref().map(RepoSpec::parse).transpose()?;
        named.map(|named| self.fetch_other(&named.repo, Role::Companion(kind))).transpose()
    }

    pub fn names_model(&self) -> bool {
        self.model.is_some() || self.hf_repo.is_some() || self.hf_file.is_some()
    }

    pub fn has_tokenizer(&self) -> bool {
        self.tokenizer.is_some()
    }

    pub fn tokenizer(&self) -> Result<Option<PathBuf>> {
        self.tokenizer.as_deref().map(|name| self.hub.locate(name, Role::Tokenizer)).transpose()
    }
}

#[derive(Args, Clone)]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// What to load a checkpoint as [default: binary or ternary if it is, f16 for BERT, else q8_0]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = weight_type_parser())]
    pub weight_type: Option<WeightType>,
    #[command(flatten)]
    pub kv: KvArgs,
    #[command(flatten)]
    pub device: DeviceArgs,
    /// Force a set of the CPU's kernels, and the CPU unless --device is given: amx, avx512, avxvnni, avx512bw, avx2 or portable
    #[arg(long)]
    isa: Option<Isa>,
    /// [-tb] Threads for prompts, and other steps of over 8 tokens [default: those of -t]
    #[arg(long, alias = "tb", value_name = "N")]
    threads_batch: Option<i64>,
    /// [-ub] The most prompt tokens in one step [default: 256]
    #[arg(long, alias = "ub", value_name = "N")]
    ubatch_size: Option<usize>,
    #[command(flatten)]
    ignored: IgnoredArgs,
}

impl ModelArgs {
    /// The load options for these flags. As in llama.cpp, a `threads` or `context` below 1 means the default.
    pub fn options(&self, threads: i64, context: usize) -> Result<Options> {
        self.ignored.warn_if_given();
        let types = self.kv.types();
        let mut options = Options::default();
        options.tokenizer = self.source.tokenizer()?;
        options.context = (context > 0).then_some(context);
        options.threads = Some(thread_count(threads));
        options.batch_threads = self.threads_batch.map(thread_count);
        options.isa = self.isa;
        options.step_tokens = self.ubatch_size;
        options.weight_type = self.weight_type;
        options.key_type = types.keys;
        options.value_type = types.values;
        self.device.apply(&mut options);
        Ok(options)
    }

    /// Loads only the weights of the model that `open` gives, for a command that takes the steps itself.
    pub fn load_bare(
        &self,
        runtime: &Runtime,
        open: impl FnOnce(&Options) -> Result<ModelFiles>,
        threads: i64,
        context: usize,
    ) -> Result<BareModel> {
        let mut options = self.options(threads, context)?;
        options.own_drafter = false;
        let loaded = runtime.load_bare(&open(&options)?, &options)?;
        self.device.warn_if_unmet(loaded.model.info());
        Ok(loaded)
    }

    /// Returns these flags, with each unset one taken from `base`.
    pub fn with_defaults_from(self, base: &Self) -> Self {
        let own = &self.source;
        let other = &base.source;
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
            kv: self.kv.with_defaults_from(&base.kv),
            device: self.device.with_defaults_from(&base.device),
            isa: self.isa.or(base.isa),
            threads_batch: self.threads_batch.or(base.threads_batch),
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
