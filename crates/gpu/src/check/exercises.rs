//! Every operation, on small inputs that are the same for any back end and any length of step.

use std::ops::Range;

use shohin_backend::{
    Attention, AttentionShape, Backend, Candidate, Convolution, Entries, KvType, KvTypes, Norm, OpenPage,
    PAGE_TOKENS, Readout, Recurrence, RecurrenceShape, RecurrenceWeights, Result, RotaryPairs, Run, Segment,
    Sight,
};
use shohin_formats::BlockType::{self, *};
use shohin_formats::Tensor;

use crate::kernels::{DELTA_HEADS, LARGEST_BLOCK};

/// The longest step: more than the kernel for decoding takes.
pub const TOKENS: usize = 36;
/// The first has the set-up in it. Then one is seen, seen again, and replayed.
const MOST_STEPS: usize = 4;
/// One for each layout.
const TYPES: [BlockType; 11] = [Q1_0, PQ2_0, Q2_0, Q4_0, Q4_1, Q8_0, Q5_K, Q6_K, F32, F16, BF16];

/// By name. With shorter steps they are the first part of what longer ones give.
pub type Results = Vec<(String, Vec<f32>)>;

pub fn all<B: Backend>(backend: &mut B, step: usize) -> Result<Results> {
    let steps: Vec<_> =
        (0..TOKENS).step_by(step).take(MOST_STEPS).map(|start| start..TOKENS.min(start + step)).collect();
    let (mut results, noise) = (Results::new(), &mut Noise::default());
    for block_type in TYPES {
        results.push((format!("{block_type} products"), products(backend, noise, block_type, &steps)?));
    }
    results.push(("several products at once".to_owned(), shared_products(backend, noise, &steps)?));
    let mixed = [(KvType::Q8_0, KvType::Q4_0), (KvType::Kvarn8, KvType::Kvarn6)]
        .map(|(keys, values)| KvTypes { keys, values });
    for (types, size) in [KvTypes::default()].into_iter().chain(mixed).zip([256, 64, 256]) {
        results.push((format!("attention over {types}"), attention(backend, noise, (types, size), &steps)?));
    }
    for size in DELTA_HEADS {
        results.push((format!("DeltaNet with heads of {size}"), recurrence(backend, noise, size, &steps)?));
    }
    results.push(("the drafters' convolution".to_owned(), convolution(backend, noise)?));
    results.push(("the best logits".to_owned(), ranking(backend, noise)?));
    backend.finish().map(|()| results)
}

#[derive(Default)]
pub struct Noise(u64);

impl Noise {
    fn next(&mut self) -> u16 {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 48) as u16
    }

    /// From -1 to 1.
    pub fn floats(&mut self, count: usize) -> Vec<f32> {
        (0..count).map(|_| f32::from(self.next().cast_signed()) / 32768.0).collect()
    }

    /// Any two bytes of it are a modest number, so it need not matter which are scales.
    pub fn tensor(&mut self, block_type: BlockType, [columns, rows]: [usize; 2]) -> Tensor {
        let (kept, exponent) =
            if matches!(block_type, F32 | BF16) { (0x80ff, 0x3c00) } else { (0x8fff, 0x1000) };
        let bytes = (0..block_type.bytes(columns * rows) / 2)
            .flat_map(|_| (self.next() & kept | exponent).to_le_bytes());
        Tensor::in_memory("sample", vec![columns, rows], block_type, bytes.collect())
    }

    fn buffer<B: Backend>(&mut self, backend: &mut B, rows: usize, width: usize) -> Result<B::Buffer> {
        let mut buffer = backend.new_buffer(rows, width)?;
        backend.write(&self.floats(rows * width), &mut buffer);
        Ok(buffer)
    }

    pub fn norm<B: Backend>(&mut self, backend: &mut B, width: usize) -> Result<Norm<B::Buffer>> {
        Ok(Norm { weight: self.buffer(backend, 1, width)?, epsilon: 1e-6 })
    }
}

/// Rows of noise, and a buffer for some of them.
struct Source<B: Backend> {
    all: B::Buffer,
    rows: B::Buffer,
}

impl<B: Backend> Source<B> {
    fn new(backend: &mut B, noise: &mut Noise, rows: usize, width: usize) -> Result<Self> {
        Ok(Self { all: noise.buffer(backend, rows, width)?, rows: backend.new_buffer(rows, width)? })
    }

    fn take(&mut self, backend: &mut B, rows: &Range<usize>) {
        backend.gather(rows.clone().map(|row| (&self.all, row)), 0, &mut self.rows);
    }
}

fn append<B: Backend>(backend: &mut B, buffer: &mut B::Buffer, rows: usize, out: &mut Vec<f32>) {
    backend.will_read(buffer);
    (0..rows).for_each(|row| out.extend(backend.read(buffer, row)));
}

/// Looks up rows, and multiplies with each way of finishing. There are more spans than slices.
fn products<B: Backend>(
    backend: &mut B,
    noise: &mut Noise,
    block_type: BlockType,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let (columns, rows, mut all) = (if block_type.is_low_bit() { 4352 } else { 1280 }, 136, Vec::new());
    let signs: Vec<_> = noise.floats(columns).into_iter().map(f32::signum).collect();
    let rotation = backend.new_rotation(128, &signs)?;
    let matrix = backend.load_matrix(&noise.tensor(block_type, [columns, rows]), Some(&rotation))?;
    let norm = noise.norm(backend, columns)?;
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

/// Under the widest rotation, and then for only some rows.
fn shared_products<B: Backend>(
    backend: &mut B,
    noise: &mut Noise,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let signs: Vec<_> = noise.floats(LARGEST_BLOCK).into_iter().map(f32::signum).collect();
    let (rotation, mut all) = (backend.new_rotation(LARGEST_BLOCK, &signs)?, Vec::new());
    let tensors = [80, 24, 48].map(|rows| noise.tensor(PQ2_0, [LARGEST_BLOCK, rows]));
    backend.expect(tensors.iter())?;
    let mut load = |index: usize| -> Result<_> {
        Ok((
            backend.load_matrix(&tensors[index], Some(&rotation))?,
            backend.new_buffer(TOKENS, tensors[index].rows())?,
        ))
    };
    let (mut products, mut input) =
        ([load(0)?, load(1)?, load(2)?], Source::new(backend, noise, TOKENS, LARGEST_BLOCK)?);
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

/// The steps follow a page that is full, and so sealed if it has tiles.
fn attention<B: Backend>(
    backend: &mut B,
    noise: &mut Noise,
    (types, size): (KvTypes, usize),
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let (shape, mut all) =
        (AttentionShape { layers: 1, heads: 3, kv_heads: 1, head_size: size, types }, Vec::new());
    backend.prepare_attention(shape)?;
    let mut source = |rows, width| Source::new(backend, noise, rows, width);
    let (mut keys, mut values) = (source(PAGE_TOKENS + TOKENS, size)?, source(PAGE_TOKENS + TOKENS, size)?);
    let (mut queries, mut gates, mut turns) =
        (source(TOKENS, 3 * size)?, source(TOKENS, 3 * size)?, source(TOKENS, 32)?);
    let (norm, mut out) = (noise.norm(backend, size)?, backend.new_buffer(TOKENS, 3 * size)?);
    let (mut first, mut second) = (backend.new_page(shape.open())?, backend.new_page(shape.open())?);
    let mut sealed = types.are_tiled().then(|| backend.new_page(shape)).transpose()?;

    let mut store = |backend: &mut B, segment: &mut [Segment<'_, B>; 1]| {
        let positions = segment[0].position..segment[0].position + segment[0].rows.len();
        [&mut keys, &mut values].into_iter().for_each(|source| source.take(backend, &positions));
        backend.store(&Entries { shape, layer: 0, keys: &keys.rows, values: &values.rows }, segment);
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
        [&mut queries, &mut gates, &mut turns].into_iter().for_each(|source| source.take(backend, step));
        backend.rotate(&mut queries.rows, size, Some(&norm), RotaryPairs::Halves, &turns.rows);
        let attention = Attention {
            shape,
            layer: 0,
            queries: &queries.rows,
            gates: Some(&gates.rows),
            sight: Sight::default(),
        };
        backend.attend(&attention, &segment, &mut out);
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

fn recurrence<B: Backend>(
    backend: &mut B,
    noise: &mut Noise,
    head_size: usize,
    steps: &[Range<usize>],
) -> Result<Vec<f32>> {
    let (shape, mut all) =
        (RecurrenceShape { layers: 1, key_heads: 1, value_heads: 2, head_size, taps: 4 }, Vec::new());
    let mut weights = RecurrenceWeights {
        convolution: noise.buffer(backend, shape.taps, shape.channels())?,
        decay_rates: backend.new_buffer(1, 2)?,
        decay_biases: noise.buffer(backend, 1, 2)?,
        epsilon: 1e-6,
    };
    backend.write(&[-0.1, -1.0], &mut weights.decay_rates);
    let mut source = |width| Source::new(backend, noise, TOKENS, width);
    let mut sources = [source(shape.channels())?, source(2)?, source(2)?, source(shape.value_width())?];
    let (norm, mut out) = (noise.norm(backend, head_size)?, backend.new_buffer(TOKENS, shape.value_width())?);
    let mut state = backend.new_state(shape, None)?;
    for step in steps {
        sources.iter_mut().for_each(|source| source.take(backend, step));
        let [mixed, alphas, betas, gates] = sources.each_ref().map(|source| &source.rows);
        backend.recur(
            &Recurrence { shape, layer: 0, weights: &weights, mixed, alphas, betas },
            &mut [Run { rows: 0..step.len(), state: &mut state, tentative: false }],
            Some(Readout { norm: &norm, gates, grouped: true, out: &mut out }),
        );
        append(backend, &mut out, step.len(), &mut all);
    }
    Ok(all)
}

fn convolution<B: Backend>(backend: &mut B, noise: &mut Noise) -> Result<Vec<f32>> {
    let mut buffer = |rows, width| noise.buffer(backend, rows, width);
    let (base, shifts, input, mut out, mut all) =
        (buffer(2, 48)?, buffer(5, 6)?, buffer(5, 48)?, buffer(5, 48)?, Vec::new());
    backend.convolve(
        &Convolution { base: &base, shifts: &shifts, blocks: &[0..2, 2..5], adds: true },
        &input,
        &mut out,
    );
    append(backend, &mut out, 5, &mut all);
    Ok(all)
}

/// The first few tokens, whether or not the back end ranks them itself.
fn ranking<B: Backend>(backend: &mut B, noise: &mut Noise) -> Result<Vec<f32>> {
    let mut logits = noise.buffer(backend, 1, 9000)?;
    backend.rank(&mut logits);
    let mut best = backend
        .best(&logits, 0)
        .map_or_else(|| Candidate::all(backend.read(&logits, 0)).collect(), <[_]>::to_vec);
    best.sort_unstable();
    Ok(best.iter().take(64).map(|candidate| candidate.token as f32).collect())
}
