//! A chat as every API means it, and the way from that to a job.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Value, json};
use shohin_engine::Token;
use shohin_text::{Calls, Chat, Effort, Prompt, Rules, Start, Tool};

use crate::error::{ApiError, Result};
use crate::field::Field;
use crate::generation::Job;
use crate::options;
use crate::state::Served;

const MAX_MESSAGES: usize = 32_768;
const MAX_TOOLS: usize = 2048;
const MAX_NAME_BYTES: usize = 256;
/// A longer text is not tokenised if it could not fit the context in any case.
const ALWAYS_COUNTED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub enum ToolChoice {
    #[default]
    Auto,
    None,
    /// Only these, and whether a call is required.
    Among(Vec<String>, bool),
    Any,
    Named(String),
}

#[derive(Default)]
pub struct Conversation {
    /// As templates take them.
    pub messages: Vec<Value>,
    /// Each as the template is to show it.
    tools: Vec<(Tool, Value)>,
    names: HashSet<String>,
    pub choice: ToolChoice,
    pub one_call_only: bool,
    pub thinking: Option<bool>,
    pub effort: Option<Effort>,
    pub budget: Option<usize>,
    /// The server's, unless it is 0 and the request asks for thinking.
    default_budget: Option<usize>,
}

/// One of an assistant's calls, as templates take it.
pub fn call(id: &Value, name: &str, arguments: &Field<'_>) -> Result<Value> {
    let arguments = match arguments.value {
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => {
            let parsed = serde_json::from_str(text)
                .map_err(|error| arguments.fault(format!("expected a JSON object: {error}")))?;
            Value::Object(parsed)
        }
        _ => arguments.entries()?.into(),
    };
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// Refuses, without the work of tokenising it, a text that is far too long.
pub fn check_length(served: &Served, text: &str) -> Result<()> {
    if text.len() <= ALWAYS_COUNTED_BYTES {
        return Ok(());
    }
    let (least, context) =
        (text.len() / served.language().tokenizer()?.longest_token().max(1), served.engine().info().context);
    if least > context { Err(ApiError::too_long(least, false, context)) } else { Ok(()) }
}

impl Conversation {
    /// `tool` has a `name`, and its schema under `schema_key`. The model will know it by `prefix` and that name.
    pub fn add_tool(&mut self, tool: &Field<'_>, schema_key: &str, prefix: &str) -> Result<()> {
        let (name, parameters) =
            (format!("{prefix}{}", tool.get("name").required::<&str>()?), tool.get(schema_key).object()?);
        if name.len() == prefix.len()
            || name.len() > MAX_NAME_BYTES
            || name.contains(|char: char| char.is_control() || "<>\"\\".contains(char))
        {
            return Err(tool
                .get("name")
                .fault(format!("expected 1 to {MAX_NAME_BYTES} bytes, with no quotes or angle brackets")));
        }
        if !self.names.insert(name.clone()) {
            return Err(tool.get("name").fault(format!("there are two tools named {name:?}")));
        }
        if self.tools.len() == MAX_TOOLS {
            return Err(tool.fault(format!("at most {MAX_TOOLS} tools can be given")));
        }
        let mut shown = json!({"name": name, "description": tool.get("description").optional::<&str>()?, "parameters": parameters.value});
        shown.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
        let tool = Tool { name, parameters: parameters.value.clone(), strict: tool.get("strict").flag()? };
        self.tools.push((tool, json!({"type": "function", "function": shown})));
        Ok(())
    }

    /// Shows the last tool as the client wrote it.
    pub fn show_last_tool_as(&mut self, shown: &Value) {
        self.tools.last_mut().into_iter().for_each(|tool| tool.1 = shown.clone());
    }

    /// A request's own word on reasoning goes before its template variables, and those before the server's.
    pub fn render(&mut self, served: &Served, body: &Field<'_>) -> Result<Prompt> {
        if self.messages.len() > MAX_MESSAGES {
            return Err(body
                .any(&["messages", "input"])
                .fault(format!("at most {MAX_MESSAGES} messages can be given")));
        }
        let (given, defaults) = (body.get("chat_template_kwargs").object()?, &served.settings.chat);
        let effort = self
            .effort
            .or(body.get("reasoning_effort").optional()?)
            .or(given.get("reasoning_effort").optional()?);
        let budget =
            body.any(&["thinking_budget_tokens", "reasoning_budget_tokens"]).within(-1..=i64::MAX)?;
        self.budget = self.budget.or(budget.and_then(|budget| budget.try_into().ok()));
        let asked = body.get("enable_thinking").optional()?.or(given.get("enable_thinking").optional()?);
        let thinking = asked.or(self.thinking).or(effort.map(|effort| effort != Effort::None));
        self.default_budget = defaults.budget.filter(|&budget| budget > 0 || thinking != Some(true));
        let thinking = if self.budget.or(self.default_budget) == Some(0) { Some(false) } else { thinking };

        let mut variables = defaults.variables.clone();
        variables.extend(given.entries()?);
        let flags = [
            ("enable_thinking", thinking.or(defaults.thinking)),
            ("add_generation_prompt", body.get("add_generation_prompt").optional()?),
        ];
        variables.extend(flags.into_iter().filter_map(|(name, flag)| Some((name.to_owned(), flag?.into()))));
        let effort =
            effort.or(defaults.effort.filter(|&effort| effort != Effort::None || thinking.is_none()));
        let tools = self.tools.iter_mut().map(|(_, shown)| shown.take()).collect();
        Ok(served.language().render(Chat {
            messages: std::mem::take(&mut self.messages),
            tools,
            variables,
            effort,
        })?)
    }

    pub fn tokens(&mut self, served: &Served, body: &Field<'_>) -> Result<(Vec<Token>, Prompt)> {
        let prompt = self.render(served, body)?;
        check_length(served, &prompt.masked)?;
        Ok((served.language().encode_rendered(&prompt)?, prompt))
    }

    /// For so many answers, with the log-probabilities of so many tokens if given.
    pub fn into_job(
        mut self,
        served: &Served,
        body: &Field<'_>,
        choices: usize,
        top_tokens: Option<usize>,
    ) -> Result<Job> {
        let (prompt, Prompt { mut start, has_content, .. }) = self.tokens(served, body)?;
        let mut request = options::request(served.engine(), body, prompt)?;
        request.log_probabilities = top_tokens;

        let (calls, format, defaults) =
            (self.calls(served, body)?, options::format(body)?, &served.settings.chat);
        if let Some((_, field)) = format.as_ref().filter(|_| has_content) {
            return Err(ApiError::invalid(format!(
                "{field}: it cannot be enforced on an answer that the last message has begun"
            )));
        }
        let tools = calls.as_ref().map_or_else(Arc::default, |calls| calls.tools.clone());
        // A call that is required comes at once, unless the request itself gave time to think.
        let at_once = calls.as_ref().is_some_and(|calls| calls.required).then_some(0);
        let reasoning_budget =
            self.budget.or(at_once).or(self.default_budget).filter(|_| start != Start::InAnswer);
        if calls.is_some() || format.is_some() || reasoning_budget.is_some() {
            let guide = served.language().guide(Rules { start, reasoning_budget, format, calls })?;
            start = guide.start();
            request.guide = Some(guide);
        }
        let leaves_reasoning = body
            .get("reasoning_format")
            .optional::<&str>()?
            .map_or(defaults.leaves_reasoning, |format| format == "none");
        let mut job = Job::new([request], choices, start, tools);
        if leaves_reasoning && reasoning_budget != Some(0) {
            job.leave_reasoning();
        }
        Ok(job)
    }

    /// The template has shown all the tools whatever the choice, so that changing it does not lose the cache.
    fn calls(&mut self, served: &Served, body: &Field<'_>) -> Result<Option<Calls>> {
        let fault = |fault: String| body.get("tool_choice").fault(fault);
        let (names, required) = match &self.choice {
            ToolChoice::Auto | ToolChoice::None if self.tools.is_empty() => return Ok(None),
            ToolChoice::Auto => (None, false),
            ToolChoice::Any => (None, true),
            ToolChoice::None => (Some(&[][..]), false),
            ToolChoice::Among(names, required) => (Some(&names[..]), *required),
            ToolChoice::Named(name) => (Some(std::slice::from_ref(name)), true),
        };
        if let Some(name) = names.into_iter().flatten().find(|&name| !self.names.contains(name)) {
            return Err(fault(format!("there is no tool named {name:?}")));
        }
        let tools: Arc<[Tool]> = self
            .tools
            .drain(..)
            .map(|(tool, _)| tool)
            .filter(|tool| names.is_none_or(|names| names.contains(&tool.name)))
            .collect();
        if required && tools.is_empty() {
            return Err(fault("a call is required, and there are no tools".to_owned()));
        }
        let parallel = !self.one_call_only && !matches!(self.choice, ToolChoice::Named(_));
        Ok(Some(Calls { tools, syntax: served.language().chat_format()?.call_syntax(), required, parallel }))
    }
}
