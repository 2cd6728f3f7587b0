//! Finds out what a template can do, by rendering a few sample chats.

use serde_json::{Map, Value, json};
use shohin_text::{CallSyntax, THINK_CLOSE, THINK_OPEN};

use super::jinja::Jinja;
use crate::{Effort, Result, TemplateError};

/// What a chat template can do.
pub struct Features {
    /// How it writes tool calls; `None` if it knows of no tools.
    pub call_syntax: Option<CallSyntax>,
    /// The values of `reasoning_effort` that it tells apart.
    pub efforts: Vec<Effort>,
    /// Whether it lets the model think before it answers.
    pub thinks: bool,
    /// Whether it takes a system message that is not the first.
    pub takes_late_system: bool,
    /// Whether it refuses a chat that has no message from the user.
    pub needs_user_message: bool,
    /// What goes between the text parts of one message: nothing if the template would join them so itself.
    pub part_separator: &'static str,
    /// Whether it writes something for a part of a message that is an image.
    pub takes_images: bool,
}

impl Features {
    pub(super) fn probe(jinja: &Jinja, source: &str) -> Result<Self, TemplateError> {
        let question = json!({"role": "user", "content": "?"});
        // Renders the question and `more`. A template may refuse a sample, but one that runs away on it is of no use.
        let sample = |more: &[Value], variable: Option<(&str, Value)>| {
            let messages = [&question].into_iter().chain(more).cloned().collect();
            let variables = Map::from_iter(variable.map(|(name, value)| (name.to_owned(), value)));
            match jinja.render(messages, variables) {
                Err(TemplateError::Runaway(steps)) => Err(TemplateError::Failed(format!(
                    "it needs more than {steps} steps for a chat of a few words, so it loops or builds a huge list or text"
                ))),
                rendered => Ok(rendered.ok()),
            }
        };

        let parameters = json!({"type": "object", "properties": {}});
        let tool = json!({"type": "function", "function": {"name": "sample_tool", "description": "", "parameters": parameters}});
        let call =
            json!({"id": "1", "type": "function", "function": {"name": "sample_tool", "arguments": {}}});
        let calling = json!({"role": "assistant", "content": "", "tool_calls": [call]});
        let call_syntax = sample(&[calling], Some(("tools", json!([tool]))))?
            .and_then(|text| CallSyntax::used_in(&text, "sample_tool"));

        let mut efforts = Vec::new();
        let mut prompts = Vec::new();
        for effort in Effort::THINKING {
            if let Some(prompt) = sample(&[], Some(("reasoning_effort", json!(effort))))? {
                efforts.push(effort);
                prompts.push(prompt);
            }
        }
        if prompts.iter().all(|prompt| *prompt == prompts[0]) {
            efforts.clear();
        }

        let opening = sample(&[], Some(("enable_thinking", true.into())))?.unwrap_or_default();
        let thinks = source.contains(THINK_OPEN) && !opening.trim_end().ends_with(THINK_CLOSE);

        let late = [
            json!({"role": "assistant", "content": "!"}),
            json!({"role": "system", "content": "late_rule"}),
            question.clone(),
        ];
        let takes_late_system = sample(&late, None)?.is_some_and(|text| text.contains("late_rule"));

        let instructions = json!({"role": "system", "content": "!"});
        let needs_user_message = jinja.render(vec![instructions], Map::new()).is_err();

        let parts = json!({"role": "user", "content": [{"type": "text", "text": "first_"}, {"type": "text", "text": "second"}]});
        let joins_parts = sample(&[parts], None)?.is_some_and(|text| text.contains("first_second"));
        let [without, with] =
            [json!([]), json!([{"type": "image"}])].map(|parts| json!({"role": "user", "content": parts}));
        let without = sample(&[without], None)?;
        let takes_images = sample(&[with], None)?
            .is_some_and(|text| Some(&text) != without.as_ref() && !text.contains("type"));
        Ok(Self {
            takes_images,
            call_syntax,
            efforts,
            thinks,
            takes_late_system,
            needs_user_message,
            part_separator: if joins_parts { "" } else { "\n" },
        })
    }
}
