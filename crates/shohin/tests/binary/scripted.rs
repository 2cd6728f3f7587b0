//! The three chat APIs, on a model that writes what the test says.

use serde_json::json;

use crate::stage::{ARGUMENTS, CALL, Stage, schema, types};

#[test]
fn chat_completions_give_reasoning_text_and_typed_calls() {
    let (stage, fetch, none) = (Stage::new(), json!(["fetch", ARGUMENTS]), json!({}));
    let two_calls = format!("hm\n</think>\n\nOne moment.\n\n{CALL}\n{CALL}");
    assert_eq!(
        stage.chat(&two_calls, none.clone()),
        json!(["hm", "One moment.", [fetch, fetch], "tool_calls"])
    );
    assert_eq!(stage.chat(&two_calls, json!({"parallel_tool_calls": false}))[2], json!([fetch]));
    assert_eq!(stage.chat(&two_calls, json!({"max_tokens": 25})), json!(["hm", "One moment.", [], "length"]));
    assert_eq!(
        stage.chat(&two_calls, json!({"max_tokens": 64})),
        json!(["hm", "One moment.", [["fetch", r#"{"formats":["mark"#]], "length"])
    );
    assert_eq!(stage.chat(&two_calls, json!({"tool_choice": "none"}))[2], json!([]));
    assert_eq!(
        stage.chat(format!("hm\n{CALL}\n</think>"), none.clone()),
        json!(["hm", "", [fetch], "tool_calls"])
    );
    assert_eq!(stage.chat("hm</think>Yes", json!({"reasoning_format": "none"}))[1], "<think>\nhm</think>Yes");
    assert_eq!(stage.chat(b"</think>a\xffb\xf0\x9f\x8c\xb3\xf0\x9f", none)[1], "a\u{fffd}b🌳");
}

#[test]
fn choices_and_budgets_overrule_the_model() {
    let (stage, musing) = (Stage::new(), "let me think about this at length");
    let named = json!({"tool_choice": {"type": "function", "function": {"name": "rest"}}});
    assert_eq!(stage.chat(musing, named), json!(["", "", [["rest", "{}"]], "tool_calls"]));
    assert_eq!(
        stage.chat(CALL, json!({"tool_choice": "required"})),
        json!(["", "", [["fetch", ARGUMENTS]], "tool_calls"])
    );
    assert_eq!(
        stage.chat(musing, json!({"thinking_budget_tokens": 12})),
        json!(["let me think", "about this at length", [], "stop"])
    );
    assert_eq!(
        stage.chat(
            CALL,
            json!({"tool_choice": "any", "stop": ["\n\n", "markdown"], "reasoning_format": "none"})
        ),
        json!(["", "", [["fetch", ARGUMENTS]], "tool_calls"])
    );
    assert_eq!(stage.chat(musing, json!({"reasoning_effort": "none"}))[1], musing);
    let format =
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": [1]}}}});
    assert_eq!(stage.chat("hm</think>[Well", format.clone()), json!(["hm", "[1]", [], "stop"]));
    assert_eq!(stage.chat(format!("hm</think>{CALL}"), format)[2], json!([["fetch", ARGUMENTS]]));
}

#[test]
fn messages_come_in_blocks_and_go_back_as_the_same_turn() {
    let (stage, user) = (Stage::new(), json!({"role": "user", "content": "?"}));
    let tools = json!([{"name": "fetch", "input_schema": schema()}, {"type": "web_search_20250305", "name": "web_search"}]);
    let body =
        json!({"messages": [user], "tools": tools, "thinking": {"type": "enabled", "budget_tokens": 1024}});
    let (whole, events) = stage.play(format!("hm</think>Wait.{CALL}"), "/v1/messages", &body);
    let blocks = &whole["content"];
    assert_eq!(
        json!([
            blocks[0]["thinking"],
            blocks[1]["text"],
            blocks[2]["input"].to_string(),
            whole["stop_reason"]
        ]),
        json!(["hm", "Wait.", ARGUMENTS, "tool_use"])
    );
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        types(&events),
        [&["message_start"][..], &block, &block, &block, &["message_delta", "message_stop"]].concat()
    );

    let result = json!({"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": "20"}, {"type": "image"}]}]});
    let body = json!({"messages": [user, {"role": "assistant", "content": blocks}, result], "stop_sequences": ["END"]});
    let (whole, _) = stage.play("It is ENDless", "/v1/messages", &body);
    assert_eq!(
        json!([whole["content"], whole["stop_reason"], whole["stop_sequence"]]),
        json!([[{"type": "text", "text": "It is "}], "stop_sequence", "END"])
    );
    assert!(
        stage.prompt().contains("assistant\nhm|Wait.<tool_call>\n<function=fetch>{\"formats\"")
            && stage.prompt().contains("tool\n|20\n[image left out")
    );
    assert_eq!(
        stage.client.post("/v1/messages/count_tokens", &body)["input_tokens"],
        whole["usage"]["input_tokens"]
    );
}

#[test]
fn responses_take_codex_s_tools_and_number_their_events() {
    let stage = Stage::new();
    let tools = json!([
        {"type": "web_search"},
        {"type": "namespace", "name": "mcp__web__", "tools": [{"type": "function", "name": "fetch", "parameters": schema()}]},
        {"type": "custom", "name": "patch"},
    ]);
    let patch =
        "<tool_call>\n<function=patch>\n<parameter=input>\n+ 1\n</parameter>\n</function>\n</tool_call>";
    let script = format!("hm</think>Wait.{}{patch}", CALL.replace("fetch", "mcp__web__fetch"));
    let (whole, events) = stage.play(&script, "/v1/responses", &json!({"input": "?", "tools": tools}));
    let [call, custom] = [2, 3].map(|index| &whole["output"][index]);
    assert_eq!(
        json!([call["namespace"], call["name"], call["arguments"], custom["type"], custom["input"]]),
        json!(["mcp__web__", "fetch", ARGUMENTS, "custom_tool_call", "+ 1"])
    );
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    let message = [
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
    ];
    assert!(
        types(&events)[8..14] == message && types(&events).last() == Some(&"completed"),
        "{:?}",
        types(&events)
    );
    assert_eq!(whole["usage"]["output_tokens_details"]["reasoning_tokens"], 3);

    let (question, output) =
        (json!({"role": "user", "content": "?"}), json!({"type": "function_call_output", "output": "20"}));
    let input = [&[question], &whole["output"].as_array().unwrap()[..], &[output]].concat();
    let (whole, events) =
        stage.play("</think>It is 20", "/v1/responses", &json!({"input": input, "max_output_tokens": 4}));
    assert_eq!(
        json!([whole["status"], whole["incomplete_details"]["reason"], whole["output"][0]["status"]]),
        json!(["incomplete", "max_output_tokens", "incomplete"])
    );
    assert_eq!(types(&events).last(), Some(&"incomplete"));
    assert!(
        stage.prompt().contains("assistant\nhm|Wait.<tool_call>\n<function=mcp__web__fetch>")
            && stage.prompt().contains("patch>{\"input\": \"+ 1\"}<|im_start|>tool")
    );
}
