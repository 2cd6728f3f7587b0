//! A chat as every API means it: messages, tools, and what is asked of the answer.

use std::collections::HashSet;
use std::sync::Arc;

use serde_json::{Map, Value};
use shohin_text::{CallSyntax, Calls, Format, Tool};

use crate::{Effort, Error, Message, Result};

const MAX_MESSAGES: usize = 32_768;
const MAX_TOOLS: usize = 2048;
const MAX_TOOL_NAME_BYTES: usize = 256;

/// All that decides a prompt, and the form of its answer.
#[derive(Clone, Debug, Default)]
pub struct Chat {
    /// The whole chat so far. If the last message is the assistant's, the answer continues it.
    pub messages: Vec<Message>,
    /// The template shows all of them whatever `tool_choice` is, so that changing that does not lose the cache.
    pub tools: Vec<Tool>,
    /// Which of them the answer may or must call.
    pub tool_choice: ToolChoice,
    /// Whether the answer ends after its first call.
    pub one_call_only: bool,
    /// Whether and how long to think.
    pub reasoning: Reasoning,
    /// Whether the reasoning stays in the content, tags and all. By default it is given apart.
    pub inline_reasoning: Option<bool>,
    /// What the answer's content is held to.
    pub constraint: Option<Constraint>,
    /// Further variables for the template.
    pub variables: Map<String, Value>,
}

/// Which tools an answer may or must call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It may call none.
    None,
    /// The answer is nothing but calls.
    Required,
    /// The answer is one call of the tool with this name.
    Named(String),
    /// As `Auto` or `Required`, among some of the tools.
    Among {
        /// The names of those tools.
        names: Vec<String>,
        /// Whether the answer is nothing but calls.
        required: bool,
    },
}

/// Whether and how long a model thinks before it answers. The template decides whatever is left as `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reasoning {
    /// Whether to think at all.
    pub enabled: Option<bool>,
    /// How hard to think.
    pub effort: Option<Effort>,
    /// The tokens after which the reasoning is closed for the model. 0 turns thinking off.
    pub budget: Option<usize>,
}

/// A format for an answer's content.
#[derive(Clone, Debug)]
pub struct Constraint {
    /// The schema or the grammar.
    pub format: Format,
    /// The field or flag that it came in, for errors to name.
    pub field: &'static str,
}

/// The command line's settings for the chats that do not have their own.
#[derive(Clone, Debug, Default)]
pub struct ChatDefaults {
    /// See [`Chat::reasoning`].
    pub reasoning: Reasoning,
    /// See [`Chat::inline_reasoning`].
    pub inline_reasoning: bool,
    /// See [`Chat::variables`].
    pub variables: Map<String, Value>,
}

impl Chat {
    /// A chat with no tools and no settings of its own.
    pub fn new(messages: Vec<Message>) -> Self {
        Self { messages, ..Self::default() }
    }

    /// Takes from `defaults` whatever the chat leaves open, except where that would undo what it asks for.
    pub fn with_defaults(mut self, defaults: &ChatDefaults) -> Self {
        let own = self.reasoning;
        let default = defaults.reasoning;
        let enabled = own.enabled.or(own.effort.map(|effort| effort != Effort::None));
        // A required call comes at once, unless the chat itself gives time to think.
        let budget_applies = |&budget: &usize| match budget {
            0 => enabled != Some(true),
            _ => !self.tool_choice.is_required(),
        };
        self.reasoning = Reasoning {
            enabled: enabled.or(default.enabled),
            effort: own
                .effort
                .or(default.effort.filter(|&effort| effort != Effort::None || enabled.is_none())),
            budget: own.budget.or(default.budget.filter(budget_applies)),
        };
        self.inline_reasoning.get_or_insert(defaults.inline_reasoning);
        self.variables = defaults.variables.clone().into_iter().chain(self.variables).collect();
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        if self.messages.len() > MAX_MESSAGES {
            return Err(Error::Invalid("messages", format!("at most {MAX_MESSAGES} messages can be given")));
        }
        let fault = |fault| Error::Invalid("tools", fault);
        if self.tools.len() > MAX_TOOLS {
            return Err(fault(format!("at most {MAX_TOOLS} tools can be given")));
        }
        let mut names = HashSet::new();
        for Tool { name, .. } in &self.tools {
            check_tool_name(name).map_err(|why| fault(format!("the name {name:.80?}: {why}")))?;
            if !names.insert(name) {
                return Err(fault(format!("there are two tools named {name:?}")));
            }
        }
        Ok(())
    }

    /// The calls that the answer may make, which take the chat's tools. `None` if calls are not spoken of at all.
    pub(crate) fn take_calls(&mut self, syntax: CallSyntax) -> Result<Option<Calls>> {
        let fault = |fault| Error::Invalid("tool_choice", fault);
        let allowed: Option<HashSet<&str>> = match &self.tool_choice {
            ToolChoice::Auto | ToolChoice::None if self.tools.is_empty() => return Ok(None),
            ToolChoice::Auto | ToolChoice::Required => None,
            ToolChoice::None => Some(HashSet::new()),
            ToolChoice::Named(name) => Some([name.as_str()].into()),
            ToolChoice::Among { names, .. } => Some(names.iter().map(String::as_str).collect()),
        };
        let is_offered = |name: &str| self.tools.iter().any(|tool| tool.name == name);
        if let Some(name) = allowed.iter().flatten().find(|name| !is_offered(name)) {
            return Err(fault(format!("there is no tool named {name:.80?}")));
        }
        let is_allowed =
            |tool: &Tool| allowed.as_ref().is_none_or(|names| names.contains(tool.name.as_str()));
        let tools: Arc<[Tool]> = self.tools.drain(..).filter(is_allowed).collect();
        let required = self.tool_choice.is_required();
        if required && tools.is_empty() {
            return Err(fault("a call is required, and there are no tools".to_owned()));
        }
        let parallel = !self.one_call_only && !matches!(self.tool_choice, ToolChoice::Named(_));
        Ok(Some(Calls { tools, syntax, required, parallel }))
    }
}

impl ToolChoice {
    pub(crate) fn is_required(&self) -> bool {
        matches!(self, Self::Required | Self::Named(_) | Self::Among { required: true, .. })
    }
}

/// Says what is wrong with a name that could not be written inside a call's JSON or tags.
pub fn check_tool_name(name: &str) -> Result<(), String> {
    let is_special = |char: char| char.is_control() || "<>\"\\".contains(char);
    if name.is_empty() || name.len() > MAX_TOOL_NAME_BYTES || name.contains(is_special) {
        return Err(format!("expected 1 to {MAX_TOOL_NAME_BYTES} bytes, with no quotes or angle brackets"));
    }
    Ok(())
}
