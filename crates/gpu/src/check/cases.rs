//! The self-check's cases: every operation, on small inputs that do not depend on the back end or the step length.

use std::ops::Range;

use shohin_backend::{
    Activation, Attention, AttentionMask, AttentionShape, Backend, Candidate, Convolution, FullAttention,
    FullSegment, KvEntries, KvType, KvTypes, LayerNorm, Norm, OpenPage, PAGE_TOKENS, Readout, Recurrence,
    RecurrenceShape, RecurrenceWeights, RecurrentSegment, Result, RotaryPairs, Segment,
};
use shohin_formats::BlockType::{self, *};
use shohin_formats::Tensor;

use crate::kernels::{DELTA_HEADS, LARGEST_BLOCK};

/// The longest step, which is long enough to reach the prefill kernels.
pub const TOKENS: usize = 36;
/// Enough steps to reach a replay: one with the set-up, one that is new, one that is recorded, and one that is
/// replayed.
const MAX_STEPS: usize = 4;
/// A block type for each layout. Random two-bit codes have weights of +2, so only `PTQ1_0` can be packed as trits.
const TYPES: [BlockType; 13] =
    [Q1_0, PQ2_0, PTQ1_0, Q2_0, Q4_0, Q4_1, Q8_0, Q5_K, Q6_K, Q2_K, F32, F16, BF16];

/// Each case's name and output. Shorter steps give a prefix of the output of longer ones.
pub type Results = Vec<(String, Vec<f32>)>;

/// The first of [`all`] the cases: the products that can be summed in floats.
pub fn low_bit_products<B: Backend>(backend: &mut B, step: usize) -> Result<Results> {
    let results = products_of(backend, &mut Random::default(), &TYPES[..3], &steps(step))?;
    backend.synchronize().map(|()| results)
}

fn steps(step: usize) -> Vec<Range<usize>> {
    (0..TOKENS).step_by(step).take(MAX_STEPS).map(|start| start..TOKENS.min(start + step)).collect()
}

fn products_of<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    types: &[BlockType],
    steps: &[Range<usize>],
) -> Result<Results> {
    let case =
        |&block_type| Ok((format!("{block_type} products"), products(backend, random, block_type, steps)?));
    types.iter().map(case).collect()
}

pub fn all<B: Backend>(backend: &mut B, step: usize) -> Result<Results> {
    let steps = steps(step);
    let random = &mut Random::default();
    let mut results = products_of(backend, random, &TYPES, &steps)?;
    results.push(("several products at once".to_owned(), shared_products(backend, random, &steps)?));
    let mixed = [(KvType::Q8_0, KvType::Q4_0), (KvType::Kvarn8, KvType::Kvarn6)]
        .map(|(keys, values)| KvTypes { keys, values });
    for (types, size) in [KvTypes::default()].into_iter().chain(mixed).zip([256, 64, 256]) {
        results.push((format!("attention over {types}"), attention(backend, random, (types, size), &steps)?));
    }
    for size in DELTA_HEADS {
        results.push((format!("DeltaNet with heads of {size}"), recurrence(backend, random, size, &steps)?));
    }
    results.push(("the drafters' convolution".to_owned(), convolution(backend, random)?));
    results.push(("an encoder's layer".to_owned(), encoder_layer(backend, random, &steps)?));
    results.push(("the best logits".to_owned(), top_logits(backend, random)?));
    backend.synchronize().map(|()| results)
}

#[derive(Default)]
pub struct Random(u64);

impl Random {
    fn next(&mut self) -> u16 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 48) as u16
    }

    /// Random values from -1 to 1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| f32::from(self.next().cast_signed()) / 32768.0).collect()
    }

    /// A random tensor. Any two of its bytes read as a small finite float, so it does not matter which are scales.
    pub fn tensor(&mut self, block_type: BlockType, [columns, rows]: [usize; 2]) -> Tensor {
        let (kept, exponent) =
            if matches!(block_type, F32 | BF16) { (0x80ff, 0x3c00) } else { (0x8fff, 0x1000) };
        let bytes = (0..block_type.bytes(columns * rows) / 2)
            .flat_map(|_| (self.next() & kept | exponent).to_le_bytes());
        Tensor::in_memory("sample", vec![columns, rows], block_type, bytes.collect())
    }

    pub fn buffer<B: Backend>(&mut self, backend: &mut B, rows: usize, width: usize) -> Result<B::Buffer> {
        let mut buffer = backend.new_buffer(rows, width)?;
        backend.write(&self.floats(rows * width), &mut buffer);
        Ok(buffer)
    }

    pub fn norm<B: Backend>(&mut self, backend: &mut B, width: usize) -> Result<Norm<B::Buffer>> {
        Ok(Norm { weight: self.buffer(backend, 1, width)?, epsilon: 1e-6 })
    }
}

/// Random rows, and a buffer for those of the current step.
struct Source<B: Backend> {
    all: B::Buffer,
    rows: B::Buffer,
}

impl<B: Backend> Source<B> {
    fn new(backend: &mut B, random: &mut Random, rows: usize, width: usize) -> Result<Self> {
        Ok(Self { all: random.buffer(backend, rows, width)?, rows: backend.new_buffer(rows, width)? })
    }

    fn take(&mut self, backend: &mut B, rows: &Range<usize>) {
        backend.gather(rows.clone().map(|row| (&self.all, row)), 0, &mut self.rows);
    }
}

fn append<B: Backend>(backend: &mut B, buffer: &mut B::Buffer, rows: usize, out: &mut Vec<f32>) {
    backend.request_read(buffer);
    (0..rows).for_each(|row| out.extend(backend.read(buffer, row)));
}

/// Embeds rows, and multiplies with each epilogue. Rows are long enough for a slice of the sum to have several spans.
fn products<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    block_type: BlockType,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let columns = if block_type.is_low_bit() { 4352 } else { 1280 };
    let rows = 136;
    let mut all = Vec::new();
    let signs: Vec<_> = random.floats(columns).into_iter().map(f32::signum).collect();
    let rotation = backend.new_rotation(128, &signs)?;
    let matrix = backend.load_matrix(&random.tensor(block_type, [columns, rows]), Some(&rotation))?;
    let norm = random.norm(backend, columns)?;
    let (mut input, mut out) = (backend.new_buffer(TOKENS, columns)?, backend.new_buffer(TOKENS, rows)?);
    for step in steps {
        backend.embed(
            &matrix,
            &Vec::from_iter(step.clone().map(|token| (token * 7 % rows) as u32)),
            &mut input,
        );
        backend.project_gated(norm.of(&input), &matrix, &matrix, &mut out);
        backend.project_add(&input, &matrix, &mut out);
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

/// Several matrices on one input with the largest rotation, and then selected groups of rows.
fn shared_products<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let signs: Vec<_> = random.floats(LARGEST_BLOCK).into_iter().map(f32::signum).collect();
    let rotation = backend.new_rotation(LARGEST_BLOCK, &signs)?;
    let mut all = Vec::new();
    let tensors = [80, 24, 48].map(|rows| random.tensor(PQ2_0, [LARGEST_BLOCK, rows]));
    backend.reserve_weights(tensors.iter());
    let mut load = |index: usize| -> Result<_> {
        Ok((
            backend.load_matrix(&tensors[index], Some(&rotation))?,
            backend.new_buffer(TOKENS, tensors[index].rows())?,
        ))
    };
    let mut products = [load(0)?, load(1)?, load(2)?];
    let mut input = Source::new(backend, random, TOKENS, LARGEST_BLOCK)?;
    let mut joined = backend.new_buffer(TOKENS, 4 * 80)?;
    for step in steps {
        input.take(backend, step);
        backend.project((&input.rows).into(), products.each_mut().map(|(matrix, out)| (&*matrix, out)));
        for (index, (_, out)) in products.iter().enumerate() {
            backend.gather((0..step.len()).map(|row| (out, row)), index * 80, &mut joined);
        }
        let (matrix, out) = &mut products[0];
        backend.project_groups((&input.rows).into(), matrix, &[0, 3], out);
        backend.gather((0..step.len()).map(|row| (&*out, row)), 3 * 80, &mut joined);
        append(backend, &mut joined, step.len(), &mut all);
    }
    Ok(all.into_iter().map(|value| if value == f32::NEG_INFINITY { 1.0 } else { value }).collect())
}

/// Attention after one full page, which is sealed if its types are tiled.
fn attention<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    (types, size): (KvTypes, usize),
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let shape = AttentionShape { layers: 1, heads: 3, kv_heads: 1, head_size: size, types };
    let mut all = Vec::new();
    backend.prepare_attention(shape)?;
    let mut source = |rows, width| Source::new(backend, random, rows, width);
    let (mut keys, mut values) = (source(PAGE_TOKENS + TOKENS, size)?, source(PAGE_TOKENS + TOKENS, size)?);
    let mut queries = source(TOKENS, 3 * size)?;
    let mut gates = source(TOKENS, 3 * size)?;
    let mut cos_sin = source(TOKENS, 32)?;
    let norm = random.norm(backend, size)?;
    let mut out = backend.new_buffer(TOKENS, 3 * size)?;
    let (mut first, mut second) = (backend.new_page(shape.open())?, backend.new_page(shape.open())?);
    let mut sealed = types.are_tiled().then(|| backend.new_page(shape)).transpose()?;

    let mut store = |backend: &mut B, segment: &mut [Segment<'_, B>; 1]| {
        let positions = segment[0].position..segment[0].position + segment[0].rows.len();
        [&mut keys, &mut values].into_iter().for_each(|source| source.take(backend, &positions));
        backend.store_kv(&KvEntries { shape, layer: 0, keys: &keys.rows, values: &values.rows }, segment);
    };
    let open_pages = vec![OpenPage { page: &mut first, sealed: sealed.as_mut() }];
    store(
        backend,
        &mut [Segment { rows: 0..PAGE_TOKENS, position: 0, earlier_pages: Vec::new(), open_pages }],
    );
    let earlier = backend.copy_page(sealed.as_ref().unwrap_or(&first))?;
    for step in steps {
        let open_pages = vec![OpenPage { page: &mut second, sealed: None }];
        let mut segment = [Segment {
            rows: 0..step.len(),
            position: PAGE_TOKENS + step.start,
            earlier_pages: vec![&earlier],
            open_pages,
        }];
        store(backend, &mut segment);
        [&mut queries, &mut gates, &mut cos_sin].into_iter().for_each(|source| source.take(backend, step));
        backend.rope(&mut queries.rows, size, Some(&norm), RotaryPairs::Halves, &cos_sin.rows);
        let attention = Attention {
            shape,
            layer: 0,
            queries: &queries.rows,
            gates: Some(&gates.rows),
            mask: AttentionMask::default(),
        };
        backend.attend(&attention, &segment, &mut out);
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

fn recurrence<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    head_size: usize,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let shape = RecurrenceShape { layers: 1, key_heads: 1, value_heads: 2, head_size, taps: 4 };
    let mut all = Vec::new();
    let mut weights = RecurrenceWeights {
        convolution: random.buffer(backend, shape.taps, shape.channels())?,
        decay_rates: backend.new_buffer(1, 2)?,
        decay_biases: random.buffer(backend, 1, 2)?,
        epsilon: 1e-6,
    };
    backend.write(&[-0.1, -1.0], &mut weights.decay_rates);
    let mut source = |width| Source::new(backend, random, TOKENS, width);
    let mut sources = [source(shape.channels())?, source(2)?, source(2)?, source(shape.value_width())?];
    let norm = random.norm(backend, head_size)?;
    let mut out = backend.new_buffer(TOKENS, shape.value_width())?;
    let mut state = backend.new_state(shape, None)?;
    for step in steps {
        sources.iter_mut().for_each(|source| source.take(backend, step));
        let [qkv, alphas, betas, gates] = sources.each_ref().map(|source| &source.rows);
        backend.delta_net(
            &Recurrence { shape, layer: 0, weights: &weights, qkv, alphas, betas },
            &mut [RecurrentSegment { rows: 0..step.len(), state: &mut state, tentative: false }],
            Some(Readout { norm: &norm, gates, grouped: true, out: &mut out }),
        );
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

/// A layer norm, each activation, and attention over more keys than a workgroup takes at once.
fn encoder_layer<B: Backend>(
    backend: &mut B,
    random: &mut Random,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let (head_size, width, key_rows) = (72, 288, 150);
    let mut input = Source::new(backend, random, TOKENS, width)?;
    let mut buffer = |rows| random.buffer(backend, rows, width);
    let norm = LayerNorm { weight: buffer(1)?, bias: buffer(1)?, epsilon: 1e-6 };
    let (mut keys, values, patch) = (buffer(key_rows)?, buffer(key_rows)?, buffer(3)?);
    let (mut queries, mut out) = (backend.new_buffer(TOKENS, width)?, backend.new_buffer(TOKENS, width)?);
    backend.copy_rows(&patch, 9, &mut keys);
    let mut all = Vec::new();
    for step in steps {
        input.take(backend, step);
        backend.layer_norm(&input.rows, &norm, &mut queries);
        backend.add(&norm.bias, Activation::Gelu, &mut queries);
        let segments = &[FullSegment { queries: 0..step.len(), keys: 3..key_rows }];
        backend.attend_fully(
            &FullAttention { head_size, queries: &queries, keys: &keys, values: &values, segments },
            &mut out,
        );
        backend.add(&queries, Activation::GeluTanh, &mut out);
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

fn convolution<B: Backend>(backend: &mut B, random: &mut Random) -> Result<Vec<f32>> {
    let mut buffer = |rows, width| random.buffer(backend, rows, width);
    let base = buffer(2, 48)?;
    let shifts = buffer(5, 6)?;
    let input = buffer(5, 48)?;
    let mut out = buffer(5, 48)?;
    let mut all = Vec::new();
    backend.convolve(
        &Convolution { base: &base, shifts: &shifts, blocks: &[0..2, 2..5], accumulates: true },
        &input,
        &mut out,
    );
    append(backend, &mut out, 5, &mut all);
    Ok(all)
}

/// The 64 best tokens, whether or not the back end selects them itself.
fn top_logits<B: Backend>(backend: &mut B, random: &mut Random) -> Result<Vec<f32>> {
    let mut logits = random.buffer(backend, 1, 9000)?;
    backend.select_top_logits(&mut logits);
    let mut best = backend
        .top_logits(&logits, 0)
        .map_or_else(|| Candidate::all(backend.read(&logits, 0)).collect(), <[_]>::to_vec);
    best.sort_unstable();
    Ok(best.iter().take(64).map(|candidate| candidate.token as f32).collect())
}
