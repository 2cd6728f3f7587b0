//! Tokenizers: byte-level BPE, SentencePiece and WordPiece.

mod alphabet;
mod byte_level;
mod masking;
mod merges;
mod normaliser;
mod pre_tokenizer;
mod sentencepiece;
mod wordpiece;

use std::convert::Infallible;

use aho_corasick::{AhoCorasick, MatchKind};

pub use self::alphabet::byte_char;
use self::byte_level::ByteLevel;
pub use self::masking::is_mask_char;
pub use self::masking::unmask;
use self::normaliser::SPACE;
pub use self::sentencepiece::SentencePieceConfig;
use self::sentencepiece::{SentencePiece, byte_of};
use self::wordpiece::WordPiece;
pub use self::wordpiece::WordPieceConfig;
use crate::{Error, Result, Token};

/// A token's type, as in GGUF's `token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// A piece of text, spelled in its scheme's way.
    Normal,
    /// Marks structure, like `<|im_end|>`, and is not shown.
    Control,
    /// Matched whole and shown, like `<think>`.
    Added,
    /// One byte of a character that SentencePiece has no piece for.
    Byte,
    /// A character with no piece, in a vocabulary without byte tokens. It is not shown.
    Unknown,
    /// Padding.
    Unused,
}

/// Whether the spelling of a control token in a text means that token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// The spelling becomes the control token.
    Parse,
    /// The spelling is ordinary text.
    Literal,
}

/// A tokenizer as a model file describes it.
pub struct TokenTable<'a> {
    /// Each token's spelling and kind, by id.
    pub tokens: Vec<(&'a str, TokenKind)>,
    /// The algorithm that splits text into tokens.
    pub scheme: Scheme<'a>,
}

/// A family of tokenizers, with what it needs besides the tokens.
pub enum Scheme<'a> {
    /// GPT-2's, as in Qwen and Llama 3.
    ByteLevel {
        /// Pairs of spellings separated by a space, highest priority first.
        merges: Vec<&'a str>,
        /// GGUF's name for the pre-tokenizer.
        split: &'a str,
    },
    /// Google's, as in Llama 2 and T5.
    SentencePiece(SentencePieceConfig),
    /// BERT's.
    WordPiece(WordPieceConfig),
}

/// The most memory that merging takes for each byte of a word: its list of tokens, and its queue of pairs.
const SCRATCH_PER_BYTE: usize = 64;

/// Called before each word with the bytes that the tokens so far and that word need. An error stops the encoding. For
/// SentencePiece, all the text between two control tokens is one word.
pub trait MemoryCheck<E>: FnMut(usize) -> std::result::Result<(), E> {}

impl<E, F: FnMut(usize) -> std::result::Result<(), E>> MemoryCheck<E> for F {}

fn no_memory_check(_bytes: usize) -> std::result::Result<(), Infallible> {
    Ok(())
}

fn memory_needed(tokens: &[Token], word: &str) -> usize {
    size_of_val(tokens).saturating_add(word.len().saturating_mul(SCRATCH_PER_BYTE))
}

enum Encoder {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(Box<SentencePiece>),
    WordPiece(Box<WordPiece>),
}

/// Turns text into tokens, and tokens into bytes.
pub struct Tokenizer {
    encoder: Encoder,
    all_specials: SpecialTokens,
    added_tokens: SpecialTokens,
    controls: SpecialTokens,
    /// Every token's bytes, concatenated. `starts` has the offsets.
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Tokenizer {
    /// Builds the tables.
    pub fn new(vocabulary: &TokenTable<'_>) -> Result<Self> {
        let tokens = &vocabulary.tokens;
        let is_byte_level = matches!(vocabulary.scheme, Scheme::ByteLevel { .. });
        let encoder = match &vocabulary.scheme {
            Scheme::ByteLevel { merges, split } => {
                Encoder::ByteLevel(ByteLevel::new(tokens, merges, split)?.into())
            }
            Scheme::SentencePiece(pieces) => {
                Encoder::SentencePiece(SentencePiece::new(tokens, pieces)?.into())
            }
            Scheme::WordPiece(config) => Encoder::WordPiece(WordPiece::new(tokens, *config).into()),
        };
        let mut bytes = Vec::new();
        let mut starts = vec![0];
        for &(spelling, kind) in tokens {
            match kind {
                TokenKind::Normal if is_byte_level => alphabet::decode(spelling, &mut bytes),
                TokenKind::Added if is_byte_level => bytes.extend(spelling.bytes()),
                TokenKind::Normal | TokenKind::Added => bytes.extend(spelling.replace(SPACE, " ").bytes()),
                TokenKind::Byte => bytes.extend(byte_of(spelling)),
                TokenKind::Control | TokenKind::Unknown | TokenKind::Unused => {}
            }
            starts.push(bytes.len());
        }
        // SentencePiece finds its added pieces itself, within a text that it normalises whole.
        let controls = &[TokenKind::Control, TokenKind::Unknown][..];
        let added = if matches!(encoder, Encoder::SentencePiece(_)) { &[][..] } else { &[TokenKind::Added] };
        Ok(Self {
            encoder,
            all_specials: SpecialTokens::new(vocabulary, &[controls, added].concat())?,
            added_tokens: SpecialTokens::new(vocabulary, added)?,
            controls: SpecialTokens::new(vocabulary, controls)?,
            bytes,
            starts,
        })
    }

    /// The tokens of `text`, with nothing added at either end.
    pub fn encode(&self, text: &str, specials: Specials) -> Vec<Token> {
        let mut tokens = Vec::new();
        let Ok(()) = self.encode_into(text, specials, &mut tokens, &mut no_memory_check);
        tokens
    }

    /// Appends the tokens of `text` to `tokens`, unless `memory_check` fails.
    pub fn encode_into<E>(
        &self,
        text: &str,
        specials: Specials,
        tokens: &mut Vec<Token>,
        memory_check: &mut impl MemoryCheck<E>,
    ) -> std::result::Result<(), E> {
        let special_tokens =
            if specials == Specials::Parse { &self.all_specials } else { &self.added_tokens };
        special_tokens.split(text, tokens, |span, tokens| match &self.encoder {
            Encoder::ByteLevel(encoder) => encoder.encode(span, tokens, memory_check),
            Encoder::WordPiece(encoder) => encoder.encode(span, tokens, memory_check),
            Encoder::SentencePiece(encoder) => {
                memory_check(memory_needed(tokens, span)).map(|()| encoder.encode(span, tokens))
            }
        })
    }

    /// The bytes a token adds to the output, which may be part of a character. Control tokens, and ids
    /// past the vocabulary, add none.
    pub fn bytes(&self, token: Token) -> &[u8] {
        match self.starts.get(token as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// As [`bytes`](Self::bytes), but control tokens are spelled out.
    pub fn spelling(&self, token: Token) -> &[u8] {
        let control = self.controls.ids.binary_search(&token);
        control.map_or_else(|_| self.bytes(token), |index| self.controls.spellings[index].as_bytes())
    }

    /// The text that `tokens` were made from, as far as they tell: control tokens are spelled out, and a space that
    /// the tokenizer put before it is left out.
    pub fn decode(&self, tokens: &[Token]) -> Vec<u8> {
        let bytes: Vec<_> = tokens.iter().flat_map(|&token| self.spelling(token)).copied().collect();
        let added_space = match &self.encoder {
            Encoder::ByteLevel(_) => false,
            Encoder::SentencePiece(encoder) => encoder.normaliser.adds_space(),
            Encoder::WordPiece(_) => true,
        };
        bytes.strip_prefix(b" ").filter(|_| added_space).unwrap_or(&bytes).to_vec()
    }

    /// The most bytes of a text that one token can stand for.
    pub fn longest_token(&self) -> usize {
        let lengths = self.starts.windows(2).map(|pair| pair[1] - pair[0]);
        lengths.fold(self.all_specials.finder.max_pattern_len(), usize::max)
    }
}

/// Tokens that are matched in the raw text, before normalisation and pre-tokenization.
struct SpecialTokens {
    finder: AhoCorasick,
    spellings: Vec<String>,
    ids: Vec<Token>,
}

impl SpecialTokens {
    fn new(vocabulary: &TokenTable<'_>, kinds: &[TokenKind]) -> Result<Self> {
        let (spellings, ids): (Vec<String>, _) = (vocabulary.tokens.iter().zip(0..))
            .filter(|((spelling, kind), _)| kinds.contains(kind) && !spelling.is_empty())
            .map(|(&(spelling, _), id): (_, Token)| (spelling.to_owned(), id))
            .unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings);
        Ok(Self {
            finder: finder.map_err(|error| Error::DamagedVocabulary(error.to_string()))?,
            spellings,
            ids,
        })
    }

    /// Appends the tokens of `text`. `between` encodes the spans between the special tokens.
    fn split<E>(
        &self,
        text: &str,
        tokens: &mut Vec<Token>,
        mut between: impl FnMut(&str, &mut Vec<Token>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let mut done = 0;
        for found in self.finder.find_iter(text) {
            between(&text[done..found.start()], tokens)?;
            tokens.push(self.ids[found.pattern()]);
            done = found.end();
        }
        between(&text[done..], tokens)
    }
}
