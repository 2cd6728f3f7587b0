//! Ollama's routes that generate. `conformance/test_ollama.py` has its own clients.

use serde_json::{Value, json};

use crate::stage::{CALL, Stage, schema};
use crate::support::{Sandbox, with};

fn joined(lines: &[Value], pointer: &str) -> String {
    lines.iter().filter_map(|line| line.pointer(pointer)?.as_str()).collect()
}

#[test]
fn a_chat_streams_by_default_with_its_thinking_apart_and_its_calls_whole() {
    let stage = Stage::new();
    let tools = json!([{"type": "function", "function": {"name": "fetch", "parameters": schema()}}]);
    let call = json!({"function": {"name": "fetch", "arguments": {"deep": false}}});
    let messages = json!([
        {"role": "user", "content": "?", "images": null},
        {"role": "assistant", "thinking": "Earlier.", "tool_calls": [call]},
        {"role": "tool", "content": "Found.", "tool_name": "fetch"},
    ]);
    let body = json!({"model": "any", "messages": messages, "tools": tools, "options": {"seed": null, "num_ctx": 2}});
    let script = format!("Hm.\n</think>\n\nI will.\n{CALL}");
    let lines = stage.play_lines(&script, "/api/chat", &body);
    assert!(stage.prompt().contains(r#"Earlier.|<tool_call>"#) && stage.prompt().contains("|Found."));
    assert!(
        lines.iter().all(|line| line["message"]["role"] == "assistant" && line["created_at"].is_string())
    );

    let whole = stage.play_lines(&script, "/api/chat", &with(&body, json!({"stream": false})));
    for lines in [lines, whole] {
        assert_eq!(
            [joined(&lines, "/message/thinking"), joined(&lines, "/message/content")],
            ["Hm.", "I will."]
        );
        let calls =
            Vec::from_iter(lines.iter().filter_map(|line| line.pointer("/message/tool_calls/0/function")));
        assert_eq!(
            calls,
            [&json!({"index": 0, "name": "fetch", "arguments": {"formats": ["markdown"], "deep": true}})]
        );
        assert_eq!(lines.iter().position(|line| line["done"] == true), Some(lines.len() - 1));
        assert_eq!(lines.last().unwrap()["done_reason"], "stop");
    }

    let cut = stage.play_lines(&script, "/api/chat", &with(&body, json!({"options": {"num_predict": 50}})));
    assert!(
        cut.last().unwrap()["done_reason"] == "length"
            && cut.iter().all(|line| line["message"]["tool_calls"].is_null())
    );
}

#[test]
fn generate_takes_a_system_prompt_a_format_and_an_earlier_context() {
    let stage = Stage::new();
    let body = json!({"prompt": "One?", "system": "Rules.", "think": false, "format": {"type": "integer"}});
    let lines = stage.play_lines("12 apples", "/api/generate", &body);
    assert_eq!(joined(&lines, "/response").trim(), "12");
    let first_prompt = stage.prompt();
    assert!(first_prompt.contains("system\n|Rules."));
    let context = &lines.last().unwrap()["context"];
    stage.play_lines("", "/api/generate", &json!({"prompt": "Two?", "context": context}));
    assert!(stage.prompt().starts_with(&(first_prompt + "12")) && stage.prompt().contains("Two?"));
    let raw = stage.play_lines("z", "/api/generate", &json!({"prompt": "xy", "raw": true}));
    assert!(stage.prompt() == "xy" && raw.last().unwrap()["context"].is_null());
}

#[test]
fn errors_are_strings_that_name_the_field_and_no_prompt_is_cut() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf");
    let long = json!([{"role": "user", "content": "x ".repeat(600)}, {"role": "user", "content": "Short."}]);
    for (more, cause) in [
        (json!({"messages": long, "truncate": true}), "exceeds the available context"),
        (json!({"options": {"temperature": "hot"}}), "options.temperature"),
        (json!({"options": {"mirostat": 2}}), "options.mirostat"),
        (json!({"format": "yaml"}), "format"),
        (json!({"keep_alive": "soon"}), "keep_alive"),
        (json!({"think": true}), "does not support thinking"),
    ] {
        let body = with(&json!({"messages": [{"role": "user", "content": "?"}]}), more);
        let (status, text) = server.call("/api/chat", Some(&body.to_string()));
        let error: Value = serde_json::from_str(&text).unwrap();
        assert!(status == 400 && error["error"].as_str().unwrap().contains(cause), "{text}");
    }
}

#[test]
fn keep_alive_unloads_and_an_empty_request_loads() {
    let sandbox = Sandbox::new();
    let server = sandbox.serve("-m model.gguf");
    let loaded = || server.get("/api/ps")["models"].as_array().unwrap().len();
    server.lines("/api/generate", &json!({"prompt": "x", "keep_alive": 0, "options": {"num_predict": 2}}));
    assert_eq!(loaded(), 0);
    for (keep_alive, reason, count) in [(json!("1h"), "load", 1), (json!(0), "unload", 0)] {
        let answer = server.post("/api/chat", &json!({"messages": [], "keep_alive": keep_alive}));
        assert_eq!((&answer["done_reason"], loaded()), (&json!(reason), count));
    }
}
