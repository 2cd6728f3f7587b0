//! llama.cpp's flags that change nothing here. Those that ask for something missing get a warning.

use clap::Args;

#[derive(Args, Clone)]
#[command(next_help_heading = "Accepted for llama.cpp's sake")]
pub struct IgnoredArgs {
    /// [-td, -tbd, -cd, -ctkd, -ctvd] The drafter has the model's threads and context, and q8_0 KV if the model's is quantised
    #[arg(long, value_name = "VALUE", aliases = [
        "td", "threads-batch-draft", "tbd", "ctx-size-draft", "cd",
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
    /// With KVarN, the first tile and the unfinished one are exact, and no more
    #[arg(long, value_name = "N")]
    kv_tail_tokens: Option<String>,
    /// Quantised keys are rotated, and not centred
    #[arg(long, value_name = "PATH")]
    kv_mean_center: Option<String>,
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
    /// There is no warm-up
    #[arg(long)]
    no_warmup: bool,
    /// [-bs] A GPU always picks out the best tokens, and the CPU draws one
    #[arg(long, alias = "bs")]
    backend_sampling: bool,
    /// Chats always use a Jinja template
    #[arg(long)]
    no_jinja: bool,
    /// An answer ends when the context is full
    #[arg(long)]
    context_shift: bool,
    /// There is never a context shift; --mmap is accepted too
    #[arg(long, alias = "mmap")]
    no_context_shift: bool,
    /// A projector is never fetched from an address
    #[arg(long, value_name = "URL")]
    mmproj_url: Option<String>,
    /// [-ctxcp] Snapshots are bounded in bytes, by --cache-ram
    #[arg(long, aliases = ["ctxcp", "swa-checkpoints"], value_name = "N")]
    ctx_checkpoints: Option<String>,
    /// [-sm, -mg, -ts] A model is never split. Nor do --numa, --prio, --keep and -lv do anything
    #[arg(long, value_name = "VALUE", aliases = [
        "sm", "main-gpu", "mg", "tensor-split", "ts", "numa", "prio", "keep", "lv", "log-verbosity",
    ])]
    split_mode: Option<String>,
    /// [-nkvo] KV is always on the model's device, and is whole (--swa-full)
    #[arg(long, aliases = ["nkvo", "swa-full"])]
    no_kv_offload: bool,
    /// [-fit] Memory is taken as used, so there is nothing to fit; nor has HTTP any use for --threads-http
    #[arg(long, alias = "threads-http", value_name = "VALUE", num_args = 0..=1)]
    fit: Option<String>,
    /// There is no Mirostat, and no dynamic temperature (--dynatemp-*)
    #[arg(long, value_name = "VALUE", aliases = ["mirostat-lr", "mirostat-ent", "dynatemp-range", "dynatemp-exp"])]
    mirostat: Option<String>,
}

impl IgnoredArgs {
    pub fn warn_if_given(&self) {
        let notices = [
            (self.mlock, "--mlock has no effect, so the system may swap the weights out"),
            (
                self.kv_tail_tokens.is_some(),
                "--kv-tail-tokens has no effect: only the first tile and the unfinished one are exact",
            ),
            (
                self.kv_mean_center.is_some(),
                "--kv-mean-center has no effect: quantised keys are rotated, and not centred",
            ),
            (self.split_mode.is_some(), "-sm, -mg, -ts, --numa, --prio, --keep and -lv have no effect"),
            (self.no_jinja, "--no-jinja has no effect: chats use the model's Jinja template"),
            (self.context_shift, "--context-shift has no effect: an answer ends when the context is full"),
            (
                self.mmproj_url.is_some(),
                "--mmproj-url has no effect: download the file, and name it with --mmproj",
            ),
            (
                self.ctx_checkpoints.is_some(),
                "--ctx-checkpoints has no effect: --cache-ram bounds the snapshots, in bytes",
            ),
            (
                self.cache_reuse > Some(0),
                "--cache-reuse has no effect: only prefixes are reused, which changes no output",
            ),
            (
                self.mirostat.is_some(),
                "--mirostat and --dynatemp-* have no effect: there are no such samplers",
            ),
        ];
        notices.into_iter().filter(|(is_due, _)| *is_due).for_each(|(_, notice)| log::warn!("{notice}"));
    }
}
