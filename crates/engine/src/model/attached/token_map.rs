//! Which token each row of a pruned head stands for.
//!
//! Files store this map under various names and in various forms, so every interpretation is tried. The right one is
//! recognised by the head's rows, which were copied from the model's head.

use std::collections::HashMap;

use shohin_backend::Backend;

use crate::model::Config;
use crate::model::keys::MetadataKeys;
use crate::model::reader::{TensorReader, TensorSink};
use crate::{Result, Token};

/// The number of rows that are compared.
const SAMPLES: usize = 32;
/// The minimum mean cosine similarity between a head's rows and the model's. Unrelated rows reach about 0.2, and a
/// head that was requantised or trained further reaches 0.8 or more.
const MIN_SIMILARITY: f32 = 0.6;

/// Finds the numbers that may be the map of a head with `rows` rows: an unclaimed tensor as long as the head or the
/// vocabulary, or else a list in the metadata.
pub fn take_numbers(
    config: &Config,
    rows: usize,
    reader: &mut TensorReader<'_, impl TensorSink>,
) -> Result<Vec<i64>> {
    let file = reader.file;
    let fits = |dims: &[usize]| dims == [rows] || dims == [config.vocabulary];
    let is_map = |&name: &&str| match file.integers.get(name) {
        Some(integers) => fits(&integers.dims),
        None => fits(&file.tensors[name].dims) && !name.contains("norm") && !name.ends_with(".bias"),
    };
    let Some(name) = reader.unclaimed().find(is_map) else {
        return Ok(MetadataKeys::new(&file.metadata, &config.architecture)
            .get("nextn.draft_vocab_ids")?
            .unwrap_or_default());
    };
    reader.skip(|other| other == name);
    reader.store.values(|| match file.integers.get(name) {
        Some(integers) => Ok(integers.read_values()?),
        None => Ok(file.tensors[name].read_values()?.into_iter().map(|value| value as i64).collect()),
    })
}

/// Returns `ids` as tokens, if there are `rows` of them and they are distinct and in the vocabulary.
pub fn as_tokens(ids: impl Iterator<Item = i64>, rows: usize, vocabulary: usize) -> Option<Vec<Token>> {
    let mut seen = vec![false; vocabulary];
    let check =
        |id: i64| (!std::mem::replace(seen.get_mut(usize::try_from(id).ok()?)?, true)).then_some(id as Token);
    ids.map(check).collect::<Option<Vec<_>>>().filter(|tokens| tokens.len() == rows)
}

/// Every valid map that `numbers` could encode: as ids, as offsets, as an inverse map, or as a mask.
fn candidate_maps(numbers: &[i64], rows: usize, vocabulary: usize) -> Vec<Vec<Token>> {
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
        // Hugging Face's `d2t` holds each token id minus its row index.
        by_row().zip(0..).map(|(offset, row)| offset.saturating_add(row)).collect(),
        inverse,
        marked(numbers.iter().max()),
        marked(numbers.iter().min()),
    ];
    lists.into_iter().filter_map(|ids: Vec<i64>| as_tokens(ids.into_iter(), rows, vocabulary)).collect()
}

/// Reads rows of a head back from the device, with any rotation undone.
struct RowReader<'a, B: Backend> {
    backend: &'a mut B,
    buffer: B::Buffer,
}

impl<B: Backend> RowReader<'_, B> {
    fn map<T>(&mut self, head: &B::Matrix, rows: &[Token], change: impl Fn(&[f32]) -> T) -> Vec<T> {
        let mut all = Vec::with_capacity(rows.len());
        for rows in rows.chunks(SAMPLES) {
            self.backend.embed(head, rows, &mut self.buffer);
            self.backend.request_read(&mut self.buffer);
            all.extend((0..rows.len()).map(|row| change(self.backend.read(&self.buffer, row))));
        }
        all
    }
}

/// Works out the token of each of the `rows` rows of `head`: from `numbers` if they fit, and otherwise by matching
/// the rows to those of `model_head`. `None` if both fail.
pub fn identify<B: Backend>(
    backend: &mut B,
    config: &Config,
    (head, rows): (&B::Matrix, usize),
    model_head: &B::Matrix,
    numbers: &[i64],
) -> Result<Option<Vec<Token>>> {
    let mut source = RowReader { buffer: backend.new_buffer(SAMPLES, config.width)?, backend };
    let sampled: Vec<_> = (0..SAMPLES).map(|index| (index * (rows - 1) / (SAMPLES - 1)) as Token).collect();
    let own = source.map(head, &sampled, normalised);
    let with_similarity = |tokens: Vec<Token>| {
        let theirs = source.map(
            model_head,
            &Vec::from_iter(sampled.iter().map(|&row| tokens[row as usize])),
            normalised,
        );
        let total: f32 = own.iter().flatten().zip(theirs.iter().flatten()).map(|(a, b)| a * b).sum();
        (total / SAMPLES as f32, tokens)
    };
    let best = candidate_maps(numbers, rows, config.vocabulary)
        .into_iter()
        .map(with_similarity)
        .max_by(|a, b| a.0.total_cmp(&b.0));
    if let Some((_, tokens)) = best.filter(|(similarity, _)| *similarity >= MIN_SIMILARITY) {
        return Ok(Some(tokens));
    }

    let mut tokens_by_hash = HashMap::<_, Vec<i64>>::new();
    let hashes = source.map(model_head, &Vec::from_iter(0..config.vocabulary as Token), sign_hash);
    // Equal rows, such as padding, are handed out from the lowest id up.
    hashes
        .into_iter()
        .enumerate()
        .rev()
        .for_each(|(token, hash)| tokens_by_hash.entry(hash).or_default().push(token as i64));
    let find = |hash| tokens_by_hash.get_mut(&hash).and_then(Vec::pop).unwrap_or(-1);
    let hashes = source.map(head, &Vec::from_iter(0..rows as Token), sign_hash);
    let tokens = as_tokens(hashes.into_iter().map(find), rows, config.vocabulary);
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

fn normalised(row: &[f32]) -> Vec<f32> {
    let length = row.iter().map(|value| value * value).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    row.iter().map(|value| value / length).collect()
}

/// A hash of a row's signs, which survive requantisation more often than the values do.
fn sign_hash(row: &[f32]) -> u64 {
    let signs = |values: &[f32]| values.iter().fold(0, |bits, &value| bits << 1 | u64::from(value > 0.0));
    row.chunks(32).fold(0, |hash: u64, values| {
        (hash.rotate_left(29) ^ signs(values)).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}
