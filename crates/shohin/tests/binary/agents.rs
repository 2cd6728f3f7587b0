//! What agents need of the three chat APIs: calls that stream, and histories that are never refused for good.

use serde_json::{Value, json};

use crate::stage::{CALL, Stage, schema, types};
use crate::support::{read_all, with};

const CHAT: &str = "/v1/chat/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

/// The texts at `pointer` in some events.
fn pieces<'a>(events: &'a [Value], pointer: &str) -> Vec<&'a str> {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The prompt that the model reads for `body`.
fn prompt(stage: &Stage, route: &str, body: &Value) -> String {
    stage.play("</think>ok", route, body);
    stage.prompt()
}

#[test]
fn a_call_streams_and_one_that_is_cut_never_looks_complete_and_may_be_sent_back() {
    let stage = Stage::new();
    let call =
        "<tool_call>\n<function=fetch>\n<parameter=deep>\ntrue\n</parameter>\n<parameter=text>\na long text";
    let partial = r#"{"deep":true,"text":"a long"#;
    let tokens = 1 + call.len() - "<tool_call>".len() - " text".len();

    let body = json!({"messages": [user("?")], "tools": [{"name": "fetch", "input_schema": schema()}], "max_tokens": tokens});
    let (whole, events) = stage.play(call, MESSAGES, &body);
    let streamed = pieces(&events, "/delta/partial_json");
    assert!(streamed.len() > 6 && streamed.concat() == partial, "{streamed:?}");
    assert_eq!(
        json!([whole["content"][0]["input"], whole["stop_reason"]]),
        json!([{"deep": true}, "max_tokens"])
    );

    let tools = json!([{"type": "function", "name": "fetch", "parameters": schema()}]);
    let body =
        json!({"input": "?", "tools": tools, "max_output_tokens": tokens, "reasoning": {"effort": "none"}});
    let (whole, events) = stage.play(call, RESPONSES, &body);
    let item = &whole["output"][0];
    assert_eq!(
        json!([whole["status"], item["status"], item["arguments"]]),
        json!(["incomplete", "incomplete", partial])
    );
    assert_eq!(pieces(&events, "/delta").concat(), partial);
    assert_eq!(
        types(&events)[2..],
        ["output_item.added", "function_call_arguments.delta", "output_item.done", "incomplete"]
    );

    let input = json!([user("?"), item, {"type": "function_call_output", "output": "bad JSON"}]);
    assert!(
        prompt(&stage, RESPONSES, &json!({"input": input})).contains(r#"{"INVALID_JSON": "{\"deep\":true,"#)
    );
}

#[test]
fn a_custom_tools_text_streams_and_half_of_it_is_never_done() {
    let stage = Stage::new();
    let start = "</think><tool_call>\n<function=patch>\n<parameter=input>\n+ \"é\"\n- 2";
    let script = format!("{start}\n</parameter>\n</function>\n</tool_call>");
    let body = json!({"input": "?", "tools": [{"type": "custom", "name": "patch"}]});
    let (_, events) = stage.play(&script, RESPONSES, &body);
    let streamed = pieces(&events, "/delta");
    assert!(streamed.len() > 5 && streamed.concat() == "+ \"é\"\n- 2", "{streamed:?}");

    let (whole, events) = stage.play(&script, RESPONSES, &with(&body, json!({"max_output_tokens": 44})));
    assert_eq!(whole["output"][0]["status"], "incomplete");
    assert_eq!(types(&events)[2..], ["output_item.added", "custom_tool_call_input.delta", "incomplete"]);
}

#[test]
fn a_call_in_inline_reasoning_is_not_streamed() {
    let script = format!("{CALL} or not</think>No");
    let answer = Stage::new().chat(&script, json!({"reasoning_format": "none"}));
    assert_eq!(answer, json!(["", format!("<think>\n{script}"), [], "stop"]));
}

#[test]
fn earlier_calls_may_have_any_arguments() {
    let stage = Stage::new();
    for (arguments, shown) in [
        ("null", "{}"),
        ("{\"a\": ", r#"{"INVALID_JSON": "{\"a\": "}"#),
        ("[1]", r#"{"INVALID_JSON": "[1]"}"#),
    ] {
        let call =
            json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
        let block =
            json!({"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": arguments}]});
        for (route, turn) in [(CHAT, call), (MESSAGES, block)] {
            let text = prompt(&stage, route, &json!({"messages": [user("?"), turn, user("!")]}));
            assert!(text.contains(&format!("<function=f>{shown}")), "{text}");
        }
    }
}

#[test]
fn the_older_form_of_a_call_and_its_result_is_read() {
    let call = json!({"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}});
    let body = json!({"messages": [user("?"), call, {"role": "function", "name": "f", "content": "20"}]});
    assert!(prompt(&Stage::new(), CHAT, &body).contains("<function=f>{}<|im_start|>tool\n|20"));
}

#[test]
fn an_image_is_an_error_only_in_the_newest_message() {
    let stage = Stage::new();
    for (route, field, kind) in [
        (CHAT, "messages", "image_url"),
        (MESSAGES, "messages", "image"),
        (RESPONSES, "input", "input_image"),
    ] {
        let image = user(json!([{"type": "text", "text": "see"}, {"type": kind}]));
        let text = prompt(&stage, route, &json!({field: [image, user("?")]}));
        assert!(text.contains(&format!("[{kind} left out")), "{text}");

        let body = json!({field: [user("?"), image, {"role": "system", "content": "!"}]});
        let (status, text) = stage.client.call(route, Some(&body.to_string()));
        assert!(status == 400 && text.contains(&format!("{field}[1].content[1].type")), "{text}");
    }
}

#[test]
fn between_tools_turns_thinking_off() {
    let body = json!({"messages": [user("?")], "thinking": {"type": "between_tools"}});
    assert!(prompt(&Stage::new(), MESSAGES, &body).ends_with("</think>\n\n"));
}

#[test]
fn a_deferred_tool_is_described_where_it_is_loaded_and_can_be_called() {
    let stage = Stage::new();
    let tool =
        |name: &str| json!({"name": name, "description": format!("about {name}"), "input_schema": schema()});
    let search =
        json!({"role": "assistant", "content": [{"type": "tool_use", "name": "search", "input": {}}]});
    let found =
        user(json!([{"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "fetch"}]}]));
    let addition = json!({"role": "system", "content": [{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "fetch"}}]});
    let before =
        prompt(&stage, MESSAGES, &json!({"messages": [user("?")], "tools": [tool("edit"), tool("search")]}));
    let cached = before.split("<|im_start|>assistant").next().unwrap();

    let tools = json!([tool("edit"), with(&tool("fetch"), json!({"defer_loading": true})), tool("search")]);
    for messages in [json!([user("?"), search, found]), json!([user("?"), addition])] {
        let (whole, _) = stage.play(CALL, MESSAGES, &json!({"messages": messages, "tools": tools}));
        assert_eq!(whole["content"][0]["name"], "fetch");
        assert!(stage.prompt().strip_prefix(cached).unwrap().contains("about fetch"), "{}", stage.prompt());
    }
}

#[test]
fn the_tools_of_response_items_reach_the_prompt() {
    let stage = Stage::new();
    let tool = |name: &str| json!({"type": "function", "name": name, "description": format!("about {name}")});
    let search = json!({"type": "tool_search", "execution": "client", "parameters": {"type": "object"}});
    let leading = json!({"type": "additional_tools", "role": "developer", "tools": [tool("edit"), search]});
    let script = "</think><tool_call>\n<function=tool_search>\n<parameter=query>\nweb\n</parameter>\n</function>\n</tool_call>";
    let (whole, _) = stage.play(script, RESPONSES, &json!({"input": [leading, user("?")]}));
    let call = &whole["output"][0];
    assert_eq!(json!([call["type"], call["arguments"]]), json!(["tool_search_call", {"query": "web"}]));
    let cached = stage.prompt().split("<|im_start|>assistant").next().unwrap().to_owned();
    assert!(cached.starts_with("[{") && cached.contains("about edit"), "{cached}");

    let namespace = json!({"type": "namespace", "name": "web", "tools": [tool("get")]});
    let found = json!({"type": "tool_search_output", "call_id": call["call_id"], "tools": [namespace]});
    let later = json!({"type": "additional_tools", "role": "developer", "tools": [tool("rest")]});
    let body = json!({"input": [leading, user("?"), call, found, later, {"type": "compaction"}, user("!")]});
    let (whole, _) =
        stage.play("</think><tool_call>\n<function=web__get>\n</function>\n</tool_call>", RESPONSES, &body);
    assert_eq!(json!([whole["output"][0]["namespace"], whole["output"][0]["name"]]), json!(["web", "get"]));
    let added = stage.prompt().strip_prefix(&cached).unwrap().to_owned();
    assert!(added.contains("about get") && added.contains("about rest"), "{added}");
}

#[test]
fn stored_responses_stand_for_their_items() {
    let stage = Stage::new();
    let (first, events) =
        stage.play("hm</think>One", RESPONSES, &json!({"input": "1", "instructions": "Be brief"}));
    let streamed = &events.last().unwrap()["response"];
    let spelled = json!([user("1"), first["output"][0], first["output"][1], user("2")]);
    let expected = prompt(&stage, RESPONSES, &json!({"input": spelled}));
    assert!(expected.contains("hm|One"));
    for response in [&first, streamed] {
        let [thought, text] = [0, 1].map(|index| &response["output"][index]["id"]);
        let input = json!([user("1"), {"type": "item_reference", "id": thought}, {"id": text}, user("2")]);
        assert_eq!(prompt(&stage, RESPONSES, &json!({"input": input})), expected);
        assert_eq!(
            prompt(&stage, RESPONSES, &json!({"input": "2", "previous_response_id": response["id"]})),
            expected
        );
    }
    let (second, _) =
        stage.play("</think>Two", RESPONSES, &json!({"input": "2", "previous_response_id": first["id"]}));
    let text = prompt(&stage, RESPONSES, &json!({"input": "3", "previous_response_id": second["id"]}));
    assert!(
        text.contains("hm|One<|im_start|>user\n|2<|im_start|>assistant\n|Two<|im_start|>user\n|3"),
        "{text}"
    );
    assert_eq!(stage.client.get(&format!("{RESPONSES}/{}", second["id"].as_str().unwrap())), second);
}

#[test]
fn a_response_is_not_found_by_another_key_nor_if_it_was_not_stored_or_is_deleted() {
    let stage = Stage::with_keys(&["one", "two"]);
    let call = |key: &str, start: &str, body: Value| -> Value {
        let text = read_all(stage.client.open(start, &format!("x-api-key: {key}\r\n"), &body.to_string()));
        serde_json::from_str(text.split_once("\r\n\r\n").unwrap().1).unwrap()
    };
    let post = |key: &str, body: Value| call(key, &format!("POST {RESPONSES}"), body);
    let go_on =
        |key: &str, from: &Value| post(key, json!({"input": "2", "previous_response_id": from["id"]}));
    let [kept, unkept] = [true, false].map(|store| post("one", json!({"input": "1", "store": store})));
    assert!(kept["store"] == true && unkept["store"] == false && go_on("one", &kept)["error"].is_null());

    let by_others = [go_on("two", &kept), go_on("one", &unkept)];
    let delete = |key| call(key, &format!("DELETE {RESPONSES}/{}", kept["id"].as_str().unwrap()), json!({}));
    assert!(delete("two")["error"]["code"] == 404 && delete("one")["deleted"] == true);
    for refusal in by_others.iter().chain([&go_on("one", &kept)]) {
        let error = &refusal["error"];
        assert_eq!(
            json!([error["code"], error["param"]]),
            json!(["previous_response_not_found", "previous_response_id"])
        );
    }
}

#[test]
fn a_full_context_is_reported_as_each_client_expects() {
    let stage = Stage::new();
    let long = "x".repeat(5000);
    let body = json!({"messages": [user(&*long)], "input": long, "prompt": long});
    let response_body = json!({"input": long});
    for (route, body, param) in [
        (CHAT, &body, "messages"),
        ("/v1/completions", &body, "prompt"),
        (RESPONSES, &response_body, "input"),
    ] {
        let (status, text) = stage.client.call(route, Some(&body.to_string()));
        let error = &serde_json::from_str::<Value>(&text).unwrap()["error"];
        assert_eq!(
            json!([status, error["code"], error["type"], error["param"]]),
            json!([400, "context_length_exceeded", "exceed_context_size_error", param])
        );
        assert!(text.contains("exceeds the available context size"));
    }
    let events = stage.client.stream(RESPONSES, &response_body);
    assert_eq!(types(&events), ["created", "error", "failed"]);
    assert_eq!(events[2]["response"]["error"]["code"], "context_length_exceeded");

    let (whole, _) =
        stage.play(&long, MESSAGES, &json!({"messages": [user(&long[..4040])], "max_tokens": 100}));
    assert_eq!(whole["stop_reason"], "model_context_window_exceeded");
}
