//! `POST /v1/completions`, OpenAI's older route: a bare prompt, with no template.

use std::collections::HashSet;
use std::sync::Arc;

use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use shohin_chat::Update;
use shohin_engine::{GeneratedToken, LogProbabilities, Token, Vocabulary};

use super::envelope::{Envelope, StreamOptions};
use crate::api::shared::fim::NO_FIM_TOKENS;
use crate::api::shared::prompts::{prompts, prompts_with_suffix};
use crate::api::shared::report::{self, spell};
use crate::api::shared::{Choices, CommonFields, TopTokens};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::{Choice, Job};
use crate::output::{List, Output};
use crate::parse::Int;
use crate::respond::{Endpoint, ResponseEncoder};

const OBJECT: &str = "text_completion";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CompletionsRequest {
    prompt: Value,
    suffix: String,
    n: Option<Choices>,
    n_cmpl: Option<Choices>,
    best_of: Option<Int<0>>,
    echo: bool,
    logprobs: Option<TopTokens>,
    stream_options: StreamOptions,
}

impl Endpoint for CompletionsRequest {
    type Encoder = Encoder;

    fn translate(self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let choices = self.n.or(self.n_cmpl).and_then(Int::count).unwrap_or(1);
        if self.best_of.and_then(Int::count) > Some(choices) {
            return Err(ApiError::field("best_of", "it cannot be above n"));
        }
        let mut job = if self.suffix.is_empty() {
            common.text_job(context, prompts(context, self.prompt, choices)?)?
        } else {
            let markers =
                context.vocabulary().fim_tokens().ok_or_else(|| ApiError::field("suffix", NO_FIM_TOKENS))?;
            if self.echo {
                return Err(ApiError::field("echo", "it cannot be used beside suffix"));
            }
            let prompts = prompts_with_suffix(context, self.prompt, choices, markers, &self.suffix)?;
            let mut job = common.text_job(context, prompts)?;
            job.generation.extra_end_tokens = markers.end_tokens().collect();
            job
        };
        job.choices = choices;
        job.generation.log_probabilities = self.logprobs.and_then(Int::count);
        job.scores_prompts = self.echo;
        let cursors = job.prompts.iter().flat_map(|prompt| {
            let echo = if self.echo { prompt.tokens[..].into() } else { Arc::default() };
            std::iter::repeat_n(Cursor { echo, chars: 0 }, choices)
        });
        let encoder = Encoder {
            context: context.clone(),
            envelope: Envelope::new(context, "cmpl", self.stream_options),
            logprobs: self.logprobs.is_some(),
            extra_end_tokens: job.generation.extra_end_tokens.clone(),
            cursors: cursors.collect(),
        };
        Ok((job, encoder))
    }
}

pub struct Encoder {
    context: Context,
    envelope: Envelope,
    logprobs: bool,
    extra_end_tokens: Vec<Token>,
    /// One for each choice.
    cursors: Vec<Cursor>,
}

/// How much of a choice has been sent.
#[derive(Clone)]
struct Cursor {
    /// The prompt, until it has been echoed.
    echo: Arc<[Token]>,
    chars: usize,
}

#[derive(Serialize)]
struct OutputChoice<'a> {
    index: usize,
    text: String,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

/// Serialised as four lists, with an entry in each for every token.
struct Logprobs<'a> {
    vocabulary: &'a Vocabulary,
    cursor: &'a Cursor,
    prompt_scores: &'a [LogProbabilities],
    generated: &'a [GeneratedToken],
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let vocabulary = self.vocabulary;
        // Nothing came before the prompt's first token, so it has no score.
        let echoed_scores = [None].into_iter().chain(self.prompt_scores.iter().map(Some));
        let generated = self.generated.iter().map(|token| (token.id, token.log_probabilities.as_ref()));
        let scored = self.cursor.echo.iter().copied().zip(echoed_scores).chain(generated);

        let words = scored.clone().map(|(id, _)| spell(vocabulary, &[id]));
        let values = scored.clone().map(|(_, scores)| scores.map(|scores| f64::from(scores.chosen)));
        let tops =
            scored.clone().map(|(id, scores)| scores.map(|scores| Alternatives { vocabulary, id, scores }));
        let offsets = scored.scan(self.cursor.chars, |chars, (id, _)| {
            Some(std::mem::replace(chars, *chars + count_chars(vocabulary, id)))
        });
        let mut lists = serializer.serialize_struct("Logprobs", 4)?;
        lists.serialize_field("tokens", &List(words))?;
        lists.serialize_field("token_logprobs", &List(values))?;
        lists.serialize_field("top_logprobs", &List(tops))?;
        lists.serialize_field("text_offset", &List(offsets))?;
        lists.end()
    }
}

/// The likeliest tokens and the chosen `id`, by their text. Of two that are spelled alike, the likelier stays.
struct Alternatives<'a> {
    vocabulary: &'a Vocabulary,
    id: Token,
    scores: &'a LogProbabilities,
}

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        let mut seen = HashSet::new();
        let all = self.scores.top.iter().copied().chain([(self.id, self.scores.chosen)]);
        let spelled = all.map(|(id, value)| (spell(self.vocabulary, &[id]), f64::from(value)));
        serializer.collect_map(spelled.filter(|(word, _)| seen.insert(word.clone())))
    }
}

/// A character counts with the token that it starts in.
fn count_chars(vocabulary: &Vocabulary, id: Token) -> usize {
    vocabulary.bytes(id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count()
}

impl Encoder {
    /// The next `tokens` of a choice, after any echo that is still due.
    fn piece<'a>(&'a self, choice: &'a Choice, tokens: &'a [GeneratedToken]) -> OutputChoice<'a> {
        let vocabulary = self.context.vocabulary();
        let cursor = &self.cursors[choice.index];
        let answer = &choice.answer;
        let generated = match tokens.split_last() {
            Some((last, rest)) if self.extra_end_tokens.contains(&last.id) => rest,
            _ => report::without_end(vocabulary, tokens),
        };
        OutputChoice {
            index: choice.index,
            text: spell(vocabulary, &cursor.echo) + &report::text(tokens),
            logprobs: self.logprobs.then_some(Logprobs {
                vocabulary,
                cursor,
                prompt_scores: &answer.prompt_scores,
                generated,
            }),
            finish_reason: answer.is_done.then(|| answer.finish_reason()),
        }
    }
}

impl ResponseEncoder for Encoder {
    const ENDS_WITH_DONE: bool = true;

    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        let pieces = choices.iter().map(|choice| self.piece(choice, &choice.answer.tokens)).collect();
        self.envelope.with_usage(OBJECT, pieces, choices)
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        let answer = &choice.answer;
        let tokens = match update {
            Update::Progress => return,
            Update::Token(_) => answer.last_token(),
            Update::Done(_) => &[],
        };
        let mut chunk = self.envelope.chunk(OBJECT, vec![self.piece(choice, tokens)]);
        chunk.timings = answer.is_done.then(|| report::timings(answer.summary()));
        out.event(&chunk);

        let cursor = &mut self.cursors[choice.index];
        let echo = std::mem::take(&mut cursor.echo);
        let sent = echo.iter().copied().chain(tokens.iter().map(|token| token.id));
        cursor.chars += sent.map(|id| count_chars(self.context.vocabulary(), id)).sum::<usize>();
    }

    fn closing(&mut self, choices: &[Choice], out: &mut Output) {
        self.envelope.send_usage(OBJECT, choices, out);
    }
}
