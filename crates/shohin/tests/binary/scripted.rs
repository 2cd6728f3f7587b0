//! The three chat APIs, on a model that writes what the test says. The server runs in this process.

use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use shohin_backend::Limits;
use shohin_cpu::Cpu;
use shohin_engine::*;
use shohin_server::Settings;
use shohin_testkit::TinyModel;
use shohin_text::byte_char;

use crate::support::{Client, with};

const TEMPLATE: &str = "{{ tools | default([]) | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}|{{ m.content }}\
    {% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}\
    <|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}";
const CALL: &str = "<tool_call>\n<function=fetch>\n<parameter=formats>\n[\"markdown\"]\n</parameter>\n\
    <parameter=deep>\nTrue\n</parameter>\n</function>\n</tool_call>";

#[derive(Default)]
struct Script {
    /// What is still to be written.
    text: Vec<u8>,
    prompt: Vec<u8>,
    has_begun: bool,
}

/// Prefers the longest token that goes on with the script, and failing that to stop.
struct Actor {
    model: Box<dyn Model>,
    language: Language,
    script: Arc<Mutex<Script>>,
    logits: Vec<f32>,
}

impl Model for Actor {
    fn info(&self) -> &ModelInfo {
        self.model.info()
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let (mut script, tokenizer) = (self.script.lock().unwrap(), self.language.tokenizer()?);
        let read: Vec<_> =
            spans[0].tokens.iter().flat_map(|&token| tokenizer.spelling(token)).copied().collect();
        if !script.has_begun {
            script.prompt.extend(read);
            script.has_begun = spans[0].logits > 0;
        } else if script.text.starts_with(&read) {
            script.text.drain(..read.len());
        }
        let score = |token: Token| match tokenizer.bytes(token) {
            _ if token == TinyModel::END_TOKEN => 0.5,
            [] => -1.0,
            bytes if script.text.starts_with(bytes) => bytes.len() as f32,
            _ => 0.0,
        };
        self.logits = (0..TinyModel::VOCABULARY as Token).map(score).collect();
        self.model.run_pruned(spans, groups)
    }

    fn reserve(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        self.model.reserve(sequence, count)
    }

    fn logits(&self, _: usize) -> Result<&[f32]> {
        Ok(&self.logits)
    }

    fn accept(&mut self, sequence: &mut Sequence, count: usize) {
        self.model.accept(sequence, count);
    }

    fn draft(&mut self, asks: &mut [Ask<'_>], groups: Option<&[usize]>) -> Result<Vec<Option<Scores>>> {
        self.model.draft(asks, groups)
    }

    fn measure_limits(&mut self) -> Limits {
        self.model.measure_limits()
    }
}

fn engine(script: Arc<Mutex<Script>>) -> Engine {
    let mut file = TinyModel::narrow().gguf();
    // The tags are single tokens, and of the kind that is not shown.
    let tags = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        "<|im_start|>",
        "<|endoftext|>",
        "<|pad|>",
        "<|im_end|>",
    ];
    let tokens: Vec<_> =
        (0..=255).map(|byte| byte_char(byte).to_string()).chain(tags.map(str::to_owned)).collect();
    file.metadata.insert("tokenizer.ggml.token_type", [vec![1; 256], vec![3; 8]].concat());
    file.metadata.insert("tokenizer.ggml.tokens", tokens);
    file.metadata.insert("tokenizer.chat_template", TEMPLATE);
    file.metadata.remove("tokenizer.ggml.merges");
    let (file, mut sampling) = (file.open().unwrap(), Sampling::default());
    sampling.temperature = 0.0;
    let language = || Language::read(&file.metadata, TinyModel::VOCABULARY).unwrap();
    let model = Blueprint::new(&file).unwrap().load(Cpu::new(None, 1).unwrap(), 4096, 256).unwrap();
    let actor = Box::new(Actor { model, language: language(), script, logits: Vec::new() });
    let capacity =
        Capacity { parallel: 1, queue: 1, kv_bytes: 1 << 30, keeps_prefixes: false, chat_snapshots: 0 };
    Engine::start(
        Scheduler::new(actor, language(), Drafters::default(), capacity, Clock::default()),
        sampling,
        None,
    )
    .unwrap()
}

struct Stage {
    client: Client,
    script: Arc<Mutex<Script>>,
}

impl Stage {
    /// The server lasts as long as the tests do.
    fn new() -> Self {
        let (listener, script) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Script>>::default());
        let (client, engine) =
            (Client { url: format!("http://{}", listener.local_addr().unwrap()) }, engine(script.clone()));
        let (release, released) = mpsc::channel::<()>();
        let load = move || {
            released.recv().unwrap();
            std::io::Result::Ok(shohin_server::Model {
                engine,
                name: "actor".to_owned(),
                path: String::new(),
            })
        };
        let settings = Settings {
            timeout: Duration::from_secs(60),
            ping_interval: Duration::from_secs(60),
            ..Settings::default()
        };
        std::thread::spawn(move || shohin_server::serve(listener, settings, load, std::future::pending()));

        assert_eq!(["/health", "/v1/models", "/"].map(|route| client.call(route, None).0), [503, 503, 200]);
        release.send(()).unwrap();
        while client.call("/health", None).0 != 200 {}
        Self { client, script }
    }

    /// The answer, and the events of the same one streamed.
    fn play(&self, text: impl AsRef<[u8]>, route: &str, body: &Value) -> (Value, Vec<Value>) {
        let cue =
            || *self.script.lock().unwrap() = Script { text: text.as_ref().to_vec(), ..Script::default() };
        cue();
        let whole = self.client.post(route, body);
        cue();
        (whole, self.client.stream(route, body))
    }

    fn prompt(&self) -> String {
        String::from_utf8(self.script.lock().unwrap().prompt.clone()).unwrap()
    }

    /// Reasoning, content, calls and the reason for ending, which a stream must agree on.
    fn chat(&self, text: impl AsRef<[u8]>, more: Value) -> Value {
        let tools = json!([{"type": "function", "function": {"name": "fetch", "parameters": schema()}}, {"type": "function", "function": {"name": "rest"}}]);
        let body = with(&json!({"messages": [{"role": "user", "content": "?"}], "tools": tools}), more);
        let (whole, events) = self.play(text, "/v1/chat/completions", &body);
        let digest = |pieces: Vec<&Value>, finish: &Value| {
            let joined =
                |key: &str| pieces.iter().filter_map(|piece| piece[key].as_str()).collect::<String>();
            let calls = pieces
                .iter()
                .filter_map(|piece| piece["tool_calls"].as_array())
                .flatten()
                .map(|call| &call["function"]);
            json!([
                joined("reasoning_content"),
                joined("content"),
                Vec::from_iter(calls.map(|call| [&call["name"], &call["arguments"]])),
                finish
            ])
        };
        let deltas = events.iter().map(|event| &event["choices"][0]["delta"]).collect();
        let expected = digest(vec![&whole["choices"][0]["message"]], &whole["choices"][0]["finish_reason"]);
        assert_eq!(digest(deltas, &events[events.len() - 2]["choices"][0]["finish_reason"]), expected);
        expected
    }
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"deep": {"type": "boolean"}, "formats": {"type": "array", "items": {"type": "string"}}}})
}

const ARGUMENTS: &str = r#"{"formats":["markdown"],"deep":true}"#;

#[test]
fn chat_completions_give_reasoning_text_and_typed_calls() {
    let (stage, fetch, none) = (Stage::new(), json!(["fetch", ARGUMENTS]), json!({}));
    let two_calls = format!("hm\n</think>\n\nOne moment.\n\n{CALL}\n{CALL}");
    assert_eq!(
        stage.chat(&two_calls, none.clone()),
        json!(["hm", "One moment.", [fetch, fetch], "tool_calls"])
    );
    assert_eq!(stage.chat(&two_calls, json!({"parallel_tool_calls": false}))[2], json!([fetch]));
    assert_eq!(stage.chat(&two_calls, json!({"max_tokens": 50})), json!(["hm", "One moment.", [], "length"]));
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

fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> =
        events.iter().map(|event| event["type"].as_str().unwrap().trim_start_matches("response.")).collect();
    types.dedup();
    types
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
