//! Byte-level BPE, giving the ids that Hugging Face's `tokenizers` gives.

mod alphabet;
mod masking;
mod merges;
mod split;

use aho_corasick::{AhoCorasick, MatchKind};

pub use self::alphabet::byte_char;
pub(crate) use self::masking::is_mark;
pub use self::masking::unmask;
use self::merges::Merges;
use self::split::Splitter;
use crate::{Error, Result, Token};

/// What part a token plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    /// Made by merging bytes, and spelled in the byte alphabet.
    Normal,
    /// Marks structure, like `<|im_end|>`, and is not shown.
    Control,
    /// Matched whole and shown, like `<think>`.
    Added,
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
    /// Two spellings with a space between, the first to apply first.
    pub merges: Vec<&'a str>,
    /// GGUF's name for the way text is cut into words.
    pub split: &'a str,
}

/// Turns text into tokens, and tokens into bytes.
pub struct Tokenizer {
    splitter: Splitter,
    merges: Merges,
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
        let splitter = Splitter::named(vocabulary.split)?;
        let (mut bytes, mut starts) = (Vec::new(), vec![0]);
        for &(spelling, kind) in &vocabulary.tokens {
            match kind {
                TokenKind::Normal => alphabet::decode(spelling, &mut bytes),
                TokenKind::Added => bytes.extend(spelling.bytes()),
                TokenKind::Control | TokenKind::Unused => {}
            }
            starts.push(bytes.len());
        }
        Ok(Self {
            merges: Merges::new(vocabulary, splitter.whole_words_first)?,
            splitter,
            all_whole: WholeTokens::new(vocabulary, &[TokenKind::Control, TokenKind::Added])?,
            added_whole: WholeTokens::new(vocabulary, &[TokenKind::Added])?,
            controls: WholeTokens::new(vocabulary, &[TokenKind::Control])?,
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

    /// The most bytes of a text that one token can stand for.
    pub fn longest_token(&self) -> usize {
        let lengths = self.starts.windows(2).map(|pair| pair[1] - pair[0]);
        lengths.fold(self.all_whole.finder.max_pattern_len(), usize::max)
    }

    fn encode_plain(&self, text: &str, tokens: &mut Vec<Token>) {
        self.splitter.for_each_word(text, |word| self.merges.encode(word.as_bytes(), tokens));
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
