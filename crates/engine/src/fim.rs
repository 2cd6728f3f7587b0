//! The tokens with which a model is asked to fill in the middle (FIM) of a text.

use shohin_text::TokenKind;

use crate::{Result, Token};

// As Qwen, StarCoder, Granite, DeepSeek, Code Llama and GLM spell them.
const PREFIX: &[&str] = &[
    "<|fim_prefix|>",
    "<fim-prefix>",
    "<fim_prefix>",
    "<｜fim▁begin｜>",
    "<PRE>",
    "▁<PRE>",
    "<|code_prefix|>",
];
const SUFFIX: &[&str] = &[
    "<|fim_suffix|>",
    "<fim-suffix>",
    "<fim_suffix>",
    "<｜fim▁hole｜>",
    "<SUF>",
    "▁<SUF>",
    "<|code_suffix|>",
];
const MIDDLE: &[&str] = &[
    "<|fim_middle|>",
    "<fim-middle>",
    "<fim_middle>",
    "<｜fim▁end｜>",
    "<MID>",
    "▁<MID>",
    "<|code_middle|>",
];
const PAD: &[&str] = &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>"];
const REPOSITORY: &[&str] = &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"];
const FILE_SEPARATOR: &[&str] = &["<|file_sep|>"];

/// A vocabulary's fill-in-the-middle tokens.
#[derive(Clone, Copy, Debug)]
pub struct FimTokens {
    /// Opens the text before the gap.
    pub prefix: Token,
    /// Opens the text after the gap.
    pub suffix: Token,
    /// Asks for the text in the gap.
    pub middle: Token,
    /// Opens the name of the repository.
    pub repository: Option<Token>,
    /// Opens a file's name and text.
    pub file_separator: Option<Token>,
    pad: Option<Token>,
}

impl FimTokens {
    /// Finds each token by the id that `named` reads from the metadata, or else by its spelling.
    pub(crate) fn find(
        tokens: &[(&str, TokenKind)],
        named: impl Fn(&str) -> Result<Option<Token>>,
    ) -> Result<Option<Self>> {
        let find = |roles: &[&str], spellings: &[&str]| -> Result<Option<Token>> {
            for role in roles {
                if let Some(id) = named(role)? {
                    return Ok(Some(id));
                }
            }
            // `<PRE>` can also be an ordinary piece of HTML.
            let is_marker = |(spelling, kind): &(&str, TokenKind)| {
                *kind != TokenKind::Normal && spellings.contains(spelling)
            };
            Ok(tokens.iter().position(is_marker).map(|id| id as Token))
        };
        let Some(prefix) = find(&["fim_pre", "prefix"], PREFIX)? else { return Ok(None) };
        let Some(suffix) = find(&["fim_suf", "suffix"], SUFFIX)? else { return Ok(None) };
        let Some(middle) = find(&["fim_mid", "middle"], MIDDLE)? else { return Ok(None) };
        Ok(Some(Self {
            prefix,
            suffix,
            middle,
            repository: find(&["fim_rep"], REPOSITORY)?,
            file_separator: find(&["fim_sep"], FILE_SEPARATOR)?,
            pad: find(&["fim_pad"], PAD)?,
        }))
    }

    /// The tokens with which a model leaves the gap, besides those that end any answer.
    pub fn end_tokens(&self) -> impl Iterator<Item = Token> + use<> {
        [self.pad, self.repository, self.file_separator].into_iter().flatten()
    }

    /// Whether `token` is any of them.
    pub fn contains(&self, token: Token) -> bool {
        [self.prefix, self.suffix, self.middle].contains(&token) || self.end_tokens().any(|end| end == token)
    }
}
