//! `tokenizer.json` and its companions as GGUF keys.

use std::collections::HashMap;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::{read_json, read_text, require_json};
use crate::{Error, Metadata, Result};

// GGUF's token types.
const NORMAL: usize = 1;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;

#[derive(Deserialize)]
struct TokenizerFile {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    #[serde(default)]
    special: bool,
}

/// Adds the vocabulary, the chat template and the sampling defaults to `metadata`.
pub fn describe(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let file: TokenizerFile = require_json(folder, "tokenizer.json")?;
    let settings: Json = read_json(folder, "tokenizer_config.json")?.unwrap_or_default();
    let generation: Json = read_json(folder, "generation_config.json")?.unwrap_or_default();

    metadata.insert("tokenizer.ggml.model", "gpt2");
    metadata.insert("tokenizer.ggml.pre", split_name(&file.pre_tokenizer)?);
    let (tokens, types) = token_table(file.model.vocab, file.added_tokens)?;
    for role in ["bos", "eos"] {
        let token = &settings[format!("{role}_token")];
        let text = token.as_str().or(token["content"].as_str());
        if let Some(id) = tokens.iter().position(|token| Some(token.as_str()) == text) {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
        }
    }
    let adds_bos =
        settings["add_bos_token"].as_bool().unwrap_or_else(|| opens_with_special_token(&file.post_processor));
    metadata.insert("tokenizer.ggml.add_bos_token", adds_bos);
    metadata.insert("tokenizer.ggml.tokens", tokens);
    metadata.insert("tokenizer.ggml.token_type", types);
    let join = |merge| match merge {
        Merge::Joined(both) => both,
        Merge::Pair(left, right) => format!("{left} {right}"),
    };
    metadata.insert("tokenizer.ggml.merges", file.model.merges.into_iter().map(join).collect::<Vec<_>>());

    let embedded = settings["chat_template"].as_str().map(str::to_owned);
    if let Some(template) = read_text(folder, "chat_template.jinja")?.or(embedded) {
        metadata.insert("tokenizer.chat_template", template);
    }
    if let Some(top_k) = generation["top_k"].as_u64() {
        metadata.insert("general.sampling.top_k", top_k as usize);
    }
    for (from, to) in [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ] {
        if let Some(value) = generation[from].as_f64() {
            metadata.insert(format!("general.sampling.{to}"), value);
        }
    }
    Ok(())
}

/// The tokens' texts and types, by id.
fn token_table(
    vocabulary: HashMap<String, usize>,
    added: Vec<AddedToken>,
) -> Result<(Vec<String>, Vec<usize>)> {
    let most_ids = 2 * (vocabulary.len() + added.len());
    let added = added
        .into_iter()
        .map(|token| (token.content, token.id, if token.special { CONTROL } else { USER_DEFINED }));
    let (mut tokens, mut types) = (Vec::new(), Vec::new());
    for (text, id, kind) in vocabulary.into_iter().map(|(text, id)| (text, id, NORMAL)).chain(added) {
        if id >= most_ids {
            return Err(Error::Malformed(format!("tokenizer.json gives a token the id {id}")));
        }
        if id >= tokens.len() {
            tokens.resize(id + 1, String::new());
            types.resize(id + 1, UNUSED);
        }
        (tokens[id], types[id]) = (text, kind);
    }
    Ok((tokens, types))
}

/// GGUF's name for the way text is cut into words, recognised by what sets each pattern apart.
fn split_name(pre_tokenizer: &Json) -> Result<&'static str> {
    let steps = pre_tokenizer["pretokenizers"].as_array().map_or(&[][..], Vec::as_slice);
    let name = match steps {
        [first, last] if last["type"] == "ByteLevel" => {
            let pattern = first["pattern"]["Regex"].as_str().unwrap_or_default();
            if first["type"] == "Digits" && first["individual_digits"] == true {
                Some("smollm")
            } else {
                let marks = [
                    (r"?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|", "qwen2"),
                    (r"?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|", "qwen35"),
                    (r"?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|", "llama-bpe"),
                ];
                marks.into_iter().find(|(mark, _)| pattern.contains(mark)).map(|(_, name)| name)
            }
        }
        _ => None,
    };
    name.ok_or_else(|| {
        Error::Unsupported(
            "tokenizer.json splits text in a way that is not supported; \
             use a model with a Qwen, SmolLM or Llama 3 tokenizer"
                .to_owned(),
        )
    })
}

fn opens_with_special_token(processor: &Json) -> bool {
    match processor["processors"].as_array() {
        Some(processors) => processors.iter().any(opens_with_special_token),
        None => processor["single"][0].get("SpecialToken").is_some(),
    }
}
