//! Multi-token prediction: one more block, of the model's own kind.
//!
//! Its row for a position is made from that position's token and the hidden state before it, taken after
//! the final norm, and predicts the next token. To guess further it takes its own output for that state.
//! Rows made that way are guesses too, and the model's next step writes over them.

use shohin_backend::{AttentionShape, Backend, Norm, Sight};

use super::head::{Ends, OwnEnds, read_best};
use super::{Ask, Scores, Trunk, segments_of, token_map};
use crate::model::layers::{Attender, Expander};
use crate::model::reader::{Reader, Store};
use crate::model::rope::Angles;
use crate::model::sequence::{Carry, Sketch};
use crate::model::weights::{FeedForward, SelfAttention, in_block};
use crate::model::{Config, Sequence, Span};
use crate::{Result, Token};

pub struct MtpWeights<M, V> {
    block: Block<M, V>,
    ends: OwnEnds<M>,
    token_map: Vec<i64>,
}

struct Block<M, V> {
    embedding_norm: Norm<V>,
    hidden_norm: Norm<V>,
    join: M,
    attention: SelfAttention<M, V>,
    feed_forward: FeedForward<M, V>,
    output_norm: Option<Norm<V>>,
}

impl<M, V> MtpWeights<M, V> {
    /// A file `beside` the model's may have copies of the tensors that the block falls back on.
    pub fn take(
        config: &Config,
        beside: bool,
        reader: &mut Reader<'_, impl Store<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let (width, index) = (config.width, config.blocks);
        let name = |part: &str| in_block(index, &format!("nextn.{part}"));
        let [embedding, norm, head] = ["embed_tokens", "shared_head_norm", "shared_head_head"].map(name);
        let [embeddings, norms, heads] =
            [[&embedding, "token_embd.weight"], [&norm, "output_norm.weight"], [&head, "output.weight"]];
        let choices = if beside { 2 } else { 1 };

        let output_norm = norms[..choices].iter().find(|name| reader.has(name));
        let block = Block {
            embedding_norm: reader.norm(&name("enorm"), width)?,
            hidden_norm: reader.norm(&name("hnorm"), width)?,
            join: reader.matrix(&name("eh_proj"), 2 * width, width)?,
            attention: SelfAttention::take(config, index, reader)?,
            feed_forward: FeedForward::take(config, index, reader)?,
            output_norm: output_norm.map(|name| reader.norm(name, width)).transpose()?,
        };
        let ends = OwnEnds::take(config, &embeddings[..choices], &heads[..choices], reader)?;
        // The file may be a whole model, of which only this block is wanted.
        let number = |name: &str| name.strip_prefix("blk.")?.split('.').next()?.parse::<usize>().ok();
        reader
            .skip(|name| norms.contains(&name) || beside && number(name).is_some_and(|block| block < index));
        let is_pruned = ends.head_rows < config.vocabulary;
        let token_map =
            if is_pruned { token_map::take_numbers(config, ends.head_rows, reader)? } else { Vec::new() };
        Ok(Self { block, ends, token_map })
    }
}

pub struct Mtp<B: Backend> {
    block: Block<B::Matrix, B::Buffer>,
    pub ends: Ends<B>,
    width: usize,
    attender: Attender<B>,
    expander: Expander<B>,
    /// The model's, for each row of its last step.
    hidden: B::Buffer,
    /// For each row, the hidden state that goes with its token.
    previous: B::Buffer,
    normed: B::Buffer,
    joined: B::Buffer,
    residual: B::Buffer,
}

impl<B: Backend> Mtp<B> {
    pub fn new(
        Trunk { backend, weights: model }: Trunk<'_, B>,
        MtpWeights { block, ends, token_map }: MtpWeights<B::Matrix, B::Buffer>,
        (config, shape, angles): (&Config, AttentionShape, Angles),
        rows: usize,
    ) -> Result<Self> {
        let tokens = match ends.head.as_ref().filter(|_| ends.head_rows < config.vocabulary) {
            Some(head) => {
                token_map::identify(backend, config, (head, ends.head_rows), model.head(), &token_map)?
            }
            None => None,
        };
        let width = config.width;
        Ok(Self {
            block,
            ends: Ends::new(backend, ends, tokens, config.vocabulary, rows)?,
            width,
            attender: Attender::new(backend, config, shape, angles, rows)?,
            expander: Expander::new(backend, config, rows)?,
            hidden: backend.new_buffer(rows, width)?,
            previous: backend.new_buffer(rows, width)?,
            normed: backend.new_buffer(rows, width)?,
            joined: backend.new_buffer(rows, 2 * width)?,
            residual: backend.new_buffer(rows, width)?,
        })
    }

    /// From `tokens` and `previous` to the block's input, in `residual`.
    fn join(&mut self, Trunk { backend, weights: model }: &mut Trunk<'_, B>, tokens: &[Token]) {
        let Self { block, ends, width, previous, normed, joined, residual, .. } = self;
        backend.embed(ends.embedding(model), tokens, residual);
        for (half, norm, column) in
            [(&*residual, &block.embedding_norm, 0), (previous, &block.hidden_norm, *width)]
        {
            backend.normalize(half, norm, normed);
            backend.gather((0..tokens.len()).map(|row| (&*normed, row)), column, joined);
        }
        backend.project((&*joined).into(), [(&block.join, residual)]);
    }

    pub fn record(
        &mut self,
        mut trunk: Trunk<'_, B>,
        output: &B::Buffer,
        spans: &mut [Span<'_>],
        tokens: &[Token],
    ) {
        trunk.backend.normalize(output, &trunk.weights.output_norm, &mut self.hidden);
        trunk.backend.will_read(&mut self.hidden);
        let filled = || spans.iter().filter(|span| !span.tokens.is_empty());
        let (mut carried, mut sources) = (Vec::new(), Vec::new());
        filled().for_each(|span| append_carried(span.sequence, self.width, &mut carried));
        trunk.backend.write(&carried, &mut self.normed);
        for (index, span) in filled().enumerate() {
            let first = sources.len();
            sources.push((&self.normed, index));
            sources.extend((first..first + span.tokens.len() - 1).map(|row| (&self.hidden, row)));
        }
        trunk.backend.gather(sources.into_iter(), 0, &mut self.previous);
        self.join(&mut trunk, tokens);

        let have_first: Vec<_> =
            spans.iter().map(|span| matches!(span.sequence.carry, Carry::NextRow)).collect();
        let mut segments = segments_of(spans);
        self.attender.place(trunk.backend, &segments);
        for (segment, _) in
            segments.iter_mut().zip(have_first).filter(|(segment, have)| *have && !segment.rows.is_empty())
        {
            segment.rows.start += 1;
            segment.position += 1;
        }
        let attention = &self.block.attention;
        self.attender.remember(trunk.backend, 0, attention, attention.norm.of(&self.residual), &mut segments);
    }

    pub fn accept(&self, backend: &B, sequence: &mut Sequence, last_row: usize) {
        sequence.carry = Carry::Hidden(backend.read(&self.hidden, last_row).into());
    }

    pub fn draft(
        &mut self,
        mut trunk: Trunk<'_, B>,
        asks: &mut [Ask<'_>],
        groups: Option<&[usize]>,
    ) -> Vec<Option<Scores>> {
        // More than one round if another drafter has made some of the guesses.
        while self.advance(&mut trunk, asks) {}
        let last_outputs = asks.iter().flat_map(|ask| &ask.sequence.sketch[ask.tokens.len() - 1].hidden);
        trunk.backend.write(&last_outputs.copied().collect::<Vec<_>>(), &mut self.normed);
        let len = self.ends.rows;
        let logits = self.ends.project(trunk.backend, trunk.weights, (&self.normed).into(), groups);
        trunk.backend.rank(logits);
        let logits: Vec<_> = (0..asks.len()).map(|row| read_best(trunk.backend, logits, row, len)).collect();
        logits
            .into_iter()
            .map(|logits| Some(Scores { logits: self.ends.spread(logits), confidence: None }))
            .collect()
    }

    /// Runs the block on the next token of each ask that has one left, and says if any had.
    fn advance(&mut self, trunk: &mut Trunk<'_, B>, asks: &mut [Ask<'_>]) -> bool {
        let mut behind: Vec<_> =
            asks.iter_mut().filter(|ask| ask.sequence.sketch.len() < ask.tokens.len()).collect();
        if behind.is_empty() {
            return false;
        }
        let (mut tokens, mut previous, mut segments) = (Vec::new(), Vec::new(), Vec::new());
        for (row, Ask { sequence, tokens: asked, .. }) in behind.iter_mut().enumerate() {
            assert!(!matches!(sequence.carry, Carry::NextRow), "the sequence has not run since it was cut");
            match sequence.sketch.last() {
                Some(last) => previous.extend(&last.hidden),
                None => append_carried(sequence, self.width, &mut previous),
            }
            tokens.push(asked[sequence.sketch.len()]);
            segments.push(sequence.lend_to_drafter(sequence.sketch.len(), row..row + 1));
        }
        trunk.backend.write(&previous, &mut self.previous);
        self.join(trunk, &tokens);

        let (Self { block, attender, expander, normed, residual, .. }, backend) = (self, &mut *trunk.backend);
        attender.place(backend, &segments);
        let input = block.attention.norm.of(residual);
        let attended =
            attender.attend(backend, (0, Sight::default()), &block.attention, input, &mut segments);
        backend.project_add(attended, &block.attention.output, residual);
        expander.add_to(backend, &block.feed_forward, residual);
        backend.normalize(residual, block.output_norm.as_ref().unwrap_or(&trunk.weights.output_norm), normed);
        backend.will_read(normed);
        for (row, ask) in behind.into_iter().enumerate() {
            ask.sequence
                .sketch
                .push(Sketch { hidden: backend.read(normed, row).to_vec(), logits: Vec::new() });
        }
        true
    }
}

/// The first token of all has zeros before it.
fn append_carried(sequence: &Sequence, width: usize, out: &mut Vec<f32>) {
    match &sequence.carry {
        Carry::Hidden(hidden) => out.extend_from_slice(hidden),
        Carry::Nothing | Carry::NextRow => out.resize(out.len() + width, 0.0),
    }
}
