//! GPT-2's spelling of bytes: printable Latin-1 stands for itself, and the other 68 bytes take the
//! characters from U+0100 on, in order.

/// The character that spells `byte` in a vocabulary.
pub fn byte_char(byte: u8) -> char {
    let stand_in = match byte {
        0..=0x20 => byte,
        0x7f..=0xa0 => byte - 0x7f + 33,
        0xad => 67,
        _ => return char::from(byte),
    };
    char::from_u32(0x100 + u32::from(stand_in)).expect("far below the surrogates")
}

/// Appends the bytes that `spelling` stands for. A character outside the alphabet stands for itself.
pub fn decode(spelling: &str, bytes: &mut Vec<u8>) {
    for char in spelling.chars() {
        match u32::from(char) {
            code @ (0x21..=0x7e | 0xa1..=0xac | 0xae..=0xff) => bytes.push(code as u8),
            code @ 0x100..=0x120 => bytes.push((code - 0x100) as u8),
            code @ 0x121..=0x142 => bytes.push((code - 0x121 + 0x7f) as u8),
            0x143 => bytes.push(0xad),
            _ => bytes.extend(char.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_round_trips() {
        let mut bytes = Vec::new();
        decode(&(0..=255).map(byte_char).collect::<String>(), &mut bytes);
        assert_eq!(bytes, (0..=255).collect::<Vec<u8>>());
        assert_eq!([b' ', b'\n', b'a', 0xad].map(byte_char), ['Ġ', 'Ċ', 'a', 'Ń']);
    }
}
