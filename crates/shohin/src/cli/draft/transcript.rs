//! A prompt and its answer as they are kept: a row of each tensor for every token.

use std::io::{self, Write};

use half::{bf16, f16};
use shohin_engine::{GeneratedToken, Token};

use super::safetensors::{self, Entry, Type};

/// The widths of the rows.
#[derive(Clone, Copy)]
pub struct Columns {
    pub top: usize,
    /// That of a hidden state, or 0 if none is kept.
    pub width: usize,
    pub taps: usize,
}

impl Columns {
    /// In the order of a [`Transcript`]'s.
    fn entries(self, rows: usize) -> [Entry; 5] {
        [
            Entry::new("tokens", Type::I32, &[rows]),
            Entry::new("top_tokens", Type::I32, &[rows, self.top]),
            Entry::new("top_logprobs", Type::F16, &[rows, self.top]),
            // The residual stream outgrows f16.
            Entry::new("taps", Type::Bf16, &[rows, self.taps, self.width]),
            Entry::new("hidden", Type::Bf16, &[rows, self.width]),
        ]
    }

    pub fn bytes(self, rows: usize) -> usize {
        self.entries(rows).iter().map(Entry::bytes).sum()
    }
}

pub struct Transcript {
    columns: Columns,
    prompt_len: usize,
    is_held_out: bool,
    tensors: [Vec<u8>; 5],
}

impl Transcript {
    pub fn new(columns: Columns, prompt: &[Token], is_held_out: bool) -> Self {
        let mut transcript =
            Self { columns, prompt_len: prompt.len(), is_held_out, tensors: Default::default() };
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
            top.iter().copied().chain(std::iter::repeat((0, f32::NEG_INFINITY))).take(self.columns.top)
        {
            top_tokens.extend(token.to_le_bytes());
            top_logprobs.extend(f16::from_f32(logprob).to_le_bytes());
        }
    }

    pub fn add_token(&mut self, token: &GeneratedToken) {
        self.push(token.id, token.log_probabilities.as_ref().map_or(&[], |scores| &scores.top));
    }

    pub fn add_states(&mut self, states: &[f32]) {
        let halves = <[_; 2]>::from(states.split_at(self.columns.taps * self.columns.width));
        for (tensor, values) in self.tensors[3..].iter_mut().zip(halves) {
            tensor.extend(values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()));
        }
    }

    /// As one safetensors file.
    pub fn write_all(all: &[Self], out: &mut dyn Write) -> io::Result<()> {
        let (columns, mut texts, mut rows) = (all[0].columns, Vec::new(), 0);
        for text in all {
            let fields = [rows, rows + text.len(), text.prompt_len, text.is_held_out.into()];
            texts.extend(fields.into_iter().flat_map(|field| (field as u32).to_le_bytes()));
            rows += text.len();
        }
        let entries = columns.entries(rows).into_iter().filter(|entry| entry.bytes() > 0);
        let entries =
            Vec::from_iter([Entry::new("texts", Type::I32, &[all.len(), 4])].into_iter().chain(entries));
        out.write_all(&[safetensors::header(&entries), texts].concat())?;
        for (index, row) in columns.entries(1).iter().enumerate() {
            for text in all {
                // The last token is never run, so its states are zeros.
                let missing = vec![0; text.len() * row.bytes() - text.tensors[index].len()];
                [&text.tensors[index], &missing].into_iter().try_for_each(|bytes| out.write_all(bytes))?;
            }
        }
        Ok(())
    }
}
