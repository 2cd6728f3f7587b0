//! The [`Backend`] operations on a GPU.

use std::sync::Arc;

use shohin_backend::{
    Attention, AttentionShape, Backend, Candidate, Convolution, Entries, Error, Input, Limits, Norm, Readout,
    Recurrence, RecurrenceShape, Result, RotaryPairs, Run, Segment, Side,
};
use shohin_formats::Tensor;

use crate::attention::{self, Attender, Page};
use crate::buffer::{Buffer, stride};
use crate::device::{Device, Facts};
use crate::kernels::{LARGEST_BLOCK, LARGEST_HEAD};
use crate::pool::{Pools, Slot};
use crate::products::{Finish, Multiplier, Preparation, Target};
use crate::queue::{SharedQueue, TABLE, UNUSED, bits};
use crate::ranking::Ranker;
use crate::recurrence::Recurrer;
use crate::weights::{Matrix, Rotation, Slabs, packed_words};
use crate::{Kernel, Traffic, limits};

/// The fast paths, each of which the self-check may find wanting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paths {
    /// A kernel for products that suits the number of rows, rather than one for all.
    pub kernels_by_rows: bool,
    /// Prefill on tensor cores.
    pub tensor_cores: bool,
    /// A step that recurs is kept, and replayed as a whole.
    pub replays: bool,
}

/// A GPU, as a back end for one model.
pub struct Gpu {
    pub(crate) queue: SharedQueue,
    pub(crate) facts: Arc<Facts>,
    threads: usize,
    slabs: Slabs,
    pools: Pools,
    multiplier: Multiplier,
    attender: Attender,
    recurrer: Recurrer,
    ranker: Ranker,
}

impl Gpu {
    /// With every fast path that the device has, none of them checked. `threads` pack the weights.
    pub(crate) fn new(device: Box<dyn Device>, facts: Facts, threads: usize) -> Result<Self> {
        let paths = Paths { kernels_by_rows: true, tensor_cores: facts.has_tensor_cores, replays: true };
        Ok(Self::on(SharedQueue::new(device, facts.most_words)?, Arc::new(facts), threads, paths))
    }

    fn on(queue: SharedQueue, facts: Arc<Facts>, threads: usize, paths: Paths) -> Self {
        Self {
            queue,
            facts,
            threads,
            slabs: Slabs::default(),
            pools: Pools::default(),
            multiplier: Multiplier::new(paths),
            attender: Attender::default(),
            recurrer: Recurrer::default(),
            ranker: Ranker::default(),
        }
    }

    /// A back end for another model, on the same device.
    pub fn sibling(&self) -> Self {
        Self::on(self.queue.clone(), self.facts.clone(), self.threads, self.paths())
    }

    /// Those in use.
    pub fn paths(&self) -> Paths {
        self.multiplier.paths
    }

    /// Chooses them, before anything is loaded.
    pub fn set_paths(&mut self, paths: Paths) {
        (self.multiplier.paths, self.queue.lock().replays) = (paths, paths.replays);
    }

    /// Allows no buffer to be larger than this, as if the device did not.
    pub fn limit_buffers(&self, bytes: usize) {
        self.queue.lock().most_words = self.facts.most_words.min(bytes / 4);
    }

    /// The device's free memory, if it can tell.
    pub fn free_bytes(&self) -> Option<usize> {
        let mut queue = self.queue.lock();
        queue.flush().ok().and_then(|()| queue.free_bytes())
    }

    /// The size of the largest buffer that it can have.
    pub fn most_buffer_bytes(&self) -> usize {
        4 * self.queue.lock().most_words
    }

    /// The most rows of this width that a buffer can have.
    pub fn most_rows(&self, width: usize) -> usize {
        self.queue.lock().most_words / stride(width)
    }

    /// Of this back end and its siblings, so far.
    pub fn traffic(&self) -> Traffic {
        self.queue.lock().traffic()
    }

    /// Makes this back end and its siblings fail from now on, as they do when the device does.
    pub fn abandon(&self, cause: &str) {
        self.queue.lock().fail(&Error::Lost(cause.to_owned()));
    }

    fn multiply(
        &mut self,
        input: Input<'_, Buffer>,
        targets: &[Target<'_>],
        finish: Finish,
        groups: Option<&[usize]>,
    ) {
        self.multiplier.multiply(&mut self.queue.lock(), &input, targets, finish, groups);
    }

    fn take_page(&mut self, shape: AttentionShape, original: Option<&Slot>) -> Result<Page> {
        let words = shape.page_bytes() / 4 / shape.layers.max(1);
        Ok(Page { slot: self.pools.take(&self.queue, shape.layers, words, original)?, shape })
    }
}

impl Backend for Gpu {
    type Matrix = Matrix;
    type Buffer = Buffer;
    type Page = Page;
    type State = Slot;
    type Rotation = Rotation;

    fn arithmetic(&self) -> String {
        let kernels = if self.paths().kernels_by_rows { "kernels" } else { "plain kernels" };
        format!("{}, {}, {kernels} {:016x}", self.facts.title, self.facts.software, Kernel::version())
    }

    fn name(&self) -> String {
        self.facts.title.clone()
    }

    fn describe(&self) -> String {
        format!("{}{}", self.facts.title, if self.paths().tensor_cores { ", tensor cores" } else { "" })
    }

    fn prepare_attention(&mut self, shape: AttentionShape) -> Result<()> {
        if shape.head_size > LARGEST_HEAD {
            let fault = format!(
                "a GPU takes heads of up to {LARGEST_HEAD}, and this model's are of {}",
                shape.head_size
            );
            return Err(Error::Unavailable(fault));
        }
        if shape.types.rotates(Side::Keys) {
            let rotation = self.new_rotation(shape.head_size, &vec![1.0; shape.heads * shape.head_size])?;
            self.attender.rotations.push(rotation);
        }
        Ok(())
    }

    fn new_rotation(&mut self, block: usize, signs: &[f32]) -> Result<Rotation> {
        assert!(block.is_power_of_two() && signs.len().is_multiple_of(block));
        if block > LARGEST_BLOCK {
            let fault =
                format!("a GPU rotates blocks of up to {LARGEST_BLOCK}, and this model's are of {block}");
            return Err(Error::Unavailable(fault));
        }
        let mut factors = self.new_buffer(1, signs.len())?;
        self.write(&Vec::from_iter(signs.iter().map(|sign| sign / (block as f32).sqrt())), &mut factors);
        Ok(Rotation { block, factors: Arc::new(factors) })
    }

    fn expect<'a>(&mut self, tensors: impl Iterator<Item = &'a Tensor>) -> Result<()> {
        let words: usize = tensors.filter(|tensor| tensor.rows() > 1).map(packed_words).sum();
        self.slabs.expected_words = words;
        match self.free_bytes() {
            Some(free) if free < 4 * words => Err(Error::OutOfMemory(4 * words - free)),
            _ => Ok(()),
        }
    }

    fn load_matrix(&mut self, tensor: &Tensor, rotation: Option<&Rotation>) -> Result<Matrix> {
        Ok(Matrix { rotation: rotation.cloned(), ..self.slabs.load(&self.queue, tensor, self.threads)? })
    }

    fn matrix_bytes(matrix: &Matrix) -> usize {
        matrix.bytes()
    }

    fn new_buffer(&mut self, capacity: usize, width: usize) -> Result<Buffer> {
        match self.most_rows(width) {
            most if capacity > most => Err(Error::Unavailable(format!(
                "this GPU's buffers hold at most {most} rows of {width}; lower -ub"
            ))),
            _ => Buffer::new(&mut self.queue.lock(), capacity, width),
        }
    }

    fn new_page(&mut self, shape: AttentionShape) -> Result<Page> {
        self.take_page(shape, None)
    }

    fn copy_page(&mut self, page: &Page) -> Result<Page> {
        self.take_page(page.shape, Some(&page.slot))
    }

    fn new_state(&mut self, shape: RecurrenceShape, original: Option<&Slot>) -> Result<Slot> {
        self.pools.take(&self.queue, shape.layers, shape.state_bytes() / 4 / shape.layers.max(1), original)
    }

    fn write(&mut self, values: &[f32], out: &mut Buffer) {
        out.write(&mut self.queue.lock(), values);
    }

    fn read<'a>(&'a self, buffer: &'a Buffer, row: usize) -> &'a [f32] {
        buffer.row(&self.queue, row)
    }

    fn will_read(&mut self, buffer: &mut Buffer) {
        buffer.fetch(&mut self.queue.lock());
    }

    fn rank(&mut self, logits: &mut Buffer) {
        self.ranker.rank(&mut self.queue.lock(), logits);
    }

    fn best<'a>(&'a self, logits: &'a Buffer, row: usize) -> Option<&'a [Candidate]> {
        logits.seen.ranking.as_ref()?.row(&self.queue, row)
    }

    fn finish(&self) -> Result<()> {
        self.queue.lock().flush()
    }

    fn health(&self) -> Result<()> {
        self.queue.lock().health()
    }

    fn gather<'a>(
        &mut self,
        rows: impl ExactSizeIterator<Item = (&'a Buffer, usize)>,
        column: usize,
        out: &mut Buffer,
    ) {
        let (out_stride, out_width, out) = (out.stride(), out.width, out.output(rows.len()));
        let mut rows: Vec<_> = rows.enumerate().collect();
        rows.sort_by_key(|(_, (input, _))| input.id());
        for rows in rows.chunk_by(|(_, (a, _)), (_, (b, _))| a.id() == b.id()) {
            let (_, (input, _)) = rows[0];
            assert!(column + input.width <= out_width && rows.iter().all(|(_, (_, row))| *row < input.rows));
            let places =
                rows.iter().map(|(out_row, (_, row))| [row * input.stride(), out_row * out_stride + column]);
            self.queue.lock().gather(input.id(), out, places, input.width);
        }
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        self.multiplier.embed(&mut self.queue.lock(), table, tokens, out);
    }

    fn normalize(&mut self, input: &Buffer, norm: &Norm<Buffer>, out: &mut Buffer) {
        assert_eq!(input.width, out.width);
        let preparation = Preparation { norm: Some(norm), ..Preparation::default() };
        preparation.launch(&mut self.queue.lock(), input.into(), out.output(input.rows));
    }

    fn project<const N: usize>(&mut self, input: Input<'_, Buffer>, products: [(&Matrix, &mut Buffer); N]) {
        let targets = products.map(|(matrix, out)| Target::new(matrix, input.rows, out));
        self.multiply(input, &targets, Finish::Store, None);
    }

    fn project_groups(
        &mut self,
        input: Input<'_, Buffer>,
        matrix: &Matrix,
        groups: &[usize],
        out: &mut Buffer,
    ) {
        let target = Target::new(matrix, input.rows, out);
        self.multiply(input, &[target], Finish::Store, Some(groups));
    }

    fn project_add(&mut self, input: &Buffer, matrix: &Matrix, sum: &mut Buffer) {
        assert_eq!(sum.rows, input.rows);
        self.multiply(input.into(), &[Target::new(matrix, input, sum)], Finish::Add, None);
    }

    fn project_gated(&mut self, input: Input<'_, Buffer>, gate: &Matrix, up: &Matrix, out: &mut Buffer) {
        self.multiplier.multiply_gated(
            &mut self.queue.lock(),
            &input,
            Target::new(gate, input.rows, out),
            up,
        );
    }

    fn rotate(
        &mut self,
        heads: &mut Buffer,
        head_size: usize,
        norm: Option<&Norm<Buffer>>,
        pairs: RotaryPairs,
        turns: &Buffer,
    ) {
        let (weight, epsilon) = norm.map_or((UNUSED[0], 0.0), |norm| (norm.weight.id(), norm.epsilon));
        let [has_norm, are_adjacent] = [norm.is_some(), pairs == RotaryPairs::Adjacent].map(usize::from);
        self.queue.lock().launch(
            Kernel::Rope,
            [heads.width / head_size, heads.rows, 1],
            &[weight, turns.id(), heads.output(heads.rows)],
            &[
                heads.stride(),
                head_size,
                has_norm,
                bits(epsilon),
                turns.stride(),
                turns.width / 2,
                are_adjacent,
            ],
        );
    }

    fn store(&mut self, entries: &Entries<'_, Self>, segments: &mut [Segment<'_, Self>]) {
        attention::store(&mut self.queue.lock(), entries, segments);
    }

    fn attend(&mut self, attention: &Attention<'_, Self>, segments: &[Segment<'_, Self>], out: &mut Buffer) {
        self.attender.attend(&mut self.queue.lock(), attention, segments, out);
    }

    fn recur(
        &mut self,
        recurrence: &Recurrence<'_, Self>,
        runs: &mut [Run<'_, Self>],
        readout: Option<Readout<'_, Self>>,
    ) {
        self.recurrer.recur(&mut self.queue.lock(), recurrence, runs, readout);
    }

    fn convolve(&mut self, convolution: &Convolution<'_, Self>, input: &Buffer, out: &mut Buffer) {
        let (&Convolution { base, shifts, blocks, adds }, mut queue) = (convolution, self.queue.lock());
        assert!(
            input.width == out.width
                && blocks.iter().map(ExactSizeIterator::len).sum::<usize>() == input.rows
        );
        let reaches = queue
            .tabulate(blocks.iter().flat_map(|block| (1..=block.len()).map(|reach| reach.min(base.rows))));
        queue.launch(
            Kernel::Convolve,
            [input.width.div_ceil(Kernel::Convolve.threads()), input.rows, 1],
            &[TABLE, base.id(), shifts.id(), input.id(), out.output(input.rows)],
            &[reaches, input.width, input.stride(), shifts.stride(), shifts.width / base.rows, adds.into()],
        );
    }

    fn measure_limits(&mut self, matrices: &[&Matrix]) -> Limits {
        let weights =
            matrices.iter().flat_map(|matrix| &matrix.parts).map(|part| (part.slab.id, part.words.clone()));
        limits::measure(&mut self.queue.lock(), weights.collect(), self.paths().tensor_cores)
    }
}
