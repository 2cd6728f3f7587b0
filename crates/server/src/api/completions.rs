//! `POST /v1/completions`, OpenAI's older route: a bare prompt, with no template.

use serde_json::{Map, Value, json};
use shohin_engine::{GeneratedToken, LogProbabilities, Token};

use super::report::{self, Envelope};
use super::{prompts, text};
use crate::error::Result;
use crate::field::Field;
use crate::generation::{Choice, Job, Update};
use crate::options::{self, MAX_TOP_TOKENS};
use crate::respond::{Framing, Wording};
use crate::state::Served;

const OBJECT: &str = "text_completion";

pub fn prepare(served: &Served, body: &Field<'_>) -> Result<(Job, Completions)> {
    let (mut requests, choices) = (prompts::requests(served, body)?, options::choices(body)?);
    if body.get("suffix").optional::<&str>()?.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(body.get("suffix").fault("this is not supported; leave it out"));
    }
    if body.get("best_of").optional::<usize>()? > Some(choices) {
        return Err(body.get("best_of").fault("it cannot be above n"));
    }
    let (echoes, top_tokens) = (body.get("echo").flag()?, body.get("logprobs").within(0..=MAX_TOP_TOKENS)?);
    let mut progress = Vec::new();
    for request in &mut requests {
        (request.log_probabilities, request.scores_prompt) = (top_tokens, echoes && top_tokens.is_some());
        let echo = if echoes { request.prompt.clone() } else { Vec::new() };
        progress.extend(std::iter::repeat_n(Sent { echo, chars: 0 }, choices));
    }
    let completions = Completions {
        envelope: Envelope::new(served, body, "cmpl")?,
        wants_scores: top_tokens.is_some(),
        progress,
    };
    Ok((prompts::job(body, requests)?, completions))
}

pub struct Completions {
    envelope: Envelope,
    wants_scores: bool,
    progress: Vec<Sent>,
}

/// How far a choice has been worded.
#[derive(Clone)]
struct Sent {
    /// The prompt, until it has been echoed.
    echo: Vec<Token>,
    chars: usize,
}

impl Completions {
    /// The next `tokens` of a choice, after any echo.
    fn piece(&mut self, choice: &Choice, tokens: &[GeneratedToken], is_last: bool) -> Value {
        let (served, sent) = (&self.envelope.served, &mut self.progress[choice.index]);
        let echo = std::mem::take(&mut sent.echo);
        let text = text::spell(served, &echo) + &report::text(tokens);

        let echoed_scores = [None].into_iter().chain(choice.prompt_scores.iter().map(Some));
        let generated = report::without_end(served.language(), tokens)
            .iter()
            .map(|token| (token.id, token.log_probabilities.as_ref()));
        let scored: Vec<_> =
            echo.iter().copied().zip(echoed_scores).chain(generated).filter(|_| self.wants_scores).collect();
        let mut lists = [const { Vec::new() }; 4];
        for (id, scores) in scored {
            let word = text::spell(served, &[id]);
            let top = |scores: &LogProbabilities| {
                let mut top = Map::new();
                for &(id, value) in scores.top.iter().chain([&(id, scores.chosen)]) {
                    top.entry(text::spell(served, &[id])).or_insert(value.into());
                }
                top
            };
            let entries = [
                json!(word),
                json!(scores.map(|scores| scores.chosen)),
                json!(scores.map(top)),
                json!(sent.chars),
            ];
            lists.iter_mut().zip(entries).for_each(|(list, entry)| list.push(entry));
            // A character counts with the token that it starts in.
            sent.chars += served.language().bytes(id).iter().filter(|&&byte| byte & 0xc0 != 0x80).count();
        }
        let [words, values, tops, offsets] = lists;
        let logprobs =
            json!({"tokens": words, "token_logprobs": values, "top_logprobs": tops, "text_offset": offsets});
        json!({
            "index": choice.index,
            "text": text,
            "logprobs": self.wants_scores.then_some(logprobs),
            "finish_reason": is_last.then(|| report::finish_reason(choice)),
        })
    }
}

impl Wording for Completions {
    const FRAMING: Framing = Framing::Terminated;

    fn whole(&mut self, choices: &[Choice]) -> Value {
        let pieces: Vec<_> = choices.iter().map(|choice| self.piece(choice, &choice.tokens, true)).collect();
        Envelope::with_figures(self.envelope.around(OBJECT, pieces), choices)
    }

    fn opening(&mut self, _: &[Choice]) -> Vec<Value> {
        Vec::new()
    }

    fn update(&mut self, choice: &Choice, update: Update) -> Vec<Value> {
        let (tokens, is_last) = match update {
            Update::Progress => return Vec::new(),
            Update::Token(_) => (choice.last_token(), false),
            Update::Done(_) => (&[][..], true),
        };
        let piece = self.piece(choice, tokens, is_last);
        let mut chunk = self.envelope.around(OBJECT, [piece]);
        if is_last {
            chunk["timings"] = report::timings(choice.summary());
        }
        vec![chunk]
    }

    fn closing(&mut self, choices: &[Choice]) -> Vec<Value> {
        self.envelope.usage_chunk(OBJECT, choices)
    }
}
