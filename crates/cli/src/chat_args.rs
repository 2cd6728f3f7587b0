//! The flags for reasoning and the chat template, which `run` and `serve` share.

use serde_json::{Map, Value};
use shohin_chat::{ChatDefaults, Effort};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Chats")]
pub struct ChatArgs {
    /// Variables for the template, as a JSON object
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Value>>(text))]
    chat_template_kwargs: Option<Map<String, Value>>,
    /// [-rea] Whether the model thinks: on, off, or auto for the template's choice
    #[arg(long, alias = "rea", value_name = "MODE", default_value = "auto", value_parser = parse_thinking)]
    reasoning: Thinking,
    /// none, minimal, low, medium, high, xhigh or max: the template gets the nearest that it has
    #[arg(long, value_name = "LEVEL", value_parser = |text: &str| serde_json::from_value::<Effort>(text.into()))]
    reasoning_effort: Option<Effort>,
    /// The tokens of thinking after which it is closed; -1 is no limit
    #[arg(long, value_name = "N", default_value_t = -1)]
    reasoning_budget: i64,
    /// With none, thinking stays in the content; otherwise it is given apart
    #[arg(long, value_name = "FORMAT", default_value = "auto", value_parser = ["auto", "deepseek", "deepseek-legacy", "none"])]
    reasoning_format: String,
}

impl From<ChatArgs> for ChatDefaults {
    fn from(args: ChatArgs) -> Self {
        let mut defaults = Self {
            variables: args.chat_template_kwargs.unwrap_or_default(),
            inline_reasoning: args.reasoning_format == "none",
            ..Self::default()
        };
        defaults.reasoning.enabled = args.reasoning.0;
        defaults.reasoning.effort = args.reasoning_effort;
        defaults.reasoning.budget = args.reasoning_budget.try_into().ok();
        defaults
    }
}

/// Whether the model thinks; `None` leaves it to the template.
#[derive(Clone, Copy)]
struct Thinking(Option<bool>);

fn parse_thinking(text: &str) -> Result<Thinking, &'static str> {
    match text {
        "auto" => Ok(Thinking(None)),
        "on" | "true" | "1" => Ok(Thinking(Some(true))),
        "off" | "false" | "0" => Ok(Thinking(Some(false))),
        _ => Err("expected on, off or auto"),
    }
}
