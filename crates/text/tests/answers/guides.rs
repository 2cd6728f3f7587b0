//! What a guide lets through.

use serde_json::{Value, json};
use shohin_text::CallSyntax::{Json, Xml};
use shohin_text::{CallSyntax, Format, Part, Result, Rules, Section, Specials, Tool};

use crate::bench::{Bench, bench, calls, formatted, free};
use crate::{parse, tool};

fn weather() -> Tool {
    let properties = json!({
        "unit": {"type": "string", "enum": ["c", "f"]},
        "zip": {"type": "string", "pattern": "^\\d{5}$"},
        "days": {"type": "integer", "minimum": 3, "maximum": 30, "multipleOf": 3},
        "note": {"type": ["string", "null"], "maxLength": 4},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    });
    tool(
        "weather",
        json!({"type": "object", "properties": properties, "required": ["zip", "unit"], "$defs": {"spot": {"type": "boolean"}}}),
    )
}

#[test]
fn a_required_call_fits_its_schema_in_both_forms_with_tags_as_tokens_or_not() {
    for (syntax, with_tags) in [(Json, true), (Json, false), (Xml, true), (Xml, false)] {
        let (tools, mut seen) = ([weather(), tool("we", Value::Null)], 0);
        let bench = bench(
            with_tags,
            Rules { start: Section::Reasoning, reasoning_budget: Some(0), ..calls(syntax, &tools, true) },
        )
        .unwrap();
        for text in (0..25).map(|seed| bench.ramble(seed)) {
            assert!(text.starts_with("\n</think>\n\n<tool_call>\n"), "{text}");
            for part in parse(Section::Reasoning, &tools, [text.as_str()], false) {
                let Part::Call(call) = part else { panic!("{text}") };
                let arguments = json!(call.arguments);
                if call.name == "we" {
                    assert_eq!(arguments, json!({}));
                    continue;
                }
                let zip = arguments["zip"].as_str().unwrap();
                assert!(zip.len() == 5 && zip.bytes().all(|byte| byte.is_ascii_digit()), "{text}");
                assert!(arguments["unit"] == "c" || arguments["unit"] == "f", "{text}");
                assert!(
                    arguments
                        .get("days")
                        .is_none_or(|days| days.as_i64().is_some_and(|days| days % 3 == 0 && days <= 30)),
                    "{text}"
                );
                assert!(
                    arguments["note"].is_null() || arguments["note"].as_str().unwrap().chars().count() <= 4,
                    "{text}"
                );
                assert!(
                    arguments.get("spots").is_none_or(|spots| spots
                        .as_array()
                        .unwrap()
                        .iter()
                        .all(Value::is_boolean)),
                    "{text}"
                );
                seen += 1;
            }
        }
        assert!(seen > 5);
    }
}

#[test]
fn a_call_that_the_model_opens_is_held_to_the_schema_in_any_order() {
    let open = tool(
        "open",
        json!({"properties": {"on": {"type": "boolean"}, "text": {}}, "additionalProperties": {"type": "integer"}}),
    );
    let bench = bench(false, calls(Xml, &[weather(), open], false)).unwrap();
    let accepts = |name: &str, arguments: &[(&str, &str)]| {
        let list: String = arguments
            .iter()
            .map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"))
            .collect();
        bench.accepts(&format!("Wait.\n<tool_call>\n<function={name}>\n{list}</function>\n</tool_call> Done"))
    };
    let (zip, unit) = (("zip", "12345"), ("unit", "c"));
    assert!(
        bench.accepts("No call.")
            && accepts("weather", &[zip, unit])
            && accepts("weather", &[("spots", "[true, false]"), unit, zip])
    );
    assert!(
        accepts("open", &[("text", "a\n<b>"), ("more", "1"), ("on", "True")])
            && !accepts("open", &[("more", "x")])
    );
    for wrong in [
        &[zip][..],
        &[zip, ("unit", "k")],
        &[zip, unit, unit],
        &[zip, unit, ("other", "1")],
        &[zip, unit, ("note", "12345")],
    ] {
        assert!(!accepts("weather", wrong), "{wrong:?}");
    }
    assert!(!accepts("climate", &[]) && !bench.accepts("<tool_call>x"));
}

#[test]
fn with_no_tool_to_call_a_call_cannot_be_opened() {
    for with_tags in [true, false] {
        let bench = bench(with_tags, calls(Json, &[], false)).unwrap();
        assert!(bench.accepts("a <tool_cal> b") && !bench.accepts("a <tool_call> b"));
    }
}

#[test]
fn a_budget_closes_the_reasoning_and_a_format_waits_for_its_end() {
    let budgeted = bench(true, Rules { reasoning_budget: Some(3), ..free(Section::Undecided) }).unwrap();
    assert!(
        budgeted.accepts("<think>abc\n</think>\n\nanything")
            && budgeted.accepts("<think>ab</think>anything")
            && budgeted.accepts("abcdef")
    );
    assert!(!budgeted.accepts("<think>abcd</think>"));
    for with_tags in [true, false] {
        let format = Some((Format::Json(json!({"type": "object"})), ""));
        let bench = bench(with_tags, Rules { format, ..free(Section::Reasoning) }).unwrap();
        assert!(
            bench.accepts("so {</think>\n\n{\"a\": [1,2]}")
                && !bench.accepts("so")
                && !bench.accepts("so</think>x")
                && !bench.accepts("</think>\n\n[]")
        );
    }
}

#[test]
fn what_cannot_be_enforced_is_named() {
    let refusal = |result: Result<Bench>| result.err().unwrap().to_string();
    for (schema, word) in [
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"properties": {"a": {"not": {"const": 1}}}}), "not"),
        (json!({"oneOf": [{"type": "number"}, {"type": "integer"}]}), "oneOf"),
        (json!({"type": "string", "pattern": "(?=a)"}), "look-around"),
        (json!({"type": "string", "format": "poem"}), "format"),
        (json!({"$ref": "#/nowhere"}), "nowhere"),
        (json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}), "uniqueItems"),
    ] {
        let message = refusal(formatted(Format::Json(schema)));
        assert!(
            message.starts_with("field: ") && message.contains(word) && !message.contains('\n'),
            "{message}"
        );
    }
    let strict = tool(
        "f",
        json!({"properties": {"a": {"type": "array", "uniqueItems": true, "items": {"const": 1}, "maxItems": 1}}, "additionalProperties": false}),
    );
    for syntax in [Json, Xml] {
        assert!(
            refusal(bench(true, calls(syntax, std::slice::from_ref(&strict), false))).contains("uniqueItems")
        );
        assert!(
            bench(true, calls(syntax, &[crate::lenient(strict.clone())], true))
                .unwrap()
                .ramble(1)
                .contains("</tool_call>")
        );
    }
    let deep = format!("root ::= {}\"a\"{}", "(".repeat(5000), ")".repeat(5000));
    for (grammar, word) in [
        ("root ::= item", "item"),
        ("a ::= \"x\"", "root"),
        ("root ::= \"a", "not closed"),
        ("root ::= \"a\"{3,1}", "line 1"),
        (&deep, "nesting"),
    ] {
        let message = refusal(formatted(Format::Gbnf(grammar.to_owned())));
        assert!(message.contains(word), "{message}");
    }
}

#[test]
fn gbnf_means_what_it_does_in_llama_cpp() {
    let chain: String = (0..1500).map(|rule| format!("r{rule} ::= \"\" r{}\n", rule + 1)).collect();
    let cases: [(&str, &[&str], &[&str]); 6] = [
        (
            "root ::= [a-z]+ \"x\" # a comment\n  | \"\\x41\" [^\\n\\]-]{2,3}",
            &["abxx", "Aé."],
            &["x", "ab", "A1", "A1]", "A1234"],
        ),
        (
            "root ::= item (\",\" item)*\nitem ::= [0-9]+ | \"(\" root? \")\"",
            &["1,(22,())", "7"],
            &["(1", "1,", ""],
        ),
        (
            "root ::= root \"+\" ws num | num\nnum ::= \"-\"? [0-9] ws\nws ::= | \" \"",
            &["1 + -2+3"],
            &["1  +2", "+1"],
        ),
        ("root ::= (\"a\" | ) . \"b\"{0} [-/]{2}", &["a\n-/", "é//"], &["a\nb-/"]),
        ("root ::= \"e\\u0301\" \"<|im_end|>\"", &["e\u{301}<|im_end|>"], &["é<|im_end|>"]),
        (&format!("root ::= r0\n{chain}r1500 ::= \"a\" root?"), &["aa"], &["b"]),
    ];
    for (grammar, good, bad) in cases {
        let bench = formatted(Format::Gbnf(grammar.to_owned())).unwrap();
        good.iter().for_each(|text| assert!(bench.accepts(text), "{grammar:.60} refuses {text:?}"));
        bad.iter().for_each(|text| assert!(!bench.accepts(text), "{grammar:.60} accepts {text:?}"));
    }
}

#[test]
fn a_count_may_be_spelled_as_a_fraction() {
    let text = json!({"type": "string", "minLength": 2.0, "maxLength": 2e0});
    for syntax in [Json, Xml] {
        let tool = tool("f", json!({"properties": {"a": text}, "required": ["a"]}));
        let all = blind_arguments(syntax, tool).unwrap();
        assert!(all.iter().all(|arguments| arguments["a"].as_str().unwrap().chars().count() == 2), "{all:?}");
    }
}

#[test]
fn a_huge_grammar_is_refused_with_its_limit_and_a_huge_union_is_not_multiplied_out() {
    let grammar = Format::Gbnf(format!("root ::= {}", ".".repeat(1 << 20)));
    let schema = Format::Json(json!({"const": "x".repeat(4 << 20)}));
    for format in [grammar, schema] {
        assert!(formatted(format).err().unwrap().to_string().contains("and the limit is"));
    }
    // A copy of the description for each branch would be 100 GB.
    let union =
        json!({"description": "x".repeat(1 << 20), "anyOf": vec![json!({"type": "integer"}); 100_000]});
    let call = "<tool_call>\n<function=f>\n<parameter=a>\n7\n</parameter>\n</function>\n</tool_call>";
    let parts = parse(Section::Content, &[tool("f", json!({"properties": {"a": union}}))], [call], false);
    assert!(matches!(&parts[..], [Part::Call(call)] if call.arguments["a"] == 7), "{parts:?}");
}

#[test]
fn the_fixed_parts_of_a_schema_are_forced() {
    let bench = formatted(Format::Json(
        json!({"properties": {"colour": {"type": "integer"}}, "required": ["colour"], "type": "object"}),
    ))
    .unwrap();
    let mut guide = bench.guide.clone();
    let forced = std::iter::from_fn(|| guide.forced().inspect(|&token| guide.advance(token).unwrap()));
    assert_eq!(forced.collect::<Vec<_>>(), bench.tokenizer.encode("{\"colour\":", Specials::Literal));
}

/// The arguments of a blind model's calls.
fn blind_arguments(syntax: CallSyntax, tool: Tool) -> Result<Vec<Value>> {
    let tools = [tool];
    let bench = bench(true, calls(syntax, &tools, true))?;
    let parts =
        (0..12).flat_map(|seed| parse(Section::Content, &tools, [bench.ramble(seed).as_str()], false));
    Ok(parts
        .map(|part| if let Part::Call(call) = part { json!(call.arguments) } else { panic!("{part:?}") })
        .collect())
}

#[test]
fn a_loose_tool_loses_only_what_cannot_be_enforced() {
    let properties = json!({"unit": {"enum": ["c", "f"]}, "code": {"type": "string", "pattern": "^(?!x)", "maxLength": 2}});
    let schema =
        json!({"properties": properties, "required": ["unit", "code"], "additionalProperties": false});
    let tool = crate::lenient(tool("f", schema));
    for arguments in [Json, Xml].into_iter().flat_map(|syntax| blind_arguments(syntax, tool.clone()).unwrap())
    {
        assert!(arguments["unit"] == "c" || arguments["unit"] == "f", "{arguments}");
        assert!(arguments["code"].as_str().unwrap().chars().count() <= 2, "{arguments}");
    }
}

#[test]
fn keywords_beside_a_list_or_a_union_are_enforced_in_xml_or_refused() {
    let values = |name: &str, schema: Value| {
        let all = blind_arguments(Xml, tool("f", json!({"properties": {name: schema}, "required": [name]})))?;
        Result::Ok(Vec::from_iter(all.into_iter().map(|mut arguments| arguments[name].take())))
    };
    let long = values("a", json!({"type": "string", "enum": ["a", "bbbb"], "minLength": 3})).unwrap();
    assert!(long.iter().all(|value| value == "bbbb"));
    let high = values("a", json!({"type": "integer", "minimum": 7, "anyOf": [{"minimum": 0, "maximum": 9}]}))
        .unwrap();
    assert!(high.iter().all(|value| (7..=9).contains(&value.as_i64().unwrap())), "{high:?}");
    let dates = values("a", json!({"type": "string", "format": "date"})).unwrap();
    assert!(dates.iter().all(|date| date.as_str().unwrap().split('-').map(str::len).eq([4, 2, 2])));
    for (name, schema, word) in [
        ("a", json!({"type": "boolean", "not": {"const": true}}), "not"),
        ("a", json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf"),
        ("a", json!({"type": "string", "format": "ipv6"}), "format"),
        ("a>b", json!({"type": "boolean"}), "properties"),
    ] {
        assert!(values(name, schema).unwrap_err().to_string().contains(word), "{word}");
    }
}
