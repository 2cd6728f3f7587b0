//! A grammar may stop a call that is invalid, and never alters one that is valid.

use serde_json::{Value, json};
use shohin_testkit::feed_parser;
use shohin_text::CallSyntax::{Json, Xml};
use shohin_text::{AnswerParser, CallSyntax, Part, Section, Tool};

use crate::bench::{bench, calls};
use crate::{parse, tool};

pub fn json_call(arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")
}

pub fn xml_call<T: AsRef<str>>(arguments: &[(&str, T)]) -> String {
    let tags =
        arguments.iter().map(|(name, text)| format!("<parameter={name}>\n{}\n</parameter>\n", text.as_ref()));
    format!("<tool_call>\n<function=f>\n{}</function>\n</tool_call>", String::from_iter(tags))
}

fn stream<'a>(tools: &[Tool], pieces: impl IntoIterator<Item = &'a str>, was_cut: bool) -> Vec<Part> {
    let mut parser = AnswerParser::new(Section::Content, tools.into());
    parser.streams_calls = true;
    feed_parser(parser, pieces, was_cut)
}

/// The arguments that a client gets when the model writes `text`; `None` if the grammar does not let it.
#[track_caller]
pub fn round_trip(syntax: CallSyntax, tool: &Tool, text: &str) -> Option<Value> {
    let tools = std::slice::from_ref(tool);
    if !bench(true, calls(syntax, tools, false)).unwrap().accepts(text) {
        return None;
    }
    let parts = stream(tools, [text], false);
    assert_eq!(stream(tools, text.split_inclusive(|_| true), false), parts, "{text}");
    let [Part::CallStart(_), Part::Arguments(json), whole @ Part::Call(call)] = &parts[..] else {
        panic!("{text} gave {parts:?}")
    };
    assert_eq!(serde_json::from_str::<Value>(json).unwrap(), json!(call.arguments));
    assert_eq!(parse(Section::Content, tools, [text], false), std::slice::from_ref(whole));
    Some(json!(call.arguments))
}

fn lenient(schema: Value) -> Tool {
    Tool::new("f", None, schema)
}

fn with_argument(schema: Value) -> Tool {
    lenient(json!({"type": "object", "properties": {"a": schema}}))
}

#[test]
fn an_xml_string_may_hold_the_closing_tag() {
    let schema =
        json!({"properties": {"t": {"type": "string"}, "u": {"type": "string"}}, "required": ["t", "u"]});
    let mid_line =
        ["x = \"</parameter>\"", "a</parameter><parameter=u>b", "\"</parameter></function></tool_call>\""];
    let whole_lines =
        ["<a>\n</parameter>\n</a>", "</parameter>", "x\n</parameter>\n</function>\ny", "\n\n", ""];
    let check = |tool: &Tool, text: &str| {
        for arguments in [[("t", text), ("u", "1")], [("u", "1"), ("t", text)]] {
            assert_eq!(
                round_trip(Xml, tool, &xml_call(&arguments)),
                Some(json!({"t": text, "u": "1"})),
                "{text:?}"
            );
        }
    };
    mid_line.iter().chain(&whole_lines).for_each(|text| check(&lenient(schema.clone()), text));
    mid_line.iter().for_each(|text| check(&tool("f", schema.clone()), text));
}

#[test]
fn xml_values_may_share_a_line_with_their_tags() {
    let tool = lenient(json!({"properties": {"t": {"type": "string"}, "n": {"type": "integer"}}}));
    for body in [
        "<parameter=n>1</parameter>\n<parameter=t>x</parameter>",
        "<parameter=t>\nx</parameter>\n  <parameter=n>\n 1 \n</parameter>\n",
    ] {
        let text = format!("<tool_call>\n<function=f>\n{body}</function></tool_call>");
        assert_eq!(round_trip(Xml, &tool, &text), Some(json!({"n": 1, "t": "x"})), "{body}");
    }
}

#[test]
fn json_keys_come_in_any_order_and_spelling() {
    let properties = json!({"path": {"type": "string"}, "text": {"type": "string"}, "offset": {"type": "integer"}, "limit": {"type": "integer"}});
    let tool = lenient(json!({"properties": properties, "required": ["path", "text"]}));
    for arguments in [
        r#"{"text":"hello","path":"a.txt"}"#,
        r#"{"path": "a", "limit": 5, "offset": 1e2, "text": "\u00e9\/\ud83c\udf33"}"#,
        "{\n  \"\\u0070ath\" : \"a\",\n  \"mode\": [\"w\"],\n  \"text\": \"\", \"limit\": null\n}",
    ] {
        assert_eq!(round_trip(Json, &tool, &json_call(arguments)), serde_json::from_str(arguments).ok());
    }
    let compact = r#"<tool_call>{"name":"f","arguments":{"text":"b","path":"a"}}</tool_call>"#;
    assert_eq!(round_trip(Json, &tool, compact), Some(json!({"text": "b", "path": "a"})));
}

#[test]
fn a_json_call_may_name_its_tool_last() {
    let text = "<tool_call>\n{\"arguments\": {\"a\": \"x\"}, \"name\": \"f\"}\n</tool_call>";
    let schema = json!({"properties": {"a": {"type": "string"}}});
    assert_eq!(round_trip(Json, &lenient(schema.clone()), text), Some(json!({"a": "x"})));
    assert_eq!(round_trip(Json, &tool("f", schema), text), None);
}

#[test]
fn a_bare_line_break_in_a_json_string_is_escaped() {
    let tools = [with_argument(json!({"type": "string"}))];
    let text = json_call("{\"a\": \"one\n\ttwo\"}");
    assert!(bench(true, calls(Json, &tools, false)).unwrap().accepts(&text));
    assert_eq!(stream(&tools, [&*text], false)[1], Part::Arguments(r#"{"a": "one\n\ttwo"}"#.to_owned()));
}

#[test]
fn xml_text_is_another_type_only_if_it_fits_that_branch() {
    let string = json!({"type": "string"});
    let object = json!({"type": "object", "required": ["y"]});
    for (branch, unfitting, fitting) in [
        (json!({"type": "array", "items": string}), "[1, 2]", "[\"1\"]"),
        (object, "{\"x\": 1}", "{\"y\": 1}"),
        (json!({"type": "integer", "maximum": 5}), "42", "4"),
        (json!({"anyOf": [{"not": {}}, {"type": "null"}]}), "5", "null"),
    ] {
        let tool = with_argument(json!({"anyOf": [string, branch]}));
        let read = |text| round_trip(Xml, &tool, &xml_call(&[("a", text)])).unwrap()["a"].take();
        assert_eq!(
            [read(unfitting), read(fitting)],
            [json!(unfitting), serde_json::from_str(fitting).unwrap()]
        );
    }
    let patterned = lenient(json!({"patternProperties": {"^x": string}, "additionalProperties": false}));
    assert_eq!(round_trip(Xml, &patterned, &xml_call(&[("x1", "5")])), Some(json!({"x1": "5"})));

    let branch = |kind: &str| json!({"properties": {"kind": {"const": kind}, "value": {"type": kind}}});
    let tagged = lenient(json!({"oneOf": [branch("string"), branch("integer")]}));
    let read = |kind| {
        round_trip(Xml, &tagged, &xml_call(&[("kind", kind), ("value", "12")])).unwrap()["value"].take()
    };
    assert_eq!(["string", "integer"].map(read), [json!("12"), json!(12)]);
}

#[test]
fn an_optional_xml_value_may_be_null_or_empty() {
    for schema in [
        json!({"type": "integer"}),
        json!({"type": "integer", "nullable": true}),
        json!({"type": "array"}),
        json!({"enum": ["x"]}),
    ] {
        let written = ["null", "None", ""]
            .map(|text| round_trip(Xml, &with_argument(schema.clone()), &xml_call(&[("a", text)])));
        assert_eq!(written, [json!({"a": null}), json!({"a": null}), json!({})].map(Some), "{schema}");
    }
    let required =
        lenient(json!({"properties": {"a": {"type": "integer", "nullable": true}}, "required": ["a"]}));
    assert_eq!(round_trip(Xml, &required, &xml_call(&[("a", "")])), Some(json!({"a": null})));
    let string = with_argument(json!({"type": "STRING"}));
    assert_eq!(round_trip(Xml, &string, &xml_call(&[("a", "null")])), Some(json!({"a": "null"})));
}

#[test]
fn formats_patterns_and_unions_at_the_top_change_no_value() {
    let address = "https://a.org/Köln";
    let branches = json!([{"properties": {"a": {"type": "integer"}}, "required": ["a"]}, {"properties": {"b": {"type": "string"}}}]);
    for (tool, text, value) in [
        (with_argument(json!({"type": "string", "format": "uri"})), address, json!(address)),
        (with_argument(json!({"type": "string", "pattern": "^\\w+$"})), "Köln", json!("Köln")),
        (lenient(json!({"type": "object", "properties": {}, "anyOf": branches})), "1", json!(1)),
        (lenient(json!({"allOf": branches})), "1", json!(1)),
    ] {
        let expected = Some(json!({"a": value}));
        assert_eq!(round_trip(Xml, &tool, &xml_call(&[("a", text)])), expected);
        assert_eq!(round_trip(Json, &tool, &json_call(&json!({"a": value}).to_string())), expected);
    }
}

#[test]
fn what_has_the_wrong_shape_is_stopped() {
    let properties = json!({"n": {"type": "integer"}, "unit": {"enum": ["c", "f"]}, "list": {"type": "array", "items": {"type": "boolean"}, "maxItems": 1}});
    let tool = lenient(json!({"properties": properties, "required": ["n"], "additionalProperties": false}));
    assert!(round_trip(Xml, &tool, &xml_call(&[("list", "[true]"), ("n", "1"), ("unit", "c")])).is_some());
    let n = ("n", "1");
    let wrong: [&[_]; 8] = [
        &[],
        &[("n", "null")],
        &[("n", "1.5")],
        &[n, n],
        &[n, ("x", "1")],
        &[n, ("unit", "\"k\"")],
        &[n, ("list", "[1]")],
        &[n, ("list", "[true, true]")],
    ];
    for arguments in wrong {
        let members = Vec::from_iter(arguments.iter().map(|(name, value)| format!("\"{name}\": {value}")));
        assert_eq!(
            round_trip(Json, &tool, &json_call(&format!("{{{}}}", members.join(", ")))),
            None,
            "{arguments:?}"
        );
        assert_eq!(round_trip(Xml, &tool, &xml_call(arguments)), None, "{arguments:?}");
    }
}

#[test]
fn whole_string_patterns_and_short_ranges_are_enforced() {
    let pattern = json!({"type": "string", "pattern": r"^\d{2}$"});
    let range = json!({"type": "integer", "minimum": 2, "exclusiveMaximum": 14, "multipleOf": 2});
    for (schema, good, bad) in
        [(pattern, json!("12"), [json!("1"), json!("1x")]), (range, json!(12), [json!(3), json!(14)])]
    {
        let tool = with_argument(schema);
        let accepted = |value: &Value| {
            let bare = value.as_str().map_or(value.to_string(), str::to_owned);
            let calls =
                [(Json, json_call(&json!({"a": value}).to_string())), (Xml, xml_call(&[("a", bare)]))];
            calls.map(|(syntax, text)| round_trip(syntax, &tool, &text).is_some())
        };
        assert_eq!([&good, &bad[0], &bad[1]].map(accepted), [[true; 2], [false; 2], [false; 2]]);
    }
}

#[test]
fn arguments_are_given_out_as_they_are_written_and_a_cut_call_is_never_valid_json() {
    let tools = [lenient(json!({"properties": {"t": {"type": ["string", "null"]}, "l": {"type": "array"}}}))];
    let json = json_call(r#"{"t":"a \"long\" text","l":[12345678901234567890123, 2]}"#);
    let xml = xml_call(&[("t", "a \"long\" text"), ("l", "[12345678901234567890123, 2]")]);
    for text in [json, xml] {
        let given = |len: usize| {
            let parts = stream(&tools, [&text[..len]], len < text.len());
            let pieces = parts
                .iter()
                .filter_map(|part| if let Part::Arguments(json) = part { Some(&**json) } else { None });
            (String::from_iter(pieces), matches!(parts.last(), Some(Part::Call(_))))
        };
        assert_eq!(given(text.find(" text").unwrap()).0, r#"{"t":"a \"long\""#);
        assert!(given(text.find(", 2").unwrap()).0.ends_with("[12345678901234567890123"));
        let (whole, is_complete) = given(text.len());
        assert!(is_complete);
        for (start, is_complete) in (0..text.len()).map(given) {
            assert!(
                !is_complete && whole.starts_with(&start) && serde_json::from_str::<Value>(&start).is_err(),
                "{start}"
            );
        }
    }
}
