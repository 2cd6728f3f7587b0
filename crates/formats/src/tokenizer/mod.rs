//! Tokenizers that come in files of their own, as GGUF keys.

mod json;
mod sentencepiece;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::folder::{self, read_json, read_text};
use crate::{Container, Error, Metadata, ModelFile, Result, checkpoint, sniff};

/// The names that a tokenizer is looked for under. What it is goes by its content.
pub const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer.model", "spiece.model"];

// GGUF's token types, which are SentencePiece's.
const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;
const BYTE: usize = 6;

/// A vocabulary on its way into keys.
#[derive(Default)]
struct Table {
    tokens: Vec<String>,
    types: Vec<usize>,
    /// Empty for byte-level BPE.
    scores: Vec<f64>,
    keys: Metadata,
}

impl Table {
    fn set(&mut self, key: &str, value: impl Into<crate::Value>) {
        self.keys.insert(format!("tokenizer.ggml.{key}"), value);
    }

    /// Any ids before it that have no token yet become padding.
    fn put(&mut self, id: usize, text: String, kind: usize) {
        self.pad(id + 1);
        (self.tokens[id], self.types[id]) = (text, kind);
    }

    /// A token that comes after the model's own.
    fn add(&mut self, id: usize, text: &str, is_special: bool) {
        if (self.tokens.len()..2 * self.tokens.len()).contains(&id) {
            self.put(id, text.to_owned(), if is_special { CONTROL } else { USER_DEFINED });
        }
    }

    fn pad(&mut self, len: usize) {
        self.tokens.extend((self.tokens.len()..len).map(|id| format!("[PAD{id}]")));
        self.types.resize(self.tokens.len(), UNUSED);
    }

    fn set_special(&mut self, role: &str, text: Option<&str>) -> bool {
        let id = self.tokens.iter().position(|token| Some(token.as_str()) == text);
        id.map(|id| self.set(&format!("{role}_token_id"), id)).is_some()
    }

    /// A SentencePiece model does not have the tokens that transformers added to it.
    fn add_neighbouring_tokens(&mut self, folder: &Path) -> Result<()> {
        let described: Json = read_json(folder, TOKENIZER_FILES[0])?.unwrap_or_default();
        let described = described["added_tokens"].as_array().into_iter().flatten().filter_map(|token| {
            Some((token["id"].as_u64()? as usize, token["content"].as_str()?, token["special"] == true))
        });
        let listed: BTreeMap<String, usize> = read_json(folder, "added_tokens.json")?.unwrap_or_default();
        let mut added: Vec<_> =
            described.chain(listed.iter().map(|(text, &id)| (id, text.as_str(), true))).collect();
        added.sort_by_key(|token| token.0);
        added.into_iter().for_each(|(id, text, is_special)| self.add(id, text, is_special));
        Ok(())
    }

    /// The tokens that the model's configuration ends an answer with. GGUF has keys for three.
    fn add_ends(&mut self, folder: &Path) -> Result<()> {
        let generation: Json = read_json(folder, "generation_config.json")?.unwrap_or_default();
        let first = self.keys.get::<usize>("tokenizer.ggml.eos_token_id")?;
        let ends = match generation.get("eos_token_id") {
            None if first.is_none() => {
                read_json::<Json>(folder, "config.json")?.unwrap_or_default()["eos_token_id"].clone()
            }
            ends => ends.cloned().unwrap_or_default(),
        };
        let ids = ends
            .as_array()
            .map_or(std::slice::from_ref(&ends), Vec::as_slice)
            .iter()
            .filter_map(Json::as_u64);
        let ids: Vec<_> =
            ids.map(|id| id as usize).filter(|&id| Some(id) != first && id < self.tokens.len()).collect();
        let mut roles = ["eos", "eot", "eom"].into_iter().skip(first.is_some().into());
        for id in ids {
            match roles.next() {
                Some(role) => self.set(&format!("{role}_token_id"), id),
                None => log::warn!(
                    "there is room for three end tokens, so {:?} may not end an answer",
                    self.tokens[id]
                ),
            }
        }
        Ok(())
    }

    /// What `tokenizer_config.json` and its neighbours add.
    fn apply_settings(&mut self, folder: &Path) -> Result<()> {
        let settings: Json = read_json(folder, "tokenizer_config.json")?.unwrap_or_default();
        let added = settings["added_tokens_decoder"].as_object().into_iter().flatten();
        let mut added: Vec<_> = added
            .filter_map(|(id, token)| {
                Some((id.parse::<usize>().ok()?, token["content"].as_str()?, token["special"] == true))
            })
            .collect();
        added.sort();
        added.into_iter().for_each(|(id, text, is_special)| self.add(id, text, is_special));
        if !self.keys.has("tokenizer.ggml.eos_token_id") {
            _ = ["<|im_end|>", "<|endoftext|>", "</s>"]
                .into_iter()
                .any(|text| self.set_special("eos", Some(text)));
        }
        for (role, key) in [("bos", "bos_token"), ("eos", "eos_token"), ("padding", "pad_token")] {
            self.set_special(role, settings[key].as_str().or(settings[key]["content"].as_str()));
        }
        settings["add_bos_token"].as_bool().into_iter().for_each(|adds| self.set("add_bos_token", adds));
        let listed = settings["chat_template"]
            .as_array()
            .and_then(|all| all.iter().find(|one| one["name"] == "default"));
        let embedded =
            listed.map_or(&settings["chat_template"], |one| &one["template"]).as_str().map(str::to_owned);
        if let Some(template) = read_text(folder, "chat_template.jinja")?.or(embedded) {
            self.keys.insert("tokenizer.chat_template", template);
        }
        self.add_ends(folder)
    }
}

/// The keys of the tokenizer in a file or a folder, padded to at least `len` tokens; or all those of a GGUF file.
pub fn read_tokenizer(path: &Path, len: usize) -> Result<Metadata> {
    let none = || Error::NotAModel(format!("the folder has no {}", TOKENIZER_FILES[..2].join(" or ")));
    let path = if path.is_dir() { &find_in(path).ok_or_else(none)? } else { path };
    let (start, folder, name) =
        (sniff::open(path)?.start, folder::of(path), path.file_name().unwrap_or_default().to_string_lossy());
    if start.starts_with(b"GGUF") {
        let file = crate::gguf::open(path)?;
        return file
            .has_tokenizer()
            .then_some(file.metadata)
            .ok_or_else(|| Error::NotAModel("the file has no tokenizer".to_owned()));
    }
    let is_json = start.iter().find(|byte| !b"\xef\xbb\xbf\xff\xfe\0 \t\r\n".contains(byte)) == Some(&b'{');
    let mut table = if is_json { json::read(folder, &name)? } else { sentencepiece::read(path, &name)? };
    if !is_json && name != TOKENIZER_FILES[0] {
        table.add_neighbouring_tokens(folder)?;
    }
    table.apply_settings(folder)?;
    table.pad(len);
    let Table { tokens, types, mut scores, mut keys } = table;
    if !scores.is_empty() {
        scores.resize(tokens.len(), 0.0);
        keys.insert("tokenizer.ggml.scores", scores);
    }
    keys.insert("tokenizer.ggml.tokens", tokens);
    keys.insert("tokenizer.ggml.token_type", types);
    Ok(keys)
}

/// A SentencePiece model goes before the `tokenizer.json` that was made from it.
fn find_in(folder: &Path) -> Option<PathBuf> {
    let [json, others @ ..] = TOKENIZER_FILES.map(|name| folder.join(name));
    let is_model = |path: &PathBuf| sentencepiece::read(path, "").is_ok();
    others
        .iter()
        .find(|path| is_model(path))
        .cloned()
        .or([json].into_iter().chain(others).find(|path| path.is_file()))
}

impl ModelFile {
    /// Whether it says how text becomes tokens.
    pub fn has_tokenizer(&self) -> bool {
        self.metadata.has("tokenizer.ggml.tokens")
    }

    /// The tokenizer that lies beside the model at `path`, if there is one.
    pub fn tokenizer_beside(&self, path: &Path) -> Option<PathBuf> {
        match self.container {
            Container::Gguf => find_in(folder::of(path)),
            Container::Checkpoint => find_in(&checkpoint::find_folder(path).ok()?),
        }
    }

    /// Takes the tokenizer keys of `source` in place of its own. A chat template or a drafter's mask stays unless
    /// `source` has one.
    pub fn set_tokenizer(&mut self, source: &Metadata) {
        const MASK: &str = "tokenizer.ggml.mask_token_id";
        let mask = self.metadata.remove(MASK);
        self.metadata.take("tokenizer.ggml.");
        let theirs = source.iter().filter(|(key, _)| key.starts_with("tokenizer."));
        for (key, value) in theirs.chain(mask.iter().map(|mask| (MASK, mask))) {
            self.metadata.insert(key, value.clone());
        }
    }

    /// Gives it the tokenizer of `target`, and cuts or pads its tables to that one's rows.
    pub fn match_vocabulary(&mut self, target: &Self) -> Result<()> {
        let rows = target
            .vocabulary()
            .ok_or_else(|| Error::NotAModel("the target has no embedding; name a whole model".to_owned()))?;
        let (own, key) = (
            self.vocabulary(),
            format!("{}.vocab_size", self.metadata.require::<&str>("general.architecture")?),
        );
        for name in ["token_embd.weight", "output.weight"] {
            // A head that is shorter than its embedding is a pruned one, with a map of its own.
            if let Some(table) =
                self.tensors.get_mut(name).filter(|table| Some(table.rows()) == own || table.rows() > rows)
            {
                *table = table.with_rows(rows, |row| row);
            }
        }
        self.metadata.insert(key, rows);
        if target.has_tokenizer() || own > Some(rows) {
            self.set_tokenizer(&target.metadata);
        }
        Ok(())
    }
}

/// Adds what `generation_config.json` recommends.
pub fn describe_sampling(folder: &Path, metadata: &mut Metadata) -> Result<()> {
    let generation: Json = read_json(folder, "generation_config.json")?.unwrap_or_default();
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
