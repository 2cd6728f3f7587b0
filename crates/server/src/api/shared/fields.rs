//! The fields that every generating route takes.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};
use shohin_chat::{AnswerPlan, Chat, Constraint, Effort, Format};
use shohin_engine::{Generation, Input, LineLimits, Token};

use super::format::{Schema, response_format};
use super::sampling::SamplingFields;
use super::{tokenizing, unsupported};
use crate::caller::Context;
use crate::error::{ApiError, Result};
use crate::generation::Job;
use crate::parse::{Int, each, parse, parse_field, within};

pub const MAX_CHOICES: usize = 128;
const MAX_STOP_STRINGS: usize = 256;
const MAX_STOP_BYTES: usize = 1024;

/// How many of the likeliest tokens to report with each one.
pub type TopTokens = Int<0, 1000>;
/// How many answers to give to each prompt.
pub type Choices = Int<1, { MAX_CHOICES as i64 }>;

/// Several names for one setting are separate fields, since clients send more than one of them.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CommonFields {
    pub stream: bool,
    pub return_progress: bool,
    pub timings_per_token: bool,

    max_completion_tokens: Option<Int<-1>>,
    max_tokens: Option<Int<-1>>,
    max_output_tokens: Option<Int<-1>>,
    n_predict: Option<Int<-1>>,
    max_new_tokens: Option<Int<-1>>,
    stop: Value,
    stop_sequences: Value,
    stop_token_ids: Vec<Int<0>>,
    ignore_eos: Option<bool>,
    n_indent: Option<Int<-1>>,
    t_max_predict_ms: f64,

    /// Parsed on its own, because serde's `flatten` would lose the names of its fields in errors.
    #[serde(skip)]
    sampling: SamplingFields,

    cache_prompt: Option<bool>,
    cache_salt: Option<String>,
    speculative: Speculative,
    // llama-server's spelling has the dot in the key.
    #[serde(rename = "speculative.n_max")]
    n_max: Option<Int<0>>,
    #[serde(rename = "speculative.n_min")]
    n_min: Option<Int<0>>,
    #[serde(rename = "speculative.p_min")]
    p_min: Option<f32>,

    // These three are plain strings in some other servers' APIs, and then mean something else.
    text: Value,
    output_config: Value,
    output_format: Value,
    response_format: Value,
    json_schema: Option<Schema>,
    grammar: String,
    /// The schema in Ollama's `format`.
    #[serde(skip)]
    pub format: Option<Value>,

    // For the chat routes only.
    chat_template_kwargs: Map<String, Value>,
    enable_thinking: Option<bool>,
    reasoning_effort: Option<Effort>,
    thinking_budget_tokens: Option<Int<-1>>,
    reasoning_budget_tokens: Option<Int<-1>>,
    reasoning_format: Option<String>,
    add_generation_prompt: Option<bool>,
    continue_final_message: bool,
}

#[derive(Default, Deserialize)]
struct Speculative {
    n_max: Option<Int<0>>,
    n_min: Option<Int<0>>,
    p_min: Option<f32>,
}

/// The template variables that are also settings.
#[derive(Deserialize)]
struct ReasoningVariables {
    enable_thinking: Option<bool>,
    reasoning_effort: Option<Effort>,
}

impl CommonFields {
    pub fn parse(body: &Value) -> Result<Self> {
        unsupported::refuse(body)?;
        Ok(Self { sampling: parse(body)?, ..parse(body)? })
    }

    /// Adds these fields to a `chat` that an API has translated, and the server's defaults under both.
    pub fn complete_chat(&mut self, context: &Context, mut chat: Chat) -> Result<Chat> {
        let variables: ReasoningVariables = parse_field("chat_template_kwargs", &self.chat_template_kwargs)?;
        let budget = self.thinking_budget_tokens.or(self.reasoning_budget_tokens).and_then(Int::count);
        let reasoning = &mut chat.reasoning;
        reasoning.enabled = self.enable_thinking.or(variables.enable_thinking).or(reasoning.enabled);
        reasoning.effort = reasoning.effort.or(self.reasoning_effort).or(variables.reasoning_effort);
        reasoning.budget = reasoning.budget.or(budget);
        chat.inline_reasoning = self.reasoning_format.as_deref().map(|format| format == "none");
        chat.constraint = self.take_constraint()?;
        chat.variables = std::mem::take(&mut self.chat_template_kwargs);
        if let Some(adds) = self.add_generation_prompt {
            // vLLM's clients turn the generation prompt off to have a last message continued, which here needs it on.
            chat.variables
                .insert("add_generation_prompt".to_owned(), (adds || self.continue_final_message).into());
        }
        Ok(chat.with_defaults(&context.model.chat))
    }

    /// A job for one answer to `chat`.
    pub fn chat_job(mut self, context: &Context, chat: Chat) -> Result<Job> {
        let chat = self.complete_chat(context, chat)?;
        let prompt = tokenizing::chat_prompt(context, chat)?;
        self.job(context, vec![prompt.input], prompt.plan)
    }

    /// A job for one answer to each of `prompts`, in which no reasoning or calls are looked for.
    pub fn text_job(mut self, context: &Context, prompts: Vec<Vec<Token>>) -> Result<Job> {
        let plan = context.model.processor.plan_text(self.take_constraint()?)?;
        self.job(context, prompts.into_iter().map(Input::from).collect(), plan)
    }

    fn job(self, context: &Context, prompts: Vec<Input>, plan: AnswerPlan) -> Result<Job> {
        // A gateway that failed to name its user must not get the cache that all such users share.
        if self.cache_salt.as_deref() == Some("") {
            return Err(ApiError::field("cache_salt", "it must not be empty"));
        }
        Ok(Job {
            prompts,
            choices: 1,
            scores_prompts: false,
            uses_cache: self.cache_prompt != Some(false),
            scope: context.caller.scope(self.cache_salt.as_deref()),
            is_streamed: self.stream,
            generation: Generation { guide: plan.guide, ..self.generation(context, plan.may_think)? },
            answer: plan.answer,
        })
    }

    /// The model's default settings, with these fields over them.
    fn generation(self, context: &Context, may_think: bool) -> Result<Generation> {
        let mut generation = context.model.defaults.get(may_think).clone();
        self.sampling.into_overrides(context)?.apply(&mut generation.sampling);
        generation.sampling.fix_seed();

        let limits = [
            self.max_completion_tokens,
            self.max_tokens,
            self.max_output_tokens,
            self.n_predict,
            self.max_new_tokens,
        ];
        generation.max_tokens =
            limits.into_iter().flatten().next().and_then(Int::count).or(generation.max_tokens);
        if !self.stop.is_null() || !self.stop_sequences.is_null() {
            generation.stop = stop_strings("stop", self.stop)?;
            generation.stop.extend(stop_strings("stop_sequences", self.stop_sequences)?);
        }
        generation.line_limits = LineLimits {
            min_indent: self.n_indent.and_then(Int::count).unwrap_or(0),
            time: Duration::try_from_secs_f64(self.t_max_predict_ms / 1e3)
                .ok()
                .filter(|time| !time.is_zero()),
        };
        generation.ignore_end = self.ignore_eos.unwrap_or(generation.ignore_end);
        each("stop_token_ids", self.stop_token_ids, |id| {
            if context.vocabulary().end_tokens().iter().any(|&end| i64::from(end) == id.0) {
                return Ok(());
            }
            Err(ApiError::invalid("only the model's own end tokens can end an answer; give its text in stop"))
        })?;

        let Speculative { n_max, n_min, p_min } = self.speculative;
        let drafts = &mut generation.drafts;
        drafts.max_tokens = self.n_max.or(n_max).and_then(Int::count).unwrap_or(drafts.max_tokens);
        drafts.min_tokens = self.n_min.or(n_min).and_then(Int::count).unwrap_or(drafts.min_tokens);
        drafts.min_confidence =
            within("speculative.p_min", self.p_min.or(p_min), 0.0, 1.0)?.unwrap_or(drafts.min_confidence);
        context.engine().check_generation(&generation)?;
        Ok(generation)
    }

    /// What the content must be, from whichever field says so.
    fn take_constraint(&mut self) -> Result<Option<Constraint>> {
        let described = [
            ("response_format", Some(&mut self.response_format)),
            ("text.format", self.text.get_mut("format")),
            ("output_config.format", self.output_config.get_mut("format")),
            ("output_format", Some(&mut self.output_format).filter(|value| value.is_object())),
        ];
        let mut given = Vec::new();
        for (field, value) in described {
            let format = response_format(value.map_or(Value::Null, Value::take))
                .map_err(|error| error.within(field))?;
            given.extend(format.map(|format| Constraint { format, field }));
        }
        given.extend(
            self.json_schema.take().map(|schema| Constraint { format: schema.0, field: "json_schema" }),
        );
        given.extend(
            self.format.take().map(|schema| Constraint { format: Format::Json(schema), field: "format" }),
        );
        if !self.grammar.is_empty() {
            given.push(Constraint {
                format: Format::Gbnf(std::mem::take(&mut self.grammar)),
                field: "grammar",
            });
        }
        match &given[..] {
            [first, second, ..] => {
                Err(ApiError::field(second.field, format!("it cannot be used beside {}", first.field)))
            }
            _ => Ok(given.pop()),
        }
    }
}

/// Reads a field that is one string, or a list of them.
fn stop_strings(field: &str, value: Value) -> Result<Vec<String>> {
    let stops: Vec<String> = match value {
        Value::Null => Vec::new(),
        Value::String(stop) => vec![stop],
        list => parse_field(field, list)?,
    };
    if stops.len() > MAX_STOP_STRINGS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let fault = format!("at most {MAX_STOP_STRINGS} strings of {MAX_STOP_BYTES} bytes can be given");
        return Err(ApiError::field(field, fault));
    }
    Ok(stops)
}
