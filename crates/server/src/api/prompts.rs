//! Prompts that have no template.

use std::sync::Arc;

use shohin_engine::{Request, Token};
use shohin_text::{Rules, Specials, Start};

use crate::conversation::check_length;
use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::generation::Job;
use crate::options::{self, MAX_CHOICES};
use crate::state::Served;

pub fn token(served: &Served, field: &Field<'_>) -> Result<Token> {
    let (id, vocabulary) = (field.required::<Token>()?, served.engine().info().config.vocabulary);
    if (id as usize) < vocabulary {
        Ok(id)
    } else {
        Err(field.fault(format!("token {id} is not in the vocabulary of {vocabulary}")))
    }
}

/// A text, in which control tokens are parsed; or a list of ids, perhaps with texts among them.
fn tokens(served: &Served, prompt: &Field<'_>) -> Result<Vec<Token>> {
    let (language, context, mut tokens) = (served.language(), served.engine().info().context, Vec::new());
    if let Some(text) = prompt.value.as_str() {
        check_length(served, text)?;
        return Ok(language.encode_prompt(text, Specials::Parse)?);
    }
    if !prompt.value.is_array() {
        return Err(prompt.fault("expected a string, a list of token ids, or a list of either"));
    }
    for item in prompt.items()? {
        match item.value.as_str() {
            Some(text) => tokens.extend(
                check_length(served, text).and_then(|()| Ok(language.encode(text, Specials::Parse)?))?,
            ),
            None => tokens.push(token(served, &item)?),
        }
        if item.value.is_string() && tokens.len() > context {
            return Err(ApiError::too_long(tokens.len(), false, context));
        }
    }
    Ok(tokens)
}

/// A request for each of the body's prompts.
pub fn requests(served: &Served, body: &Field<'_>) -> Result<Vec<Request>> {
    let field = body.get("prompt");
    let is_several = field
        .value
        .as_array()
        .is_some_and(|items| !items.is_empty() && !items.iter().any(|item| item.is_number()));
    let prompts =
        if is_several { field.items()?.take(MAX_CHOICES + 1).collect() } else { vec![field.clone()] };
    if prompts.len() * options::choices(body)? > MAX_CHOICES {
        return Err(field.fault(format!("the prompts times n must be at most {MAX_CHOICES}")));
    }
    let mut common = options::request(served.engine(), body, Vec::new())?;
    if let format @ Some(_) = options::format(body)? {
        common.guide = Some(served.language().guide(Rules {
            start: Start::InAnswer,
            reasoning_budget: None,
            format,
            calls: None,
        })?);
    }
    prompts.iter().map(|prompt| Ok(Request { prompt: tokens(served, prompt)?, ..common.clone() })).collect()
}

/// Whose answers are plain text.
pub fn job(body: &Field<'_>, requests: Vec<Request>) -> Result<Job> {
    Ok(Job::new(requests, options::choices(body)?, Start::InAnswer, Arc::default()))
}
