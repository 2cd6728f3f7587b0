//! Lark for the arguments of an XML call, with values that end where [the reader](crate::tools) ends them.
//!
//! Free text ends only where the next tag follows its closing tag, so its lexeme has to take in that next tag. Whatever that
//! tag is, it is then too late to refuse it. So after free text the call may end, or name any argument.

use std::fmt::Write;

use serde_json::Value as Json;

use super::BLANK;
use super::json::JsonRules;
use super::pattern;
use super::scalars::{scalars, short_list};
use crate::guide::grammars::quoted;
use crate::guide::members::Members;
use crate::tools::object::ObjectSchema;
use crate::tools::parameter::{PYTHON_WORDS, Parameter, is_open};
use crate::tools::schema::{allows, count, listed};
use crate::tools::{CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, PARAMETER_OPEN};

pub fn arguments(parameters: &Json, rules: &mut JsonRules<'_>) -> String {
    let mut branches = ObjectSchema::branches(parameters);
    let object = if branches.len() == 1 { branches.remove(0) } else { ObjectSchema::union(branches.iter()) };
    let members = Members::new(object.names.len(), object.required);
    let [open, close, end_function, end_call] =
        [PARAMETER_OPEN, PARAMETER_CLOSE, FUNCTION_CLOSE, CALL_CLOSE].map(quoted);
    let mut lark = format!(
        r#"start: rest::0x0
NEXT: {BLANK} {open}
END: {BLANK} {end_function} {BLANK} {end_call}
CLOSE: {BLANK} "\n" {close} | {close} "\n"
CONTAINER_START: "\n" {BLANK}
ANY: /(?s:.*)/
SPACE: /[ \t\r\n]*/
TEXT: ("\n" (ANY "\n")? {close} | "\n" ANY {close} /[ \t\r]*\n/ | (/[^\n]/ ANY)? {close}) SPACE
text_then_next[lazy]: TEXT {open}
text_then_end[lazy]: TEXT {end_function} SPACE {end_call}
"#
    );

    // The rule `name` goes on from `<parameter=`. No argument can be named ">", so that stands for the unlisted ones.
    let mut choices = Vec::new();
    let mut tags = Vec::new();
    let mut add_choices = |tag: &str, value: Option<String>, then: &dyn Fn(&str) -> String| match value {
        Some(rule) => choices.push(format!("{tag} {rule} {}", then("rest"))),
        None => choices.push(format!("{tag} {}", then("text"))),
    };
    for (index, name) in object.names.iter().enumerate() {
        let tag = quoted(&format!("{name}>"));
        let value = typed_value(index, &Parameter::new(&object, name, parameters), rules, &mut lark);
        add_choices(&tag, value, &|next| members.after_name(index, next));
        tags.push(format!(" & ~{tag}"));
    }
    if object.others.is_some() {
        let value =
            typed_value(object.names.len(), &Parameter::new(&object, ">", parameters), rules, &mut lark);
        add_choices("OTHER", value, &|next| members.after_other(&object, next));
    }
    if choices.is_empty() {
        return format!("start: END\nEND: {BLANK} {end_function} {BLANK} {end_call}\n");
    }
    let if_more = if object.others.is_some() { String::new() } else { members.if_any_left() };
    let _ = write!(
        lark,
        "OTHER: /[^<>\\n]+>/{}\n\
         rest::_ : END{}\n | NEXT name::_{if_more}\n\
         name::_ : {}\n\
         text::_ : text_then_end\n | text_then_next name::_\n | text_then_next OTHER text::_\n",
        tags.concat(),
        members.if_complete(),
        choices.join("\n | "),
    );
    lark
}

/// Adds a rule for a value and its closing tag to `lark`, and gives its name; or `None` if the value is free text.
fn typed_value(
    id: usize,
    parameter: &Parameter,
    rules: &mut JsonRules<'_>,
    lark: &mut String,
) -> Option<String> {
    if !parameter.is_enforced {
        return None;
    }
    let mut texts = Vec::new();
    let mut words = Vec::new();
    let mut containers = Vec::new();
    for alternative in &parameter.alternatives {
        if is_open(alternative, "string") {
            // A string is held to its schema only if it cannot hold a closing tag.
            let most = count(alternative, "maxLength").filter(|&most| most < PARAMETER_CLOSE.len() as u64);
            let regex = pattern::in_xml(alternative).or(most.map(|most| format!("(?s:.){{0,{most}}}")))?;
            texts.push(format!("/{regex}/"));
        } else if listed(alternative).is_some() {
            for text in short_list(alternative)?.into_iter().filter_map(Json::as_str) {
                texts.push((!text.contains(PARAMETER_CLOSE)).then(|| quoted(text))?);
            }
        }
        words.extend(scalars(alternative, false));
        containers.extend(rules.containers(alternative));
    }
    if !containers.is_empty() && !parameter.holds_containers_to_json() {
        return None;
    }
    let is_allowed = |value: &Json| {
        value.is_null() && !parameter.is_required
            || parameter.alternatives.iter().any(|alternative| allows(alternative, value))
    };
    words.extend(PYTHON_WORDS.iter().filter(|(_, value)| is_allowed(value)).map(|(word, _)| quoted(word)));
    let may_be_null = is_allowed(&Json::Null);
    // An empty value is a null, or an argument that is not given.
    words.extend(may_be_null.then(|| "\"null\"?".to_owned()));

    let close = quoted(PARAMETER_CLOSE);
    let mut bodies = Vec::new();
    if !texts.is_empty() {
        bodies.push(format!("({}) (\"\\n\" {close} | {close} \"\\n\")", texts.join(" | ")));
    }
    if !words.is_empty() {
        bodies.push(format!("/[ \\t]{{0,4}}/ ({}) CLOSE", words.join(" | ")));
    }
    let mut choices = Vec::new();
    if !bodies.is_empty() {
        let _ = writeln!(lark, "scalar{id}[lazy]: \"\\n\"? ({})", bodies.join(" | "));
        choices.push(format!("scalar{id}"));
    }
    if !containers.is_empty() {
        choices.push(format!("CONTAINER_START ({}) CLOSE", containers.join(" | ")));
    }
    let _ = writeln!(lark, "argument{id}: {}", choices.join(" | "));
    Some(format!("argument{id}"))
}
