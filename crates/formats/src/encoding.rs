//! Text as editors and shells save it.

/// UTF-8 or UTF-16, with or without a byte-order mark. Line breaks become `\n`. The error has the cause and the fix.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    let zeros_from = |start: usize| bytes.iter().skip(start).step_by(2).filter(|&&byte| byte == 0).count();
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(bytes, u16::from_le_bytes)?,
        [0xfe, 0xff, ..] => utf16(bytes, u16::from_be_bytes)?,
        // Without a mark, UTF-16 shows in the zero halves of its spaces and Latin letters.
        _ if zeros_from(1) > zeros_from(0) + bytes.len() / 32 => utf16(bytes, u16::from_le_bytes)?,
        _ if zeros_from(0) > zeros_from(1) + bytes.len() / 32 => utf16(bytes, u16::from_be_bytes)?,
        _ => std::str::from_utf8(bytes).map(str::to_owned).map_err(|error| {
            let line = 1 + bytes[..error.valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            format!("line {line} is neither UTF-8 nor UTF-16; save the text as UTF-8")
        })?,
    };
    if text.contains('\0') {
        return Err(
            "it holds zero bytes, so it is not UTF-8 or UTF-16 text; save the text as UTF-8".to_owned()
        );
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>().ok();
    text.filter(|_| odd_byte.is_empty())
        .ok_or_else(|| "it looks like UTF-16 but is cut or damaged; save the text as UTF-8".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        let text = "Bonsai 盆栽 🌳\nsecond line";
        for saved in
            [text.to_owned(), text.replace('\n', "\r"), format!("\u{feff}{text}").replace('\n', "\r\n")]
        {
            let little: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                assert_eq!(decode_text(bytes).unwrap(), text);
            }
        }
    }

    #[test]
    fn other_encodings_are_refused_rather_than_guessed() {
        let message = |bytes: &[u8]| decode_text(bytes).unwrap_err();
        assert!(message(b"ok\ncaf\xe9").contains("line 2"));
        assert!(message(b"\xff\xfea\0b").contains("cut"));
        assert!(message(b"\xff\xfe\0\0a\0\0\0").contains("zero bytes"));
    }
}
