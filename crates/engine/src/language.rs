//! Everything a model file says about text: its tokenizer, special tokens and chat template.

use std::sync::{Arc, OnceLock};

use shohin_formats::{Error as FileError, Metadata};
use shohin_text::{
    Chat, ChatFormat, ChatTemplate, Grammars, Guide, Prompt, Rules, Scheme, Specials, Tokenizer,
};

use crate::vocabulary::read_vocabulary;
use crate::{Error, Result, Token};

/// Control tokens that end a turn, though a file can name only one as its end.
const END_SPELLINGS: [&str; 5] =
    ["<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"];

/// A model's tokenizer, special tokens and chat template.
pub struct Language {
    /// Absent from files that are meant to be given token ids.
    tokenizer: Option<Arc<Tokenizer>>,
    vocabulary_size: usize,
    /// The token that opens every prompt, if the model wants one.
    opening: Option<Token>,
    ends: Vec<Token>,
    /// A broken template fails chats only.
    format: shohin_text::Result<ChatFormat>,
    /// How templates spell the first and the last token.
    edge_spellings: [String; 2],
    /// Made when it is first needed, since that takes a while.
    grammars: OnceLock<shohin_text::Result<Arc<Grammars>>>,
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
        let is_llama = vocabulary.as_ref().is_some_and(|vocabulary| match &vocabulary.scheme {
            Scheme::ByteLevel { split, .. } => *split == "llama-bpe",
            Scheme::SentencePiece(pieces) => !pieces.is_unigram,
        });
        let adds_bos = metadata.get("tokenizer.ggml.add_bos_token")?.unwrap_or(is_llama);
        let spelled_ends =
            tokens.iter().zip(0..).filter(|((spelling, _), _)| END_SPELLINGS.contains(spelling));

        let spelling =
            |token: Option<Token>| token.and_then(|id| tokens.get(id as usize)).map_or("", |token| token.0);
        let template = metadata.get("tokenizer.chat_template")?.unwrap_or(ChatTemplate::CHATML);
        Ok(Self {
            tokenizer: vocabulary.as_ref().map(Tokenizer::new).transpose()?.map(Arc::new),
            vocabulary_size,
            opening: bos.filter(|_| adds_bos),
            ends: [eos, special("eot")?, special("eom")?]
                .into_iter()
                .flatten()
                .chain(spelled_ends.map(|(_, id)| id))
                .collect(),
            format: ChatFormat::new(template, spelling(bos), spelling(eos)),
            edge_spellings: [bos, eos].map(|token| spelling(token).to_owned()),
            grammars: OnceLock::new(),
        })
    }

    /// Takes another chat template in place of the file's.
    pub fn set_template(&mut self, source: &str) -> Result<()> {
        self.format = Ok(ChatFormat::new(source, &self.edge_spellings[0], &self.edge_spellings[1])?);
        Ok(())
    }

    /// Its tokenizer, if the file has one.
    pub fn tokenizer(&self) -> Result<&Arc<Tokenizer>> {
        let missing = || {
            Error::InvalidRequest("the model file has no tokenizer; put a tokenizer.json beside it, name one with --tokenizer, or give token ids".to_owned())
        };
        self.tokenizer.as_ref().ok_or_else(missing)
    }

    /// Its chat template, unless that is broken.
    pub fn chat_format(&self) -> Result<&ChatFormat> {
        Ok(self.format.as_ref().map_err(Clone::clone)?)
    }

    /// How the first and the last token are spelled; empty if there is none.
    pub fn edge_spellings(&self) -> &[String; 2] {
        &self.edge_spellings
    }

    /// The tokens of `text` alone.
    pub fn encode(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        Ok(self.tokenizer()?.encode(text, specials))
    }

    /// The tokens of a whole prompt, opened as the model expects.
    pub fn encode_prompt(&self, text: &str, specials: Specials) -> Result<Vec<Token>> {
        self.encode(text, specials).map(|tokens| self.opened(tokens))
    }

    /// The prompt for the assistant's next turn.
    pub fn render(&self, chat: Chat) -> Result<Prompt> {
        Ok(self.chat_format()?.render(chat, self.tokenizer()?)?)
    }

    /// Its tokens. Only the control tokens that the template wrote are among them.
    pub fn encode_rendered(&self, prompt: &Prompt) -> Result<Vec<Token>> {
        Ok(self.opened(self.tokenizer()?.encode_masked(&prompt.masked)))
    }

    /// A chat template may have written the opening token itself.
    fn opened(&self, mut tokens: Vec<Token>) -> Vec<Token> {
        if let Some(opening) = self.opening.filter(|opening| tokens.first() != Some(opening)) {
            tokens.insert(0, opening);
        }
        tokens
    }

    /// What holds an answer to `rules`, if they can be enforced.
    pub fn guide(&self, rules: Rules) -> Result<Guide> {
        Ok(Guide::new(self.grammars()?, rules)?)
    }

    /// Does now what the first [`guide`](Self::guide) would have to. If that fails, the guide will say so.
    pub fn prepare_grammars(&self) {
        let _ = self.grammars();
    }

    fn grammars(&self) -> Result<Arc<Grammars>> {
        let tokenizer = self.tokenizer()?;
        Ok(self
            .grammars
            .get_or_init(|| Grammars::new(tokenizer.clone(), self.vocabulary_size, &self.ends).map(Arc::new))
            .clone()?)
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
