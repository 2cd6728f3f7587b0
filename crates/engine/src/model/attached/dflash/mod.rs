//! DFlash, DFlash 2 and DSpark: a small stack that guesses a block of tokens in one pass.
//!
//! Its keys and values for the context come from the model's hidden states at a few taps, fused into one
//! row. A block is the last sampled token and some masks. Its rows attend to that context and to one
//! another, and the model's next step writes over their keys.

mod link;
mod schema;
mod settings;
mod weights;

use std::ops::Range;

use shohin_backend::{AttentionShape, Backend, Convolution, Input, Norm, Segment};

use self::link::Linker;
pub use self::schema::upgrade_drafter;
pub use self::settings::Settings;
pub use self::weights::DflashWeights;
use self::weights::{Block, Convolutions, Stack};
use super::head::{Ends, read_best};
use super::{Ask, Scores, Trunk, segments_of};
use crate::model::layers::{Attender, Expander};
use crate::model::rope::Angles;
use crate::model::sequence::Sketch;
use crate::model::taps::Taps;
use crate::model::{Config, Span};
use crate::{Result, Token};

pub struct Dflash<B: Backend> {
    settings: Settings,
    stack: Stack<B::Matrix, B::Buffer>,
    pub ends: Ends<B>,
    linker: Option<Linker<B>>,
    width: usize,
    attender: Attender<B>,
    expander: Expander<B>,
    pub taps: Taps<B>,
    stream: Stream<B>,
}

/// The residual stream, and the buffers for DFlash 2's convolutions around each layer.
struct Stream<B: Backend> {
    residual: B::Buffer,
    plain: B::Buffer,
    convolved: B::Buffer,
    shifts: [B::Buffer; 2],
    blocks: Vec<Range<usize>>,
}

impl<B: Backend> Stream<B> {
    /// A layer's input.
    fn enter<'a>(
        &'a mut self,
        backend: &mut B,
        norm: &'a Norm<B::Buffer>,
        around: Option<&Convolutions<B::Matrix, B::Buffer>>,
    ) -> Input<'a, B::Buffer> {
        let Self { residual, plain, convolved, shifts: [before, after], blocks } = self;
        let Some(Convolutions { bases, shifts }) = around else { return norm.of(residual) };
        backend.normalize(residual, norm, plain);
        backend.project((&*plain).into(), [(&shifts[0], before), (&shifts[1], after)]);
        backend.convolve(
            &Convolution { base: &bases[0], shifts: before, blocks, adds: false },
            plain,
            convolved,
        );
        (&*convolved).into()
    }

    /// Adds a layer's output: `matrix` times `inner`.
    fn leave(
        &mut self,
        backend: &mut B,
        inner: &B::Buffer,
        matrix: &B::Matrix,
        around: Option<&Convolutions<B::Matrix, B::Buffer>>,
    ) {
        let Self { residual, plain, shifts, blocks, .. } = self;
        let Some(Convolutions { bases, .. }) = around else {
            return backend.project_add(inner, matrix, residual);
        };
        backend.project(inner.into(), [(matrix, plain)]);
        backend.convolve(
            &Convolution { base: &bases[1], shifts: &shifts[1], blocks, adds: true },
            plain,
            residual,
        );
    }
}

impl<B: Backend> Dflash<B> {
    pub fn new(
        backend: &mut B,
        DflashWeights { stack, ends, tokens, link }: DflashWeights<B::Matrix, B::Buffer>,
        settings: Settings,
        (config, shape, angles): (&Config, AttentionShape, Angles),
        rows: usize,
    ) -> Result<Self> {
        let (width, ends) = (config.width, Ends::new(backend, ends, tokens, config.vocabulary, rows)?);
        let shifts =
            settings.dflash2.map_or(1, |dflash2| dflash2.convolution_taps * dflash2.convolution_groups);
        let mut buffer = |width| backend.new_buffer(rows, width);
        let stream = Stream {
            residual: buffer(width)?,
            plain: buffer(width)?,
            convolved: buffer(width)?,
            shifts: [buffer(shifts)?, buffer(shifts)?],
            blocks: Vec::new(),
        };
        Ok(Self {
            taps: Taps::new(backend, settings.taps.clone(), width, rows)?,
            linker: link.map(|link| Linker::new(backend, link, ends.rows, rows)).transpose()?,
            attender: Attender::new(backend, config, shape, angles, rows)?,
            expander: Expander::new(backend, config, rows)?,
            settings,
            stack,
            ends,
            width,
            stream,
        })
    }

    pub fn record(&mut self, backend: &mut B, spans: &mut [Span<'_>]) {
        let (Self { stack, attender, taps, stream, .. }, mut segments) = (self, segments_of(spans));
        backend.project((&taps.rows).into(), [(&stack.fuse, &mut stream.plain)]);
        attender.place(backend, &segments);
        for (layer, block) in stack.blocks.iter().enumerate() {
            attender.remember(
                backend,
                layer,
                &block.attention,
                stack.fused_norm.of(&stream.plain),
                &mut segments,
            );
        }
    }

    pub fn draft(
        &mut self,
        mut trunk: Trunk<'_, B>,
        asks: &mut [Ask<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<Scores>> {
        let mut new: Vec<_> =
            asks.iter_mut().filter(|ask| ask.sequence.sketch.is_empty() && ask.width > 0).collect();
        if !new.is_empty() {
            self.sketch(&mut trunk, &mut new, groups);
        }
        let answer = |ask: &Ask<'_>| {
            let (sketch, &previous) = (ask.sequence.sketch.get(ask.tokens.len() - 1)?, ask.tokens.last()?);
            Some(match &mut self.linker {
                Some(linker) => linker.score(trunk.backend, &self.ends, sketch, previous, groups),
                None => Scores { logits: self.ends.spread(sketch.logits.clone()), confidence: None },
            })
        };
        asks.iter().map(answer).collect()
    }

    /// Runs a block for each ask, and leaves what each guess will need in its sequence.
    fn sketch(&mut self, trunk: &mut Trunk<'_, B>, asks: &mut [&mut Ask<'_>], groups: Option<&[usize]>) {
        let (mut tokens, mut segments, mut guess_rows) = (Vec::new(), Vec::new(), Vec::new());
        for ask in &mut *asks {
            assert!(ask.width <= self.settings.most_guesses());
            let rows = tokens.len()..tokens.len() + self.settings.first_guess_row + ask.width;
            tokens.push(ask.tokens[0]);
            tokens.resize(rows.end, self.settings.mask);
            guess_rows.extend(rows.end - ask.width..rows.end);
            segments.push(ask.sequence.lend_to_drafter(0, rows));
        }
        self.run_stack(trunk, &tokens, &mut segments);

        let (Self { stack, ends, linker, stream, .. }, backend) = (self, &mut *trunk.backend);
        backend.gather(guess_rows.into_iter().map(|row| (&stream.residual, row)), 0, &mut stream.convolved);
        backend.normalize(&stream.convolved, &stack.output_norm, &mut stream.plain);
        let (len, needs_all) = (ends.rows, linker.as_ref().is_some_and(Linker::needs_all_logits));
        let logits = ends.project(backend, trunk.weights, (&stream.plain).into(), groups);
        if !needs_all {
            backend.rank(logits);
        }
        let hidden = match linker {
            Some(linker) => linker.digest(backend, &mut stream.plain),
            None => &mut stream.plain,
        };
        backend.will_read(hidden);
        let mut sketches = (0..).map(|row| Sketch {
            hidden: backend.read(hidden, row).to_vec(),
            logits: read_best(backend, logits, row, len),
        });
        asks.iter_mut().for_each(|ask| ask.sequence.sketch.extend(sketches.by_ref().take(ask.width)));
    }

    fn run_stack(&mut self, trunk: &mut Trunk<'_, B>, tokens: &[Token], segments: &mut [Segment<'_, B>]) {
        let (Self { settings, stack, ends, width, attender, expander, stream, .. }, backend) =
            (self, &mut *trunk.backend);
        stream.blocks = segments.iter().map(|segment| segment.rows.clone()).collect();
        backend.embed(ends.embedding(trunk.weights), tokens, &mut stream.residual);
        if !stack.row_biases.is_empty() {
            let mut biased = Vec::new();
            for (offset, row) in stream.blocks.iter().flat_map(|rows| rows.clone().enumerate()) {
                let bias = &stack.row_biases[offset.min(1) * *width..];
                biased.extend(backend.read(&stream.residual, row).iter().zip(bias).map(|(a, b)| a + b));
            }
            backend.write(&biased, &mut stream.residual);
        }
        attender.place(backend, segments);
        for (layer, Block { attention, feed_forward, convolutions: [first, second] }) in
            stack.blocks.iter().enumerate()
        {
            let input = stream.enter(backend, &attention.norm, first.as_ref());
            let attended =
                attender.attend(backend, (layer, settings.sight(layer)), attention, input, segments);
            stream.leave(backend, attended, &attention.output, first.as_ref());
            let input = stream.enter(backend, &feed_forward.norm, second.as_ref());
            let inner = expander.expand(backend, feed_forward, input);
            stream.leave(backend, inner, &feed_forward.down, second.as_ref());
        }
    }
}
