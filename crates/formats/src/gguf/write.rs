//! Writing a GGUF file, a piece at a time and on several threads.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::header::{ARRAY, DEFAULT_ALIGNMENT, INTEGER_IDS};
use crate::{BlockType, Error, Metadata, ModelFile, Result, Tensor, Value};

impl ModelFile {
    /// Writes the model to `out` as GGUF. `progress` is called with the size of each chunk written; the sizes add up
    /// to [`tensor_bytes`](Self::tensor_bytes).
    ///
    /// # Panics
    /// If a tensor has one of the old meanings of type 42: [`pack`](Self::pack) it first.
    pub fn write(&self, out: &File, threads: usize, progress: impl Fn(u64) + Sync) -> Result<()> {
        let mut tensors: Vec<_> = self.tensors.values().collect();
        // Blocks are written in the order in which they are loaded.
        tensors.sort_by_key(|tensor| {
            tensor.name.split('.').nth(1).and_then(|block| block.parse::<usize>().ok())
        });
        let Layout { header, starts, end } = self.lay_out(&tensors);
        out.set_len(0).and_then(|()| out.set_len(end)).map_err(Error::Output)?;
        let out = Mutex::new(out);
        let put = |start: u64, bytes: &[u8]| {
            let mut out = out.lock().unwrap_or_else(PoisonError::into_inner);
            out.seek(SeekFrom::Start(start)).and_then(|_| out.write_all(bytes)).map_err(Error::Output)
        };
        for (tensor, &start) in self.integers.values().zip(&starts[tensors.len()..]) {
            put(start, &tensor.read_bytes()?)?;
        }

        let chunks: Vec<_> = tensors
            .iter()
            .zip(&starts)
            .flat_map(|(tensor, start)| tensor.row_chunks().map(move |rows| (tensor, start, rows)))
            .collect();
        let next = AtomicUsize::new(0);
        let work = || -> Result<()> {
            let mut bytes = Vec::new();
            while let Some((tensor, start, rows)) = chunks.get(next.fetch_add(1, Ordering::Relaxed)) {
                let written = tensor
                    .read_rows(rows.clone(), &mut bytes)
                    .and_then(|()| put(*start + (rows.start * tensor.row_bytes()) as u64, &bytes));
                written.inspect_err(|_| next.store(chunks.len(), Ordering::Relaxed))?;
                progress(bytes.len() as u64);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let others: Vec<_> = (1..threads)
                .map_while(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok())
                .collect();
            others.into_iter().fold(work(), |outcome, other| {
                outcome.and(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            })
        })?;
        // The header goes last, so that a killed process does not leave a valid model with zeros for weights.
        put(0, &header)
    }

    fn lay_out(&self, tensors: &[&Tensor]) -> Layout {
        let metadata = self.standard_metadata();
        let alignment = DEFAULT_ALIGNMENT as u64;
        let weights = tensors.iter().map(|tensor| {
            assert!(![BlockType::Q2_0_G128, BlockType::TQ2_0_G128].contains(&tensor.block_type));
            (&tensor.name, &tensor.dims, tensor.block_type.id(), tensor.bytes())
        });
        let integers = self.integers.values().map(|tensor| {
            let bytes = tensor.dims.iter().product::<usize>() * tensor.value_bytes;
            (&tensor.name, &tensor.dims, INTEGER_IDS.start + tensor.value_bytes.ilog2(), bytes as u64)
        });

        let mut header = b"GGUF\x03\0\0\0".to_vec();
        put_count(&mut header, tensors.len() + self.integers.len());
        put_count(&mut header, metadata.iter().count());
        metadata.iter().for_each(|(key, value)| put_entry(&mut header, key, value));
        let mut offsets = Vec::new();
        let mut end = 0u64;
        for (name, dims, id, bytes) in weights.chain(integers) {
            put_string(&mut header, name);
            header.extend((dims.len() as u32).to_le_bytes());
            dims.iter().for_each(|&dim| put_count(&mut header, dim));
            header.extend(id.to_le_bytes().into_iter().chain(end.to_le_bytes()));
            offsets.push(end);
            end = (end + bytes).next_multiple_of(alignment);
        }
        let data_start = (header.len() as u64).next_multiple_of(alignment);
        Layout {
            header,
            starts: offsets.into_iter().map(|offset| data_start + offset).collect(),
            end: data_start + end,
        }
    }

    /// The metadata to write, with the keys that described the source file's layout removed or updated.
    fn standard_metadata(&self) -> Metadata {
        use BlockType::*;
        const FILE_TYPES: [(BlockType, usize); 10] = [
            (F32, 0),
            (F16, 1),
            (Q4_0, 2),
            (Q4_1, 3),
            (Q8_0, 7),
            (BF16, 32),
            (Q1_0, 40),
            (Q2_0, 41),
            (PQ2_0, 141),
            (PTQ1_0, 143),
        ];
        let mut metadata = self.metadata.clone();
        for prefix in ["oxibonsai.", "split.", "general.alignment"] {
            metadata.take(prefix);
        }
        metadata.insert("general.quantization_version", 2);
        if let Some(&(_, number)) = FILE_TYPES.iter().find(|(kind, _)| Some(*kind) == self.main_type()) {
            metadata.insert("general.file_type", number);
        }
        metadata
    }
}

struct Layout {
    header: Vec<u8>,
    /// The file offset of each weight tensor, and then of each integer tensor.
    starts: Vec<u64>,
    end: u64,
}

fn put_count(out: &mut Vec<u8>, count: usize) {
    out.extend((count as u64).to_le_bytes());
}

fn put_string(out: &mut Vec<u8>, text: &str) {
    put_count(out, text.len());
    out.extend(text.bytes());
}

/// Appends a key and its value, in the type that llama.cpp requires: `u32` for an integer, `i32` for integers in a
/// list, and `f32` for floats.
fn put_entry(out: &mut Vec<u8>, key: &str, value: &Value) {
    put_string(out, key);
    let items = if let Value::Array(items) = value { &items[..] } else { std::slice::from_ref(value) };
    let are_within = |least: i64, most: i64| {
        items.iter().all(|item| matches!(item, Value::Int(number) if (least..=most).contains(number)))
    };
    let is_list = matches!(value, Value::Array(_));
    // The type's id, and for integers their size.
    let (kind, size): (u32, usize) = match items.first() {
        Some(Value::Float(_)) => (6, 0),
        Some(Value::Bool(_)) => (7, 0),
        Some(Value::String(_)) => (8, 0),
        None if key.ends_with("names") || key.ends_with("merges") => (8, 0),
        _ if key.ends_with("charsmap") => (0, 1),
        _ if !is_list && are_within(0, u32::MAX.into()) => (4, 4),
        _ if are_within(i32::MIN.into(), i32::MAX.into()) => (5, 4),
        _ => (11, 8),
    };
    out.extend(is_list.then_some(ARRAY).into_iter().chain([kind]).flat_map(u32::to_le_bytes));
    if is_list {
        put_count(out, items.len());
    }
    for item in items {
        match item {
            Value::Int(number) => out.extend(&number.to_le_bytes()[..size]),
            Value::Float(number) => out.extend((*number as f32).to_le_bytes()),
            Value::Bool(flag) => out.push(u8::from(*flag)),
            Value::String(text) => put_string(out, text),
            Value::Array(_) => unreachable!("nested lists are refused when they are read"),
        }
    }
}
