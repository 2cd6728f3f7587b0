//! SentencePiece's BPE and unigram models, giving the ids that its own library gives.

use std::collections::HashMap;

use aho_corasick::{AhoCorasick, Anchored, Input, MatchKind, StartKind};

use super::TokenKind;
use super::merges::Merges;
use super::normaliser::Normaliser;
use crate::{Error, Result, Token};

/// How far below the least likely piece an unknown character scores.
const UNKNOWN_PENALTY: f32 = 10.0;
/// Past this, the library counts scores from zero again, for precision. Near ties in a long text depend on where.
const LARGEST_SCORE: f32 = 100_000.0;

/// What a SentencePiece vocabulary has besides its spellings.
pub struct SentencePieceConfig {
    /// True for a unigram model, and false for BPE.
    pub is_unigram: bool,
    /// The score of each token.
    pub scores: Vec<f32>,
    /// Whether a space goes before a text.
    pub adds_space: bool,
    /// Whether runs of spaces become one, and those at the ends go.
    pub collapses_spaces: bool,
    /// The compiled replacements, such as NFKC's; it may be empty.
    pub charsmap: Vec<u8>,
}

pub struct SentencePiece {
    pub normaliser: Normaliser,
    /// The normal and the added pieces, with their scores.
    pieces: HashMap<String, (Token, f32)>,
    longest: usize,
    /// Pieces that are never normalised or merged.
    added: AhoCorasick,
    /// `None` for a unigram model.
    merges: Option<Merges>,
    unknown: Option<Token>,
    unknown_score: f32,
    /// The tokens for byte fallback, if the vocabulary has all 256.
    byte_tokens: Option<Vec<Token>>,
}

/// The byte that `<0x0A>` stands for.
pub fn byte_of(spelling: &str) -> Option<u8> {
    u8::from_str_radix(spelling.strip_prefix("<0x")?.strip_suffix('>')?, 16).ok()
}

impl SentencePiece {
    pub fn new(tokens: &[(&str, TokenKind)], config: &SentencePieceConfig) -> Result<Self> {
        if config.scores.len() != tokens.len() {
            return Err(Error::DamagedVocabulary(format!(
                "{} tokens have {} scores",
                tokens.len(),
                config.scores.len()
            )));
        }
        let of_kind = |wanted: TokenKind| {
            let all = tokens.iter().zip(0..).zip(&config.scores);
            all.filter(move |(((text, kind), _), _)| *kind == wanted && !text.is_empty())
                .map(|((&(text, _), id), &score): (_, _)| (text, id, score))
        };
        // An added piece outscores any other way of spelling it.
        let added =
            || of_kind(TokenKind::Added).map(|(text, id, _)| (text, id, 0.1 * (text.len() - 1) as f32));
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .start_kind(StartKind::Anchored)
            .build(added().map(|piece| piece.0));
        let pieces: HashMap<_, _> = of_kind(TokenKind::Normal)
            .chain(added())
            .map(|(text, id, score)| (text.to_owned(), (id, score)))
            .collect();
        let bytes: HashMap<_, _> =
            of_kind(TokenKind::Byte).filter_map(|(text, id, _)| Some((byte_of(text)?, id))).collect();
        Ok(Self {
            normaliser: Normaliser::new(config)?,
            longest: pieces.keys().map(String::len).max().unwrap_or(0),
            pieces,
            added: finder.map_err(|error| Error::DamagedVocabulary(error.to_string()))?,
            merges: (!config.is_unigram).then(|| merges_by_score(of_kind(TokenKind::Normal).collect())),
            unknown: of_kind(TokenKind::Unknown).next().map(|piece| piece.1),
            unknown_score: of_kind(TokenKind::Normal).map(|piece| piece.2).fold(f32::MAX, f32::min)
                - UNKNOWN_PENALTY,
            byte_tokens: (0..=u8::MAX).map(|byte| bytes.get(&byte).copied()).collect(),
        })
    }

    pub fn encode(&self, text: &str, tokens: &mut Vec<Token>) {
        let text = self.normaliser.apply(text, |text| self.added_len(text));
        match &self.merges {
            Some(merges) => self.merge(merges, &text, tokens),
            None => self.viterbi(&text, tokens),
        }
    }

    fn added_len(&self, text: &str) -> Option<usize> {
        self.added.find(Input::new(text).anchored(Anchored::Yes)).map(|found| found.end())
    }

    fn merge(&self, merges: &Merges, mut text: &str, tokens: &mut Vec<Token>) {
        let mut run = Vec::new();
        while let Some(char) = text.chars().next() {
            let piece;
            (piece, text) = text.split_at(self.added_len(text).unwrap_or(char.len_utf8()));
            // No merge has an added piece in it.
            match self.pieces.get(piece) {
                Some(&(token, _)) => run.push(token),
                None => {
                    merges.apply(run.drain(..), tokens);
                    self.add_unknown(piece, tokens);
                }
            }
        }
        merges.apply(run.into_iter(), tokens);
    }

    /// Finds the likeliest segmentation. Of equal scores, the first found wins.
    fn viterbi(&self, text: &str, tokens: &mut Vec<Token>) {
        // For each end offset: the best score up to it, and the start and the token of that path's last piece.
        let mut best: Vec<Option<(f32, usize, Option<Token>)>> = vec![None; text.len() + 1];
        for (start, char) in text.char_indices() {
            let mut before = best[start].map_or(0.0, |path| path.0);
            if before.abs() > LARGEST_SCORE {
                best[start..].iter_mut().take(self.longest + 1).flatten().for_each(|path| path.0 -= before);
                before = 0.0;
            }
            let first_end = start + char.len_utf8();
            for (best, end) in
                best[first_end..].iter_mut().zip(first_end..=first_end.max(start + self.longest))
            {
                let known = text
                    .get(start..end)
                    .and_then(|piece| self.pieces.get(piece))
                    .map(|&(token, score)| (Some(token), score));
                if let Some((token, score)) =
                    known.or((end == first_end).then_some((None, self.unknown_score)))
                    && best.is_none_or(|path| before + score > path.0)
                {
                    *best = Some((before + score, start, token));
                }
            }
        }
        let mut pieces = Vec::new();
        let mut end = text.len();
        while let Some((_, start, token)) = best[end] {
            pieces.push((&text[start..end], token));
            end = start;
        }
        for (piece, token) in pieces.into_iter().rev() {
            match token {
                Some(token) => tokens.push(token),
                None => self.add_unknown(piece, tokens),
            }
        }
    }

    /// A run of unknown characters is one token.
    fn add_unknown(&self, piece: &str, tokens: &mut Vec<Token>) {
        match &self.byte_tokens {
            Some(byte_tokens) => tokens.extend(piece.bytes().map(|byte| byte_tokens[usize::from(byte)])),
            None => tokens.extend(self.unknown.filter(|unknown| tokens.last() != Some(unknown))),
        }
    }
}

/// Any two pieces that spell a third can be merged into it.
fn merges_by_score(mut pieces: Vec<(&str, Token, f32)>) -> Merges {
    pieces.sort_by(|a, b| b.2.total_cmp(&a.2));
    let ids: HashMap<_, _> = pieces.iter().map(|&(text, id, _)| (text, id)).collect();
    let mut pairs = HashMap::new();
    for (equals, rank) in pieces.chunk_by(|a, b| a.2 == b.2).zip(0..) {
        for &(text, id, _) in equals {
            let halves = text
                .char_indices()
                .skip(1)
                .filter_map(|(at, _)| Some((*ids.get(&text[..at])?, *ids.get(&text[at..])?)));
            pairs.extend(halves.map(|pair| (pair, (rank, id))));
        }
    }
    Merges(pairs)
}
