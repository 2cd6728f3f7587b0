//! Text as editors and shells save it.

/// Like [`decode_verbatim`], but turns every line break into `\n`.
pub fn decode_text(bytes: &[u8]) -> Result<String, String> {
    Ok(decode_verbatim(bytes)?.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Decodes UTF-8, or UTF-16 that starts with a byte-order mark. The error names the cause and the fix.
pub fn decode_verbatim(bytes: &[u8]) -> Result<String, String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        let cause = "it holds zero bytes, so it is UTF-16 without a byte-order mark, or is not text";
        return Err(format!("{cause}; save the text as UTF-8"));
    }
    if is_malformed {
        let valid = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
        let line = valid.split('\n').count();
        return Err(format!(
            "line {line} is cut, damaged or not {}; save the text as UTF-8",
            encoding.name()
        ));
    }
    // Some shells add a byte-order mark to text that has one already.
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "Bonsai 盆栽 🌳\nsecond line";

    /// `text` in both byte orders.
    fn utf16(text: &str) -> [Vec<u8>; 2] {
        [u16::to_le_bytes, u16::to_be_bytes].map(|order| text.encode_utf16().flat_map(order).collect())
    }

    #[test]
    fn every_way_of_saving_gives_the_same_text() {
        for line_break in ["\n", "\r", "\r\n"] {
            let plain = TEXT.replace('\n', line_break);
            let marked = format!("\u{feff}{plain}");
            let [little, big] = utf16(&marked);
            for bytes in [plain.as_bytes(), marked.as_bytes(), &little, &big] {
                assert_eq!(decode_text(bytes).unwrap(), TEXT);
            }
        }
    }

    #[test]
    fn utf16_without_a_byte_order_mark_is_refused_with_the_cause_and_the_fix() {
        for bytes in [TEXT, "only ASCII"].into_iter().flat_map(utf16) {
            let message = decode_text(&bytes).unwrap_err();
            assert!(
                message.contains("without a byte-order mark") && message.ends_with("as UTF-8"),
                "{message}"
            );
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
