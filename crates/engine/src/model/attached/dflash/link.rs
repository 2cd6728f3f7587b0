//! From a block's logits to the scores of one guess, once the token before it is known.

use shohin_backend::Backend;

use super::weights::{Link, Markov, Selector};
use crate::model::attached::Scores;
use crate::model::attached::head::Ends;
use crate::model::layers::project_head;
use crate::model::sequence::Sketch;
use crate::sampler::best;
use crate::{Result, Token};

pub struct Linker<B: Backend> {
    link: Link<B::Matrix>,
    /// Rows of the link's rank.
    codes: B::Buffer,
    /// A row as wide as the head.
    bigrams: B::Buffer,
}

impl<B: Backend> Linker<B> {
    pub fn new(backend: &mut B, link: Link<B::Matrix>, head_rows: usize, rows: usize) -> Result<Self> {
        let codes = match &link {
            Link::Selector(selector) => backend.new_buffer(rows.max(selector.candidates), selector.rank)?,
            Link::Markov(markov) => backend.new_buffer(1, markov.rank)?,
        };
        Ok(Self { link, codes, bigrams: backend.new_buffer(1, head_rows)? })
    }

    /// Whether any token may come to the top, and not only the best few.
    pub fn needs_all_logits(&self) -> bool {
        matches!(self.link, Link::Markov(_))
    }

    /// What it will need of the stack's outputs.
    pub fn digest<'a>(&'a mut self, backend: &mut B, outputs: &'a mut B::Buffer) -> &'a mut B::Buffer {
        let Link::Selector(selector) = &self.link else { return outputs };
        backend.project((&*outputs).into(), [(&selector.hidden, &mut self.codes)]);
        &mut self.codes
    }

    pub fn score(
        &mut self,
        backend: &mut B,
        ends: &Ends<B>,
        sketch: &Sketch,
        previous: Token,
        groups: Option<&[usize]>,
    ) -> Scores {
        let Self { link, codes, bigrams } = self;
        match link {
            Link::Selector(Selector { predecessors, successors, candidates, .. }) => {
                let mut logits = ends.spread(sketch.logits.clone());
                let candidates = best(&logits, *candidates);
                backend.embed(predecessors, &[previous], codes);
                let context: Vec<_> =
                    backend.read(codes, 0).iter().zip(&sketch.hidden).map(|(a, b)| a * b).collect();
                backend.embed(
                    successors,
                    &Vec::from_iter(candidates.iter().map(|candidate| candidate.token)),
                    codes,
                );
                backend.will_read(codes);
                logits.fill(f32::NEG_INFINITY);
                for (row, candidate) in candidates.into_iter().enumerate() {
                    logits[candidate.token as usize] =
                        candidate.logit + dot(&context, backend.read(codes, row));
                }
                Scores { logits, confidence: None }
            }
            Link::Markov(Markov { table, head, confidence, .. }) => {
                backend.embed(table, &[previous], codes);
                project_head(backend, (&*codes).into(), head, ends.usable(groups), bigrams);
                let logits = sketch.logits.iter().zip(backend.read(bigrams, 0)).map(|(a, b)| a + b).collect();
                let confidence = confidence.split_last().map(|(bias, weights)| {
                    let logit = bias + dot(weights, &[&sketch.hidden, backend.read(codes, 0)].concat());
                    1.0 / (1.0 + libm::expf(-logit))
                });
                Scores { logits: ends.spread(logits), confidence }
            }
        }
    }
}

/// Over the length of the shorter.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
