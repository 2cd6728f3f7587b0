//! Translates tokenizer files into GGUF keys.

mod json;
mod sentencepiece;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value as Json;

use crate::folder::{self, read_json, read_text};
use crate::{Error, Metadata, ModelFile, Result, sniff, upgrade};

/// The file names under which a tokenizer is looked for. Its format is recognised by content, not by name.
pub const TOKENIZER_FILES: [&str; 3] = ["tokenizer.json", "tokenizer.model", "spiece.model"];

// GGUF's token types, which are SentencePiece's.
const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;
const BYTE: usize = 6;

/// Collects a vocabulary and its settings, before they become GGUF keys.
#[derive(Default)]
struct VocabBuilder {
    tokens: Vec<String>,
    types: Vec<usize>,
    /// Empty for byte-level BPE.
    scores: Vec<f64>,
    keys: Metadata,
}

impl VocabBuilder {
    fn set(&mut self, key: &str, value: impl Into<crate::Value>) {
        self.keys.insert(format!("tokenizer.ggml.{key}"), value);
    }

    /// Sets the token `id`. Lower ids that have no token yet become padding.
    fn put(&mut self, id: usize, text: String, kind: usize) {
        self.pad(id + 1);
        self.tokens[id] = text;
        self.types[id] = kind;
    }

    /// Adds a token after the base vocabulary. An id that is taken, or implausibly high, is ignored.
    fn add(&mut self, id: usize, text: &str, is_special: bool) {
        if (self.tokens.len()..2 * self.tokens.len()).contains(&id) {
            self.put(id, text.to_owned(), if is_special { CONTROL } else { USER_DEFINED });
        }
    }

    fn pad(&mut self, len: usize) {
        self.tokens.extend((self.tokens.len()..len).map(|id| format!("[PAD{id}]")));
        self.types.resize(self.tokens.len(), UNUSED);
    }

    /// Sets the id of the special token `role` to that of `text`. Returns false if there is no such token.
    fn set_special(&mut self, role: &str, text: Option<&str>) -> bool {
        let id = self.tokens.iter().position(|token| Some(token.as_str()) == text);
        if let Some(id) = id {
            self.set(&format!("{role}_token_id"), id);
        }
        id.is_some()
    }

    /// Adds the tokens that transformers keeps in other files beside a SentencePiece model.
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

    /// Sets the end-of-generation tokens from the model's configuration. GGUF has keys for three.
    fn add_end_tokens(&mut self, folder: &Path) -> Result<()> {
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

    /// Applies `tokenizer_config.json`, `chat_template.jinja` and the configured end tokens.
    fn apply_config(&mut self, folder: &Path) -> Result<()> {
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
        if let Some(adds_bos) = settings["add_bos_token"].as_bool() {
            self.set("add_bos_token", adds_bos);
        }
        let listed = settings["chat_template"]
            .as_array()
            .and_then(|all| all.iter().find(|one| one["name"] == "default"));
        let embedded =
            listed.map_or(&settings["chat_template"], |one| &one["template"]).as_str().map(str::to_owned);
        // A model that reads images may keep its template with its processor's settings.
        let of_processor: Json = read_json(folder, "chat_template.json")?.unwrap_or_default();
        let embedded = embedded.or(of_processor["chat_template"].as_str().map(str::to_owned));
        if let Some(template) = read_text(folder, "chat_template.jinja")?.or(embedded) {
            self.keys.insert("tokenizer.chat_template", template);
        }
        self.add_end_tokens(folder)
    }
}

/// Reads the tokenizer in a file or folder as GGUF keys, padded to at least `len` tokens. For a GGUF file, returns
/// all of its metadata.
pub fn read_tokenizer(path: &Path, len: usize) -> Result<Metadata> {
    let none = || Error::NotAModel(format!("the folder has no {}", TOKENIZER_FILES[..2].join(" or ")));
    let path = if path.is_dir() { &find_in(path).ok_or_else(none)? } else { path };
    let start = sniff::open(path)?.start;
    let folder = folder::of(path);
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    if start.starts_with(b"GGUF") {
        let file = upgrade::open(path)?;
        return file
            .has_tokenizer()
            .then_some(file.metadata)
            .ok_or_else(|| Error::NotAModel("the file has no tokenizer".to_owned()));
    }
    let is_json = start.iter().find(|byte| !b"\xef\xbb\xbf\xff\xfe\0 \t\r\n".contains(byte)) == Some(&b'{');
    let mut vocab = if is_json { json::read(folder, &name)? } else { sentencepiece::read(path, &name)? };
    if !is_json && name != TOKENIZER_FILES[0] {
        vocab.add_neighbouring_tokens(folder)?;
    }
    vocab.apply_config(folder)?;
    vocab.pad(len);
    let VocabBuilder { tokens, types, mut scores, mut keys } = vocab;
    if !scores.is_empty() {
        scores.resize(tokens.len(), 0.0);
        keys.insert("tokenizer.ggml.scores", scores);
    }
    keys.insert("tokenizer.ggml.tokens", tokens);
    keys.insert("tokenizer.ggml.token_type", types);
    Ok(keys)
}

/// Finds a folder's tokenizer. A SentencePiece model is preferred to the `tokenizer.json` that was made from it.
pub(crate) fn find_in(folder: &Path) -> Option<PathBuf> {
    let [json, others @ ..] = TOKENIZER_FILES.map(|name| folder.join(name));
    let is_model = |path: &PathBuf| sentencepiece::read(path, "").is_ok();
    others
        .iter()
        .find(|path| is_model(path))
        .cloned()
        .or([json].into_iter().chain(others).find(|path| path.is_file()))
}

impl ModelFile {
    /// Whether the metadata includes a tokenizer.
    pub fn has_tokenizer(&self) -> bool {
        self.metadata.has("tokenizer.ggml.tokens")
    }

    /// Replaces the tokenizer keys with those of `source`. A drafter's mask token and BERT's token types are
    /// kept, and so is the chat template unless `source` has one.
    pub fn set_tokenizer(&mut self, source: &Metadata) {
        const KEPT: [&str; 2] = ["tokenizer.ggml.mask_token_id", "tokenizer.ggml.token_type_count"];
        let kept = KEPT.map(|key| (key, self.metadata.remove(key)));
        self.metadata.take("tokenizer.ggml.");
        let theirs = source.iter().filter(|(key, _)| key.starts_with("tokenizer."));
        for (key, value) in theirs.chain(kept.iter().filter_map(|(key, value)| Some((*key, value.as_ref()?))))
        {
            self.metadata.insert(key, value.clone());
        }
    }

    /// Takes the tokenizer of `target`, and truncates or pads the embedding and the head to the target's vocabulary
    /// size.
    pub fn match_vocabulary(&mut self, target: &Self) -> Result<()> {
        let rows = target
            .vocabulary()
            .ok_or_else(|| Error::NotAModel("the target has no embedding; name a whole model".to_owned()))?;
        let own = self.vocabulary();
        let key = format!("{}.vocab_size", self.metadata.require::<&str>("general.architecture")?);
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
