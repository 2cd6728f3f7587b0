//! The choices that are made once for a model.

use std::path::PathBuf;

use shohin_backend::{KvType, KvTypes};
use shohin_cpu::Isa;
use shohin_engine::Pooling;

/// How to load and run a model. Only `device`, `weight_type`, `key_type`, `value_type`, `tokenizer`, `chat_template`,
/// `pooling` and the options for images have any effect on its output.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// The most tokens of prompt and answer together. By default, as many as the model was made for:
    /// memory is taken only as they are used.
    pub context: Option<usize>,
    /// Where the model runs.
    pub device: Device,
    /// The CPU's threads: by default, one for each physical performance core that the process may use. Models that ask
    /// for the same number share one pool.
    pub threads: Option<usize>,
    /// The threads for a step of more than eight tokens, such as part of a prompt: by default, as many as `threads`.
    pub batch_threads: Option<usize>,
    /// The CPU's instruction set: by default, the fastest that it has, other than AMX. Naming one makes [`Device::Auto`] take the CPU.
    pub isa: Option<Isa>,
    /// The most prompt tokens to read in one step.
    pub step_tokens: Option<usize>,
    /// What to turn a checkpoint's matrices into. By default binary and ternary ones are packed without loss, and others
    /// become `Q8_0`, or `F16` in a BERT model. A GGUF file is used as it is.
    pub weight_type: Option<WeightType>,
    /// How the KV cache stores keys; by default as f16.
    pub key_type: KvType,
    /// How the KV cache stores values; by default as f16.
    pub value_type: KvType,
    /// A `tokenizer.json`, a SentencePiece model or a folder with one, in place of the model's. A model that has none takes
    /// the one beside it.
    pub tokenizer: Option<PathBuf>,
    /// A Jinja chat template, in place of the file's.
    pub chat_template: Option<String>,
    /// The vision projector (mmproj) that lets it read images. By default, a checkpoint's own, or the one beside a GGUF file.
    pub projector: Option<PathBuf>,
    /// Whether to use a projector at all. On by default. Its weights are read only when the first image comes.
    pub reads_images: bool,
    /// Whether the projector runs on the CPU, wherever the model does. Off by default.
    pub projector_on_cpu: bool,
    /// The fewest tokens that an image becomes; by default 8.
    pub image_min_tokens: Option<usize>,
    /// The most; by default 1,024 for Bonsai's projector. Small print needs 2,048 or more.
    pub image_max_tokens: Option<usize>,
    /// How it makes embeddings, in place of what its file states. Setting it lets a chat model make them too.
    pub pooling: Option<Pooling>,
    /// What guesses ahead: an MTP head, a DFlash or DSpark drafter, or a smaller model with the same tokens.
    /// The file says which.
    pub drafter: Option<PathBuf>,
    /// Whether a smaller model that guesses ahead runs on the CPU, wherever the model does. Off by default.
    pub drafter_on_cpu: bool,
    /// Whether an MTP head in the model's own file guesses ahead, if there is no `drafter`. On by default.
    pub own_drafter: bool,
    /// Whether to guess ahead from repeats in the prompt and the answer. On by default.
    pub lookup: bool,
    /// How many of the latest tokens of earlier requests the lookup searches too. By default none, since a user
    /// who sees which guesses were accepted could then work out what others have asked.
    pub lookup_history: usize,
    /// The requests that run at once; by default 8.
    pub parallel: usize,
    /// The further requests that may wait; by default 128. More are refused.
    pub queue: usize,
    /// The most memory for the KV and recurrent state of running and cached requests. By default, all the models on a device
    /// share what is left once their weights are loaded: 60% of the host's memory, or all but a margin of a GPU's.
    pub cache_bytes: Option<usize>,
    /// Whether to keep what a request has read and written, for later ones. On by default.
    pub prefix_cache: bool,
    /// A folder in which the prefix cache is kept too, and found again after a restart. It is made if need be, and may be shared by
    /// several models and processes. Dropping the model waits for what is still being written.
    pub cache_dir: Option<PathBuf>,
    /// The most that `cache_dir` may hold; by default 16 GiB.
    pub cache_dir_bytes: u64,
}

impl Options {
    pub(crate) fn image_tokens(&self) -> shohin_image::TokenLimits {
        shohin_image::TokenLimits { min: self.image_min_tokens, max: self.image_max_tokens }
    }

    pub(crate) fn kv_types(&self) -> KvTypes {
        KvTypes { keys: self.key_type, values: self.value_type }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            context: None,
            device: Device::Auto,
            threads: None,
            batch_threads: None,
            isa: None,
            step_tokens: None,
            weight_type: None,
            key_type: KvType::F16,
            value_type: KvType::F16,
            tokenizer: None,
            chat_template: None,
            projector: None,
            reads_images: true,
            projector_on_cpu: false,
            image_min_tokens: None,
            image_max_tokens: None,
            pooling: None,
            drafter: None,
            drafter_on_cpu: false,
            own_drafter: true,
            lookup: true,
            lookup_history: 0,
            parallel: 8,
            queue: 128,
            cache_bytes: None,
            prefix_cache: true,
            cache_dir: None,
            cache_dir_bytes: 16 << 30,
        }
    }
}

/// What a model runs on. Devices differ a little in their results, and each is always the same as itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// A GPU that passes its self-check and is faster than the CPU, or else the CPU. The choice is remembered.
    #[default]
    Auto,
    /// The processor.
    Cpu,
    /// `cuda`, `vulkan` or `metal`; an id such as `Vulkan1`; or part of a GPU's name. If it cannot be used, that is an error.
    Gpu(String),
}

/// A type that a checkpoint can be loaded as.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WeightType {
    /// 8.5 bits a weight.
    Q8_0,
    /// 4.5 bits a weight.
    Q4_0,
    /// Half precision.
    F16,
    /// Brain floating point.
    Bf16,
    /// Single precision.
    F32,
}
