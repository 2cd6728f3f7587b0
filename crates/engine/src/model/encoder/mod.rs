//! Encoders: transformers with no cache, in which every row attends to its whole sequence. One [`Stack`] of blocks serves
//! both the [vision tower](vision) and [BERT](bert).
//!
//! The stack runs in short pieces, so that other requests can be served between them. A block takes two rounds over the
//! rows, a chunk at a time: the first makes all the keys and values, and the second does the rest.

pub mod bert;
pub mod projector;
pub mod vision;
pub mod weights;

use std::ops::Range;

use shohin_backend::{Activation, Backend, FullAttention, FullSegment, RotaryPairs};

use self::weights::{Block, Linear, StackShape, Style};
use crate::Result;

/// The rows in a piece: enough to hide reading the weights.
const CHUNK_ROWS: usize = 256;

/// The blocks of an encoder, and the buffers for one chunk.
struct Stack<B: Backend> {
    shape: StackShape,
    blocks: Vec<Block<B::Matrix, B::Buffer>>,
    /// The chunk's part of the residual stream.
    rows: B::Buffer,
    normed: B::Buffer,
    projected: [B::Buffer; 2],
    inner: B::Buffer,
    cos_sin: B::Buffer,
}

/// One run of the stack over one or more sequences.
struct Pass<B: Backend> {
    /// The rows of each sequence. They follow each other.
    sequences: Vec<Range<usize>>,
    /// For rotary position embedding, each row's cosines and then its sines. Empty if there is none.
    cos_sin: Vec<f32>,
    residual: B::Buffer,
    keys: B::Buffer,
    values: B::Buffer,
    pieces_done: usize,
}

impl<B: Backend> Pass<B> {
    /// Allocates for up to `rows` rows.
    fn new(backend: &mut B, rows: usize, width: usize) -> Result<Self> {
        let mut buffer = || backend.new_buffer(rows, width);
        Ok(Self {
            sequences: Vec::new(),
            cos_sin: Vec::new(),
            residual: buffer()?,
            keys: buffer()?,
            values: buffer()?,
            pieces_done: 0,
        })
    }

    /// Starts on sequences of these lengths. Each [chunk](Self::chunk) of `residual` must be filled next.
    fn start(&mut self, lengths: impl IntoIterator<Item = usize>) {
        (self.sequences, self.pieces_done) = (Vec::new(), 0);
        for len in lengths {
            self.sequences.push(self.rows()..self.rows() + len);
        }
    }

    fn rows(&self) -> usize {
        self.sequences.last().map_or(0, |last| last.end)
    }

    fn chunks(&self) -> usize {
        self.rows().div_ceil(CHUNK_ROWS)
    }

    fn chunk(&self, index: usize) -> Range<usize> {
        index * CHUNK_ROWS..self.rows().min((index + 1) * CHUNK_ROWS)
    }

    fn segments_in(&self, chunk: &Range<usize>) -> Vec<FullSegment> {
        let segment = |keys: &Range<usize>| {
            let shared = keys.start.max(chunk.start)..keys.end.min(chunk.end);
            (!shared.is_empty()).then(|| FullSegment {
                queries: shared.start - chunk.start..shared.end - chunk.start,
                keys: keys.clone(),
            })
        };
        self.sequences.iter().filter_map(segment).collect()
    }
}

impl<B: Backend> Stack<B> {
    /// A stack whose blocks are still to be added.
    fn new(backend: &mut B, shape: StackShape) -> Result<Self> {
        let mut buffer = |width| backend.new_buffer(CHUNK_ROWS, width);
        Ok(Self {
            blocks: Vec::new(),
            rows: buffer(shape.width)?,
            normed: buffer(shape.width)?,
            projected: [buffer(shape.width)?, buffer(shape.width)?],
            inner: buffer(shape.ffn_width)?,
            cos_sin: buffer(shape.head_size)?,
            shape,
        })
    }

    /// Runs the next piece of `pass`. Returns false if none was left.
    fn advance(&mut self, backend: &mut B, pass: &mut Pass<B>) -> bool {
        let Some(round) =
            pass.pieces_done.checked_div(pass.chunks()).filter(|round| round / 2 < self.blocks.len())
        else {
            return false;
        };
        let chunk = pass.chunk(pass.pieces_done % pass.chunks());
        self.take_chunk(backend, pass, chunk.clone());
        if self.shape.style == Style::Vision {
            backend.layer_norm(&self.rows, &self.blocks[round / 2].attention_norm, &mut self.normed);
        }
        let size = self.shape.head_size;
        if let Some(cos_sin) = pass.cos_sin.get(chunk.start * size..chunk.end * size) {
            backend.write(cos_sin, &mut self.cos_sin);
        }
        if round.is_multiple_of(2) {
            self.store_keys_and_values(backend, round / 2, pass, &chunk);
        } else {
            self.finish_block(backend, round / 2, pass, &chunk);
        }
        pass.pieces_done += 1;
        true
    }

    /// Copies some of the residual stream into `self.rows`.
    fn take_chunk(&mut self, backend: &mut B, pass: &Pass<B>, chunk: Range<usize>) {
        backend.gather(chunk.map(|row| (&pass.residual, row)), 0, &mut self.rows);
    }

    fn store_keys_and_values(
        &mut self,
        backend: &mut B,
        block: usize,
        pass: &mut Pass<B>,
        chunk: &Range<usize>,
    ) {
        let Self { shape, blocks, rows, normed, projected: [keys, values], cos_sin, .. } = self;
        let Block { key, value, .. } = &blocks[block];
        let input = if shape.style == Style::Vision { &*normed } else { &*rows };
        backend.project(input.into(), [(&key.matrix, keys), (&value.matrix, values)]);
        backend.add(&key.bias, Activation::Identity, keys);
        backend.add(&value.bias, Activation::Identity, values);
        if !pass.cos_sin.is_empty() {
            backend.rope(keys, shape.head_size, None, RotaryPairs::Halves, cos_sin);
        }
        backend.copy_rows(keys, chunk.start, &mut pass.keys);
        backend.copy_rows(values, chunk.start, &mut pass.values);
    }

    fn finish_block(&mut self, backend: &mut B, block: usize, pass: &mut Pass<B>, chunk: &Range<usize>) {
        let Self { shape, blocks, rows, normed, projected: [queries, attended], inner, cos_sin } = self;
        let Block { attention_norm, query, output, ffn_norm, up, down, .. } = &blocks[block];
        apply(
            backend,
            query,
            if shape.style == Style::Vision { normed } else { rows },
            Activation::Identity,
            queries,
        );
        if !pass.cos_sin.is_empty() {
            backend.rope(queries, shape.head_size, None, RotaryPairs::Halves, cos_sin);
        }
        let segments = &pass.segments_in(chunk);
        let attention = FullAttention {
            head_size: shape.head_size,
            queries: &*queries,
            keys: &pass.keys,
            values: &pass.values,
            segments,
        };
        backend.attend_fully(&attention, attended);
        add_to(backend, output, attended, rows);

        match shape.style {
            Style::Vision => {
                backend.layer_norm(rows, ffn_norm, normed);
                apply(backend, up, normed, shape.activation(), inner);
                add_to(backend, down, inner, rows);
            }
            Style::Bert => {
                backend.layer_norm(rows, attention_norm, normed);
                apply(backend, up, normed, shape.activation(), inner);
                add_to(backend, down, inner, normed);
                backend.layer_norm(normed, ffn_norm, rows);
            }
        }
        backend.copy_rows(rows, chunk.start, &mut pass.residual);
    }
}

/// `out = activation(matrix · input + bias)`.
fn apply<B: Backend>(
    backend: &mut B,
    linear: &Linear<B::Matrix, B::Buffer>,
    input: &B::Buffer,
    activation: Activation,
    out: &mut B::Buffer,
) {
    backend.project(input.into(), [(&linear.matrix, out)]);
    backend.add(&linear.bias, activation, out);
}

/// `sum += matrix · input + bias`.
fn add_to<B: Backend>(
    backend: &mut B,
    linear: &Linear<B::Matrix, B::Buffer>,
    input: &B::Buffer,
    sum: &mut B::Buffer,
) {
    backend.project_add(input, &linear.matrix, sum);
    backend.add(&linear.bias, Activation::Identity, sum);
}
