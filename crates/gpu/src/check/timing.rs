//! A small decoding benchmark for comparing devices.

use std::time::{Duration, Instant};

use shohin_backend::{Backend, Limits, Result};
use shohin_formats::BlockType;

use super::cases::Random;

/// Feed-forward layers of the size of Bonsai 4B's, and enough of them to overflow a cache.
const LAYERS: usize = 12;
const WIDTHS: [usize; 2] = [2560, 9728];
const STEPS: usize = 12;

/// The best time in which `backend` takes one token through some ternary layers.
pub fn time_sample<B: Backend>(backend: &mut B) -> Result<Duration> {
    let [width, inner_width] = WIDTHS;
    let mut random = Random::default();
    let matrices = load_sample(backend)?;
    let (norm, token) = (random.norm(backend, width)?, random.floats(width));
    let (mut residual, mut inner) = (backend.new_buffer(1, width)?, backend.new_buffer(1, inner_width)?);
    let step = |_| {
        let start = Instant::now();
        backend.write(&token, &mut residual);
        for layer in matrices.chunks(3) {
            backend.project_gated(norm.of(&residual), &layer[0], &layer[1], &mut inner);
            backend.project_add(&inner, &layer[2], &mut residual);
        }
        backend.synchronize().map(|()| start.elapsed())
    };
    (0..STEPS).map(step).try_fold(Duration::MAX, |best, time| Ok(best.min(time?)))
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
        [[width, inner_width], [inner_width, width]].map(|shape| random.tensor(BlockType::PQ2_0, shape));
    let tensors = [&expanding, &expanding, &contracting].repeat(LAYERS);
    backend.reserve_weights(tensors.iter().copied())?;
    tensors.into_iter().map(|tensor| backend.load_matrix(tensor, None)).collect()
}
