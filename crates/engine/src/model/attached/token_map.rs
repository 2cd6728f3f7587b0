//! Which token each row of a pruned head stands for.
//!
//! Files give the map under various names and in various forms. So every reading of it is tried, and the
//! judge is the head itself: its rows were copied from the model's.

use std::collections::HashMap;

use shohin_backend::Backend;

use crate::model::Config;
use crate::model::keys::Keys;
use crate::model::reader::{Reader, Store};
use crate::{Result, Token};

/// The rows that are compared.
const SAMPLES: usize = 32;
/// The least mean cosine between a head's rows and the model's. Unrelated rows come to about 0.2, and a
/// head that was requantised or trained further to 0.8 or more.
const LEAST_LIKENESS: f32 = 0.6;

/// The numbers that may be the map of a head with so many `rows`: a list as long as the head or the
/// vocabulary, among the tensors that nothing else claimed, or in the metadata.
pub fn take_numbers(config: &Config, rows: usize, reader: &mut Reader<'_, impl Store>) -> Result<Vec<i64>> {
    let file = reader.file;
    let fits = |dims: &[usize]| dims == [rows] || dims == [config.vocabulary];
    let is_map = |&name: &&str| match file.integers.get(name) {
        Some(integers) => fits(&integers.dims),
        None => fits(&file.tensors[name].dims) && !name.contains("norm") && !name.ends_with(".bias"),
    };
    let Some(name) = reader.unclaimed().find(is_map) else {
        return Ok(Keys::new(&file.metadata, &config.architecture)
            .get("nextn.draft_vocab_ids")?
            .unwrap_or_default());
    };
    reader.skip(|other| other == name);
    reader.store.values(|| match file.integers.get(name) {
        Some(integers) => Ok(integers.read_values()?),
        None => Ok(file.tensors[name].read_values()?.into_iter().map(|value| value as i64).collect()),
    })
}

/// `ids` as the tokens of `rows` rows, if they are that many, distinct and in the vocabulary.
pub fn as_tokens(ids: impl Iterator<Item = i64>, rows: usize, vocabulary: usize) -> Option<Vec<Token>> {
    let mut seen = vec![false; vocabulary];
    let check =
        |id: i64| (!std::mem::replace(seen.get_mut(usize::try_from(id).ok()?)?, true)).then_some(id as Token);
    ids.map(check).collect::<Option<Vec<_>>>().filter(|tokens| tokens.len() == rows)
}

/// Every way in which `numbers` make sense.
fn readings(numbers: &[i64], rows: usize, vocabulary: usize) -> Vec<Vec<Token>> {
    let by_row = || numbers.iter().copied().take(rows);
    let by_token = || numbers.iter().copied().zip(0..);
    let mut inverse = vec![-1; rows];
    for (row, token) in by_token() {
        if let Some(slot) = usize::try_from(row).ok().and_then(|row| inverse.get_mut(row)) {
            *slot = token;
        }
    }
    let marked = |mark: Option<&i64>| {
        Vec::from_iter(by_token().filter(|(value, _)| Some(value) == mark).map(|(_, token)| token))
    };
    let lists = [
        by_row().collect(),
        // Hugging Face's `d2t` holds each id less its row.
        by_row().zip(0..).map(|(offset, row)| offset.saturating_add(row)).collect(),
        inverse,
        marked(numbers.iter().max()),
        marked(numbers.iter().min()),
    ];
    lists.into_iter().filter_map(|ids: Vec<i64>| as_tokens(ids.into_iter(), rows, vocabulary)).collect()
}

/// A head's rows, with any rotation undone.
struct Rows<'a, B: Backend> {
    backend: &'a mut B,
    buffer: B::Buffer,
}

impl<B: Backend> Rows<'_, B> {
    fn map<T>(&mut self, head: &B::Matrix, rows: &[Token], change: impl Fn(&[f32]) -> T) -> Vec<T> {
        let mut all = Vec::with_capacity(rows.len());
        for rows in rows.chunks(SAMPLES) {
            self.backend.embed(head, rows, &mut self.buffer);
            self.backend.will_read(&mut self.buffer);
            all.extend((0..rows.len()).map(|row| change(self.backend.read(&self.buffer, row))));
        }
        all
    }
}

/// The token of each of the `rows` of `head`, if they can be told.
pub fn identify<B: Backend>(
    backend: &mut B,
    config: &Config,
    (head, rows): (&B::Matrix, usize),
    model_head: &B::Matrix,
    numbers: &[i64],
) -> Result<Option<Vec<Token>>> {
    let mut source = Rows { buffer: backend.new_buffer(SAMPLES, config.width)?, backend };
    let sampled: Vec<_> = (0..SAMPLES).map(|index| (index * (rows - 1) / (SAMPLES - 1)) as Token).collect();
    let own = source.map(head, &sampled, unit);
    let with_likeness = |tokens: Vec<Token>| {
        let theirs =
            source.map(model_head, &Vec::from_iter(sampled.iter().map(|&row| tokens[row as usize])), unit);
        let total: f32 = own.iter().flatten().zip(theirs.iter().flatten()).map(|(a, b)| a * b).sum();
        (total / SAMPLES as f32, tokens)
    };
    let best = readings(numbers, rows, config.vocabulary)
        .into_iter()
        .map(with_likeness)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    if let Some((_, tokens)) = best.filter(|(likeness, _)| *likeness >= LEAST_LIKENESS) {
        return Ok(Some(tokens));
    }

    let mut tokens_by_print = HashMap::<_, Vec<i64>>::new();
    let prints = source.map(model_head, &Vec::from_iter(0..config.vocabulary as Token), fingerprint);
    // Equal rows, such as padding, are handed out from the lowest id up.
    prints
        .into_iter()
        .enumerate()
        .rev()
        .for_each(|(token, print)| tokens_by_print.entry(print).or_default().push(token as i64));
    let find = |print| tokens_by_print.get_mut(&print).and_then(Vec::pop).unwrap_or(-1);
    let prints = source.map(head, &Vec::from_iter(0..rows as Token), fingerprint);
    let tokens = as_tokens(prints.into_iter().map(find), rows, config.vocabulary);
    match tokens {
        Some(_) => log::info!(
            "the MTP head's file does not say which tokens it drafts, so its rows were matched to the model's"
        ),
        None => log::warn!(
            "the rows of the pruned MTP head are not the model's, so drafts will use the model's own, slower head"
        ),
    }
    Ok(tokens)
}

fn unit(row: &[f32]) -> Vec<f32> {
    let length = row.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    row.iter().map(|value| value / length).collect()
}

/// A hash of the signs, which survive a change of type more often than the values do.
fn fingerprint(row: &[f32]) -> u64 {
    let signs = |values: &[f32]| values.iter().fold(0, |bits, &value| bits << 1 | u64::from(value > 0.0));
    row.chunks(32).fold(0, |hash: u64, values| {
        (hash.rotate_left(29) ^ signs(values)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}
