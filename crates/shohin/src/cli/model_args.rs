//! The flags that say which model to use, and how to load it.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use shohin_engine::DrafterKind;

use crate::hub::{Hub, Role, Wanted};
use crate::loading::{self, Loaded};
use crate::{Isa, Options, WeightType};

#[derive(Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct SourceArgs {
    /// A GGUF file or a folder of safetensors. With no model named, Ternary-Bonsai-1.7B is fetched
    #[arg(short, long, value_name = "PATH", conflicts_with_all = ["hf_repo", "hf_file"])]
    pub model: Option<PathBuf>,
    /// [-hf] A hub repository; the tag picks one of its GGUF files
    #[arg(long, aliases = ["hf", "hfr"], value_name = "REPO[:TAG]")]
    pub hf_repo: Option<String>,
    /// [-hff] An exact file in that repository
    #[arg(long, alias = "hff", value_name = "FILE")]
    hf_file: Option<String>,
    /// [-hft] A hub token, in place of HF_TOKEN
    #[arg(long, alias = "hft", value_name = "TOKEN")]
    hf_token: Option<String>,
    /// Use only what is in the hub cache
    #[arg(long)]
    offline: bool,
}

/// A model on disk, and what to call it.
pub struct Source {
    pub path: PathBuf,
    pub name: String,
}

impl SourceArgs {
    pub fn resolve(&self) -> Result<Source> {
        let file_name =
            |path: &Path| path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        if let Some(path) = &self.model {
            return Ok(Source { name: file_name(path), path: path.clone() });
        }
        let hub = self.hub();
        let (path, wanted) = match &self.hf_repo {
            Some(name) => {
                let wanted = Wanted { file: self.hf_file.clone(), ..Wanted::parse(name)? };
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
        Ok(self.hub().fetch(&Wanted { role, ..Wanted::parse(name)? })?)
    }

    /// A drafter from the model's repository, if it came from one. The model's tag says nothing of it.
    pub fn fetch_companion(&self, kind: DrafterKind) -> Result<Option<PathBuf>> {
        let repo = self.hf_repo.as_deref().and_then(|name| name.split(':').next());
        repo.map(|repo| self.fetch_beside(repo, Role::Companion(kind))).transpose()
    }

    fn hub(&self) -> Hub {
        Hub::new(self.hf_token.clone(), self.offline)
    }
}

#[derive(Args, Clone)]
pub struct ModelArgs {
    #[command(flatten)]
    pub source: SourceArgs,
    /// What to load safetensors as [default: q8_0]
    #[arg(long, value_name = "TYPE", ignore_case = true, value_parser = weight_type_parser())]
    pub weight_type: Option<WeightType>,
    /// Force a set of kernels: avx512, avxvnni, avx512bw, avx2 or portable
    #[arg(long)]
    isa: Option<Isa>,
    /// [-ub] The most prompt tokens in one step [default: 256]
    #[arg(long, alias = "ub", value_name = "N")]
    ubatch_size: Option<usize>,
    #[command(flatten)]
    ignored: IgnoredArgs,
}

/// Flags from llama.cpp command lines that have nothing to change here.
#[derive(Args, Clone)]
#[command(next_help_heading = "Accepted for llama.cpp's sake")]
struct IgnoredArgs {
    /// [-ngl] There is no GPU back end
    #[arg(long, aliases = ["ngl", "gpu-layers"], value_name = "N")]
    n_gpu_layers: Option<String>,
    /// [-ngld] The same, for the drafter
    #[arg(long, aliases = ["ngld", "gpu-layers-draft", "spec-draft-ngl"], value_name = "N")]
    n_gpu_layers_draft: Option<String>,
    /// [-td, -tbd, -cd, -devd, -ctkd, -ctvd] The drafter has the model's threads, context, device and KV type
    #[arg(long, value_name = "VALUE", aliases = [
        "td", "threads-batch-draft", "tbd", "ctx-size-draft", "cd", "device-draft", "devd",
        "cache-type-k-draft", "ctkd", "cache-type-v-draft", "ctvd",
    ])]
    threads_draft: Option<String>,
    /// Drafts share the sampler's noise. The --spec-ngram-* lengths are accepted too: the lookup has none
    #[arg(long, value_name = "VALUE", aliases = [
        "spec-ngram-mod-n-match", "spec-ngram-mod-n-min", "spec-ngram-mod-n-max",
        "spec-ngram-simple-size-n", "spec-ngram-simple-size-m", "spec-ngram-map-k-size-n",
        "spec-ngram-map-k-size-m", "spec-ngram-map-k4v-size-n", "spec-ngram-map-k4v-size-m",
    ])]
    spec_draft_sampling: Option<String>,
    /// Speculation is on by default
    #[arg(long)]
    spec_default: bool,
    /// [-kvu] Requests always share one KV cache, and are always batched continuously
    #[arg(long, aliases = ["kvu", "cont-batching", "cb"])]
    kv_unified: bool,
    /// Only prefixes are reused: shifting cached keys would change the output
    #[arg(long, value_name = "N")]
    cache_reuse: Option<usize>,
    /// [-fa] Attention always runs page by page
    #[arg(long, alias = "fa", value_name = "MODE", num_args = 0..=1, value_parser = ["on", "off", "auto", "1", "0"])]
    flash_attn: Option<String>,
    /// [-ctk] Keys are stored as f16
    #[arg(long, alias = "ctk", value_name = "TYPE")]
    cache_type_k: Option<String>,
    /// [-ctv] Values are stored as f16
    #[arg(long, alias = "ctv", value_name = "TYPE")]
    cache_type_v: Option<String>,
    /// Prompts are cut into steps by -ub alone
    #[arg(short, long, value_name = "N")]
    batch_size: Option<usize>,
    /// Chats always use the model's template
    #[arg(long)]
    jinja: bool,
    /// Weights are always read into memory
    #[arg(long)]
    no_mmap: bool,
    /// Weights are never locked in memory
    #[arg(long)]
    mlock: bool,
    /// [-tb] Prompts are read on the threads of -t
    #[arg(long, alias = "tb", value_name = "N")]
    threads_batch: Option<i64>,
    /// There is no warm-up
    #[arg(long)]
    no_warmup: bool,
    /// Sampling always runs on the CPU
    #[arg(long)]
    backend_sampling: bool,
}

impl ModelArgs {
    /// `threads` and `context` are as llama.cpp takes them: anything below 1 means the default.
    pub fn options(&self, threads: i64, context: usize) -> Options {
        self.ignored.give_notice();
        Options {
            context: (context > 0).then_some(context),
            threads: Some(thread_count(threads)),
            isa: self.isa,
            step_tokens: self.ubatch_size,
            weight_type: self.weight_type,
            ..Options::default()
        }
    }

    pub fn load(&self, source: &Source, threads: i64, context: usize) -> Result<Loaded> {
        Ok(loading::load(&source.path, &self.options(threads, context))?)
    }

    /// These flags, with those of `base` for whatever they leave open.
    pub fn over(self, base: &Self) -> Self {
        let SourceArgs { model, hf_repo, hf_token, offline, .. } = &self.source;
        let same_model = model.is_none() && hf_repo.is_none();
        let (hf_token, offline) =
            (hf_token.clone().or(base.source.hf_token.clone()), *offline || base.source.offline);
        let hf_file = self.source.hf_file.clone().or(base.source.hf_file.clone().filter(|_| same_model));
        Self {
            source: SourceArgs {
                hf_file,
                hf_token,
                offline,
                ..if same_model { base.source.clone() } else { self.source }
            },
            weight_type: self.weight_type.or(base.weight_type.filter(|_| same_model)),
            isa: self.isa.or(base.isa),
            ubatch_size: self.ubatch_size.or(base.ubatch_size),
            ignored: self.ignored,
        }
    }
}

impl IgnoredArgs {
    fn give_notice(&self) {
        let mut gpu_layers = [&self.n_gpu_layers, &self.n_gpu_layers_draft].into_iter().flatten();
        if gpu_layers.any(|layers| layers != "0" && layers != "auto") {
            log::warn!(
                "there is no GPU back end, so -ngl and -ngld have no effect and everything runs on the CPU"
            );
        }
        if let Some(kind) =
            [&self.cache_type_k, &self.cache_type_v].into_iter().flatten().find(|&kind| kind != "f16")
        {
            log::warn!("the KV cache is f16, not {kind}, which is not supported");
        }
        if self.mlock {
            log::warn!("--mlock has no effect, so the system may swap the weights out");
        }
    }
}

/// The threads that `-t` asks for.
pub fn thread_count(flag: i64) -> usize {
    usize::try_from(flag).ok().filter(|&threads| threads > 0).unwrap_or_else(shohin_cpu::default_threads)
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
