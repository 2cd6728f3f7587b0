//! Answers: how they are parsed, and how they are held to grammars.

mod bench;
mod guides;
mod parsing;
mod random_calls;
mod random_grammars;
mod valid_calls;

use serde_json::Value;
use shohin_testkit::parse_answer as parse;
use shohin_testkit::{END, tokenizer};
use shohin_text::Tool;

fn tool(name: &str, parameters: Value) -> Tool {
    let mut tool = Tool::new(name, None, parameters);
    tool.strict = true;
    tool
}

fn lenient(mut tool: Tool) -> Tool {
    tool.strict = false;
    tool
}
