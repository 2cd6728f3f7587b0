//! Three formats were published under tensor type 42, and neither `general.file_type` nor the file's name tells them
//! apart. The format, which is the same for the whole file, is inferred from its offsets and bytes.

use crate::BlockType::{self, Q2_0, Q2_0_G128, TQ2_0_G128};
use crate::gguf::{Entry, Header};
use crate::{Error, Result, Source};

/// What id 42 means in this file. For a truncated file this is a guess, which the caller's length check
/// then refuses.
pub fn identify(header: &Header, file: &dyn Source, length: u64) -> Result<BlockType> {
    if !header.entries.iter().any(Entry::is_type42) {
        return Ok(Q2_0);
    }
    if has_oxibonsai_marker(header) {
        return Ok(TQ2_0_G128);
    }
    let data_bytes = length.saturating_sub(header.data_start);
    match group_size_from_offsets(header, data_bytes)? {
        (Q2_0_G128, end) if end <= data_bytes && scale_comes_last(header, file)? => Ok(TQ2_0_G128),
        (detected_type, _) => Ok(detected_type),
    }
}

fn has_oxibonsai_marker(header: &Header) -> bool {
    ["general.quantization_version", "oxibonsai.quant_format"].into_iter().any(|key| {
        matches!(header.metadata.get::<&str>(key), Ok(Some(format)) if format.eq_ignore_ascii_case("TQ2_0_G128"))
    })
}

/// The candidate whose tensor sizes reproduce the stored offsets, and the offset at which its data ends.
fn group_size_from_offsets(header: &Header, data_bytes: u64) -> Result<(BlockType, u64)> {
    let fills_file = |end: u64| (end..=end.next_multiple_of(header.alignment)).contains(&data_bytes);
    match (data_end(header, Q2_0), data_end(header, Q2_0_G128)) {
        (Some(end), None) => Ok((Q2_0, end)),
        (None, Some(end)) => Ok((Q2_0_G128, end)),
        // Both fit if the only type-42 tensor is the last, so the file's length has to decide.
        (Some(long), Some(short)) => match (fills_file(long), fills_file(short)) {
            (false, true) => Ok((Q2_0_G128, short)),
            (long_fits, false) if long_fits || data_bytes < long => Ok((Q2_0, long)),
            _ => {
                Err(Error::Malformed("the type-42 tensors could have groups of either 64 or 128".to_owned()))
            }
        },
        (None, None) => {
            for entry in &header.entries {
                entry.bytes(Q2_0)?;
            }
            Err(Error::Malformed(
                "the tensors' shapes and offsets fit type 42 with groups of neither 64 nor 128".to_owned(),
            ))
        }
    }
}

/// Where the last tensor ends if id 42 means `candidate`. `None` if an offset rules the candidate out.
fn data_end(header: &Header, candidate: BlockType) -> Option<u64> {
    header.entries.iter().try_fold(0, |end: u64, entry| {
        // OxiBonsai does not pad its tensors.
        let follows = entry.offset == end || entry.offset == end.next_multiple_of(header.alignment);
        let bytes = entry.bytes(candidate).ok()?;
        follows.then(|| entry.offset + bytes)
    })
}

/// Whether the 34-byte blocks have OxiBonsai's layout. The bit pair `11` is rare in codes and common in scales, so in
/// that layout it appears only in the last two bytes. In PrismML's layout it appears in the first two bytes, or, if
/// code 3 is in use, all through the block.
fn scale_comes_last(header: &Header, file: &dyn Source) -> Result<bool> {
    const BLOCK: usize = Q2_0_G128.block_bytes();
    const SAMPLED_BLOCKS: u64 = 512;
    let has_threes = |bytes: &[u8]| bytes.iter().any(|byte| byte & byte >> 1 & 0x55 != 0);

    let mut last_bytes_have_threes = false;
    for entry in header.entries.iter().filter(|entry| entry.is_type42()) {
        let mut sample = vec![0; entry.bytes(Q2_0_G128)?.min(SAMPLED_BLOCKS * BLOCK as u64) as usize];
        file.read_at(header.data_start + entry.offset, &mut sample)
            .map_err(|error| Error::Io(format!("tensor {}", entry.name), error))?;
        for block in sample.chunks_exact(BLOCK) {
            if has_threes(&block[..BLOCK - 2]) {
                return Ok(false);
            }
            last_bytes_have_threes |= has_threes(&block[BLOCK - 2..]);
        }
    }
    Ok(last_bytes_have_threes)
}
