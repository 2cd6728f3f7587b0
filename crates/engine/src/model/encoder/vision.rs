//! The vision tower: from an image's pixels to the rows that stand for its tokens.
//!
//! Patches are taken a group at a time, so that those of one token are next to each other. Attention has no mask, so
//! their order changes nothing else.

use std::ops::Range;
use std::sync::Arc;

use shohin_backend::{Activation, Backend};

use super::projector::{Ends, Merger, Projector, ProjectorKind, VisionConfig};
use super::weights::Block;
use super::{CHUNK_ROWS, Pass, Stack, apply};
use crate::model::reader::{DeviceSink, TensorReader};
use crate::model::rotation::Rotations;
use crate::{Error, Picture, Result};

const ROPE_BASE: f64 = 10_000.0;

/// Encodes one picture at a time, in pieces that are each about as short as a step.
pub trait ImageEncoder: Send {
    /// See [`Backend::arithmetic`].
    fn arithmetic(&self) -> String;

    /// Runs the next piece of `picture`, and after the last returns a row for each of its tokens. Any other picture that
    /// was under way is given up.
    fn advance(&mut self, picture: &Arc<Picture>) -> Result<Option<Vec<f32>>>;

    /// Gives up the picture that is under way, and frees its memory.
    fn cancel(&mut self);
}

impl Projector {
    /// An encoder on `backend`. It reads the weights as a part of its first picture.
    pub fn into_encoder<B: Backend>(self, backend: B) -> Box<dyn ImageEncoder> {
        Box::new(VisionTower { projector: self, backend, layers: None, job: None })
    }
}

struct VisionTower<B: Backend> {
    projector: Projector,
    backend: B,
    layers: Option<Layers<B>>,
    job: Option<Job<B>>,
}

/// The weights that have been loaded, and the buffers for one chunk.
struct Layers<B: Backend> {
    ends: Ends<B::Matrix, B::Buffer>,
    stack: Stack<B>,
    patches: B::Buffer,
    groups: [B::Buffer; 2],
    tokens: B::Buffer,
}

/// A picture that is under way.
struct Job<B: Backend> {
    picture: Arc<Picture>,
    pass: Pass<B>,
    embedded_chunks: usize,
    merged_chunks: usize,
    rows: Vec<f32>,
}

impl<B: Backend> ImageEncoder for VisionTower<B> {
    fn arithmetic(&self) -> String {
        self.backend.arithmetic()
    }

    fn advance(&mut self, picture: &Arc<Picture>) -> Result<Option<Vec<f32>>> {
        let rows = if self.load_more()? { None } else { self.encode_more(picture)? };
        self.backend.synchronize()?;
        if rows.iter().flatten().all(|value| value.is_finite()) { Ok(rows) } else { Err(Error::NotFinite) }
    }

    fn cancel(&mut self) {
        self.job = None;
    }
}

impl<B: Backend> VisionTower<B> {
    /// Loads one more block, or first what is outside them. Returns false if everything was loaded already.
    fn load_more(&mut self) -> Result<bool> {
        let Self { projector: Projector { file, config, matrices }, backend, layers, .. } = self;
        match layers {
            Some(layers) if layers.stack.blocks.len() == config.stack.blocks => return Ok(false),
            Some(_) => {}
            None => backend.reserve_weights(matrices.iter()),
        }
        let rotations = Rotations::default();
        let mut reader =
            TensorReader::new(file, &rotations, config.stack.epsilon, DeviceSink::new(backend, &rotations)?);
        if let Some(Layers { stack, .. }) = layers {
            stack.blocks.push(Block::take(&config.stack, stack.blocks.len(), &mut reader)?);
        } else {
            let ends = Ends::take(config, &mut reader)?;
            drop(reader);
            *layers = Some(Layers::new(backend, config, ends)?);
        }
        Ok(true)
    }

    fn encode_more(&mut self, picture: &Arc<Picture>) -> Result<Option<Vec<f32>>> {
        let Self { projector: Projector { config, .. }, backend, layers, job } = self;
        let layers = layers.as_mut().expect("they are loaded");
        job.take_if(|job| job.picture.hash != picture.hash);
        let current = match job {
            Some(current) => current,
            None => job.insert(Job::new(backend, config, picture.clone())?),
        };
        if current.embedded_chunks < current.pass.chunks() {
            layers.embed_chunk(backend, config, current);
        } else if !layers.stack.advance(backend, &mut current.pass) {
            layers.merge_chunk(backend, config, current);
        }
        Ok(job.take_if(|job| job.merged_chunks == job.pass.chunks()).map(|job| job.rows))
    }
}

impl<B: Backend> Job<B> {
    fn new(backend: &mut B, config: &VisionConfig, picture: Arc<Picture>) -> Result<Self> {
        let patches = picture.tokens() * config.group_patches();
        assert_eq!(
            picture.rgb.len(),
            patches * config.patch_len(),
            "the picture was sized for another projector"
        );
        let mut pass = Pass::new(backend, patches, config.stack.width)?;
        pass.start([patches]);
        Ok(Self { picture, pass, embedded_chunks: 0, merged_chunks: 0, rows: Vec::new() })
    }
}

impl<B: Backend> Layers<B> {
    fn new(backend: &mut B, config: &VisionConfig, ends: Ends<B::Matrix, B::Buffer>) -> Result<Self> {
        let tokens = CHUNK_ROWS / config.group_patches();
        let group_width = config.group_patches() * config.stack.width;
        Ok(Self {
            ends,
            stack: Stack::new(backend, config.stack)?,
            patches: backend.new_buffer(CHUNK_ROWS, config.patch_len())?,
            groups: [backend.new_buffer(tokens, group_width)?, backend.new_buffer(tokens, group_width)?],
            tokens: backend.new_buffer(tokens, config.output_width)?,
        })
    }

    fn embed_chunk(&mut self, backend: &mut B, config: &VisionConfig, job: &mut Job<B>) {
        let Self { ends, stack, patches, .. } = self;
        let chunk = job.pass.chunk(job.embedded_chunks);
        let grid = PatchGrid { config, picture: &job.picture };
        let (mut pixels, mut positions) = (Vec::new(), Vec::new());
        for place in grid.places(chunk.clone()) {
            grid.append_pixels(place, &mut pixels);
            grid.append_position(place, &ends.positions, &mut positions);
            if config.kind == ProjectorKind::Qwen {
                append_cos_sin(place, config.stack.head_size, &mut job.pass.cos_sin);
            }
        }
        backend.write(&pixels, patches);
        backend.write(&positions, &mut stack.rows);
        super::add_to(backend, &ends.patches, patches, &mut stack.rows);
        backend.copy_rows(&stack.rows, chunk.start, &mut job.pass.residual);
        job.embedded_chunks += 1;
    }

    fn merge_chunk(&mut self, backend: &mut B, config: &VisionConfig, job: &mut Job<B>) {
        let Self { ends, stack, groups: [groups, inner], tokens, .. } = self;
        let chunk = job.pass.chunk(job.merged_chunks);
        let group = config.group_patches();
        stack.take_chunk(backend, &job.pass, chunk.clone());
        backend.layer_norm(&stack.rows, &ends.output_norm, &mut stack.normed);
        for member in 0..group {
            let rows = (member..chunk.len()).step_by(group).map(|row| (&stack.normed, row));
            backend.gather(rows, member * config.stack.width, groups);
        }
        match &ends.merger {
            Merger::Matrix(matrix) => backend.project((&*groups).into(), [(matrix, tokens)]),
            Merger::TwoLayers([first, second]) => {
                apply(backend, first, groups, Activation::Gelu, inner);
                apply(backend, second, inner, Activation::Identity, tokens);
            }
        }
        backend.request_read(tokens);
        (0..chunk.len() / group).for_each(|row| job.rows.extend(backend.read(tokens, row)));
        job.merged_chunks += 1;
    }
}

/// A picture, seen as patches. A patch's *place* is its row and its column.
struct PatchGrid<'a> {
    config: &'a VisionConfig,
    picture: &'a Picture,
}

impl PatchGrid<'_> {
    /// The places of the patches with these numbers.
    fn places(&self, patches: Range<usize>) -> impl Iterator<Item = [usize; 2]> {
        let (side, columns) = (self.config.group_side, self.picture.grid[1]);
        patches.map(move |patch| {
            let (token, member) = (patch / (side * side), patch % (side * side));
            [token / columns * side + member / side, token % columns * side + member % side]
        })
    }

    /// Appends a patch's normalised values: by channel, then by line.
    fn append_pixels(&self, [row, column]: [usize; 2], out: &mut Vec<f32>) {
        let VisionConfig { patch_side: side, mean, deviation, .. } = *self.config;
        let line_len = 3 * self.picture.grid[1] * self.config.token_side();
        for channel in 0..3 {
            for line in self.picture.rgb.chunks_exact(line_len).skip(row * side).take(side) {
                let bytes = line[3 * column * side + channel..].iter().step_by(3).take(side);
                out.extend(bytes.map(|&byte| (f32::from(byte) / 255.0 - mean[channel]) / deviation[channel]));
            }
        }
    }

    /// Appends a patch's position embedding: a bilinear sample of `table`, whose corners are the picture's corners.
    fn append_position(&self, place: [usize; 2], table: &[f32], out: &mut Vec<f32>) {
        let (side, width) = (self.config.table_side(), self.config.stack.width);
        let [rows, columns] = [0, 1].map(|axis| {
            let last = (self.picture.grid[axis] * self.config.group_side - 1).max(1);
            let (low, remainder) = (place[axis] * (side - 1) / last, place[axis] * (side - 1) % last);
            let share = remainder as f32 / last as f32;
            [(low, 1.0 - share), ((low + 1).min(side - 1), share)]
        });
        let start = out.len();
        out.resize(start + width, 0.0);
        for (row, row_share) in rows {
            for (column, column_share) in columns {
                let entry = &table[(row * side + column) * width..];
                out[start..]
                    .iter_mut()
                    .zip(entry)
                    .for_each(|(sum, value)| *sum += row_share * column_share * value);
            }
        }
    }
}

/// Half of a head's pairs turn with the patch's row, and the other half with its column.
fn append_cos_sin(place: [usize; 2], head_size: usize, out: &mut Vec<f32>) {
    let pairs = head_size / 4;
    let frequencies =
        Vec::from_iter((0..pairs).map(|pair| libm::pow(ROPE_BASE, -(pair as f64) / pairs as f64)));
    for function in [libm::cos, libm::sin] {
        for position in place {
            out.extend(frequencies.iter().map(|frequency| function(position as f64 * frequency) as f32));
        }
    }
}
