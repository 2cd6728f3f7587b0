//! A small benchmark for comparing devices.

use std::time::{Duration, Instant};

use shohin_backend::{Backend, Limits, Result};
use shohin_formats::BlockType;

use super::cases::Random;

/// Feed-forward layers of the size of Bonsai 4B's, and enough of them to overflow a cache.
const LAYERS: usize = 12;
const WIDTHS: [usize; 2] = [2560, 9728];
const PROMPT_TOKENS: usize = 128;

/// The best times in which a back end takes tokens through some ternary layers.
#[derive(Clone, Copy, Debug)]
pub struct SampleTimes {
    /// For one token.
    pub decoding: Duration,
    /// For a prompt.
    pub prefill: Duration,
}

/// Times `backend` on the sample.
pub fn time_sample<B: Backend>(backend: &mut B) -> Result<SampleTimes> {
    let [width, inner_width] = WIDTHS;
    let mut random = Random::default();
    let matrices = load_sample(backend)?;
    let (norm, tokens) = (random.norm(backend, width)?, random.floats(PROMPT_TOKENS * width));
    let mut residual = backend.new_buffer(PROMPT_TOKENS, width)?;
    let mut inner = backend.new_buffer(PROMPT_TOKENS, inner_width)?;
    let mut best_time = |rows: usize, steps: usize| {
        let step = |_| {
            let start = Instant::now();
            backend.write(&tokens[..rows * width], &mut residual);
            for layer in matrices.chunks(3) {
                backend.project_gated(norm.of(&residual), &layer[0], &layer[1], &mut inner);
                backend.project_add(&inner, &layer[2], &mut residual);
            }
            backend.synchronize().map(|()| start.elapsed())
        };
        (0..steps).map(step).try_fold(Duration::MAX, |best, time| time.map(|time| best.min(time)))
    };
    Ok(SampleTimes { decoding: best_time(1, 12)?, prefill: best_time(PROMPT_TOKENS, 3)? })
}

/// Measures a back end's bandwidth and int8 throughput on the benchmark's layers.
pub fn measure_sample<B: Backend>(backend: &mut B) -> Result<Limits> {
    let matrices = load_sample(backend)?;
    let limits = backend.measure_limits(&Vec::from_iter(&matrices));
    backend.health().map(|()| limits)
}

fn load_sample<B: Backend>(backend: &mut B) -> Result<Vec<B::Matrix>> {
    let [width, inner_width] = WIDTHS;
    let mut random = Random::default();
    let [expanding, contracting] =
        [[width, inner_width], [inner_width, width]].map(|shape| random.tensor(BlockType::PTQ1_0, shape));
    let tensors = [&expanding, &expanding, &contracting].repeat(LAYERS);
    backend.reserve_weights(tensors.iter().copied());
    tensors.into_iter().map(|tensor| backend.load_matrix(tensor, None)).collect()
}
