//! The [`Backend`] operations on the CPU.

use shohin_backend::{
    Activation, Attention, AttentionShape, Backend, Candidate, Convolution, Error, FullAttention, GROUP_ROWS,
    Input, KvEntries, LayerNorm, Limits, Norm, Readout, Recurrence, RecurrenceShape, RecurrentSegment,
    Result, RotaryPairs, Segment, TimedOperation,
};
use shohin_formats::Tensor;
use shohin_tiles::Layout;

use crate::attention;
use crate::buffer::Buffer;
use crate::convolution::convolve_row;
use crate::isa::{Isa, Tier};
use crate::kernels::add::Add;
use crate::kernels::hadamard::{Hadamard, Rotation};
use crate::kernels::norm::{self, RmsNorm};
use crate::kernels::product::{Epilogue, Target};
use crate::kernels::rope::Rope;
use crate::matmul::{Matmul, Outputs};
use crate::matrix::{Matrix, matrix_bytes};
use crate::memory::Arena;
use crate::page::{self, HeadRotations, Page};
use crate::pool::{Pool, Threads};
use crate::recurrence::{Scratch, State};
use crate::simd::LANES;
use crate::{full_attention, limits, loader, plan, top_logits};

/// The CPU back end's [name](Backend::name).
pub const NAME: &str = "CPU";
/// Keys the caches on disk. Change it if any bit of a result, or the layout of a page or a state, changes.
const ARITHMETIC: &str = if cfg!(target_family = "wasm") { "wasm 1" } else { "cpu 1" };
const MAX_THREADS: usize = 1024;
/// Fewer rows than this are not worth handing to another thread.
const MIN_CHUNK_ROWS: usize = 4;

/// The processor, as a back end.
pub struct Cpu {
    isa: Isa,
    tier: Tier,
    pool: Pool,
    arena: Arena,
    matmul: Matmul,
    scratch: Scratch,
    attention: attention::Scratch,
    head_rotations: HeadRotations,
    reported_slow_layout: bool,
}

impl Cpu {
    /// A back end on some threads, with the given kernels or else the [preferred](Isa::preferred) ones.
    pub fn new(isa: Option<Isa>, threads: impl Into<Threads>) -> Result<Self> {
        let isa = isa.unwrap_or_else(Isa::preferred);
        let tier = Tier::new(isa).ok_or_else(|| unavailable(isa))?;
        let threads: Threads = threads.into();
        let counts = [threads.decoding, threads.batch];
        if let Some(count) = counts.into_iter().find(|count| !(1..=MAX_THREADS).contains(count)) {
            return Err(Error::Unavailable(format!("cannot use {count} threads; choose 1 to {MAX_THREADS}")));
        }
        let pool = Pool::new(threads).map_err(|error| {
            let count = threads.decoding.max(threads.batch);
            Error::Unavailable(format!("cannot start {count} threads ({error}); use fewer"))
        })?;
        Self::with_pool(isa, tier, pool)
    }

    /// A single-threaded back end to check a GPU against. It does not warn of slow layouts, since the weights are
    /// synthetic.
    pub fn reference() -> Result<Self> {
        Ok(Self { reported_slow_layout: true, ..Self::new(None, 1)? })
    }

    /// A back end for another model, on the same thread pool. Two spinning pools would compete for the cores.
    pub fn sibling(&self) -> Result<Self> {
        Self::with_pool(self.isa, self.tier, self.pool.clone())
    }

    fn with_pool(isa: Isa, tier: Tier, pool: Pool) -> Result<Self> {
        Ok(Self {
            isa,
            tier,
            pool,
            arena: Arena::default(),
            matmul: Matmul::new()?,
            scratch: Scratch::default(),
            attention: attention::Scratch::default(),
            head_rotations: HeadRotations::new(),
            reported_slow_layout: false,
        })
    }

    /// The kernels in use.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// The most memory that `tensor` takes once packed, assuming that it does not fall back to `Ternary64`.
    pub fn packed_bytes(tensor: &Tensor) -> usize {
        matrix_bytes(Layout::preferred(tensor.block_type, tensor.columns()), tensor.rows(), tensor.columns())
    }

    fn multiply(&mut self, input: &Input<'_, Buffer>, targets: &[Target<'_>], outputs: Outputs) {
        self.matmul.multiply(self.tier, &mut self.pool, input, targets, outputs);
    }

    /// Resizes `out` to `rows` rows, and calls `job` in parallel on each padded row.
    fn for_each_row(
        &mut self,
        operation: &'static str,
        out: &mut Buffer,
        rows: usize,
        job: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let out = out.share(rows);
        self.pool.operation(operation, rows, |pool| {
            pool.split(rows, MIN_CHUNK_ROWS, |chunk| {
                // SAFETY: the pool gives each row to one thread.
                chunk.for_each(|row| job(row, unsafe { out.part(row, 0, out.stride) }));
            });
        });
    }
}

fn unavailable(isa: Isa) -> Error {
    let mut others = Isa::available();
    let cause =
        if others.contains(&isa) { "the system refuses this process" } else { "this processor lacks" };
    others.retain(|&other| other != isa);
    let names: Vec<_> = others.iter().map(Isa::to_string).collect();
    Error::Unavailable(format!("{cause} {}; --isa can be {}", isa.title(), names.join(", ")))
}

fn target<'a>(matrix: &'a Matrix, input: &Buffer, out: &'a mut Buffer, epilogue: Epilogue) -> Target<'a> {
    assert_eq!(out.width(), matrix.rows);
    Target { matrix, strips: None, out: out.share(input.rows()), epilogue }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Buffer = Buffer;
    type Page = Page;
    type State = State;
    type Rotation = Rotation;

    const COPIES_TO_READ: bool = false;

    fn arithmetic(&self) -> String {
        ARITHMETIC.to_owned()
    }

    fn name(&self) -> String {
        NAME.to_owned()
    }

    fn describe(&self) -> String {
        let Threads { decoding, batch } = self.pool.counts();
        let plural = if decoding == 1 { "" } else { "s" };
        let for_batches = if batch == decoding { String::new() } else { format!(" ({batch} for prompts)") };
        format!("CPU, {} kernels, {decoding} thread{plural}{for_batches}", self.isa.title())
    }

    fn new_rotation(&mut self, block: usize, signs: &[f32]) -> Result<Rotation> {
        Ok(Rotation::new(block, signs))
    }

    fn load_matrix(&mut self, tensor: &Tensor, rotation: Option<&Rotation>) -> Result<Matrix> {
        let matrix = loader::load(tensor, self.tier, &mut self.arena, &mut self.pool)?;
        let need = match matrix.packing.layout {
            Layout::Ternary64 => Some("a scale for every 64 weights"),
            Layout::Ternary if plan::packing(self.tier, Layout::Ternary).layout == Layout::Trits => {
                Some("two bits a weight, since some are not -1, 0 or 1")
            }
            _ => None,
        };
        if let Some(need) = need.filter(|_| !std::mem::replace(&mut self.reported_slow_layout, true)) {
            log::warn!("{} needs {need}, so it and any like it run a little slower", tensor.name);
        }
        Ok(Matrix { rotation: rotation.cloned(), ..matrix })
    }

    fn matrix_bytes(matrix: &Matrix) -> usize {
        matrix.strips() * matrix.strip_bytes
    }

    fn new_buffer(&mut self, capacity: usize, width: usize) -> Result<Buffer> {
        self.matmul.reserve(capacity, width)?;
        Buffer::new(capacity, width)
    }

    fn new_page(&mut self, shape: AttentionShape) -> Result<Page> {
        Page::new(shape)
    }

    fn copy_page(&mut self, page: &Page) -> Result<Page> {
        page.copy()
    }

    fn new_state(&mut self, shape: RecurrenceShape, original: Option<&State>) -> Result<State> {
        State::new(shape, original)
    }

    fn write(&mut self, values: &[f32], out: &mut Buffer) {
        let rows = values.chunks_exact(out.width());
        out.rows_mut(rows.len()).zip(rows).for_each(|(out, row)| out.copy_from_slice(row));
    }

    fn read<'a>(&'a self, buffer: &'a Buffer, row: usize) -> &'a [f32] {
        buffer.row(row)
    }

    fn select_top_logits(&mut self, logits: &mut Buffer) {
        self.pool.operation("top logits", logits.rows(), |pool| {
            logits.top_logits = top_logits::select(self.tier, pool, logits);
        });
    }

    fn top_logits<'a>(&'a self, logits: &'a Buffer, row: usize) -> Option<&'a [Candidate]> {
        logits.top_logits.get(row).map(Vec::as_slice).filter(|best| !best.is_empty())
    }

    fn gather<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = (&'a Buffer, usize)>,
        column: usize,
        out: &mut Buffer,
    ) {
        for (out, (input, row)) in out.rows_mut(rows.len()).zip(rows) {
            out[column..][..input.width()].copy_from_slice(input.row(row));
        }
    }

    fn copy_rows(&mut self, input: &Buffer, first: usize, out: &mut Buffer) {
        let rows = out.rows().max(first + input.rows());
        for (row, out) in (0..input.rows()).zip(out.rows_mut(rows).skip(first)) {
            out.copy_from_slice(input.row(row));
        }
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        let tier = self.tier;
        let width = out.width();
        self.for_each_row("embedding", out, tokens.len(), |row, values| {
            table.decode_row(tokens[row] as usize, &mut values[..width]);
            if let Some(rotation) = &table.rotation {
                tier.run(Hadamard { values, rotation, inverse: true });
            }
        });
    }

    fn normalize(&mut self, input: &Buffer, norm: &Norm<Buffer>, out: &mut Buffer) {
        assert_eq!(input.width(), norm.weight.width());
        let tier = self.tier;
        self.for_each_row("norms and quantising", out, input.rows(), |row, values| {
            values.copy_from_slice(input.padded_row(row));
            tier.run(RmsNorm {
                values,
                weight: norm.weight.padded_row(0),
                width: input.width(),
                epsilon: norm.epsilon,
            });
        });
    }

    fn layer_norm(&mut self, input: &Buffer, norm: &LayerNorm<Buffer>, out: &mut Buffer) {
        let (tier, width) = (self.tier, input.width());
        assert!(width.is_multiple_of(LANES) && width == norm.weight.width());
        let (weight, bias, epsilon) = (norm.weight.row(0), norm.bias.row(0), norm.epsilon);
        self.for_each_row("norms and quantising", out, input.rows(), |row, out| {
            tier.run(norm::LayerNorm {
                input: input.row(row),
                weight,
                bias,
                epsilon,
                out: &mut out[..width],
            });
        });
    }

    fn add(&mut self, addend: &Buffer, activation: Activation, sum: &mut Buffer) {
        assert!(addend.width() == sum.width() && [1, sum.rows()].contains(&addend.rows()));
        let tier = self.tier;
        self.for_each_row("biases and activations", sum, sum.rows(), |row, values| {
            tier.run(Add { values, addend: addend.padded_row(row % addend.rows()), activation });
        });
    }

    fn project<const N: usize>(&mut self, input: Input<'_, Buffer>, products: [(&Matrix, &mut Buffer); N]) {
        let targets = products.map(|(matrix, out)| target(matrix, input.rows, out, Epilogue::Store));
        self.multiply(&input, &targets, Outputs::Separate);
    }

    fn project_groups(
        &mut self,
        input: Input<'_, Buffer>,
        matrix: &Matrix,
        groups: &[usize],
        out: &mut Buffer,
    ) {
        const { assert!(GROUP_ROWS == LANES) };
        assert!(groups.is_sorted_by(|a, b| a < b));
        out.rows_mut(input.rows.rows()).for_each(|row| row.fill(f32::NEG_INFINITY));
        let target = Target { strips: Some(groups), ..target(matrix, input.rows, out, Epilogue::Store) };
        self.multiply(&input, &[target], Outputs::Separate);
    }

    fn project_add(&mut self, input: &Buffer, matrix: &Matrix, sum: &mut Buffer) {
        assert_eq!(sum.rows(), input.rows());
        self.multiply(&input.into(), &[target(matrix, input, sum, Epilogue::Add)], Outputs::Separate);
    }

    fn project_gated(&mut self, input: Input<'_, Buffer>, gate: &Matrix, up: &Matrix, out: &mut Buffer) {
        assert_eq!(gate.rows, up.rows);
        let gate = target(gate, input.rows, out, Epilogue::Store);
        self.multiply(
            &input,
            &[gate, Target { matrix: up, epilogue: Epilogue::Gate, ..gate }],
            Outputs::Common,
        );
    }

    fn rope(
        &mut self,
        heads: &mut Buffer,
        head_size: usize,
        norm: Option<&Norm<Buffer>>,
        pairs: RotaryPairs,
        cos_sin: &Buffer,
    ) {
        let tier = self.tier;
        let width = heads.width();
        self.for_each_row("rotary positions", heads, heads.rows(), |row, values| {
            let values = &mut values[..width];
            if let Some(norm) = norm {
                tier.run(RmsNorm {
                    values,
                    weight: norm.weight.row(0),
                    width: head_size,
                    epsilon: norm.epsilon,
                });
            }
            tier.run(Rope { values, head_size, pairs, cos_sin: cos_sin.row(row) });
        });
    }

    fn store_kv(&mut self, entries: &KvEntries<'_, Self>, segments: &mut [Segment<'_, Self>]) {
        let rotations = self.head_rotations.of(entries.shape);
        self.pool.operation("storing KV", entries.keys.rows(), |pool| {
            page::store(self.tier, pool, rotations, entries, segments);
        });
    }

    fn attend(&mut self, attention: &Attention<'_, Self>, segments: &[Segment<'_, Self>], out: &mut Buffer) {
        let rotations = self.head_rotations.of(attention.shape);
        self.pool.operation("attention", attention.queries.rows(), |pool| {
            self.attention.attend(self.tier, pool, rotations, attention, segments, out);
        });
    }

    fn attend_fully(&mut self, attention: &FullAttention<'_, Buffer>, out: &mut Buffer) {
        self.pool.operation("attention", attention.queries.rows(), |pool| {
            full_attention::attend(self.tier, pool, attention, out);
        });
    }

    fn delta_net(
        &mut self,
        recurrence: &Recurrence<'_, Self>,
        segments: &mut [RecurrentSegment<'_, Self>],
        readout: Option<Readout<'_, Self>>,
    ) {
        let rows = recurrence.qkv.rows();
        self.pool.operation("convolution", rows, |pool| {
            self.scratch.convolve(self.tier, pool, recurrence, segments)
        });
        self.pool.operation("DeltaNet", rows, |pool| {
            self.scratch.advance(self.tier, pool, recurrence, segments, readout)
        });
    }

    fn convolve(&mut self, convolution: &Convolution<'_, Self>, input: &Buffer, out: &mut Buffer) {
        assert_eq!(input.width(), out.width());
        self.for_each_row("convolution", out, input.rows(), |row, out| {
            convolve_row(convolution, input, row, out)
        });
    }

    fn measure_limits(&mut self, matrices: &[&Matrix]) -> Limits {
        limits::measure(self.tier, &mut self.pool, matrices)
    }

    fn start_profile(&mut self, threads: usize) {
        self.pool.start_profile(threads);
    }

    fn take_profile(&mut self) -> Vec<TimedOperation> {
        self.pool.take_profile()
    }
}
