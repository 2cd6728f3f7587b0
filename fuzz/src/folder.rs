//! Encodes a folder as one fuzz input. Each file is three lines: a marker and the file's name, the number of zero
//! bytes that pad its end, and its leading bytes.

use std::path::Path;

use crate::write_padded;

const MARKER: &[u8] = b"\n@@@";
const LONGEST_FILE: usize = 16 << 20;

/// Only the JSON header of a safetensors file is kept, so that a mutation need not also fix the length before it.
pub fn pack(files: impl IntoIterator<Item = (String, Vec<u8>)>) -> Vec<u8> {
    let mut input = Vec::new();
    for (name, bytes) in files {
        let start = match bytes.split_first_chunk() {
            Some((length, rest)) if name.ends_with(".safetensors") => {
                &rest[..u64::from_le_bytes(*length) as usize]
            }
            _ => &bytes,
        };
        let zeros = bytes.len() - start.len();
        input.extend([MARKER, format!("{name}\n{zeros}\n").as_bytes(), start].concat());
    }
    input
}

pub fn unpack(input: &[u8], folder: &Path) {
    let mut starts: Vec<_> = (0..input.len()).filter(|&at| input[at..].starts_with(MARKER)).collect();
    starts.push(input.len());
    for bounds in starts.windows(2) {
        unpack_file(&input[bounds[0] + MARKER.len()..bounds[1]], folder);
    }
}

fn unpack_file(entry: &[u8], folder: &Path) -> Option<()> {
    let mut fields = entry.splitn(3, |&byte| byte == b'\n');
    let name = str::from_utf8(fields.next()?).ok().filter(|name| is_plain(name))?;
    let zeros = str::from_utf8(fields.next()?).ok()?.parse::<usize>().ok()?.min(LONGEST_FILE);
    let start = fields.next()?;
    let length = (start.len() as u64).to_le_bytes();
    let prefix = if name.ends_with(".safetensors") && start.starts_with(b"{") { &length[..] } else { &[] };
    write_padded(&folder.join(name), &[prefix, start].concat(), start.len() + zeros);
    Some(())
}

/// Whether `name` is a plain file name, so that no input can write outside its folder.
fn is_plain(name: &str) -> bool {
    name.len() < 100
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|char| char.is_ascii_alphanumeric() || "._-".contains(char))
}
