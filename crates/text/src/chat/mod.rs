//! From a chat to a prompt.
//!
//! A template is run as it is. Where clients send what a template would refuse or ignore, the chat is
//! changed to suit it, going by what the template was seen to do with a few sample chats.

mod effort;
mod plain_tools;
mod python;
mod template;

use serde_json::{Map, Value as Json, json};

pub use self::effort::Effort;
pub use self::template::ChatTemplate;
use crate::answer::{Start, THINK_CLOSE, THINK_OPEN};
use crate::{CallSyntax, Error, Result, Tokenizer};

/// Claude Code puts this line, which changes with every request, before its system prompt.
const BILLING_LINE: &str = "x-anthropic-billing-header:";

/// A chat, in the shapes of OpenAI's API that templates expect.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// Each `content` is a string, and each call's `arguments` an object.
    pub messages: Vec<Json>,
    /// What the model may call.
    pub tools: Vec<Json>,
    /// Such as `enable_thinking`.
    pub variables: Map<String, Json>,
    /// It goes before any `reasoning_effort` among the variables.
    pub effort: Option<Effort>,
}

/// A rendered chat.
#[derive(Debug)]
pub struct Prompt {
    /// For [`Tokenizer::encode_masked`].
    pub masked: String,
    /// Where it leaves the answer.
    pub start: Start,
    /// Whether the answer's content has been begun.
    pub has_content: bool,
}

/// A template, and what it can do.
pub struct ChatFormat {
    template: ChatTemplate,
    /// The template's text.
    pub source: String,
    /// How it writes tool calls, if it knows of tools.
    pub own_calls: Option<CallSyntax>,
    /// The values of `reasoning_effort` that it tells apart.
    pub efforts: Vec<Effort>,
    /// Whether it takes a system message that is not the first.
    pub takes_late_system: bool,
    /// What goes between the text parts of one message: nothing if the template would join them so itself.
    pub part_joint: &'static str,
}

impl ChatFormat {
    /// Compiles `source`, which may use the spellings of the first and last token.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self> {
        let template = ChatTemplate::new(source, bos_token, eos_token)?;
        let sample = |more: Json, variables: Json| {
            let messages =
                [json!({"role": "user", "content": "?"})].into_iter().chain(more.as_array()?.clone());
            template.render(messages.collect(), variables.as_object()?.clone()).ok()
        };
        let tool = json!({"type": "function", "function": {"name": "sample_tool", "description": "", "parameters": {"type": "object", "properties": {}}}});
        let call = json!({"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function", "function": {"name": "sample_tool", "arguments": {}}}]});
        let own_calls = sample(json!([call]), json!({"tools": [tool]}))
            .and_then(|text| CallSyntax::used_in(&text, "sample_tool"));

        let at = |effort: Effort| sample(json!([]), json!({"reasoning_effort": effort}));
        let mut efforts: Vec<_> =
            Effort::THINKING.into_iter().filter(|&effort| at(effort).is_some()).collect();
        if efforts.iter().all(|&effort| at(effort) == at(efforts[0])) {
            efforts.clear();
        }
        let late = json!([{"role": "assistant", "content": "!"}, {"role": "system", "content": "late_rule"}, {"role": "user", "content": "?"}]);
        let takes_late_system = sample(late, json!({})).is_some_and(|text| text.contains("late_rule"));
        let parts = json!([{"role": "user", "content": [{"type": "text", "text": "first_"}, {"type": "text", "text": "second"}]}]);
        let part_joint = if sample(parts, json!({})).is_some_and(|text| text.contains("first_second")) {
            ""
        } else {
            "\n"
        };
        Ok(Self { template, source: source.to_owned(), own_calls, efforts, takes_late_system, part_joint })
    }

    /// How the model is asked to call tools.
    pub fn call_syntax(&self) -> CallSyntax {
        self.own_calls.unwrap_or(CallSyntax::Json)
    }

    /// The prompt for the assistant's next turn, or for the rest of it if the last message is its own.
    pub fn render(&self, chat: Chat, tokenizer: &Tokenizer) -> Result<Prompt> {
        let Chat { mut messages, mut tools, variables, effort } = chat;
        let mut variables = Json::Object(variables);
        messages
            .iter_mut()
            .chain(&mut tools)
            .chain([&mut variables])
            .for_each(|value| mask(value, tokenizer));
        let opens_turn = variables["add_generation_prompt"] != false;
        let begun = messages
            .pop_if(|last| opens_turn && last["role"] == "assistant" && last["tool_calls"][0].is_null());
        if messages.is_empty() {
            return Err(Error::Template(
                "messages: a chat needs at least one message before the assistant's".to_owned(),
            ));
        }
        self.place_system_messages(&mut messages);
        if self.own_calls.is_none() {
            plain_tools::spell_out(&mut messages, &tools);
        } else if !tools.is_empty() {
            variables["tools"] = tools.into();
        }
        let Json::Object(mut variables) = variables else { unreachable!("it was made from a map") };
        self.set_effort(effort, &mut variables);

        let masked = self.template.render(messages, variables)?;
        let start = match masked.trim_end() {
            text if text.ends_with(THINK_OPEN) => Start::InReasoning,
            text if text.ends_with(THINK_CLOSE) => Start::InAnswer,
            _ => Start::Undecided,
        };
        let mut prompt = Prompt { masked, start, has_content: false };
        begun.iter().for_each(|message| prompt.go_on_from(message));
        Ok(prompt)
    }

    /// A template that takes only one gets the opening ones joined, and later ones as the user's. Moving
    /// those to the front would change the start of the prompt, and lose all that is cached.
    fn place_system_messages(&self, messages: &mut Vec<Json>) {
        let is_system = |message: &Json| message["role"] == "system";
        for message in messages.iter_mut().filter(|message| is_system(message)) {
            if let Some(rest) = without_billing_line(content(message)) {
                message["content"] = rest.into();
            }
        }
        if self.takes_late_system {
            return;
        }
        let opening = messages.iter().take_while(|message| is_system(message)).count();
        if opening > 1 {
            messages[0]["content"] =
                Vec::from_iter(messages[..opening].iter().map(content)).join("\n\n").into();
            messages.drain(1..opening);
        }
        for mut message in messages.split_off(1) {
            match messages.last_mut().filter(|_| is_system(&message)) {
                // A user's turn would end the loop of calls, and the template would drop its reasoning.
                Some(last) if last["role"] == "tool" => {
                    last["content"] = format!("{}\n\n{}", content(last), content(&message)).into();
                    continue;
                }
                Some(_) => message["role"] = "user".into(),
                None => {}
            }
            messages.push(message);
        }
    }

    fn set_effort(&self, effort: Option<Effort>, variables: &mut Map<String, Json>) {
        let given = || serde_json::from_value(variables.get("reasoning_effort")?.clone()).ok();
        let Some(effort) = effort.or_else(given) else { return };
        variables.remove("reasoning_effort");
        if effort == Effort::None {
            variables.insert("enable_thinking".to_owned(), false.into());
        } else if let Some(level) = effort.nearest(&self.efforts) {
            variables.insert("reasoning_effort".to_owned(), json!(level));
        }
    }
}

impl Prompt {
    /// Adds what the assistant has said so far.
    fn go_on_from(&mut self, message: &Json) {
        let (reasoning, content) =
            (message["reasoning_content"].as_str().unwrap_or_default(), content(message));
        if self.start == Start::InReasoning {
            self.masked += reasoning;
            if !content.is_empty() {
                self.masked += &format!("\n{THINK_CLOSE}\n\n");
            }
        }
        if !content.is_empty() {
            self.masked += content;
            (self.start, self.has_content) = (Start::InAnswer, true);
        }
    }
}

/// The line is a list of `key=value;`, which a client may have joined straight on to the text after it.
fn without_billing_line(text: &str) -> Option<String> {
    let (before, mut rest) = text
        .split_once(BILLING_LINE)
        .filter(|(before, _)| before.trim().is_empty() || before.ends_with('\n'))?;
    loop {
        let next = rest.trim_start_matches([' ', ';']);
        let (item, after) = next.split_at(next.find([' ', ';', '\r', '\n']).unwrap_or(next.len()));
        if !item.contains('=') || after.starts_with(' ') {
            return Some([before.trim_start(), next.trim_start()].concat());
        }
        rest = after;
    }
}

fn content(message: &Json) -> &str {
    message["content"].as_str().unwrap_or_default()
}

fn mask(value: &mut Json, tokenizer: &Tokenizer) {
    match value {
        Json::String(text) => *text = tokenizer.mask(text),
        Json::Array(items) => items.iter_mut().for_each(|item| mask(item, tokenizer)),
        Json::Object(fields) => {
            fields.values_mut().for_each(|value| mask(value, tokenizer));
            *fields = std::mem::take(fields)
                .into_iter()
                .map(|(key, value)| (tokenizer.mask(&key), value))
                .collect();
        }
        Json::Null | Json::Bool(_) | Json::Number(_) => {}
    }
}
