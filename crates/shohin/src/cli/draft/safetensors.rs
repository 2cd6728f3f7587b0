//! The start of a safetensors file. The tensors' bytes follow it in order, so they need not all be in memory.

use serde_json::{Map, json};

#[derive(Clone, Copy, Debug)]
pub enum Type {
    I32,
    F32,
    F16,
    Bf16,
}

pub struct Entry {
    pub name: &'static str,
    pub kind: Type,
    pub shape: Vec<usize>,
}

impl Entry {
    pub fn new(name: &'static str, kind: Type, shape: &[usize]) -> Self {
        Self { name, kind, shape: shape.to_vec() }
    }

    pub fn bytes(&self) -> usize {
        self.shape.iter().product::<usize>() * if matches!(self.kind, Type::I32 | Type::F32) { 4 } else { 2 }
    }
}

pub fn header(entries: &[Entry]) -> Vec<u8> {
    let (mut fields, mut end) = (Map::new(), 0);
    for entry in entries {
        let (dtype, offsets) = (format!("{:?}", entry.kind).to_uppercase(), [end, end + entry.bytes()]);
        fields.insert(
            entry.name.to_owned(),
            json!({"dtype": dtype, "shape": entry.shape, "data_offsets": offsets}),
        );
        end = offsets[1];
    }
    let mut text = json!(fields).to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}
