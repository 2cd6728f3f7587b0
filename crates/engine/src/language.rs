//! Everything a model file says about text: its tokenizer, special tokens and chat template.

use serde_json::{Map, Value as Json};
use shohin_formats::{Error as FileError, Metadata};
use shohin_text::{ChatTemplate, Specials, TokenKind, Tokenizer, Vocabulary};

use crate::{Error, Result, Token};

/// Control tokens that end a turn, though a file can name only one as its end.
const END_SPELLINGS: [&str; 5] =
    ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// A model's tokenizer, special tokens and chat template.
pub struct Language {
    /// Absent from files that are meant to be given token ids.
    tokenizer: Option<Tokenizer>,
    /// The token that opens every prompt, if the model wants one.
    opening: Option<Token>,
    ends: Vec<Token>,
    /// A broken template fails chats only.
    template: shohin_text::Result<ChatTemplate>,
}

impl Language {
    /// Reads it, for a model with `vocabulary_size` embedding rows.
    pub fn read(metadata: &Metadata, vocabulary_size: usize) -> Result<Self> {
        let vocabulary = read_vocabulary(metadata)?;
        let tokens = vocabulary.as_ref().map_or(&[][..], |vocabulary| &vocabulary.tokens);
        if tokens.len() > vocabulary_size {
            let fault =
                format!("the tokenizer has {} tokens and the embedding only {vocabulary_size}", tokens.len());
            return Err(FileError::Malformed(fault).into());
        }
        let special = |role: &str| -> Result<Option<Token>> {
            let id = metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
            // Some writers mark an absent token with -1.
            Ok(id.and_then(|id| Token::try_from(id).ok()).filter(|&id| (id as usize) < vocabulary_size))
        };
        let (bos, eos) = (special("bos")?, special("eos")?);
        let is_llama3 = vocabulary.as_ref().is_some_and(|vocabulary| vocabulary.split == "llama-bpe");
        let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(is_llama3);
        let spelled_ends =
            tokens.iter().zip(0..).filter(|((spelling, _), _)| END_SPELLINGS.contains(spelling));

        let spelling =
            |token: Option<Token>| token.and_then(|id| tokens.get(id as usize)).map_or("", |token| token.0);
        let template = metadata.get("tokenizer.chat_template")?.unwrap_or_else(|| {
            log::info!("the model has no chat template, so chats will use ChatML");
            ChatTemplate::CHATML
        });
        Ok(Self {
            tokenizer: vocabulary.as_ref().map(Tokenizer::new).transpose()?,
            opening: bos.filter(|_| adds_bos),
            ends: spelled_ends.map(|(_, id)| id).chain(eos).chain(special("eot")?).collect(),
            template: ChatTemplate::new(template, spelling(bos), spelling(eos)),
        })
    }

    /// The tokens of `text` alone.
    pub fn encode(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        let missing = || {
            Error::InvalidRequest("the model file has no tokenizer; give the prompt as token ids".to_owned())
        };
        Ok(self.tokenizer.as_ref().ok_or_else(missing)?.encode(text, specials))
    }

    /// The tokens of a whole prompt, opened as the model expects.
    pub fn encode_prompt(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        let mut tokens = self.encode(text, specials)?;
        // A chat template may have written the opening token itself.
        if let Some(opening) = self.opening.filter(|opening| tokens.first() != Some(opening)) {
            tokens.insert(0, opening);
        }
        Ok(tokens)
    }

    /// The prompt for the assistant's next turn.
    pub fn encode_chat(&self, messages: Vec<Json>, variables: Map<String, Json>) -> Result<Vec<Token>> {
        if messages.is_empty() {
            return Err(Error::InvalidRequest("a chat needs at least one message".to_owned()));
        }
        let template = self.template.as_ref().map_err(Clone::clone)?;
        self.encode_prompt(&template.render(messages, variables)?, Specials::Parse)
    }

    /// The bytes that a token adds to the output.
    pub fn bytes(&self, token: Token) -> &[u8] {
        self.tokenizer.as_ref().map_or(&[], |tokenizer| tokenizer.bytes(token))
    }

    /// Some tokens as text, for the log.
    pub(crate) fn quote(&self, tokens: &[Token]) -> String {
        let spell = |&token: &Token| match self.bytes(token) {
            [] => format!("<{token}>").into_bytes(),
            bytes => bytes.to_vec(),
        };
        format!("{:?}", String::from_utf8_lossy(&tokens.iter().flat_map(spell).collect::<Vec<_>>()))
    }

    /// The token that opens every prompt, if the model wants one.
    pub fn opening_token(&self) -> Option<Token> {
        self.opening
    }

    /// The tokens that end an answer.
    pub fn end_tokens(&self) -> &[Token] {
        &self.ends
    }
}

pub(crate) fn read_vocabulary(metadata: &Metadata) -> Result<Option<Vocabulary<'_>>> {
    match metadata.get("tokenizer.ggml.model")? {
        Some("gpt2") => {}
        None | Some("none" | "no_vocab") => return Ok(None),
        Some(other) => {
            let fault = format!(
                "the tokenizer {other:.60?} is not supported; use a model with byte-level BPE (\"gpt2\")"
            );
            return Err(FileError::Unsupported(fault).into());
        }
    }
    let spellings: Vec<&str> = metadata.require("tokenizer.ggml.tokens")?;
    let types: Vec<i64> =
        metadata.get("tokenizer.ggml.token_type")?.unwrap_or_else(|| vec![1; spellings.len()]);
    if types.len() != spellings.len() {
        return Err(
            FileError::Malformed(format!("{} tokens have {} types", spellings.len(), types.len())).into()
        );
    }
    let kind = |gguf_type| match gguf_type {
        2 | 3 => TokenKind::Control,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        _ => TokenKind::Normal,
    };
    Ok(Some(Vocabulary {
        tokens: spellings.into_iter().zip(types.into_iter().map(kind)).collect(),
        merges: metadata.get("tokenizer.ggml.merges")?.unwrap_or_default(),
        split: metadata.require("tokenizer.ggml.pre")?,
    }))
}
