//! Turning a client's text into tokens, within the memory that requests may hold and only while the client waits.

use shohin_chat::{Chat, Prompt};
use shohin_engine::Token;
use shohin_text::{MemoryCheck, Specials, Tokenizer};

use crate::caller::Context;
use crate::error::{ApiError, Result};

/// A longer text is not tokenised if it could not fit the context in any case.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;
/// Memory is asked for in pieces of this size, rather than for each word.
const PIECE_BYTES: usize = 64 << 10;

/// Refuses, without the work of tokenising it, a text that is far too long.
pub fn check_length(context: &Context, text: &str) -> Result<()> {
    if text.len() <= ALWAYS_COUNTED_BYTES {
        return Ok(());
    }
    let least = text.len() / context.vocabulary().tokenizer()?.longest_token().max(1);
    let most = context.engine().info().context;
    if least > most { Err(ApiError::too_long(least, false, most)) } else { Ok(()) }
}

/// Adds the tokens of `text` to `tokens`.
pub fn encode(context: &Context, text: &str, specials: Specials, tokens: &mut Vec<Token>) -> Result<()> {
    tokenizer(context)?.encode_into(text, specials, tokens, &mut memory_check(context))
}

/// The prompt for the assistant's next turn in `chat`.
pub fn chat_prompt(context: &Context, chat: Chat) -> Result<Prompt> {
    context.model.processor.chat_with(chat, |tokenizer, text| {
        check_length(context, text)?;
        let mut tokens = Vec::new();
        tokenizer.encode_masked_into(text, &mut tokens, &mut memory_check(context))?;
        Ok(tokens)
    })
}

fn tokenizer(context: &Context) -> Result<&Tokenizer> {
    Ok(context.vocabulary().tokenizer()?)
}

fn memory_check(context: &Context) -> impl MemoryCheck<ApiError> {
    let mut lease = context.connection().lease("its tokens");
    move |bytes: usize| lease.grow_to(bytes / PIECE_BYTES * PIECE_BYTES)
}
