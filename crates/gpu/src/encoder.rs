//! The launches of the operations that only encoders use.

use shohin_backend::{Activation, FullAttention, FullSegment, LayerNorm};

use crate::Kernel;
use crate::buffer::Buffer;
use crate::queue::{Queue, TABLE, bits};

/// The queries of one workgroup in `attend_fully.wgsl`.
const BUNDLE_QUERIES: usize = 8;

pub fn layer_norm(queue: &mut Queue, input: &Buffer, norm: &LayerNorm<Buffer>, out: &mut Buffer) {
    assert!(input.width == input.stride() && input.width == out.width);
    queue.launch(
        Kernel::LayerNorm,
        [input.rows, 1, 1],
        &[input.id(), norm.weight.id(), norm.bias.id(), out.output(input.rows)],
        &[input.width, bits(norm.epsilon)],
    );
}

pub fn add(queue: &mut Queue, addend: &Buffer, activation: Activation, sum: &mut Buffer) {
    assert!(addend.width == sum.width && [1, sum.rows].contains(&addend.rows));
    let vectors = sum.stride() / 4;
    queue.launch(
        Kernel::Add,
        [vectors.div_ceil(Kernel::Add.threads()), sum.rows, 1],
        &[addend.id(), sum.output(sum.rows)],
        &[vectors, if addend.rows == 1 { 0 } else { vectors }, activation as usize],
    );
}

pub fn attend(queue: &mut Queue, attention: &FullAttention<'_, Buffer>, out: &mut Buffer) {
    let &FullAttention { head_size, queries, keys, values, segments } = attention;
    let mut bundles = Vec::new();
    for FullSegment { queries, keys } in segments {
        let firsts = queries.clone().step_by(BUNDLE_QUERIES);
        bundles.extend(
            firsts.map(|first| [first, BUNDLE_QUERIES.min(queries.end - first), keys.start, keys.end]),
        );
    }
    let entries = queue.push_table(bundles.concat());
    queue.launch(
        Kernel::AttendFully,
        [bundles.len(), queries.width / head_size, 1],
        &[TABLE, queries.id(), keys.id(), values.id(), out.output(queries.rows)],
        &[entries, queries.stride(), head_size],
    );
}
