//! A server whose model writes what the test says. It runs in this process.

use std::net::TcpListener;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use shohin_backend::Limits;
use shohin_catalog::Catalog;
use shohin_chat::ChatProcessor;
use shohin_cpu::Cpu;
use shohin_engine::*;
use shohin_runtime::{Failover, LoadedModel, ModelSpec, Options, Runtime};
use shohin_server::ServerConfig;
use shohin_testkit::TinyModel;
use shohin_text::byte_char;

use crate::support::{Client, with};

const TEMPLATE: &str = "{{ tools | default([]) | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}|{{ m.content }}\
    {% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}\
    <|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}";
pub const CALL: &str = "<tool_call>\n<function=fetch>\n<parameter=formats>\n[\"markdown\"]\n</parameter>\n\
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
    vocabulary: Arc<Vocabulary>,
    script: Arc<Mutex<Script>>,
    logits: Vec<f32>,
}

impl Model for Actor {
    fn info(&self) -> &ModelInfo {
        self.model.info()
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let (mut script, tokenizer) = (self.script.lock().unwrap(), self.vocabulary.tokenizer()?);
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

    fn draft(
        &mut self,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Result<Vec<Option<DraftScores>>> {
        self.model.draft(queries, groups)
    }

    fn measure_limits(&mut self) -> Limits {
        self.model.measure_limits()
    }
}

fn spec() -> ModelSpec {
    ModelSpec { name: "actor".to_owned(), ..ModelSpec::new("actor.gguf".into(), Options::default()) }
}

fn scripted_model(script: Arc<Mutex<Script>>) -> LoadedModel {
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
    let vocabulary = Vocabulary::read(&file.metadata, TinyModel::VOCABULARY).unwrap();
    let model = ModelLoader::new(&file).unwrap().load(Cpu::new(None, 1).unwrap(), 4096, 256).unwrap();
    let actor = Box::new(Actor { model, vocabulary: vocabulary.clone(), script, logits: Vec::new() });
    let capacity = Capacity {
        parallel: 1,
        queue: 1,
        budget: Budget::new(1 << 30),
        prefix_caching: false,
        chat_snapshots: 0,
    };
    let scheduler =
        Scheduler::new(actor, vocabulary.clone(), Drafters::default(), capacity, Clock::default());
    LoadedModel {
        name: "actor".to_owned(),
        path: "actor.gguf".into(),
        processor: ChatProcessor::new(vocabulary, &file.metadata, None).unwrap(),
        defaults: spec().defaults(&sampling),
        chat: Default::default(),
        cache_identity: String::new(),
        engines: Failover::start(scheduler, None).unwrap(),
    }
}

pub struct Stage {
    pub client: Client,
    script: Arc<Mutex<Script>>,
}

impl Stage {
    /// The server lasts as long as the tests do.
    pub fn new() -> Self {
        Self::with_keys(&[])
    }

    pub fn with_keys(keys: &[&str]) -> Self {
        let (listener, script) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<Script>>::default());
        let (client, model) = (
            Client { url: format!("http://{}", listener.local_addr().unwrap()) },
            scripted_model(script.clone()),
        );
        let (release, released) = mpsc::channel::<()>();
        let load = move || {
            released.recv().unwrap();
            let runtime = Runtime::default();
            let model = runtime.add(model);
            Catalog::of_one(runtime, spec(), model, Default::default()).map_err(std::io::Error::other)
        };
        let settings = ServerConfig {
            timeout: Duration::from_secs(60),
            ping_interval: Duration::from_secs(60),
            api_keys: keys.iter().map(|&key| key.to_owned()).collect(),
            ..ServerConfig::default()
        };
        std::thread::spawn(move || shohin_server::serve(listener, settings, load, std::future::pending()));

        assert_eq!(
            ["/health", "/v1/models", "/"].map(|route| client.call(route, None).0),
            [503, if keys.is_empty() { 503 } else { 401 }, 200]
        );
        release.send(()).unwrap();
        while client.call("/health", None).0 != 200 {}
        Self { client, script }
    }

    /// The answer, and the events of the same one streamed.
    pub fn play(&self, text: impl AsRef<[u8]>, route: &str, body: &Value) -> (Value, Vec<Value>) {
        let cue =
            || *self.script.lock().unwrap() = Script { text: text.as_ref().to_vec(), ..Script::default() };
        cue();
        let whole = self.client.post(route, body);
        cue();
        (whole, self.client.stream(route, body))
    }

    /// The lines of a stream of Ollama's.
    pub fn play_lines(&self, text: &str, route: &str, body: &Value) -> Vec<Value> {
        *self.script.lock().unwrap() = Script { text: text.into(), ..Script::default() };
        self.client.lines(route, body)
    }

    pub fn prompt(&self) -> String {
        String::from_utf8(self.script.lock().unwrap().prompt.clone()).unwrap()
    }

    /// Reasoning, content, calls and the reason for ending, which a stream must agree on.
    pub fn chat(&self, text: impl AsRef<[u8]>, more: Value) -> Value {
        let tools = json!([{"type": "function", "function": {"name": "fetch", "parameters": schema()}}, {"type": "function", "function": {"name": "rest"}}]);
        let body = with(&json!({"messages": [{"role": "user", "content": "?"}], "tools": tools}), more);
        let (whole, events) = self.play(text, "/v1/chat/completions", &body);
        let digest = |pieces: Vec<&Value>, finish: &Value| {
            let joined =
                |key: &str| pieces.iter().filter_map(|piece| piece[key].as_str()).collect::<String>();
            // As a client does, it joins the pieces that have one index.
            let mut calls: Vec<[String; 2]> = Vec::new();
            for call in pieces.iter().filter_map(|piece| piece["tool_calls"].as_array()).flatten() {
                let index = call["index"].as_u64().map_or(calls.len(), |index| index as usize);
                assert_eq!(call["id"].is_string(), index == calls.len());
                calls.resize(calls.len().max(index + 1), Default::default());
                for (joined, key) in calls[index].iter_mut().zip(["name", "arguments"]) {
                    *joined += call["function"][key].as_str().unwrap_or_default();
                }
            }
            json!([joined("reasoning_content"), joined("content"), calls, finish])
        };
        let deltas = events.iter().map(|event| &event["choices"][0]["delta"]).collect();
        let expected = digest(vec![&whole["choices"][0]["message"]], &whole["choices"][0]["finish_reason"]);
        assert_eq!(digest(deltas, &events[events.len() - 2]["choices"][0]["finish_reason"]), expected);
        expected
    }
}

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"deep": {"type": "boolean"}, "formats": {"type": "array", "items": {"type": "string"}}}})
}

pub const ARGUMENTS: &str = r#"{"formats":["markdown"],"deep":true}"#;

/// The types of some events, without repeats.
pub fn types(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<_> =
        events.iter().map(|event| event["type"].as_str().unwrap().trim_start_matches("response.")).collect();
    types.dedup();
    types
}
