//! Times each operation of a back end, at the sizes of Bonsai 27B.

use std::time::Instant;

use shohin_backend::{
    Attention, AttentionMask, AttentionShape, Backend, Convolution, KvEntries, KvType, KvTypes, OpenPage,
    PAGE_TOKENS, Readout, Recurrence, RecurrenceShape, RecurrenceWeights, RecurrentSegment, Result,
    RotaryPairs, Segment,
};
use shohin_formats::BlockType::{self, *};

use super::cases::Random;

/// An operation is repeated until it takes this long, which hides the cost of a submission.
const MIN_SECONDS: f64 = 0.03;
const WIDTH: usize = 5120;
const VOCABULARY: usize = 248_320;

/// How large the operations are.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    /// With more weights and KV than any cache holds.
    Full,
    /// For a GPU in software, which would take hours over that.
    Small,
}

impl Size {
    fn choose(self, full: usize, small: usize) -> usize {
        if self == Self::Full { full } else { small }
    }

    fn prompt_rows(self) -> usize {
        self.choose(PAGE_TOKENS, 40)
    }
}

/// One operation's time, and the least work that it has to do.
pub struct KernelTime {
    /// What was timed.
    pub name: String,
    /// Its tokens.
    pub rows: usize,
    /// The time of one run.
    pub seconds: f64,
    /// The bytes that it reads and writes.
    pub bytes: usize,
    /// Its int8 multiply-adds.
    pub multiply_adds: usize,
}

struct Timer<'a, B> {
    backend: &'a mut B,
    random: Random,
    size: Size,
    times: Vec<KernelTime>,
}

/// Times products with each of `types`, and with `everything` all the other operations too.
pub fn time_kernels<B: Backend>(
    backend: &mut B,
    size: Size,
    types: &[BlockType],
    everything: bool,
) -> Result<Vec<KernelTime>> {
    let mut timer = Timer { backend, random: Random::default(), size, times: Vec::new() };
    for &block_type in types {
        timer.products(block_type, &[1, 4, 8, size.prompt_rows()])?;
    }
    if everything {
        for rows in [1, size.prompt_rows()] {
            timer.rows_alone(rows)?;
            timer.recurrence(rows)?;
            [KvType::F16, KvType::Kvarn4].into_iter().try_for_each(|kind| timer.attention(kind, rows))?;
        }
    }
    Ok(timer.times)
}

/// The geometric mean of the times of a few small ternary products, for choosing between kernels.
pub fn time_products<B: Backend>(backend: &mut B) -> Result<f64> {
    let mut timer = Timer { backend, random: Random::default(), size: Size::Small, times: Vec::new() };
    timer.products(PQ2_0, &[1, 4, 64])?;
    Ok(timer.times.iter().map(|time| time.seconds).product::<f64>().cbrt())
}

impl<B: Backend> Timer<'_, B> {
    /// `run` is given the number of its turn. `work` is the bytes and the multiply-adds of one turn.
    fn time(
        &mut self,
        name: &str,
        rows: usize,
        work: [usize; 2],
        mut run: impl FnMut(&mut B, usize),
    ) -> Result<()> {
        let mut time_turns = |turns: usize| {
            let start = Instant::now();
            (0..turns).for_each(|turn| run(self.backend, turn));
            self.backend.synchronize().map(|()| start.elapsed().as_secs_f64())
        };
        // The first run compiles the kernel.
        time_turns(1)?;
        let mut turns = 1;
        let mut seconds = time_turns(turns)?;
        while seconds < MIN_SECONDS {
            turns *= 4;
            seconds = time_turns(turns)?;
        }
        // A list of launches is recorded the second time that it comes, and replayed from then on.
        for _ in 0..self.size.choose(2, 0) {
            seconds = seconds.min(time_turns(turns)?);
        }
        let [bytes, multiply_adds] = work;
        self.times.push(KernelTime {
            name: name.to_owned(),
            rows,
            seconds: seconds / turns as f64,
            bytes,
            multiply_adds,
        });
        Ok(())
    }

    /// The matrices take turns, so that none is in a cache.
    fn products(&mut self, block_type: BlockType, row_counts: &[usize]) -> Result<()> {
        let outputs = self.size.choose(17_408, 2048);
        let tensor = self.random.tensor(block_type, [WIDTH, outputs]);
        let copies = self.size.choose(192 << 20, 1).div_ceil(tensor.bytes() as usize);
        let matrices =
            (0..copies).map(|_| self.backend.load_matrix(&tensor, None)).collect::<Result<Vec<_>>>()?;
        let bytes = B::matrix_bytes(&matrices[0]);
        let name =
            format!("product, {block_type} at {:.3} bits", 8.0 * bytes as f64 / tensor.weights() as f64);
        for &rows in row_counts {
            let input = self.random.buffer(self.backend, rows, WIDTH)?;
            let mut out = self.backend.new_buffer(rows, outputs)?;
            self.time(&name, rows, [bytes, rows * WIDTH * outputs], |backend, turn| {
                backend.project((&input).into(), [(&matrices[turn % copies], &mut out)]);
            })?;
        }
        Ok(())
    }

    /// The operations that read little but their own rows.
    fn rows_alone(&mut self, rows: usize) -> Result<()> {
        let Self { backend, random, .. } = self;
        let backend = &mut **backend;
        let rotation = backend.new_rotation(1024, &[1.0; WIDTH])?;
        let table = backend.load_matrix(&random.tensor(PTQ1_0, [WIDTH, 256]), Some(&rotation))?;
        let (norm, head_norm) = (random.norm(backend, WIDTH)?, random.norm(backend, 256)?);
        let mut buffer = |rows, width| random.buffer(backend, rows, width);
        let (input, mut out, cos_sin) = (buffer(rows, WIDTH)?, buffer(rows, WIDTH)?, buffer(rows, 64)?);
        let (base, shifts) = (buffer(2, WIDTH)?, buffer(rows, 2 * WIDTH / 16)?);
        let mut logits = buffer(1, VOCABULARY)?;
        let (tokens, block) = (Vec::from_iter(0..rows as u32), 0..rows);
        let convolution = Convolution {
            base: &base,
            shifts: &shifts,
            blocks: std::slice::from_ref(&block),
            accumulates: false,
        };

        let work = [2 * size_of::<f32>() * rows * WIDTH, 0];
        self.time("embedding, rotated", rows, work, |backend, _| backend.embed(&table, &tokens, &mut out))?;
        self.time("copying rows", rows, work, |backend, _| {
            backend.gather((0..rows).map(|row| (&input, row)), 0, &mut out)
        })?;
        self.time("norm", rows, work, |backend, _| backend.normalize(&input, &norm, &mut out))?;
        self.time("rotary positions", rows, work, |backend, _| {
            backend.rope(&mut out, 256, Some(&head_norm), RotaryPairs::Halves, &cos_sin);
        })?;
        self.time("a drafter's convolution", rows, work, |backend, _| {
            backend.convolve(&convolution, &input, &mut out)
        })?;
        if rows == 1 {
            let work = [size_of::<f32>() * VOCABULARY, 0];
            self.time("top logits, read back", 1, work, |backend, _| backend.select_top_logits(&mut logits))?;
        }
        Ok(())
    }

    /// The layers take turns, so that no state is in a cache.
    fn recurrence(&mut self, rows: usize) -> Result<()> {
        let Self { backend, random, size, .. } = self;
        let backend = &mut **backend;
        let [layers, key_heads, value_heads] = [size.choose(48, 1), size.choose(16, 2), size.choose(48, 6)];
        let shape = RecurrenceShape { layers, key_heads, value_heads, head_size: 128, taps: 4 };
        let norm = random.norm(backend, shape.head_size)?;
        let mut state = backend.new_state(shape, None)?;
        let mut decay_rates = backend.new_buffer(1, value_heads)?;
        backend.write(&vec![-1.0; value_heads], &mut decay_rates);
        let mut buffer = |rows, width| random.buffer(backend, rows, width);
        let (convolution, decay_biases) = (buffer(shape.taps, shape.channels())?, buffer(1, value_heads)?);
        let weights = &RecurrenceWeights { convolution, decay_rates, decay_biases, epsilon: 1e-6 };
        let (qkv, alphas) = (&buffer(rows, shape.channels())?, &buffer(rows, value_heads)?);
        let (gates, mut out) = (&buffer(rows, shape.value_width())?, buffer(rows, shape.value_width())?);
        self.time("DeltaNet", rows, [2 * shape.state_bytes() / layers, 0], |backend, turn| {
            backend.delta_net(
                &Recurrence { shape, layer: turn % layers, weights, qkv, alphas, betas: alphas },
                &mut [RecurrentSegment { rows: 0..rows, state: &mut state, tentative: false }],
                Some(Readout { norm: &norm, gates, grouped: true, out: &mut out }),
            );
        })
    }

    /// The rows end a page, so a type that is compressed by pages is compressed too.
    fn attention(&mut self, kind: KvType, rows: usize) -> Result<()> {
        let Self { backend, random, size, .. } = self;
        let backend = &mut **backend;
        let [layers, heads, kv_heads, pages] =
            [size.choose(8, 1), size.choose(24, 6), size.choose(4, 1), size.choose(64, 2)];
        let shape = AttentionShape { layers, heads, kv_heads, head_size: 256, types: KvTypes::both(kind) };
        backend.prepare_attention(shape)?;
        let earlier = (0..pages).map(|_| backend.new_page(shape)).collect::<Result<Vec<_>>>()?;
        let mut page = backend.new_page(shape.open())?;
        let mut sealed =
            (shape.types.are_tiled() && rows > 1).then(|| backend.new_page(shape)).transpose()?;
        let mut buffer = |heads: usize| random.buffer(backend, rows, heads * shape.head_size);
        let (keys, queries, mut out) = (&buffer(kv_heads)?, &buffer(heads)?, buffer(heads)?);
        let position = (pages + 1) * PAGE_TOKENS - rows;
        let open_pages = vec![OpenPage { page: &mut page, sealed: sealed.as_mut() }];
        let mut segment =
            [Segment { rows: 0..rows, position, earlier_pages: earlier.iter().collect(), open_pages }];

        let token_bytes = shape.kv_bytes_per_token() / layers;
        self.time(&format!("storing KV, {kind}"), rows, [rows * token_bytes, 0], |backend, turn| {
            backend.store_kv(&KvEntries { shape, layer: turn % layers, keys, values: keys }, &mut segment);
        })?;
        let name = format!("attention, {kind}, {} tokens", position + rows);
        self.time(&name, rows, [(position + rows) * token_bytes, 0], |backend, turn| {
            let attention = Attention {
                shape,
                layer: turn % layers,
                queries,
                gates: None,
                mask: AttentionMask::default(),
            };
            backend.attend(&attention, &segment, &mut out);
        })
    }
}
