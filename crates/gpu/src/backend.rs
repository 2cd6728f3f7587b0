//! The [`Backend`] operations on a GPU.

use std::sync::Arc;

use shohin_backend::{
    Activation, Attention, AttentionShape, Backend, Candidate, Convolution, Error, FullAttention, Input,
    KvEntries, KvSide, LayerNorm, Limits, Norm, Readout, Recurrence, RecurrenceShape, RecurrentSegment,
    Result, RotaryPairs, Segment,
};
use shohin_formats::Tensor;

use crate::attention::{self, Attender, Page};
use crate::buffer::{Buffer, stride};
use crate::device::{Device, DeviceInfo, FastPaths};
use crate::kernels::{LARGEST_BLOCK, LARGEST_HEAD};
use crate::pool::{Contents, Pools, Slot};
use crate::products::{Epilogue, Matmul, Preparation, Target};
use crate::queue::{ScratchSizes, SharedQueue, TABLE, UNUSED, bits};
use crate::top_logits::TopLogitsSelector;
use crate::weights::{Matrix, Rotation, Slabs};
use crate::{Kernel, Traffic, encoder, limits, recurrence};

/// A GPU, as a back end for one model.
pub struct Gpu {
    pub(crate) queue: SharedQueue,
    pub(crate) device_info: Arc<DeviceInfo>,
    threads: usize,
    slabs: Slabs,
    pools: Pools,
    matmul: Matmul,
    attender: Attender,
    top_logits_selector: TopLogitsSelector,
}

/// The memory that all the models on a device have allocated, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Everything, KV included.
    pub total: usize,
    /// The buffers for KV and recurrent states, whether or not they are full.
    pub kv: usize,
    /// What a driver is likely to add to the total, by rounding large buffers up to whole pages.
    pub rounding: usize,
    /// The scratch memory that is a part of the total.
    pub scratch: ScratchSizes,
}

impl Gpu {
    /// Enables every fast path that is surely faster, unchecked. `threads` threads pack the weights.
    pub(crate) fn new(device: Box<dyn Device>, device_info: DeviceInfo, threads: usize) -> Result<Self> {
        let tensor_cores = device_info.has_tensor_cores;
        let paths = FastPaths { kernels_by_rows: true, tensor_cores, replays: true, float_sums: false };
        Ok(Self::on(
            SharedQueue::new(device, &device_info)?,
            Pools::default(),
            Arc::new(device_info),
            threads,
            paths,
        ))
    }

    fn on(
        queue: SharedQueue,
        pools: Pools,
        device_info: Arc<DeviceInfo>,
        threads: usize,
        paths: FastPaths,
    ) -> Self {
        Self {
            queue,
            device_info,
            threads,
            slabs: Slabs::default(),
            pools,
            matmul: Matmul { paths },
            attender: Attender::default(),
            top_logits_selector: TopLogitsSelector::default(),
        }
    }

    /// A back end for another model, on the same device.
    pub fn sibling(&self) -> Self {
        Self::on(
            self.queue.clone(),
            self.pools.sibling(),
            self.device_info.clone(),
            self.threads,
            self.paths(),
        )
    }

    /// With `packs_trits`, ternary weights take 1.75 bits rather than 2.125. The results are the same bits.
    pub fn packing_trits(mut self, packs_trits: bool) -> Self {
        self.slabs.packs_trits = packs_trits;
        self
    }

    /// Whether the device's memory is the host's.
    pub fn shares_memory(&self) -> bool {
        self.device_info.shares_memory
    }

    /// What is allocated, once all that has been dropped is freed.
    pub fn usage(&self) -> Result<Usage> {
        let mut queue = self.queue.lock();
        queue.flush()?;
        let [total, rounding] = queue.allocated_bytes();
        Ok(Usage { total, kv: 4 * self.pools.of_device().words(), rounding, scratch: queue.scratch_sizes() })
    }

    /// Allocates the scratch memory that a [dry run](Self::dry_run) needed, so that no step can fail for lack of it.
    pub fn reserve_scratch(&self, sizes: ScratchSizes) -> Result<()> {
        self.queue.lock().reserve_scratch(sizes)
    }

    /// Bounds the buffers for KV of all the models on the device. A driver may spill to the host rather than refuse.
    pub fn limit_kv(&self, bytes: usize) {
        self.pools.of_device().limit = bytes / 4;
    }

    /// The fast paths in use.
    pub fn paths(&self) -> FastPaths {
        self.matmul.paths
    }

    /// Chooses the fast paths. Call it before anything is loaded.
    pub fn set_paths(&mut self, paths: FastPaths) {
        (self.matmul.paths, self.queue.lock().replays) = (paths, paths.replays);
    }

    /// For tests in other crates: lowers the largest buffer size, to imitate a smaller device.
    #[doc(hidden)]
    pub fn limit_buffers(&self, bytes: usize) {
        self.queue.lock().max_words = self.device_info.max_words.min(bytes / 4);
    }

    /// The device's free memory, if the driver reports it.
    pub fn free_bytes(&self) -> Option<usize> {
        let mut queue = self.queue.lock();
        queue.flush().ok().and_then(|()| queue.free_bytes())
    }

    /// The size of the largest buffer that the device allows.
    pub fn max_buffer_bytes(&self) -> usize {
        4 * self.queue.lock().max_words
    }

    /// The most rows of this width that a buffer can have.
    pub fn max_rows(&self, width: usize) -> usize {
        self.queue.lock().max_words / stride(width)
    }

    /// For tests in other crates: the transfers and launches of this back end and its siblings so far.
    #[doc(hidden)]
    pub fn traffic(&self) -> Traffic {
        self.queue.lock().traffic()
    }

    /// For tests in other crates: makes this back end and its siblings fail from now on, as if the device were lost.
    #[doc(hidden)]
    pub fn abandon(&self, cause: &str) {
        self.queue.lock().fail(&Error::Lost(cause.to_owned()));
    }

    fn multiply(
        &mut self,
        input: Input<'_, Buffer>,
        targets: &[Target<'_>],
        epilogue: Epilogue,
        groups: Option<&[usize]>,
    ) {
        self.matmul.multiply(&mut self.queue.lock(), &input, targets, epilogue, groups);
    }

    fn take_page(&mut self, shape: AttentionShape, original: Option<&Slot>) -> Result<Page> {
        let words = shape.page_bytes() / 4 / shape.layers.max(1);
        Ok(Page {
            slot: self.pools.take(
                &self.queue,
                Contents::Pages(shape.open()),
                [shape.layers, words],
                original,
            )?,
            shape,
        })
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
        format!(
            "{}, {}, {kernels} {:016x}",
            self.device_info.title,
            self.device_info.software,
            Kernel::version()
        )
    }

    fn is_dry_run(&self) -> bool {
        self.device_info.is_dry_run
    }

    fn name(&self) -> String {
        self.device_info.title.clone()
    }

    fn describe(&self) -> String {
        let FastPaths { tensor_cores, float_sums, .. } = self.paths();
        let notes = [(tensor_cores, ", tensor cores"), (float_sums, ", sums in floats")];
        notes.iter().filter(|(applies, _)| *applies).fold(self.name(), |text, (_, note)| text + note)
    }

    fn prepare_attention(&mut self, shape: AttentionShape) -> Result<()> {
        if shape.head_size > LARGEST_HEAD {
            let fault = format!(
                "a GPU takes heads of up to {LARGEST_HEAD}, and this model's are of {}",
                shape.head_size
            );
            return Err(Error::Unavailable(fault));
        }
        if shape.types.rotates(KvSide::Keys) {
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

    fn reserve_weights<'a>(&mut self, tensors: impl Iterator<Item = &'a Tensor>) {
        self.slabs.expect(tensors, self.queue.lock().max_words);
    }

    fn load_matrix(&mut self, tensor: &Tensor, rotation: Option<&Rotation>) -> Result<Matrix> {
        Ok(Matrix { rotation: rotation.cloned(), ..self.slabs.load(&self.queue, tensor, self.threads)? })
    }

    fn matrix_bytes(matrix: &Matrix) -> usize {
        matrix.bytes()
    }

    fn new_buffer(&mut self, capacity: usize, width: usize) -> Result<Buffer> {
        match self.max_rows(width) {
            most if capacity > most => Err(Error::Unavailable(format!(
                "this GPU's buffers hold at most {most} rows of {width}; lower -ub"
            ))),
            _ => {
                let mut queue = self.queue.lock();
                // A model's norms are loaded through the table, a buffer at a time.
                if queue.is_table_long() {
                    queue.flush()?;
                }
                Buffer::new(&mut queue, capacity, width)
            }
        }
    }

    fn new_page(&mut self, shape: AttentionShape) -> Result<Page> {
        self.take_page(shape, None)
    }

    fn copy_page(&mut self, page: &Page) -> Result<Page> {
        self.take_page(page.shape, Some(&page.slot))
    }

    fn new_state(&mut self, shape: RecurrenceShape, original: Option<&Slot>) -> Result<Slot> {
        let words = shape.state_bytes() / 4 / shape.layers.max(1);
        self.pools.take(&self.queue, Contents::States(shape), [shape.layers, words], original)
    }

    fn write(&mut self, values: &[f32], out: &mut Buffer) {
        out.write(&mut self.queue.lock(), values);
    }

    fn read<'a>(&'a self, buffer: &'a Buffer, row: usize) -> &'a [f32] {
        buffer.row(&self.queue, row)
    }

    fn request_read(&mut self, buffer: &mut Buffer) {
        buffer.fetch(&mut self.queue.lock());
    }

    fn select_top_logits(&mut self, logits: &mut Buffer) {
        self.top_logits_selector.select(&mut self.queue.lock(), logits);
    }

    fn top_logits<'a>(&'a self, logits: &'a Buffer, row: usize) -> Option<&'a [Candidate]> {
        logits.host_copy.top_logits.as_ref()?.row(&self.queue, row)
    }

    fn synchronize(&self) -> Result<()> {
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

    fn copy_rows(&mut self, input: &Buffer, first: usize, out: &mut Buffer) {
        assert_eq!(input.width, out.width);
        let (stride, out) = (out.stride(), out.output(out.rows.max(first + input.rows)));
        self.queue.lock().gather(input.id(), out, [[0, first * stride]], input.rows * stride);
    }

    fn embed(&mut self, table: &Matrix, tokens: &[u32], out: &mut Buffer) {
        self.matmul.embed(&mut self.queue.lock(), table, tokens, out);
    }

    fn normalize(&mut self, input: &Buffer, norm: &Norm<Buffer>, out: &mut Buffer) {
        assert_eq!(input.width, out.width);
        let preparation = Preparation { norm: Some(norm), ..Preparation::default() };
        preparation.launch(&mut self.queue.lock(), input.into(), out.output(input.rows));
    }

    fn layer_norm(&mut self, input: &Buffer, norm: &LayerNorm<Buffer>, out: &mut Buffer) {
        encoder::layer_norm(&mut self.queue.lock(), input, norm, out);
    }

    fn add(&mut self, addend: &Buffer, activation: Activation, sum: &mut Buffer) {
        encoder::add(&mut self.queue.lock(), addend, activation, sum);
    }

    fn project<const N: usize>(&mut self, input: Input<'_, Buffer>, products: [(&Matrix, &mut Buffer); N]) {
        let targets = products.map(|(matrix, out)| Target::new(matrix, input.rows, out));
        self.multiply(input, &targets, Epilogue::Store, None);
    }

    fn project_groups(
        &mut self,
        input: Input<'_, Buffer>,
        matrix: &Matrix,
        groups: &[usize],
        out: &mut Buffer,
    ) {
        let target = Target::new(matrix, input.rows, out);
        self.multiply(input, &[target], Epilogue::Store, Some(groups));
    }

    fn project_add(&mut self, input: &Buffer, matrix: &Matrix, sum: &mut Buffer) {
        assert_eq!(sum.rows, input.rows);
        self.multiply(input.into(), &[Target::new(matrix, input, sum)], Epilogue::Add, None);
    }

    fn project_gated(&mut self, input: Input<'_, Buffer>, gate: &Matrix, up: &Matrix, out: &mut Buffer) {
        self.matmul.multiply_gated(&mut self.queue.lock(), &input, Target::new(gate, input.rows, out), up);
    }

    fn rope(
        &mut self,
        heads: &mut Buffer,
        head_size: usize,
        norm: Option<&Norm<Buffer>>,
        pairs: RotaryPairs,
        cos_sin: &Buffer,
    ) {
        let (weight, epsilon) = norm.map_or((UNUSED[0], 0.0), |norm| (norm.weight.id(), norm.epsilon));
        let [has_norm, are_adjacent] = [norm.is_some(), pairs == RotaryPairs::Adjacent].map(usize::from);
        self.queue.lock().launch(
            Kernel::Rope,
            [heads.width / head_size, heads.rows, 1],
            &[weight, cos_sin.id(), heads.output(heads.rows)],
            &[
                heads.stride(),
                head_size,
                has_norm,
                bits(epsilon),
                cos_sin.stride(),
                cos_sin.width / 2,
                are_adjacent,
            ],
        );
    }

    fn store_kv(&mut self, entries: &KvEntries<'_, Self>, segments: &mut [Segment<'_, Self>]) {
        attention::store(&mut self.queue.lock(), entries, segments);
    }

    fn attend(&mut self, attention: &Attention<'_, Self>, segments: &[Segment<'_, Self>], out: &mut Buffer) {
        self.attender.attend(&mut self.queue.lock(), attention, segments, out);
    }

    fn attend_fully(&mut self, attention: &FullAttention<'_, Buffer>, out: &mut Buffer) {
        encoder::attend(&mut self.queue.lock(), attention, out);
    }

    fn delta_net(
        &mut self,
        recurrence: &Recurrence<'_, Self>,
        segments: &mut [RecurrentSegment<'_, Self>],
        readout: Option<Readout<'_, Self>>,
    ) {
        recurrence::delta_net(&mut self.queue.lock(), recurrence, segments, readout);
    }

    fn convolve(&mut self, convolution: &Convolution<'_, Self>, input: &Buffer, out: &mut Buffer) {
        let &Convolution { base, shifts, blocks, accumulates } = convolution;
        let mut queue = self.queue.lock();
        assert!(
            input.width == out.width
                && blocks.iter().map(ExactSizeIterator::len).sum::<usize>() == input.rows
        );
        let reaches = queue
            .push_table(blocks.iter().flat_map(|block| (1..=block.len()).map(|reach| reach.min(base.rows))));
        queue.launch(
            Kernel::Convolve,
            [input.width.div_ceil(Kernel::Convolve.threads()), input.rows, 1],
            &[TABLE, base.id(), shifts.id(), input.id(), out.output(input.rows)],
            &[
                reaches,
                input.width,
                input.stride(),
                shifts.stride(),
                shifts.width / base.rows,
                accumulates.into(),
            ],
        );
    }

    fn measure_limits(&mut self, matrices: &[&Matrix]) -> Limits {
        let weights =
            matrices.iter().flat_map(|matrix| &matrix.parts).map(|part| (part.slab.id, part.words.clone()));
        limits::measure(&mut self.queue.lock(), weights.collect(), self.paths().tensor_cores)
    }
}
