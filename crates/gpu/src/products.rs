//! Matrix products, and preparing their inputs.

use shohin_backend::{GROUP_ROWS, Input, Norm};
use shohin_tiles::Layout;

use crate::Kernel;
use crate::buffer::{Buffer, stride};
use crate::device::{FastPaths, Id};
use crate::kernels::{DECODE_BATCHES, can_sum_in_floats, span};
use crate::queue::{NONE, Queue, Scratch, TABLE, UNUSED, bits};
use crate::weights::{Matrix, Part, Rotation};

/// The strips and the tokens of one prefill workgroup.
const TILE_STRIPS: usize = 8;
const TILE_TOKENS: usize = 32;
const PANEL_TOKENS: usize = 8;
/// The most tokens for the decoding kernel: with tensor cores, and without.
const MAX_DECODE_TOKENS: [usize; 2] = [16, 32];
const TARGETS: usize = UNUSED.len();

/// How a product is combined with the output. The numbers must match `targets.wgsl`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Epilogue {
    Store = 0,
    Add = 1,
    /// `out = silu(out) * product`.
    Gate = 2,
    /// Two products, of which the first gates the second.
    Fused = 3,
}

/// Rows on the device, which need not be a [`Buffer`]'s.
#[derive(Clone, Copy)]
pub struct Rows {
    pub id: Id,
    pub count: usize,
    pub width: usize,
}

impl From<&Buffer> for Rows {
    fn from(buffer: &Buffer) -> Self {
        Self { id: buffer.id(), count: buffer.rows, width: buffer.width }
    }
}

/// The steps applied to each row before a product: norm, rotation, quantisation.
#[derive(Default)]
pub struct Preparation<'a> {
    pub norm: Option<&'a Norm<Buffer>>,
    pub rotation: Option<&'a Rotation>,
    pub is_inverse: bool,
    /// The layout of the weights to quantise for. `None` leaves rows of floats.
    pub layout: Option<Layout>,
}

impl Preparation<'_> {
    pub fn launch(&self, queue: &mut Queue, input: Rows, out: Id) {
        assert!(self.norm.is_none_or(|norm| norm.weight.width == input.width));
        let block = self.rotation.map_or(0, |rotation| rotation.block);
        let vectors = stride(input.width) / 4;
        let piece = Kernel::Prepare.threads().max(block / 4);
        let (norm, epsilon) = self.norm.map_or((UNUSED[0], 0.0), |norm| (norm.weight.id(), norm.epsilon));
        let factors = self.rotation.map_or(UNUSED[0], |rotation| rotation.factors.id());
        let (span, scale_group) = self.layout.map_or((0, 0), records);
        queue.launch(
            Kernel::Prepare,
            [vectors.div_ceil(piece), input.count, 1],
            &[input.id, norm, factors, out],
            &[
                input.width,
                vectors,
                piece,
                self.norm.is_some().into(),
                bits(epsilon),
                block,
                self.is_inverse.into(),
                span,
                scale_group,
            ],
        );
    }
}

/// The columns of a record, and the columns that share an activation scale (0 for floats).
fn records(layout: Layout) -> (usize, usize) {
    (span(layout), if layout.is_float() { 0 } else { layout.activation_group() })
}

/// Whether two matrices can share one prepared input.
fn are_alike(a: &Matrix, b: &Matrix) -> bool {
    records(a.layout) == records(b.layout) && a.rotation == b.rotation
}

/// A matrix, and the buffer for its product.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    matrix: &'a Matrix,
    out: Id,
}

impl<'a> Target<'a> {
    pub fn new(matrix: &'a Matrix, input: &Buffer, out: &mut Buffer) -> Self {
        assert!(input.width == matrix.columns && out.width == matrix.rows);
        Self { matrix, out: out.output(input.rows) }
    }
}

/// The parameters that all matrices in one launch share.
#[derive(Clone, Copy)]
struct Job {
    tokens: usize,
    records: Id,
    epilogue: Epilogue,
    gated_tile: usize,
    wanted: usize,
}

pub struct Matmul {
    pub paths: FastPaths,
}

impl Matmul {
    /// Neighbouring targets share the prepared input and a launch where they can. With `groups`, only those groups of
    /// rows are computed.
    pub fn multiply(
        &self,
        queue: &mut Queue,
        input: &Input<'_, Buffer>,
        targets: &[Target<'_>],
        epilogue: Epilogue,
        groups: Option<&[usize]>,
    ) {
        let wanted = groups.map_or(NONE, |groups| {
            let mut mask = vec![0; targets[0].matrix.rows.div_ceil(32 * GROUP_ROWS)];
            groups.iter().for_each(|group| mask[group / 32] |= 1 << (group % 32));
            queue.push_table(mask)
        });
        for targets in targets.chunk_by(|a, b| are_alike(a.matrix, b.matrix)) {
            let job = Job { wanted, ..self.prepare(queue, input, targets[0].matrix, epilogue) };
            let parts: Vec<_> = targets
                .iter()
                .flat_map(|&target| target.matrix.parts.iter().map(move |part| (target, part)))
                .collect();
            let can_share = |(a, a_part): &(Target<'_>, &Part), (b, b_part): &(Target<'_>, &Part)| {
                a.out != b.out && a.matrix.layout == b.matrix.layout && a_part.slab.id == b_part.slab.id
            };
            parts
                .chunk_by(can_share)
                .flat_map(|parts| parts.chunks(TARGETS))
                .for_each(|parts| self.launch(queue, job, parts));
        }
    }

    pub fn multiply_gated(
        &self,
        queue: &mut Queue,
        input: &Input<'_, Buffer>,
        gate: Target<'_>,
        up: &Matrix,
    ) {
        assert!((gate.matrix.rows, gate.matrix.columns) == (up.rows, up.columns));
        if let ([gate_part], [up_part]) = (&gate.matrix.parts[..], &up.parts[..])
            && gate.matrix.layout == up.layout
            && are_alike(gate.matrix, up)
            && gate_part.slab.id == up_part.slab.id
        {
            let job = Job {
                gated_tile: up_part.words.start / 4,
                ..self.prepare(queue, input, up, Epilogue::Fused)
            };
            return self.launch(queue, job, &[(gate, gate_part)]);
        }
        self.multiply(queue, input, &[gate], Epilogue::Store, None);
        self.multiply(queue, input, &[Target { matrix: up, ..gate }], Epilogue::Gate, None);
    }

    pub fn embed(&self, queue: &mut Queue, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        assert!(out.width == table.columns && tokens.iter().all(|&token| (token as usize) < table.rows));
        let kernel = Kernel::Embed(table.layout);
        let stride = out.stride();
        let out = out.output(tokens.len());
        let stored =
            if table.rotation.is_some() { queue.scratch(Scratch::Rows, tokens.len() * stride) } else { out };
        let listed = queue.push_table(tokens.iter().map(|&token| token as usize));
        for Part { slab, words, strips } in &table.parts {
            let params = [
                listed,
                words.start / 4,
                strips.start * GROUP_ROWS,
                strips.len() * GROUP_ROWS,
                table.columns,
                stride,
            ];
            queue.launch(
                kernel,
                [stride.div_ceil(kernel.threads()), tokens.len(), 1],
                &[slab.id, TABLE, stored],
                &params,
            );
        }
        if let Some(rotation) = &table.rotation {
            let unrotate =
                Preparation { rotation: Some(rotation), is_inverse: true, ..Preparation::default() };
            unrotate.launch(queue, Rows { id: stored, count: tokens.len(), width: table.columns }, out);
        }
    }

    fn prepare(
        &self,
        queue: &mut Queue,
        input: &Input<'_, Buffer>,
        matrix: &Matrix,
        epilogue: Epilogue,
    ) -> Job {
        let tokens = input.rows.rows;
        let layout = matrix.layout;
        let record_words = PANEL_TOKENS * (span(layout) / if layout.is_float() { 1 } else { 4 } + 2);
        let panels = tokens.next_multiple_of(TILE_TOKENS) / PANEL_TOKENS;
        let records = queue.scratch(Scratch::Records, panels * matrix.spans() * record_words);
        let preparation = Preparation {
            norm: input.norm,
            rotation: matrix.rotation.as_ref(),
            is_inverse: false,
            layout: Some(layout),
        };
        preparation.launch(queue, input.rows.into(), records);
        Job { tokens, records, epilogue, gated_tile: 0, wanted: NONE }
    }

    fn launch(&self, queue: &mut Queue, job: Job, parts: &[(Target<'_>, &Part)]) {
        let mut outs = UNUSED;
        let mut by_target = [[0; TARGETS]; 4];
        let mut strips = 0;
        for index in 0..TARGETS {
            if let Some((Target { matrix, out }, part)) = parts.get(index) {
                (outs[index], strips) = (*out, strips + part.strips.len());
                by_target[1][index] = part.words.start / 4;
                by_target[2][index] = part.strips.start * GROUP_ROWS / 4;
                by_target[3][index] = stride(matrix.rows) / 4;
            }
            by_target[0][index] = strips;
        }
        let (matrix, slab) = (parts[0].0.matrix, parts[0].1.slab.id);
        let (kernel, groups) = self.choose(matrix.layout, job, strips);
        let params = [
            by_target.as_flattened(),
            &[matrix.spans(), job.tokens, job.epilogue as usize, job.gated_tile, job.wanted],
        ];
        queue.launch(
            kernel,
            groups,
            &[slab, TABLE, job.records, outs[0], outs[1], outs[2], outs[3]],
            &params.concat(),
        );
    }

    fn choose(&self, layout: Layout, Job { tokens, wanted, .. }: Job, strips: usize) -> (Kernel, [usize; 3]) {
        let in_floats = self.paths.float_sums && can_sum_in_floats(layout);
        let few_rows = if in_floats { Kernel::FewFloatRows } else { Kernel::FewRows };
        let many_rows = if in_floats { Kernel::ManyFloatRows } else { Kernel::ManyRows };
        let few = |at_once: usize| (few_rows(layout, at_once), [strips, tokens.div_ceil(at_once), 1]);
        let uses_tensor_cores = self.paths.tensor_cores && !layout.is_float();
        // The prefill kernel uses one thread where the decoding kernel uses 32, so a narrow matrix would leave the
        // device idle.
        let is_for_tiles = tokens > MAX_DECODE_TOKENS[usize::from(!uses_tensor_cores)]
            && strips >= TILE_STRIPS
            && wanted == NONE;
        if !self.paths.kernels_by_rows {
            few(DECODE_BATCHES[1])
        } else if is_for_tiles {
            let kernel = if uses_tensor_cores { Kernel::TensorRows(layout) } else { many_rows(layout) };
            (kernel, [tokens.div_ceil(TILE_TOKENS), strips.div_ceil(TILE_STRIPS), 1])
        } else {
            few(DECODE_BATCHES.into_iter().find(|&at_once| tokens <= at_once).unwrap_or(PANEL_TOKENS))
        }
    }
}
