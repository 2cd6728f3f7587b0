//! The folder that `draft data` fills. Each file appears whole, and is written only if it is missing.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use serde_json::Value;
use shohin_cpu::Cpu;
use shohin_engine::Blueprint;
use shohin_formats::ModelFile;

use super::safetensors::{self, Entry, Type};
use crate::cli::output_file::OutputFile;

/// Of the files. `train/` reads the same.
pub const VERSION: u32 = 1;
pub const HELD_OUT: &str = "held-out.jsonl";
pub const TEXTS_PREFIX: &str = "texts-";
const METADATA: &str = "metadata.gguf";
const ENDS: &str = "ends.safetensors";
const MANIFEST: &str = "manifest.json";
/// The one field of it that may change.
const TARGET_PATH: &str = "path";
const TABLES: [(&str, &str); 2] = [("embedding", "token_embd.weight"), ("head", "output.weight")];

pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// It must be new, or have been begun with the same `manifest`.
    pub fn open(path: &Path, manifest: &Value) -> Result<Self> {
        let (name, cannot) = (path.display(), || format!("cannot write in {}", path.display()));
        fs::create_dir_all(path).with_context(cannot)?;
        let names = fs::read_dir(path)
            .with_context(cannot)?
            .flatten()
            .map(|entry| entry.file_name().to_string_lossy().into_owned());
        let (unfinished, others): (Vec<_>, Vec<_>) = names.partition(|name| is_our_leftover(name));
        let is_begun = others.iter().any(|name| name == MANIFEST);
        ensure!(
            is_begun || others.iter().all(|name| name.starts_with('.')),
            "{name} has other files in it; name a new or an empty folder"
        );
        let lock = File::create(path.join(".lock")).with_context(cannot)?;
        ensure!(
            !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)),
            "another shohin is writing in {name}"
        );
        if is_begun {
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
        folder.provide(MANIFEST, |out| Ok(writeln!(out, "{manifest:#}")?))?;
        Ok(folder)
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    pub fn provide(&self, name: &str, fill: impl FnOnce(&mut BufWriter<&File>) -> Result<()>) -> Result<()> {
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

    /// As a GGUF file with no tensors. A drafter is not stored rotated, whatever its target is.
    pub fn provide_metadata(&self, target: &ModelFile) -> Result<()> {
        let mut bare = target.clone();
        bare.tensors.clear();
        bare.integers.clear();
        bare.metadata.take("prism.hadamard.");
        self.provide(METADATA, |out| Ok(bare.write(out.get_ref(), 1, |_| ())?))
    }

    /// The final norm, the embedding, and the output head unless that is the embedding.
    pub fn provide_ends(&self, target: &ModelFile, threads: usize) -> Result<()> {
        self.provide(ENDS, |out| {
            out.write_all(&safetensors::header(&ends(target)))?;
            target.tensors["output_norm.weight"]
                .read_values()?
                .iter()
                .try_for_each(|value| out.write_all(&value.to_le_bytes()))?;
            let (blueprint, mut cpu) = (Blueprint::new(target)?, Cpu::new(None, threads)?);
            TABLES.iter().filter_map(|(_, name)| target.tensors.get(*name)).try_for_each(|table| {
                blueprint.read_table(&mut cpu, table, |row| {
                    Ok(out.write_all(&Vec::from_iter(
                        row.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()),
                    ))?)
                })
            })
        })
    }
}

fn is_our_leftover(name: &str) -> bool {
    name.ends_with(".unfinished")
        && [MANIFEST, HELD_OUT, METADATA, ENDS, TEXTS_PREFIX].iter().any(|own| name.starts_with(own))
}

pub fn ends(target: &ModelFile) -> Vec<Entry> {
    let norm = Entry::new("output_norm", Type::F32, &[target.tensors["output_norm.weight"].columns()]);
    let tables = TABLES.into_iter().filter_map(|(name, own)| Some((name, target.tensors.get(own)?)));
    [norm]
        .into_iter()
        .chain(tables.map(|(name, table)| Entry::new(name, Type::F16, &[table.rows(), table.columns()])))
        .collect()
}
