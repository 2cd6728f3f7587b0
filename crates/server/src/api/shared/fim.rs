//! Prompts that ask a model to fill in the middle (FIM) of a text.

use serde::Deserialize;
use shohin_engine::{FimTokens, Token};
use shohin_text::Specials;

use super::report::spell;
use super::tokenizing::{check_length, encode};
use crate::caller::Context;
use crate::error::{ApiError, Result};

pub const NO_FIM_TOKENS: &str = "this model cannot fill in the middle: its vocabulary has no tokens for that, such as \
    <|fim_prefix|>, <|fim_suffix|> and <|fim_middle|>";

/// Another file, for the model to read first.
#[derive(Deserialize)]
pub struct ExtraFile {
    filename: Option<String>,
    text: String,
}

/// Builds a prompt in llama-server's layout.
pub struct FimPrompt<'a> {
    context: &'a Context,
    markers: FimTokens,
    tokens: Vec<Token>,
}

impl<'a> FimPrompt<'a> {
    pub fn new(context: &'a Context, markers: FimTokens) -> Self {
        Self { context, markers, tokens: Vec::new() }
    }

    /// Opens a repository that has `files`, and then the file with the gap. Clients name neither the repository nor that
    /// file, so the names are llama-server's stand-ins.
    pub fn add_repository(&mut self, files: &[ExtraFile]) -> Result<()> {
        if let Some(marker) = self.markers.repository {
            self.add_marked(marker, "myproject\n")?;
        }
        for ExtraFile { filename, text } in files {
            match self.markers.file_separator {
                Some(marker) => {
                    self.add_marked(marker, &format!("{}\n", filename.as_deref().unwrap_or("tmp")))?
                }
                None => self.add_text("\n\n--- snippet ---\n\n")?,
            }
            self.add_text(text)?;
        }
        self.markers.file_separator.map_or(Ok(()), |marker| self.add_marked(marker, "filename\n"))
    }

    /// Ends the prompt with the gap. The parts of `prefix` are tokenised separately.
    pub fn finish(mut self, prefix: &[&str], suffix: &str) -> Result<Vec<Token>> {
        self.tokens.push(self.markers.prefix);
        prefix.iter().try_for_each(|text| self.add_text(text))?;
        self.add_marked(self.markers.suffix, suffix)?;
        self.tokens.push(self.markers.middle);
        Ok(self.context.vocabulary().with_bos(self.tokens))
    }

    fn add_marked(&mut self, marker: Token, text: &str) -> Result<()> {
        self.tokens.push(marker);
        self.add_text(text)
    }

    /// Adds a user's text, in which nothing is a control token or a marker.
    fn add_text(&mut self, text: &str) -> Result<()> {
        let context = self.context;
        check_length(context, text)?;
        let mut tokens = Vec::new();
        encode(context, text, Specials::Literal, &mut tokens)?;
        let most = context.engine().info().context;
        if self.tokens.len() + tokens.len() > most {
            return Err(ApiError::too_long(self.tokens.len() + tokens.len(), false, most));
        }
        for token in tokens {
            if !self.markers.contains(token) {
                self.tokens.push(token);
                continue;
            }
            // Some vocabularies have the markers as added tokens, which match in any text. In two parts, they do not.
            let spelling = spell(context.vocabulary(), &[token]);
            let (first, rest) = spelling.split_at(spelling.ceil_char_boundary(1));
            encode(context, first, Specials::Literal, &mut self.tokens)?;
            encode(context, rest, Specials::Literal, &mut self.tokens)?;
        }
        Ok(())
    }
}
