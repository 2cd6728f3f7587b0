//! Gated DeltaNet. In each layer a state is its matrices, and then the earlier inputs of its convolution, the oldest first.

use shohin_backend::{Readout, Recurrence, RecurrenceShape, Run};

use crate::kernels::DELTA_HEADS;
use crate::queue::{Memory, Queue, TABLE, UNUSED, bits};
use crate::{Gpu, Kernel};

#[derive(Default)]
pub struct Recurrer {
    convolved: Option<Memory>,
}

impl Recurrer {
    pub fn recur(
        &mut self,
        queue: &mut Queue,
        recurrence: &Recurrence<'_, Gpu>,
        runs: &[Run<'_, Gpu>],
        readout: Option<Readout<'_, Gpu>>,
    ) {
        let &Recurrence { shape, layer, weights, mixed, alphas, betas } = recurrence;
        let RecurrenceShape { key_heads, value_heads, head_size, taps, .. } = shape;
        let (norm, gates, out, reading) = match readout {
            Some(Readout { norm, gates, grouped, out }) => (
                norm.weight.id(),
                gates.id(),
                out.output(mixed.rows),
                [1, grouped.into(), bits(norm.epsilon)],
            ),
            None => (UNUSED[0], UNUSED[0], UNUSED[1], [0; 3]),
        };
        let runs: Vec<_> = runs.iter().filter(|run| !run.rows.is_empty()).collect();
        let Some(pool) = runs.first().map(|run| run.state.layer(layer)) else { return };
        let convolved = queue.scratch(&mut self.convolved, mixed.rows * (shape.channels() + 4 * value_heads));
        let sizes = [head_size / 4, key_heads, value_heads, taps];

        let history = |run: &Run<'_, Gpu>| (run.state.first + shape.value_width() * head_size) / 4;
        let rows: Vec<_> = runs
            .iter()
            .flat_map(|run| run.rows.clone().enumerate().map(|(index, row)| [row, index, history(run)]))
            .collect();
        let params =
            [&[queue.tabulate(rows.concat())][..], &sizes, &[alphas.stride(), bits(weights.epsilon)]]
                .concat();
        let [convolution, rates, biases] =
            [&weights.convolution, &weights.decay_rates, &weights.decay_biases].map(|buffer| buffer.id());
        queue.launch(
            Kernel::ShortConvolution,
            [shape.channels() / head_size, rows.len(), 1],
            &[TABLE, mixed.id(), convolution, alphas.id(), betas.id(), rates, biases, pool, convolved],
            &params,
        );

        let listed = runs
            .iter()
            .flat_map(|run| [run.rows.start, run.rows.len(), run.state.first / 4, (!run.tentative).into()]);
        let params = [&[queue.tabulate(listed)][..], &sizes, &reading].concat();
        let largest =
            DELTA_HEADS.into_iter().find(|&largest| head_size <= largest).expect("no head is larger");
        queue.launch(
            Kernel::Delta(largest),
            [value_heads, runs.len(), 1],
            &[TABLE, mixed.id(), convolved, norm, gates, pool, out],
            &params,
        );
    }
}
