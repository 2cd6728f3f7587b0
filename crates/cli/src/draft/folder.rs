//! The folder that `draft data` fills. Each file appears whole, and is written only if it is missing.
//!
//! This is version 1, which has been released, so every later version must read it.
//!
//! - `manifest.json` has the version, the settings, and the target's path and fingerprint.
//! - `held-out.jsonl` has the prompts that are kept from training.
//! - `metadata.gguf` has the target's keys and tokenizer, and no tensors.
//! - `ends.safetensors` has `output_norm`, `embedding`, and `head` unless that is the embedding, with any rotation undone.
//! - Each `texts-NNNNN.safetensors` has 32 prompts and their answers, end to end. Its tensor `texts` gives each one's first
//!   row, its end, the length of its prompt, and whether it is held out.
//!
//! In the last kind of file, each token has a row of `tokens`. It has a row of `top_tokens` and `top_logprobs`, the likeliest
//! tokens in its place before temperature and cuts. And it has a row of `hidden` and `taps`, the states after it in BF16;
//! `hidden` is what the output head multiplies. A prompt has no probabilities, and an answer's last token has zeros for states.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use safetensors::Dtype;
use serde_json::Value;
use shohin_cpu::Cpu;
use shohin_engine::ModelLoader;
use shohin_formats::ModelFile;

use super::header::{self, Entry};
use crate::output_file::OutputFile;

/// The version of the folder's format. `train/` checks it.
pub const VERSION: u32 = 1;
pub const HELD_OUT: &str = "held-out.jsonl";
pub const TEXTS_PREFIX: &str = "texts-";
const METADATA: &str = "metadata.gguf";
/// The file with the layers at both ends of the model: the embedding, the final norm and the output head.
const ENDS: &str = "ends.safetensors";
const MANIFEST: &str = "manifest.json";
/// The only field of the manifest that may differ when a run is resumed.
const TARGET_PATH: &str = "path";
/// The matrices in [`ENDS`], each with its name there and its GGUF name.
const TABLES: [(&str, &str); 2] = [("embedding", "token_embd.weight"), ("head", "output.weight")];

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// Opens and locks the folder, which must be new or empty, or have been started with the same `manifest`.
    pub fn open(path: &Path, manifest: &Value) -> Result<Self> {
        let name = path.display();
        let cannot = || format!("cannot write in {}", path.display());
        fs::create_dir_all(path).with_context(cannot)?;
        let names = fs::read_dir(path)
            .with_context(cannot)?
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned());
        let (unfinished, others): (Vec<_>, Vec<_>) = names.partition(|name| is_our_leftover(name));
        let is_resumed = others.iter().any(|name| name == MANIFEST);
        ensure!(
            is_resumed || others.iter().all(|name| name.starts_with('.')),
            "{name} has other files in it; name a new or an empty folder"
        );
        let lock = File::create(path.join(".lock")).with_context(cannot)?;
        ensure!(
            !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)),
            "another shohin is writing in {name}"
        );
        if is_resumed {
            let before = fs::read(path.join(MANIFEST))
                .ok()
                .and_then(|bytes| serde_json::from_slice::<Value>(&bytes).ok());
            let before = before
                .filter(Value::is_object)
                .with_context(|| format!("the {MANIFEST} in {name} cannot be read; name another folder"))?;
            let mut fields = manifest.as_object().into_iter().flatten();
            if let Some((key, now)) = fields.find(|&(key, value)| key != TARGET_PATH && before[key] != *value)
            {
                bail!(
                    "{name} was begun with {key} {}, not {now}; repeat that command, or name another folder",
                    before[key]
                );
            }
        }
        unfinished.iter().for_each(|name| _ = fs::remove_file(path.join(name)));
        let folder = Self { path: path.to_owned(), _lock: lock };
        folder.write_if_missing(MANIFEST, |out| Ok(writeln!(out, "{manifest:#}")?))?;
        Ok(folder)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    /// Creates the file `name` with what `fill` writes, unless the file exists.
    pub fn write_if_missing(
        &self,
        name: &str,
        fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>,
    ) -> Result<()> {
        if self.has(name) {
            return Ok(());
        }
        let path = self.path.join(name);
        let file = OutputFile::begin(&path, false)?;
        let mut out = BufWriter::new(file.file());
        fill(&mut out)
            .and_then(|()| Ok(out.flush()?))
            .with_context(|| format!("cannot write {}", path.display()))?;
        drop(out);
        file.finish()
    }

    /// Writes the target's metadata as a GGUF file with no tensors. The rotation keys are left out, because a drafter
    /// is never stored rotated.
    pub fn write_metadata(&self, target: &ModelFile) -> Result<()> {
        let mut bare = target.clone();
        bare.tensors.clear();
        bare.integers.clear();
        bare.metadata.take("prism.hadamard.");
        self.write_if_missing(METADATA, |out| Ok(bare.write(out.get_ref(), 1, |_| ())?))
    }

    /// Writes the final norm, the embedding, and the output head unless it is tied to the embedding.
    pub fn write_ends(&self, target: &ModelFile, threads: usize) -> Result<()> {
        self.write_if_missing(ENDS, |out| {
            out.write_all(&header::encode(&ends(target))?)?;
            target.tensors["output_norm.weight"]
                .read_values()?
                .iter()
                .try_for_each(|value| out.write_all(&value.to_le_bytes()))?;
            let loader = ModelLoader::new(target)?;
            let mut cpu = Cpu::new(None, threads)?;
            TABLES.iter().filter_map(|(_, name)| target.tensors.get(*name)).try_for_each(|table| {
                loader.read_table(&mut cpu, table, |row| {
                    Ok(out.write_all(&Vec::from_iter(
                        row.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()),
                    ))?)
                })
            })
        })
    }
}

/// Whether `name` is a temporary file that an interrupted run left behind.
fn is_our_leftover(name: &str) -> bool {
    name.ends_with(".unfinished")
        && [MANIFEST, HELD_OUT, METADATA, ENDS, TEXTS_PREFIX].iter().any(|own| name.starts_with(own))
}

/// The tensors of [`ENDS`].
pub fn ends(target: &ModelFile) -> Vec<Entry> {
    let norm = Entry::new("output_norm", Dtype::F32, &[target.tensors["output_norm.weight"].columns()]);
    let tables = TABLES.into_iter().filter_map(|(name, own)| Some((name, target.tensors.get(own)?)));
    [norm]
        .into_iter()
        .chain(tables.map(|(name, table)| Entry::new(name, Dtype::F16, &[table.rows(), table.columns()])))
        .collect()
}
