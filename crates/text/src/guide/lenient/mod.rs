//! The grammar of a call to a tool that is not strict.
//!
//! A grammar cannot tell a model that it has erred. It can only make it write something else, and the client then takes
//! that for what was meant. So these grammars accept every valid call, in any order of keys and any spelling, and also the
//! nulls that clients accept for optional arguments. They hold a call to its schema's shape: the required names, the
//! types, the listed values, the sizes, and simple patterns and ranges. The rest is left to the client, which can say what is wrong.

mod json;
mod pattern;
mod scalars;
mod xml;

use serde_json::{Value as Json, json};

use self::json::JsonRules;
use super::grammars::quoted;
use crate::tools::CALL_CLOSE;
use crate::tools::object::ObjectSchema;
use crate::{CallSyntax, Tool};

/// Whitespace between two tokens of JSON, or two tags: a little of any kind, and then perhaps an indented line. It is
/// bounded, so that a model cannot pad for ever.
const BLANK: &str = r"/[ \t\r\n]{0,4}(\n[ \t]{0,48})?/";

const NAME_KEY: &str = r#""\"name\"""#;
const ARGUMENTS_KEY: &str = r#""\"arguments\"""#;

/// A Lark expression for the text from just after the opening tag to the arguments, in a JSON call of any of these tools.
/// The name may be left for later.
pub fn json_head(tools: &[&Tool]) -> String {
    format!(
        r#"{BLANK} "{{" {BLANK} ({} {BLANK} "," {BLANK})? {ARGUMENTS_KEY} {BLANK} ":""#,
        name_member(tools)
    )
}

fn name_member(tools: &[&Tool]) -> String {
    let names = Vec::from_iter(tools.iter().map(|tool| quoted(&format!("\"{}\"", tool.name))));
    format!(r#"{NAME_KEY} {BLANK} ":" {BLANK} ({})"#, names.join(" | "))
}

/// The grammar from there to the end of a call whose name comes last. Its tool is not known, so any arguments will do.
pub fn arguments_then_name(tools: &[&Tool]) -> String {
    let any_object = json!({});
    let mut rules = JsonRules::new(&any_object);
    json_arguments(&any_object, &format!(r#"{BLANK} "," {BLANK} {}"#, name_member(tools)), &mut rules)
        + &rules.finish()
}

/// The grammar from the start of the arguments to the end of the closing tag.
pub fn arguments(syntax: CallSyntax, tool: &Tool) -> String {
    let mut rules = JsonRules::new(&tool.parameters);
    let start = match syntax {
        CallSyntax::Json => json_arguments(&tool.parameters, "", &mut rules),
        CallSyntax::Xml => xml::arguments(&tool.parameters, &mut rules),
    };
    start + &rules.finish()
}

/// The rule `start`, for an object that fits `parameters`, then `more` of the call's members, then the call's end.
fn json_arguments(parameters: &Json, more: &str, rules: &mut JsonRules<'_>) -> String {
    let objects =
        Vec::from_iter(ObjectSchema::branches(parameters).iter().map(|object| rules.object(object)));
    format!(
        "start: GAP? ({}) END\nGAP: {BLANK} & /(?s:.+)/\nEND: {more} {BLANK} \"}}\" {BLANK} {}\n",
        objects.join(" | "),
        quoted(CALL_CLOSE)
    )
}
