//! Repacks a tensor into a matrix, on all the threads.

use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use shohin_backend::Result;
use shohin_formats::Tensor;
use shohin_tiles::{Layout, PackOutcome, STRIP_ROWS, trits};

use crate::isa::Tier;
use crate::matrix::{BAND_STRIPS, Matrix, matrix_bytes};
use crate::memory::{Arena, Shared};
use crate::plan;
use crate::pool::Pool;

/// Loads `tensor` in the fastest packing for `tier` that can hold its values.
pub fn load(tensor: &Tensor, tier: Tier, arena: &mut Arena, pool: &mut Pool) -> Result<Matrix> {
    let (rows, columns) = (tensor.rows(), tensor.columns());
    let mut packing = plan::packing(tier, Layout::preferred(tensor.block_type, columns));
    loop {
        let mut matrix = Matrix {
            packing,
            rows,
            columns,
            strip_bytes: packing.layout.strip_bytes(columns),
            tiles: arena.take(matrix_bytes(packing.layout, rows, columns))?,
            has_twos: false,
            rotation: None,
        };
        packing = match fill(tensor, &mut matrix, pool)? {
            PackOutcome::Done => return Ok(matrix),
            PackOutcome::Needs(layout) => layout.into(),
        };
        arena.give_back(matrix.tiles);
    }
}

fn fill(tensor: &Tensor, matrix: &mut Matrix, pool: &mut Pool) -> Result<PackOutcome> {
    let Matrix { packing, strip_bytes, .. } = *matrix;
    let tiles = Shared::new(matrix.tiles.as_mut_slice());
    let first_failure = Mutex::new(None);
    let has_twos = AtomicBool::new(false);
    pool.split(tensor.rows().div_ceil(STRIP_ROWS), BAND_STRIPS, |strips| {
        // SAFETY: the pool gives each strip to one thread.
        let out = unsafe { tiles.part(strips.start * strip_bytes, strips.len() * strip_bytes) };
        match packing.pack(tensor, strips.start, strip_bytes, out) {
            Ok(PackOutcome::Done) if packing.layout == Layout::Ternary && trits::has_twos(out) => {
                has_twos.store(true, Relaxed);
            }
            Ok(PackOutcome::Done) => {}
            failure => _ = first_failure.lock().expect("packing does not panic").get_or_insert(failure),
        }
    });
    matrix.has_twos = has_twos.into_inner();
    Ok(first_failure.into_inner().expect("packing does not panic").unwrap_or(Ok(PackOutcome::Done))?)
}
