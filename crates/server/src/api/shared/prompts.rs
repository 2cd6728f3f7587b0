//! The `prompt` of the routes that use no template.

use serde_json::Value;
use shohin_engine::{FimTokens, Token};
use shohin_text::Specials;

use super::MAX_CHOICES;
use super::fim::FimPrompt;
use super::tokenizing::{check_length, encode};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::parse::{Int, each, parse};

/// The tokens of each prompt in the field, for a request that wants so many `choices` of each.
pub fn prompts(context: &Context, field: Value, choices: usize) -> Result<Vec<Vec<Token>>> {
    each_prompt(context, field, choices, |prompt| tokens(context, prompt))
}

/// As [`prompts`], where each prompt is the text before a gap and `suffix` is the text after it.
pub fn prompts_with_suffix(
    context: &Context,
    field: Value,
    choices: usize,
    markers: FimTokens,
    suffix: &str,
) -> Result<Vec<Vec<Token>>> {
    each_prompt(context, field, choices, |prompt| {
        let prefix =
            prompt.as_str().ok_or_else(|| ApiError::invalid("expected a string, since there is a suffix"))?;
        FimPrompt::new(context, markers).finish(&[prefix], suffix)
    })
}

fn each_prompt(
    context: &Context,
    field: Value,
    choices: usize,
    tokenize: impl Fn(Value) -> Result<Vec<Token>>,
) -> Result<Vec<Vec<Token>>> {
    let mut lease = context.connection().lease("its prompts");
    let mut convert = |prompt| {
        let tokens = tokenize(prompt)?;
        lease.grow(size_of_val(&tokens[..])).map(|()| tokens)
    };
    match field {
        Value::Array(prompts) if !prompts.is_empty() && !prompts.iter().any(Value::is_number) => {
            if prompts.len() * choices > MAX_CHOICES {
                return Err(ApiError::field(
                    "prompt",
                    format!("the prompts times n must be at most {MAX_CHOICES}"),
                ));
            }
            each("prompt", prompts, convert)
        }
        one => Ok(vec![convert(one).map_err(|error| error.within("prompt"))?]),
    }
}

/// A text, in which control tokens are parsed; or a list of ids, perhaps with texts among them.
fn tokens(context: &Context, prompt: Value) -> Result<Vec<Token>> {
    let mut tokens = Vec::new();
    let add_text = |text: &str, tokens: &mut Vec<Token>| {
        check_length(context, text).and_then(|()| encode(context, text, Specials::Parse, tokens))
    };
    let items = match prompt {
        Value::String(text) => {
            add_text(&text, &mut tokens)?;
            return Ok(context.vocabulary().with_bos(tokens));
        }
        Value::Array(items) => items,
        _ => return Err(ApiError::invalid("expected a string, a list of token ids, or a list of either")),
    };
    let most = context.engine().info().context;
    each("", items, |item| {
        let Value::String(text) = item else { return token(context, parse(item)?).map(|id| tokens.push(id)) };
        add_text(&text, &mut tokens)?;
        if tokens.len() > most { Err(ApiError::too_long(tokens.len(), false, most)) } else { Ok(()) }
    })?;
    Ok(tokens)
}

pub fn token(context: &Context, Int(id): Int<0>) -> Result<Token> {
    let size = context.engine().info().config.vocabulary;
    let known = Token::try_from(id).ok().filter(|&id| (id as usize) < size);
    known.ok_or_else(|| ApiError::invalid(format!("token {id} is not in the vocabulary of {size}")))
}
