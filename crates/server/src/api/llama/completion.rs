//! `POST /completion`: a bare prompt, with no template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use shohin_chat::Update;
use shohin_engine::{Finish, GeneratedToken, Token};

use crate::api::shared::prompts::prompts;
use crate::api::shared::report::{self, Probabilities};
use crate::api::shared::{Choices, CommonFields, TopTokens};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::{Choice, Job};
use crate::output::Output;
use crate::parse::Int;
use crate::respond::{Endpoint, ResponseEncoder};

const MAX_RESPONSE_FIELDS: usize = 256;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CompletionRequest {
    prompt: Value,
    n: Option<Choices>,
    n_cmpl: Option<Choices>,
    n_probs: Option<TopTokens>,
    return_tokens: bool,
    response_fields: Vec<String>,
}

impl Endpoint for CompletionRequest {
    type Encoder = Encoder;

    fn translate(mut self, context: &Context, common: CommonFields) -> Result<(Job, Encoder)> {
        let prompts = prompts(context, self.prompt.take(), self.choices())?;
        self.job_for(context, common, prompts)
    }
}

impl CompletionRequest {
    fn choices(&self) -> usize {
        self.n.or(self.n_cmpl).and_then(Int::count).unwrap_or(1)
    }

    /// Applies every field but `prompt`.
    pub(super) fn job_for(
        self,
        context: &Context,
        common: CommonFields,
        prompts: Vec<Vec<Token>>,
    ) -> Result<(Job, Encoder)> {
        if self.response_fields.len() > MAX_RESPONSE_FIELDS {
            return Err(ApiError::field(
                "response_fields",
                format!("at most {MAX_RESPONSE_FIELDS} can be given"),
            ));
        }
        let CommonFields { stream, return_progress, timings_per_token, .. } = common;
        let mut job = common.text_job(context, prompts)?;
        job.choices = self.choices();
        job.generation.log_probabilities = self.n_probs.and_then(Int::count).filter(|&count| count > 0);
        let encoder = Encoder {
            context: context.clone(),
            settings: report::describe_settings(&job.generation),
            // As in llama-server, a stream always has the ids.
            return_tokens: self.return_tokens || stream,
            return_progress,
            timings_per_token,
            response_fields: self.response_fields,
        };
        Ok((job, encoder))
    }
}

pub struct Encoder {
    context: Context,
    settings: Value,
    return_tokens: bool,
    return_progress: bool,
    timings_per_token: bool,
    response_fields: Vec<String>,
}

/// A whole answer, or one event of a stream.
#[derive(Serialize)]
struct Completion<'a> {
    index: usize,
    content: String,
    tokens: Vec<Token>,
    stop: bool,
    id_slot: i8,
    tokens_evaluated: usize,
    tokens_predicted: usize,
    #[serde(flatten)]
    ending: Option<Ending<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    timings: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_progress: Option<Value>,
    #[serde(skip_serializing_if = "Probabilities::is_empty")]
    completion_probabilities: Probabilities<'a>,
}

/// The fields that only a finished answer has.
#[derive(Serialize)]
struct Ending<'a> {
    model: &'a str,
    stop_type: &'static str,
    stopping_word: &'a str,
    truncated: bool,
    tokens_cached: usize,
    generation_settings: &'a Value,
}

/// A finished answer, with all its fields or with those that `response_fields` names.
#[derive(Serialize)]
#[serde(untagged)]
enum Finished<'a> {
    Whole(Box<Completion<'a>>),
    Selected {
        #[serde(flatten)]
        fields: Map<String, Value>,
        /// Kept out of `fields`, since it can be too large to hold as JSON values.
        #[serde(skip_serializing_if = "Probabilities::is_empty")]
        completion_probabilities: Probabilities<'a>,
    },
}

/// A lone answer is not put in a list.
#[derive(Serialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

impl Encoder {
    /// The state of `choice`, with the text of `tokens`.
    fn completion<'a>(&'a self, choice: &'a Choice, tokens: &'a [GeneratedToken]) -> Completion<'a> {
        let answer = &choice.answer;
        Completion {
            index: choice.index,
            content: report::text(tokens),
            tokens: tokens.iter().map(|token| token.id).filter(|_| self.return_tokens).collect(),
            stop: answer.is_done,
            id_slot: -1,
            tokens_evaluated: choice.prompt_tokens,
            tokens_predicted: answer.tokens.len(),
            ending: answer.is_done.then(|| self.ending(choice)),
            timings: (answer.is_done || self.timings_per_token).then(|| report::timings(answer.summary())),
            prompt_progress: None,
            completion_probabilities: Probabilities { vocabulary: self.context.vocabulary(), tokens },
        }
    }

    fn finished<'a>(&'a self, choice: &'a Choice, tokens: &'a [GeneratedToken]) -> Finished<'a> {
        let mut completion = self.completion(choice, tokens);
        if self.response_fields.is_empty() {
            return Finished::Whole(completion.into());
        }
        let wants_probabilities = self.response_fields.iter().any(|path| path == "completion_probabilities");
        let completion_probabilities = Probabilities {
            vocabulary: self.context.vocabulary(),
            tokens: if wants_probabilities { tokens } else { &[] },
        };
        completion.completion_probabilities.tokens = &[];
        let all = json!(completion);
        let select = |path: &String| {
            let value = path.split('/').try_fold(&all, |value, key| value.get(key))?;
            Some((path.clone(), value.clone()))
        };
        Finished::Selected {
            fields: self.response_fields.iter().filter_map(select).collect(),
            completion_probabilities,
        }
    }

    fn ending<'a>(&'a self, choice: &'a Choice) -> Ending<'a> {
        let finish = &choice.answer.summary().finish;
        let (stop_type, stopping_word) = match finish {
            Finish::End => ("eos", ""),
            Finish::Stop(word) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        Ending {
            model: &self.context.model.name,
            stop_type,
            stopping_word,
            truncated: matches!(finish, Finish::ContextFull | Finish::MemoryFull),
            tokens_cached: choice.prompt_tokens + choice.answer.tokens.len().saturating_sub(1),
            generation_settings: &self.settings,
        }
    }
}

impl ResponseEncoder for Encoder {
    fn whole<'a>(&'a self, choices: &'a [Choice]) -> impl Serialize {
        let whole = |choice: &'a Choice| self.finished(choice, &choice.answer.tokens);
        match choices {
            [only] => OneOrMany::One(whole(only)),
            _ => OneOrMany::Many(choices.iter().map(whole).collect()),
        }
    }

    fn update(&mut self, choice: &Choice, update: &Update, out: &mut Output) {
        match update {
            Update::Progress if self.return_progress && choice.answer.tokens.is_empty() => {
                out.event(&Completion {
                    prompt_progress: report::progress(choice),
                    ..self.completion(choice, &[])
                })
            }
            Update::Progress => {}
            Update::Token(_) => out.event(&self.completion(choice, choice.answer.last_token())),
            Update::Done(_) => out.event(&self.finished(choice, &[])),
        }
    }
}
