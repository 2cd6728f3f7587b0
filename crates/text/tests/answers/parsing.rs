//! Reasoning, content and calls are told apart, however the text is cut.

use serde_json::{Value, json};
use shohin_text::Section::{Content, Reasoning, Undecided};
use shohin_text::{Part, Section, ToolCall};

use crate::{parse, tool};

#[track_caller]
fn check(start: Section, text: &str, was_cut: bool, expected: &[Part]) {
    let properties = json!({
        "formats": {"type": "array"},
        "deep": {"type": "boolean"},
        "text": {"type": "string"},
        "either": {"anyOf": [{"type": "integer"}, {"type": "string"}, {"type": "null"}]},
        "level": {"$ref": "#/$defs/level"},
    });
    let tools = [tool("f", json!({"properties": properties, "$defs": {"level": {"enum": ["1", 2]}}}))];
    assert_eq!(
        parse(start, &tools, text.split_inclusive(|_| true), was_cut),
        expected,
        "a character at a time"
    );
    for (at, _) in text.char_indices() {
        assert_eq!(parse(start, &tools, [&text[..at], &text[at..]], was_cut), expected, "cut at {at}");
    }
}

fn thought(text: &str) -> Part {
    Part::Reasoning(text.to_owned())
}

fn said(text: &str) -> Part {
    Part::Content(text.to_owned())
}

fn called(arguments: Value) -> Part {
    Part::Call(ToolCall::new("f", arguments.as_object().unwrap().clone()))
}

fn xml(arguments: &[(&str, &str)]) -> String {
    let list: String = arguments
        .iter()
        .map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"))
        .collect();
    format!("<tool_call>\n<function=f>\n{list}</function>\n</tool_call>")
}

const JSON: &str =
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"é</tool_call>\"}}\n</tool_call>";

#[test]
fn reasoning_is_set_apart_and_plain_text_is_left_to_the_byte() {
    check(
        Reasoning,
        "hm,\n\nso\n</think>\n\nYes </think> \n",
        false,
        &[thought("hm,\n\nso"), said("Yes </think> \n")],
    );
    check(Undecided, "\n<think>\nhm</think>Yes", false, &[thought("hm"), said("Yes")]);
    check(Undecided, " <thin a <tool_ ", false, &[said(" <thin a <tool_ ")]);
    check(Reasoning, "\n</think>\n\n", false, &[]);
    check(Reasoning, "hm </thi", true, &[thought("hm </thi")]);
}

#[test]
fn xml_arguments_are_typed_by_the_schema() {
    let call = xml(&[
        ("formats", r#"["markdown"]"#),
        ("deep", "True"),
        ("text", "12"),
        ("either", "12"),
        ("level", "1"),
        ("new", "{}"),
    ]);
    let typed =
        json!({"formats": ["markdown"], "deep": true, "text": "12", "either": 12, "level": "1", "new": {}});
    check(Content, &format!("Let me look.\n\n{call}"), false, &[said("Let me look."), called(typed)]);
    let call = xml(&[("text", "\n  a </parameter> </tool_call>\n"), ("either", "1.5"), ("level", "2")]);
    check(
        Content,
        &call,
        false,
        &[called(json!({"text": "\n  a </parameter> </tool_call>\n", "either": "1.5", "level": 2}))],
    );
    check(
        Content,
        &xml(&[("either", "None"), ("text", "")]),
        false,
        &[called(json!({"either": null, "text": ""}))],
    );
}

#[test]
fn calls_leave_no_stray_whitespace_and_may_hold_any_tag() {
    let call = called(json!({"text": "é</tool_call>"}));
    check(Content, &format!("\n{JSON}\n{}\n", xml(&[])), false, &[call.clone(), called(json!({}))]);
    check(Content, &format!("{JSON}\nDone."), false, &[call.clone(), said("\nDone.")]);
    check(Content, JSON.strip_suffix("</tool_call>").unwrap(), false, &[call]);
}

#[test]
fn half_a_call_is_dropped_and_what_is_no_call_is_text() {
    check(Content, &format!("Now:\n{}", &JSON[..40]), true, &[said("Now:")]);
    check(Content, &xml(&[("text", "a")])[..45], true, &[]);
    for text in [
        "Write <tool_call> first.",
        &JSON.replace("\"f\"", "\"g\""),
        &JSON.replace(": {", ": [{"),
        &JSON[..40],
    ] {
        check(Content, text, false, &[said(text)]);
    }
}

#[test]
fn a_call_made_while_reasoning_counts_if_nothing_follows_it() {
    let (call, typed) = (xml(&[("deep", "false")]), called(json!({"deep": false})));
    check(Reasoning, &format!("hm\n{call}\n</think>\n\n"), false, &[thought("hm"), typed.clone()]);
    check(Reasoning, &call, false, std::slice::from_ref(&typed));
    check(
        Reasoning,
        &format!("{call} yes</think>"),
        false,
        &[thought(&format!("{call} yes")), typed.clone()],
    );
    check(
        Reasoning,
        &format!("hm\n{call}\n</think>No."),
        false,
        &[thought(&format!("hm\n{call}")), said("No.")],
    );
    check(Reasoning, &format!("{call}</think>{call}"), false, &[thought(&call), typed]);
    check(Reasoning, &call, true, &[thought(&call)]);
}
