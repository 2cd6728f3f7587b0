//! Tokenizers: byte-level BPE and SentencePiece.

mod alphabet;
mod byte_level;
mod masking;
mod merges;
mod normaliser;
mod sentencepiece;
mod split;

use aho_corasick::{AhoCorasick, MatchKind};

pub use self::alphabet::byte_char;
use self::byte_level::ByteLevel;
pub(crate) use self::masking::is_mark;
pub use self::masking::unmask;
use self::normaliser::SPACE;
pub use self::sentencepiece::Pieces;
use self::sentencepiece::{SentencePiece, byte_of};
use crate::{Error, Result, Token};

/// What part a token plays.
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
    /// Such a character, where there are no bytes. It is not shown.
    Unknown,
    /// Padding.
    Unused,
}

/// Whether the spelling of a control token in a text means that token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Specials {
    /// It does.
    Parse,
    /// It is ordinary text.
    Literal,
}

/// A tokenizer as a model file describes it.
pub struct Vocabulary<'a> {
    /// Each token's spelling and kind, by id.
    pub tokens: Vec<(&'a str, TokenKind)>,
    /// How text is cut into them.
    pub scheme: Scheme<'a>,
}

/// A family of tokenizers, with what it needs besides the tokens.
pub enum Scheme<'a> {
    /// GPT-2's, as in Qwen and Llama 3.
    ByteLevel {
        /// Two spellings with a space between, the first to apply first.
        merges: Vec<&'a str>,
        /// GGUF's name for the way text is cut into words.
        split: &'a str,
    },
    /// Google's, as in Llama 2 and T5.
    SentencePiece(Pieces),
}

enum Encoder {
    ByteLevel(Box<ByteLevel>),
    SentencePiece(Box<SentencePiece>),
}

/// Turns text into tokens, and tokens into bytes.
pub struct Tokenizer {
    encoder: Encoder,
    all_whole: WholeTokens,
    added_whole: WholeTokens,
    controls: WholeTokens,
    /// What the tokens stand for, end to end.
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

impl Tokenizer {
    /// Builds the tables.
    pub fn new(vocabulary: &Vocabulary<'_>) -> Result<Self> {
        let (tokens, is_byte_level) =
            (&vocabulary.tokens, matches!(vocabulary.scheme, Scheme::ByteLevel { .. }));
        let encoder = match &vocabulary.scheme {
            Scheme::ByteLevel { merges, split } => {
                Encoder::ByteLevel(ByteLevel::new(tokens, merges, split)?.into())
            }
            Scheme::SentencePiece(pieces) => {
                Encoder::SentencePiece(SentencePiece::new(tokens, pieces)?.into())
            }
        };
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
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
        let (controls, added) = (
            &[TokenKind::Control, TokenKind::Unknown][..],
            if is_byte_level { &[TokenKind::Added][..] } else { &[] },
        );
        Ok(Self {
            encoder,
            all_whole: WholeTokens::new(vocabulary, &[controls, added].concat())?,
            added_whole: WholeTokens::new(vocabulary, added)?,
            controls: WholeTokens::new(vocabulary, controls)?,
            bytes,
            starts,
        })
    }

    /// The tokens of `text`, with nothing added at either end.
    pub fn encode(&self, text: &str, specials: Specials) -> Vec<Token> {
        let whole = if specials == Specials::Parse { &self.all_whole } else { &self.added_whole };
        whole.cut(text, |span, tokens| self.encode_plain(span, tokens))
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
        let added_space =
            matches!(&self.encoder, Encoder::SentencePiece(encoder) if encoder.normaliser.adds_space());
        bytes.strip_prefix(b" ").filter(|_| added_space).unwrap_or(&bytes).to_vec()
    }

    /// The most bytes of a text that one token can stand for.
    pub fn longest_token(&self) -> usize {
        let lengths = self.starts.windows(2).map(|pair| pair[1] - pair[0]);
        lengths.fold(self.all_whole.finder.max_pattern_len(), usize::max)
    }

    fn encode_plain(&self, text: &str, tokens: &mut Vec<Token>) {
        match &self.encoder {
            Encoder::ByteLevel(encoder) => encoder.encode(text, tokens),
            Encoder::SentencePiece(encoder) => encoder.encode(text, tokens),
        }
    }
}

/// Tokens that are cut out of a text before anything else is done to it.
struct WholeTokens {
    finder: AhoCorasick,
    spellings: Vec<String>,
    ids: Vec<Token>,
}

impl WholeTokens {
    fn new(vocabulary: &Vocabulary<'_>, kinds: &[TokenKind]) -> Result<Self> {
        let (spellings, ids): (Vec<String>, _) = (vocabulary.tokens.iter().zip(0..))
            .filter(|((spelling, kind), _)| kinds.contains(kind) && !spelling.is_empty())
            .map(|(&(spelling, _), id): (_, Token)| (spelling.to_owned(), id))
            .unzip();
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(&spellings);
        Ok(Self { finder: finder.map_err(|error| Error::Vocabulary(error.to_string()))?, spellings, ids })
    }

    /// The tokens of `text`, with `between` adding those of the spans between these.
    fn cut(&self, text: &str, between: impl Fn(&str, &mut Vec<Token>)) -> Vec<Token> {
        let (mut tokens, mut done) = (Vec::new(), 0);
        for found in self.finder.find_iter(text) {
            between(&text[done..found.start()], &mut tokens);
            tokens.push(self.ids[found.pattern()]);
            done = found.end();
        }
        between(&text[done..], &mut tokens);
        tokens
    }
}
