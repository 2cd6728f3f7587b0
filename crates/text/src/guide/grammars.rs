//! llguidance, on our tokenizer.

use std::collections::HashSet;
use std::hash::BuildHasher;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value as Json, json};

use crate::answer::THINK_CLOSE;
use crate::tools::CALL_OPEN;
use crate::tools::schema::respell_counts;
use crate::{Error, Result, Specials, Token, Tokenizer};

/// Compiling recurses as deep as a grammar's rules refer to one another.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// Of a grammar in Lark, with any schemas in it. Compiling takes many times as much memory.
pub(super) const MOST_LARK_BYTES: usize = 4 << 20;
/// What ordinary grammars do in milliseconds.
pub(super) const COMPILING_LIMIT: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 1 << 14;
const LONGEST_COMPLAINT: usize = 400;

/// What is worked out once for a vocabulary, so that grammars over it are quick to compile and follow.
pub struct Grammars {
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) end_tokens: Vec<Token>,
    pub(super) think_close: Tag,
    pub(super) call_open: Tag,
    factory: ParserFactory,
    /// The hashes of grammars that have been seen to compile. An agent sends the same tools with every request.
    sound: Mutex<HashSet<u64>>,
}

impl Grammars {
    /// For a model with so many logits.
    pub fn new(tokenizer: Arc<Tokenizer>, vocabulary: usize, end_tokens: &[Token]) -> Result<Self> {
        let &end = end_tokens.first().ok_or_else(|| fault("the model has no token to end an answer with"))?;
        let word = |token: Token| match tokenizer.bytes(token) {
            // To llguidance, this byte starts the name of a control token. It is never valid UTF-8.
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            _ if end_tokens.contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<end{token}>").as_bytes()].concat()
            }
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..vocabulary as Token).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(end_tokens);
        let environment: TokEnv = Arc::new(Environment { trie, tokenizer: tokenizer.clone() });
        let mut factory = ParserFactory::new_simple(&environment).map_err(fault)?;
        let limits = factory.quiet().limits_mut();
        // An answer that is under way is better slow than failed.
        (limits.step_lexer_fuel, limits.step_max_items, limits.max_items_in_row) =
            (5_000_000, 2_000_000, 20_000);
        limits.verbose_errors = false;
        let [think_close, call_open] = [THINK_CLOSE, CALL_OPEN].map(|text| Tag::new(text, &words));
        Ok(Self {
            tokenizer,
            end_tokens: end_tokens.to_vec(),
            think_close,
            call_open,
            factory,
            sound: Mutex::default(),
        })
    }

    /// Whether it would [compile](Self::compile).
    pub(super) fn check(&self, lark: String) -> Result<()> {
        let sound = || self.sound.lock().unwrap_or_else(PoisonError::into_inner);
        let hash = sound().hasher().hash_one(&lark);
        if !sound().contains(&hash) {
            self.compile(lark)?;
            let mut sound = sound();
            if sound.len() == MOST_REMEMBERED {
                sound.clear();
            }
            sound.insert(hash);
        }
        Ok(())
    }

    /// From llguidance's dialect of Lark. Some faults show only with the first mask, so that is tried too.
    pub(super) fn compile(&self, lark: String) -> Result<Matcher> {
        check_size(&lark, MOST_LARK_BYTES)?;
        let (sender, started) = mpsc::channel();
        let compile = move || {
            let parser = self.factory.create_parser(TopLevelGrammar::from_lark(lark))?;
            let mut matcher = Matcher::new(Ok(parser)).into_cancellable();
            let _ = sender.send(matcher.cancellation_handle());
            matcher.compute_mask().map(|_| matcher)
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new()
                .stack_size(COMPILER_STACK_BYTES)
                .spawn_scoped(scope, compile)
                .map_err(fault)?;
            // The channel closes when the thread is done.
            if let Ok(Some(handle)) = started.recv()
                && let Err(RecvTimeoutError::Timeout) = started.recv_timeout(COMPILING_LIMIT)
            {
                handle.cancel();
                return Err(too_slow());
            }
            thread.join().map_err(|_| fault("the grammar could not be compiled"))?.map_err(fault)
        })
    }
}

pub fn too_slow() -> Error {
    fault(format!("compiling takes more than the limit of {} seconds", COMPILING_LIMIT.as_secs()))
}

pub fn check_size(source: &str, limit: usize) -> Result<()> {
    if source.len() > limit {
        return Err(fault(format!(
            "it comes to {} bytes of grammar, and the limit is {limit}",
            source.len()
        )));
    }
    Ok(())
}

/// llguidance follows its first line with the place in a grammar that the user never saw.
pub fn fault(error: impl ToString) -> Error {
    let text = error.to_string();
    let line = text.lines().next().unwrap_or_default();
    let line =
        line.strip_prefix("at ").and_then(|rest| rest.split_once("): ")).map_or(line, |(_, cause)| cause);
    // A regular expression's fault comes last, under a copy of it.
    let line = match text.lines().find_map(|line| line.strip_prefix("error:")) {
        Some(cause) => format!("a \"pattern\" cannot be enforced:{cause}"),
        None if line.contains("coerce_one_of") => {
            "a \"oneOf\" whose branches may overlap cannot be enforced; use anyOf".to_owned()
        }
        None if line.contains("NoExtensionBias") => "nothing can fit it".to_owned(),
        None => line.to_owned(),
    };
    Error::Grammar(line.chars().take(LONGEST_COMPLAINT).collect())
}

/// A Lark string.
pub fn quoted(text: &str) -> String {
    Json::from(text).to_string()
}

/// The body of a Lark rule for JSON of this schema, with keys in the schema's order.
/// A model that is free to add whitespace anywhere may do so for ever, so it gets one space in two places.
pub fn json_rule(schema: &Json) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({"allOf": [schema]}) };
    respell_counts(&mut schema);
    schema["x-guidance"] = json!({
        "whitespace_flexible": false,
        "item_separator": ", ?",
        "key_separator": ": ?",
        "json_allow_general_unicode_escapes": true,
    });
    format!("%json {schema}")
}

struct Environment {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Environment {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokenizer may normalise a text, and forced text must come out as it is.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<Token> {
        let usual =
            std::str::from_utf8(bytes).ok().map(|text| self.tokenizer.encode(text, Specials::Literal));
        let is_exact =
            |tokens: &Vec<Token>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        usual.filter(is_exact).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

/// A tag after which the rules change. It may be one token, or be spelled by several.
pub struct Tag {
    pub text: &'static str,
    /// By how much of it has been written: the tokens that complete it, and whether each goes on past it.
    completions: Vec<Vec<(Token, bool)>>,
}

impl Tag {
    fn new(text: &'static str, words: &[Vec<u8>]) -> Self {
        let completions = |written: usize| {
            let (tag, rest) = (text.as_bytes(), &text.as_bytes()[written..]);
            let completes = |word: &[u8]| {
                if written == 0 {
                    word.windows(tag.len()).any(|part| part == tag)
                } else {
                    word.starts_with(rest)
                }
            };
            let overshoots = |word: &[u8]| if written == 0 { !word.ends_with(tag) } else { word != rest };
            words
                .iter()
                .zip(0..)
                .filter(|(word, _)| completes(word))
                .map(|(word, token)| (token, overshoots(word)))
                .collect()
        };
        Self { text, completions: (0..text.len()).map(completions).collect() }
    }

    /// For a text that ends in `tail`.
    pub fn completions<'a>(&'a self, tail: &'a [u8]) -> impl Iterator<Item = (Token, bool)> {
        let begun = (0..self.text.len()).filter(|&written| tail.ends_with(&self.text.as_bytes()[..written]));
        begun.flat_map(|written| &self.completions[written]).copied()
    }
}
