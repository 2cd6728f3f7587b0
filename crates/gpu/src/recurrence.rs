//! Gated DeltaNet. In each layer a state is its matrices, and then the earlier inputs of its convolution, the oldest first.

use shohin_backend::{Backend, Readout, Recurrence, RecurrenceShape, RecurrentSegment};

use crate::Kernel;
use crate::buffer::Buffer;
use crate::kernels::DELTA_HEADS;
use crate::pool::Slot;
use crate::queue::{Queue, Scratch, TABLE, UNUSED, bits};

pub fn delta_net<B: Backend<Buffer = Buffer, State = Slot>>(
    queue: &mut Queue,
    recurrence: &Recurrence<'_, B>,
    segments: &[RecurrentSegment<'_, B>],
    readout: Option<Readout<'_, B>>,
) {
    let &Recurrence { shape, layer, weights, qkv, alphas, betas } = recurrence;
    let RecurrenceShape { key_heads, value_heads, head_size, taps, .. } = shape;
    let (norm, gates, out, reading) = match readout {
        Some(Readout { norm, gates, grouped, out }) => {
            (norm.weight.id(), gates.id(), out.output(qkv.rows), [1, grouped.into(), bits(norm.epsilon)])
        }
        None => (UNUSED[0], UNUSED[0], UNUSED[1], [0; 3]),
    };
    let segments: Vec<_> = segments.iter().filter(|segment| !segment.rows.is_empty()).collect();
    let Some(pool) = segments.first().map(|segment| segment.state.layer(layer)) else { return };
    let convolved = queue.scratch(Scratch::Rows, qkv.rows * (shape.channels() + 4 * value_heads));
    let sizes = [head_size / 4, key_heads, value_heads, taps];

    let history =
        |segment: &RecurrentSegment<'_, B>| (segment.state.first() + shape.value_width() * head_size) / 4;
    let rows: Vec<_> = segments
        .iter()
        .flat_map(|segment| {
            segment.rows.clone().enumerate().map(|(index, row)| [row, index, history(segment)])
        })
        .collect();
    let params =
        [&[queue.push_table(rows.concat())][..], &sizes, &[alphas.stride(), bits(weights.epsilon)]].concat();
    let [convolution, rates, biases] =
        [&weights.convolution, &weights.decay_rates, &weights.decay_biases].map(|buffer| buffer.id());
    queue.launch(
        Kernel::ShortConvolution,
        [shape.channels() / head_size, rows.len(), 1],
        &[TABLE, qkv.id(), convolution, alphas.id(), betas.id(), rates, biases, pool, convolved],
        &params,
    );

    let listed = segments.iter().flat_map(|segment| {
        [segment.rows.start, segment.rows.len(), segment.state.first() / 4, (!segment.tentative).into()]
    });
    let params = [&[queue.push_table(listed)][..], &sizes, &reading].concat();
    let largest = DELTA_HEADS.into_iter().find(|&largest| head_size <= largest).expect("no head is larger");
    queue.launch(
        Kernel::Delta(largest),
        [value_heads, segments.len(), 1],
        &[TABLE, qkv.id(), convolved, norm, gates, pool, out],
        &params,
    );
}
