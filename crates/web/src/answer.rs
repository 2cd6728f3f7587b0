//! From a question in JSON to a request, and from its events to news.

use serde::Deserialize;
use serde_json::{Value, json};
use shohin_engine::{Event, Finish, Intake, Overrides, Request, Sampling, Summary, Ticket, Token};
use shohin_text::{AnswerParser, Chat, Part, Specials};

use crate::{Result, explain, host};

#[derive(Deserialize)]
pub struct Question {
    prompt: Prompt,
    settings: Settings,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Prompt {
    Messages(Vec<Message>),
    Text(String),
    Tokens(Vec<Token>),
}

#[derive(Deserialize)]
struct Message {
    role: String,
    content: String,
}

/// As in `web/types.d.ts`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Settings {
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repeat_penalty: Option<f32>,
    /// The module has no randomness of its own.
    seed: u64,
    #[serde(default)]
    stop: Vec<String>,
    thinking: Option<bool>,
    #[serde(default)]
    logprobs: bool,
}

impl Question {
    pub fn submit(self, id: u32, intake: &Intake, mut sampling: Sampling) -> Result<Ticket> {
        let Settings {
            max_tokens,
            temperature,
            top_k,
            top_p,
            min_p,
            repeat_penalty,
            seed,
            stop,
            thinking,
            logprobs,
        } = self.settings;
        Overrides { temperature, top_k, top_p, min_p, repeat_penalty, ..Overrides::default() }
            .apply(&mut sampling);
        sampling.seed = Some(seed);
        let language = intake.language();
        let (tokens, parser) = match self.prompt {
            Prompt::Tokens(tokens) => (tokens, None),
            Prompt::Text(text) => (language.encode_prompt(&text, Specials::Parse)?, None),
            Prompt::Messages(messages) => {
                let messages = messages
                    .iter()
                    .map(|Message { role, content }| json!({"role": role, "content": content}))
                    .collect();
                let variables =
                    thinking.map(|on| ("enable_thinking".to_owned(), on.into())).into_iter().collect();
                let prompt = language.render(Chat { messages, variables, ..Chat::default() })?;
                (language.encode_rendered(&prompt)?, Some(AnswerParser::new(prompt.start, [].into())))
            }
        };
        let request = Request {
            max_tokens,
            stop,
            log_probabilities: logprobs.then_some(0),
            ..Request::new(tokens, sampling)
        };
        let mut answer = Answer { id, parser };
        Ok(intake.submit(request, move |event| answer.hear(event))?)
    }
}

struct Answer {
    id: u32,
    /// For a chat.
    parser: Option<AnswerParser>,
}

impl Answer {
    fn hear(&mut self, event: Event) {
        let id = self.id;
        match event {
            Event::Token(token) => {
                let mut piece = piece(match &mut self.parser {
                    Some(parser) => parser.push(&token.text),
                    None => vec![Part::Content(token.text)],
                });
                (piece["token"], piece["drafted"]) = (token.id.into(), token.drafted.into());
                if let Some(scores) = token.log_probabilities {
                    piece["logprob"] = scores.chosen.into();
                }
                host::tell(&json!({"id": id, "piece": piece}));
            }
            Event::Done(summary) => {
                let rest = self.parser.take().map(|mut parser| parser.finish(summary.finish != Finish::End));
                if let Some(rest) = rest.filter(|rest| !rest.is_empty()) {
                    host::tell(&json!({"id": id, "piece": piece(rest)}));
                }
                host::tell(&json!({"id": id, "summary": describe(&summary)}));
            }
            Event::Failed(error) => host::tell(&json!({"id": id, "failure": explain(&error)})),
            Event::Progress(_) | Event::PromptScores(_) | Event::States(_) => {}
        }
    }
}

fn piece(parts: Vec<Part>) -> Value {
    let (mut text, mut reasoning) = (String::new(), String::new());
    for part in parts {
        match part {
            Part::Content(more) => text += &more,
            Part::Reasoning(more) => reasoning += &more,
            Part::Call(_) => unreachable!("no tools were offered"),
        }
    }
    json!({"text": text, "reasoning": reasoning, "drafted": false})
}

fn describe(summary: &Summary) -> Value {
    json!({
        "finish": match summary.finish {
            Finish::End => "end",
            Finish::Stop(_) => "stop",
            Finish::Length => "length",
            _ => "context",
        },
        "seed": summary.seed,
        "reusedTokens": summary.reused_tokens,
        "readTokens": summary.read_tokens,
        "generatedTokens": summary.generated_tokens,
        "draftedTokens": summary.drafted_tokens,
        "acceptedTokens": summary.accepted_tokens,
        "promptRate": summary.prompt_rate(),
        "generationRate": summary.generation_rate(),
    })
}
