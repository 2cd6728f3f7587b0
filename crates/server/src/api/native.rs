//! `POST /completion`, llama-server's own route: a bare prompt, with no template.

use serde_json::{Value, json};
use shohin_engine::{Finish, GeneratedToken};

use super::{prompts, report};
use crate::error::Result;
use crate::field::Field;
use crate::generation::{Choice, Job, Update};
use crate::options::{self, MAX_TOP_TOKENS};
use crate::respond::{Framing, Wording};
use crate::state::Served;

pub fn prepare(served: &Served, body: &Field<'_>) -> Result<(Job, Native)> {
    let mut requests = prompts::requests(served, body)?;
    let top_tokens = body.get("n_probs").within(0..=MAX_TOP_TOKENS)?.filter(|&count| count > 0);
    requests.iter_mut().for_each(|request| request.log_probabilities = top_tokens);
    let native = Native {
        served: served.clone(),
        settings: options::describe(&requests[0]),
        // As in llama-server, a stream always has the ids.
        with_ids: body.get("return_tokens").flag()? || body.get("stream").flag()?,
        tells_progress: body.get("return_progress").flag()?,
        tells_timings: body.get("timings_per_token").flag()?,
    };
    Ok((prompts::job(body, requests)?, native))
}

pub struct Native {
    served: Served,
    settings: Value,
    with_ids: bool,
    tells_progress: bool,
    tells_timings: bool,
}

impl Native {
    fn piece(&self, choice: &Choice, tokens: &[GeneratedToken]) -> Value {
        let ids: Vec<_> = tokens.iter().map(|token| token.id).filter(|_| self.with_ids).collect();
        let mut json = json!({
            "index": choice.index,
            "content": report::text(tokens),
            "tokens": ids,
            "stop": false,
            "id_slot": -1,
            "tokens_evaluated": choice.prompt_tokens,
            "tokens_predicted": choice.tokens.len(),
        });
        if let Some(probabilities) = report::probabilities(self.served.language(), tokens) {
            json["completion_probabilities"] = probabilities.into();
        }
        if self.tells_timings {
            json["timings"] = report::timings(choice.summary());
        }
        json
    }

    fn last_piece(&self, choice: &Choice, tokens: &[GeneratedToken]) -> Value {
        let (summary, mut json) = (choice.summary(), self.piece(choice, tokens));
        let (stop_type, stopping_word) = match &summary.finish {
            Finish::End => ("eos", ""),
            Finish::Stop(word) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        json["stop"] = true.into();
        json["model"] = self.served.model.name.as_str().into();
        json["stop_type"] = stop_type.into();
        json["stopping_word"] = stopping_word.into();
        json["truncated"] = matches!(summary.finish, Finish::ContextFull | Finish::MemoryFull).into();
        json["tokens_cached"] = (choice.prompt_tokens + choice.tokens.len().saturating_sub(1)).into();
        json["generation_settings"] = self.settings.clone();
        json["timings"] = report::timings(summary);
        json
    }
}

impl Wording for Native {
    const FRAMING: Framing = Framing::Bare;

    fn whole(&mut self, choices: &[Choice]) -> Value {
        match choices {
            [only] => self.last_piece(only, &only.tokens),
            _ => choices.iter().map(|choice| self.last_piece(choice, &choice.tokens)).collect(),
        }
    }

    fn opening(&mut self, _: &[Choice]) -> Vec<Value> {
        Vec::new()
    }

    fn update(&mut self, choice: &Choice, update: Update) -> Vec<Value> {
        Vec::from_iter(match update {
            Update::Progress => report::progress(choice).filter(|_| self.tells_progress).map(|progress| {
                let mut piece = self.piece(choice, &[]);
                piece["prompt_progress"] = progress;
                piece
            }),
            Update::Token(_) => Some(self.piece(choice, choice.last_token())),
            Update::Done(_) => Some(self.last_piece(choice, &[])),
        })
    }

    fn closing(&mut self, _: &[Choice]) -> Vec<Value> {
        Vec::new()
    }
}
