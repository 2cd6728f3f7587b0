//! The seed inputs of each target.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use shohin_formats::BlockType;
use shohin_testkit::{Family, GgufFile, TinyModel, checkpoint};

use crate::{SavedCache, folder, tiny_model};

/// Writes `seeds` into the corpus that `cargo fuzz run` uses for `target`.
pub fn write_corpus(target: &str, seeds: Vec<Vec<u8>>) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (index, seed) in seeds.iter().enumerate() {
        fs::write(corpus.join(format!("seed-{index}")), seed).unwrap();
    }
}

pub fn answers() -> Vec<Vec<u8>> {
    let json = r#"<tool_call>{"name": "f", "arguments": {"text": "é", "list": [1]}}</tool_call>"#;
    let xml = "<tool_call>\n<function=f>\n<parameter=either>\n1\n</parameter>\n<parameter=level>\n2\n</parameter>\n</function>\n</tool_call>";
    [
        format!("<think>\nHm.\n</think>\n\nYes. {json}"),
        format!("{xml}</think>{xml} "),
        xml.replace("either", "flag"),
    ]
    .map(Vec::from)
    .into()
}

pub fn cache_files() -> Vec<Vec<u8>> {
    (0..)
        .zip(SavedCache::make().files)
        .map(|(which, (_, bytes))| [&[which], &bytes[..1500]].concat())
        .collect()
}

pub fn flags() -> Vec<Vec<u8>> {
    [
        "run -hf a/b:Q2_0 -sys x -p y -n -1 --top_k=1 -l 15043+1 -l 2-inf --temp 0.5 -s 1 -fa -ngl 99 -ctk q8_0 -r z --isa avx2",
        "serve -m x -md y --spec-type draft-dflash -np 4 -rea on --chat-template-kwargs {\"a\":1} --cache-ram -1 --api-key a,b",
        "serve --samplers top_k;top_p --reasoning-effort low --cors-origin * --device Vulkan1 --port 0 --spec-draft-p-min 0.5",
        "bench -m x -p 0,8 -d 0,4096 -t 1,2 --rows 4 -o json",
        "perplexity -m x -f y --kl-against z --chunks 2",
        "convert a/b --lora c --type q4_0 -o d",
        "tokenizer decode -m x -- 1,2 3",
        "draft data -m x --prompts y -o z --for mtp",
    ]
    .map(|line| line.replace(' ', "\n").into())
    .into()
}

pub fn headers() -> Vec<Vec<u8>> {
    let header = |file: GgufFile| {
        let mut bytes = file.to_bytes();
        let weights: usize = file.tensors.iter().map(|tensor| tensor.data.len().next_multiple_of(32)).sum();
        bytes.truncate(bytes.len() - weights);
        bytes
    };
    let tiny = tiny_model();
    let dense = TinyModel { layers: 1, ..TinyModel::narrow() };
    [
        tiny.gguf(),
        tiny.mtp_block(),
        tiny.dflash(Family::Dflash2),
        tiny.old_dflash(Family::Dspark),
        TinyModel { rotation: Some(64), ..dense.clone() }.gguf(),
        TinyModel { architecture: "llama", types: vec![BlockType::Q1_0, BlockType::Q8_0], ..dense }.gguf(),
    ]
    .map(header)
    .into()
}

/// `FUZZ_CHECKPOINTS` lists further folders, as `PATH` does.
pub fn checkpoints() -> Vec<Vec<u8>> {
    let tiny = TinyModel { types: vec![BlockType::F32], layers: 1, ..TinyModel::narrow() };
    let own = [checkpoint::folder(&tiny), checkpoint::folder(&TinyModel { architecture: "llama", ..tiny })];
    let listed = std::env::var_os("FUZZ_CHECKPOINTS");
    let others = listed.iter().flat_map(std::env::split_paths).map(|path| read_folder(&path));
    own.into_iter().chain(others).map(folder::pack).collect()
}

fn read_folder(path: &Path) -> Vec<(String, Vec<u8>)> {
    let entries = fs::read_dir(path).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_file());
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

pub fn requests() -> Vec<Vec<u8>> {
    let schema = json!({
        "type": "object",
        "properties": {"a": {"anyOf": [{"type": "integer", "minimum": 1}, {"$ref": "#/$defs/b"}]}},
        "required": ["a"],
        "$defs": {"b": {"type": "array", "items": {"enum": ["x", 2]}}},
    });
    let user = json!({"role": "user", "content": [{"type": "text", "text": "hi"}]});
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let chat = json!({
        "messages": [user, {"role": "assistant", "reasoning_content": "r", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": "x"}],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": true}}],
        "tool_choice": "required", "reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": true},
    });
    let formatted = json!({
        "messages": [user], "response_format": {"type": "json_schema", "json_schema": {"schema": schema}},
        "n": 2, "logprobs": true, "top_logprobs": 2, "stream": true, "stream_options": {"include_usage": true},
    });
    let responses = json!({
        "instructions": "i", "reasoning": {"effort": "low"}, "stream": true,
        "input": [{"role": "user", "content": "hi"}, {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}, {"type": "function_call_output", "call_id": "1", "output": "x"}],
        "tools": [{"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": schema}]}, {"type": "custom", "name": "c"}],
    });
    let messages = json!({
        "system": "s", "max_tokens": 2, "thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["a"],
        "messages": [user, {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}]}, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "x"}]}],
        "tools": [{"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"},
    });
    let sampled = json!({
        "prompt": ["a", [1, 2]], "echo": true, "logprobs": 1, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1,
        "repeat_penalty": 1.1, "repeat_last_n": 8, "logit_bias": [[1, false], [2, 1.5]], "stop": ["b"], "speculative": {"n_max": 2, "p_min": 0.1},
    });
    let grammar = json!({"prompt": "a", "n_probs": 2, "grammar": "root ::= (\"a\\x41\" | [^b-c\\n]{1,3} | x)+ .? # c\nx ::= <think> \"\\u00e9\"*"});
    let bodies: [(u8, Value); 10] = [
        (0, chat.clone()),
        (0, formatted),
        (1, responses),
        (2, messages.clone()),
        (3, messages),
        (4, sampled),
        (5, grammar),
        (6, json!({"content": "hé<think>", "with_pieces": true, "add_special": true})),
        (7, json!({"tokens": [1, 263]})),
        (8, chat),
    ];
    bodies.map(|(route, body)| [&[route], body.to_string().as_bytes()].concat()).into()
}
