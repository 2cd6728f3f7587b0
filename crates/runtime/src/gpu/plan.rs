//! How a GPU's memory is shared out, worked out before anything is loaded.
//!
//! Nothing here is estimated from a model's shape. The model is loaded on a device that only counts, and takes its
//! largest step there, so the plan has exactly what a real device will be asked for.

use std::fmt;

use indicatif::{HumanBytes, HumanCount};
use shohin_backend::Error as BackendError;
use shohin_engine::{Model, ModelInfo, Result, Sequence, Span};
use shohin_gpu::{Gpu, Usage};

use crate::Workload;

/// Left for the driver's compiled kernels and staging buffers, and for other programs.
const MARGIN_BYTES: usize = 256 << 20;
/// Unless a context was asked for, weights are packed tighter, and slower to unpack, only to reach this many tokens.
const AMPLE_TOKENS: usize = 16_384;

/// What a GPU has to offer, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct GpuMemory {
    /// What can still be allocated.
    pub free: usize,
    /// What other models hold as KV, which they share with a new one.
    pub held_kv: usize,
    /// Whether the memory is the host's, of which every other program needs some.
    pub is_shared: bool,
    /// The size of the largest buffer.
    pub max_buffer: usize,
}

impl GpuMemory {
    /// A card of its own with this much free, and no small limit on a buffer.
    pub fn of_card(free: usize) -> Self {
        Self {
            free,
            held_kv: 0,
            is_shared: false,
            max_buffer: usize::try_from(16u64 << 30).unwrap_or(usize::MAX),
        }
    }

    /// What `gpu` has now. A driver that cannot tell is taken to use the host's memory.
    pub fn of(gpu: &Gpu) -> shohin_backend::Result<Self> {
        let reported = gpu.free_bytes();
        let unknown = || {
            BackendError::Unavailable(
                "neither its driver nor the system says how much memory is free".to_owned(),
            )
        };
        Ok(Self {
            free: reported.or_else(shohin_platform::available_memory).ok_or_else(unknown)?,
            held_kv: gpu.usage()?.kv,
            is_shared: gpu.shares_memory() || reported.is_none(),
            max_buffer: gpu.max_buffer_bytes(),
        })
    }
}

/// What a model and its drafter will take on a GPU, in bytes.
#[derive(Clone, Debug)]
pub struct MemoryPlan {
    /// Whether ternary weights take 1.75 bits, rather than 2.125.
    pub packs_trits: bool,
    /// The most tokens in a step. A device with small buffers gets fewer than were asked for.
    pub step_rows: usize,
    /// The matrices.
    pub weights: usize,
    /// Everything else that a step needs.
    pub buffers: usize,
    /// What is left unused.
    pub margin: usize,
    /// The most that KV and recurrent states may take, those of other models included.
    pub kv: usize,
    /// The longest sequence that fits in `kv`.
    pub tokens: usize,
    /// What a dry run allocated.
    pub usage: Usage,
    memory: GpuMemory,
    least_tokens: usize,
}

impl MemoryPlan {
    /// The plan for `workload`, which may not [fit](Self::fits). It depends on nothing but these two arguments.
    pub fn new(workload: &Workload<'_>, memory: GpuMemory) -> Result<Self> {
        let wanted_tokens = workload.wanted_context.unwrap_or(AMPLE_TOKENS.min(workload.context()));
        let roomy = Self::with_packing(workload, memory, false)?;
        if roomy.tokens >= wanted_tokens {
            return Ok(roomy);
        }
        let tight = Self::with_packing(workload, memory, true)?;
        let is_better = tight.weights < roomy.weights && (tight.tokens > roomy.tokens || !roomy.fits());
        Ok(if is_better { tight } else { roomy })
    }

    /// Whether the device is large enough to be of use.
    pub fn fits(&self) -> bool {
        self.tokens >= self.least_tokens
    }

    /// An error that gives the figures, if room for `tokens` is too little.
    pub(super) fn require_room(&self, tokens: usize) -> shohin_backend::Result<()> {
        if tokens >= self.least_tokens {
            return Ok(());
        }
        Err(BackendError::Unavailable(format!(
            "it has no room for {} tokens ({self}); use a smaller model, -c or -ctk and -ctv, or close other programs",
            HumanCount(self.least_tokens as u64)
        )))
    }

    fn with_packing(workload: &Workload<'_>, memory: GpuMemory, packs_trits: bool) -> Result<Self> {
        let device = Gpu::dry_run(memory.max_buffer)?;
        let step_rows = workload.step_rows.min(device.max_rows(workload.model.config.vocabulary).max(1));
        let mut models = Vec::new();
        for loader in [&workload.model].into_iter().chain(&workload.small_model) {
            let backend = device.sibling().packing_trits(packs_trits);
            let mut model = loader.clone().load(backend, workload.context().max(step_rows), step_rows)?;
            take_largest_step(&mut *model)?;
            models.push(model);
        }
        let usage = device.usage()?;
        let weights: usize = models.iter().map(|model| model.info().all_weight_bytes()).sum();
        let fixed = usage.total - usage.kv + usage.rounding;

        let left = (memory.free + memory.held_kv).saturating_sub(fixed);
        let margin = if memory.is_shared { MARGIN_BYTES.max(left / 4) } else { MARGIN_BYTES };
        // Other models give KV back only when a request needs it, which is too late for the weights.
        let left = if memory.free < fixed + MARGIN_BYTES { 0 } else { left.saturating_sub(margin) };
        let info = models[0].info();
        let share = largest_layer_share(info);
        // A layer's KV is one buffer, and while that grows its old and new forms both exist.
        let kv = (left as f64 / (1.0 + share)).min(memory.max_buffer as f64 / share) as usize;
        Ok(Self {
            packs_trits,
            step_rows,
            weights,
            buffers: fixed - weights,
            margin: margin + (kv as f64 * share) as usize,
            kv,
            tokens: info.tokens_in(kv),
            usage,
            memory,
            least_tokens: workload.least_tokens(),
        })
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [free, weights, buffers, margin, kv] =
            [self.memory.free, self.weights, self.buffers, self.margin, self.kv]
                .map(|bytes| HumanBytes(bytes as u64));
        let packing = if self.packs_trits { " at 1.75 bits" } else { "" };
        write!(
            f,
            "{free} free: {weights} of weights{packing}, {buffers} of buffers, a margin of {margin}, and {kv} of KV for {} tokens",
            HumanCount(self.tokens as u64)
        )
    }
}

/// Scratch memory is taken when an operation first needs it, and a full step needs the most.
fn take_largest_step(model: &mut dyn Model) -> Result<()> {
    let ModelInfo { step_rows, logit_rows, .. } = *model.info();
    let sequence = &mut Sequence::default();
    model.run(&mut [Span {
        sequence,
        tokens: &vec![0; step_rows],
        logits: logit_rows,
        tentative: false,
        image: None,
    }])
}

/// The largest part of a page that one layer has.
fn largest_layer_share(info: &ModelInfo) -> f64 {
    let layer_bytes = info.parts().map(|shape| shape.page_bytes() / shape.layers);
    layer_bytes.max().unwrap_or(0) as f64 / info.page_bytes() as f64
}
