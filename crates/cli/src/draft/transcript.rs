//! A prompt and its answer in the form in which they are stored. Each tensor has one row for each token.

use std::io::Write;

use anyhow::Result;
use half::{bf16, f16};
use safetensors::Dtype;
use shohin_engine::{GeneratedToken, Token};

use super::header::{self, Entry};

/// The widths of the rows in a transcript's tensors.
#[derive(Clone, Copy)]
pub struct RowWidths {
    /// The number of most likely tokens kept for each position.
    pub top: usize,
    /// The width of a hidden state, or 0 if no hidden states are kept.
    pub width: usize,
    /// The number of blocks whose inputs are kept.
    pub taps: usize,
}

impl RowWidths {
    /// The tensors for `rows` tokens, in the order of [`Transcript::tensors`].
    fn entries(self, rows: usize) -> [Entry; 5] {
        [
            Entry::new("tokens", Dtype::I32, &[rows]),
            Entry::new("top_tokens", Dtype::I32, &[rows, self.top]),
            Entry::new("top_logprobs", Dtype::F16, &[rows, self.top]),
            // The residual stream has values too large for f16.
            Entry::new("taps", Dtype::BF16, &[rows, self.taps, self.width]),
            Entry::new("hidden", Dtype::BF16, &[rows, self.width]),
        ]
    }

    pub fn bytes(self, rows: usize) -> usize {
        self.entries(rows).iter().map(Entry::bytes).sum()
    }
}

pub struct Transcript {
    widths: RowWidths,
    prompt_len: usize,
    is_held_out: bool,
    tensors: [Vec<u8>; 5],
}

impl Transcript {
    pub fn new(widths: RowWidths, prompt: &[Token], is_held_out: bool) -> Self {
        let mut transcript =
            Self { widths, prompt_len: prompt.len(), is_held_out, tensors: Default::default() };
        prompt.iter().for_each(|&token| transcript.push(token, &[]));
        transcript
    }

    fn len(&self) -> usize {
        self.tensors[0].len() / size_of::<Token>()
    }

    fn push(&mut self, token: Token, top: &[(Token, f32)]) {
        let [tokens, top_tokens, top_logprobs, ..] = &mut self.tensors;
        tokens.extend(token.to_le_bytes());
        for (token, logprob) in
            top.iter().copied().chain(std::iter::repeat((0, f32::NEG_INFINITY))).take(self.widths.top)
        {
            top_tokens.extend(token.to_le_bytes());
            top_logprobs.extend(f16::from_f32(logprob).to_le_bytes());
        }
    }

    pub fn add_token(&mut self, token: &GeneratedToken) {
        self.push(token.id, token.log_probabilities.as_ref().map_or(&[], |scores| &scores.top));
    }

    pub fn add_states(&mut self, states: &[f32]) {
        let halves = <[_; 2]>::from(states.split_at(self.widths.taps * self.widths.width));
        for (tensor, values) in self.tensors[3..].iter_mut().zip(halves) {
            tensor.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
        }
    }

    /// Writes the transcripts, one after another, as one safetensors file.
    pub fn write_all(all: &[Self], out: &mut dyn Write) -> Result<()> {
        let widths = all[0].widths;
        let mut texts = Vec::new();
        let mut rows = 0;
        for text in all {
            let fields = [rows, rows + text.len(), text.prompt_len, text.is_held_out.into()];
            texts.extend(fields.into_iter().flat_map(|field| (field as u32).to_le_bytes()));
            rows += text.len();
        }
        let entries = widths.entries(rows).into_iter().filter(|entry| entry.bytes() > 0);
        let entries =
            Vec::from_iter([Entry::new("texts", Dtype::I32, &[all.len(), 4])].into_iter().chain(entries));
        out.write_all(&[header::encode(&entries)?, texts].concat())?;
        for (index, row) in widths.entries(1).iter().enumerate() {
            for text in all {
                // The last token is never run, so its states are zeros.
                let missing = vec![0; text.len() * row.bytes() - text.tensors[index].len()];
                [&text.tensors[index], &missing].into_iter().try_for_each(|bytes| out.write_all(bytes))?;
            }
        }
        Ok(())
    }
}
