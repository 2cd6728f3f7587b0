//! A model's tokenizer and special tokens, as its file gives them.

use std::sync::{Arc, OnceLock};

use shohin_formats::{Error as FileError, Metadata};
use shohin_text::{Grammars, Guide, Rules, Scheme, Specials, Tokenizer};

use crate::token_table::read_token_table;
use crate::{Error, FimTokens, Result, Token};

/// Control tokens that end a turn. A file can name only one of them as its EOS token.
const END_SPELLINGS: [&str; 5] =
    ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// A model's tokenizer and special tokens.
pub struct Vocabulary {
    /// Absent from files that are meant to be given token ids.
    tokenizer: Option<Arc<Tokenizer>>,
    /// The rows of the model's embedding, which may be more than the tokenizer has tokens.
    size: usize,
    /// The token that opens every prompt, if the model wants one.
    bos: Option<Token>,
    /// The token that closes a text that is to be embedded, if the model wants one.
    closing: Option<Token>,
    end_tokens: Vec<Token>,
    fim_tokens: Option<FimTokens>,
    /// The text of the BOS token, for chat templates; empty if there is none.
    pub bos_text: String,
    /// The text of the EOS token, likewise.
    pub eos_text: String,
    /// Built on first use, since that takes a while.
    grammars: OnceLock<shohin_text::Result<Arc<Grammars>>>,
}

impl Vocabulary {
    /// Reads the vocabulary of a model whose embedding has `size` rows.
    pub fn read(metadata: &Metadata, size: usize) -> Result<Arc<Self>> {
        let table = read_token_table(metadata)?;
        let tokens = table.as_ref().map_or(&[][..], |table| &table.tokens);
        if tokens.len() > size {
            let fault = format!("the tokenizer has {} tokens and the embedding only {size}", tokens.len());
            return Err(FileError::Malformed(fault).into());
        }
        let special = |role: &str| special_token(metadata, role, size);
        let bos = special("bos")?.or(special("cls")?);
        let eos = special("eos")?;
        let usually_adds_bos = table.as_ref().is_some_and(|table| match &table.scheme {
            Scheme::ByteLevel { split, .. } => *split == "llama-bpe",
            Scheme::SentencePiece(pieces) => !pieces.is_unigram,
            Scheme::WordPiece(_) => true,
        });
        let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(usually_adds_bos);
        let architecture: &str = metadata.get("general.architecture")?.unwrap_or_default();
        let closing = if architecture == "bert" {
            special("seperator")?.or(eos)
        } else if architecture == "qwen3" && metadata.has("qwen3.pooling_type") {
            // Qwen3-Embedding was trained with this token, which its early files neither name nor ask for.
            tokens.iter().zip(0..).find(|((spelling, _), _)| *spelling == "<|endoftext|>").map(|(_, id)| id)
        } else {
            eos.filter(|_| metadata.get("tokenizer.ggml.add_eos_token").is_ok_and(|adds| adds == Some(true)))
        };
        let named_ends = [eos, special("eot")?, special("eom")?].into_iter().flatten();
        let spelled_ends =
            tokens.iter().zip(0..).filter(|((spelling, _), _)| END_SPELLINGS.contains(spelling));
        let text_of = |token: Option<Token>| {
            token.and_then(|id| tokens.get(id as usize)).map_or("", |token| token.0).to_owned()
        };
        Ok(Arc::new(Self {
            tokenizer: table.as_ref().map(Tokenizer::new).transpose()?.map(Arc::new),
            size,
            bos: bos.filter(|_| adds_bos),
            closing,
            end_tokens: named_ends.chain(spelled_ends.map(|(_, id)| id)).collect(),
            fim_tokens: FimTokens::find(tokens, special)?,
            bos_text: text_of(bos),
            eos_text: text_of(eos),
            grammars: OnceLock::new(),
        }))
    }

    /// Whether a model has the tokens for filling in the middle of a text. This builds no tokenizer, so it is quick.
    pub fn can_fill_in(metadata: &Metadata, size: usize) -> Result<bool> {
        let Some(table) = read_token_table(metadata)? else { return Ok(false) };
        Ok(FimTokens::find(&table.tokens, |role| special_token(metadata, role, size))?.is_some())
    }

    /// The tokenizer, if the file has one.
    pub fn tokenizer(&self) -> Result<&Arc<Tokenizer>> {
        self.tokenizer.as_ref().ok_or(Error::NoTokenizer)
    }

    /// The tokens of `text` alone.
    pub fn encode(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        Ok(self.tokenizer()?.encode(text, specials))
    }

    /// The tokens of `text` as a whole prompt: see [`with_bos`](Self::with_bos).
    pub fn encode_prompt(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        self.encode(text, specials).map(|tokens| self.with_bos(tokens))
    }

    /// Puts the BOS token first, if the model wants one and no template has written it.
    pub fn with_bos(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        if let Some(bos) = self.bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    /// Puts a text's tokens between those that the model expects around a text that it embeds. If `limit` is given, the
    /// text is cut so that they are no more than that in all.
    pub fn for_embedding(&self, text: Vec<Token>, limit: Option<usize>) -> Vec<Token> {
        let mut tokens = self.with_bos(text);
        tokens
            .truncate(limit.map_or(usize::MAX, |limit| limit.saturating_sub(self.closing.is_some().into())));
        tokens.extend(self.closing);
        tokens
    }

    /// Compiles `rules` into the guide that holds an answer to them.
    pub fn guide(&self, rules: Rules) -> Result<Guide> {
        Ok(Guide::new(self.grammars()?, rules)?)
    }

    /// Builds the grammar tables ahead of the first [`guide`](Self::guide), which reports any failure.
    pub fn prepare_grammars(&self) {
        let _ = self.grammars();
    }

    fn grammars(&self) -> Result<Arc<Grammars>> {
        let tokenizer = self.tokenizer()?;
        let build = || Grammars::new(tokenizer.clone(), self.size, &self.end_tokens).map(Arc::new);
        Ok(self.grammars.get_or_init(build).clone()?)
    }

    /// The bytes that a token adds to the output. A control token adds none.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.bytes(token))
    }

    /// Some tokens as quoted text, for the log.
    pub(crate) fn quote(&self, tokens: &[Token]) -> String {
        let spell = |&token: &Token| match self.bytes(token) {
            [] => format!("<{token}>").into_bytes(),
            bytes => bytes.to_vec(),
        };
        format!("{:?}", String::from_utf8_lossy(&tokens.iter().flat_map(spell).collect::<Vec<_>>()))
    }

    /// The token that opens every prompt, if the model wants one.
    pub fn bos_token(&self) -> Option<Token> {
        self.bos
    }

    /// The tokens for filling in the middle of a text, if it has them.
    pub fn fim_tokens(&self) -> Option<FimTokens> {
        self.fim_tokens
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[Token] {
        &self.end_tokens
    }
}

fn special_token(metadata: &Metadata, role: &str, size: usize) -> Result<Option<Token>> {
    let id = metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
    // Some writers mark an absent token with -1.
    Ok(id.and_then(|id| Token::try_from(id).ok()).filter(|&id| (id as usize) < size))
}
