//! Parsing a body, within limits.

use serde_json::Value;

use crate::error::{ApiError, Result};

/// A value takes far more memory than its text. This many hold the longest context as token ids.
const MAX_VALUES: usize = 1 << 20;

pub fn parse(mut bytes: Vec<u8>) -> Result<Value> {
    if mend_and_count(&mut bytes) > MAX_VALUES {
        return Err(ApiError::invalid(format!("the body is over the limit of {MAX_VALUES} JSON values")));
    }
    match serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes)) {
        Ok(body @ Value::Object(_)) => Ok(body),
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(error) if error.to_string().contains("recursion limit") => Err(ApiError::invalid(format!(
            "the body's nesting is over the limit of 127, at column {}",
            error.column()
        ))),
        Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
    }
}

/// Roughly counts the values, and turns half a surrogate pair into U+FFFD. JavaScript sends those when it cuts a text
/// inside an emoji, and a refusal would fail every later turn of that chat.
fn mend_and_count(bytes: &mut [u8]) -> usize {
    let escape = |bytes: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(bytes.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let (mut at, mut in_string, mut values) = (0, false, 0);
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string ^= true,
            b',' | b'[' | b'{' if !in_string => values += 1,
            b'\\' => {
                match (escape(bytes, at), escape(bytes, at + 6)) {
                    (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
                    (Some(0xd800..0xe000), _) => bytes[at + 2..at + 6].copy_from_slice(b"fffd"),
                    _ => {}
                }
                at += 1;
            }
            _ => {}
        }
        at += 1;
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_pair_is_replaced_and_nothing_else_is() {
        let body = parse(br#"{"a": "\ud83c\ud83c\udf33\udf33 \\ud83c \",\u00e9\ud83c"}"#.to_vec()).unwrap();
        assert_eq!(body["a"], "\u{fffd}🌳\u{fffd} \\ud83c \",é\u{fffd}");
    }

    #[test]
    fn values_are_counted_outside_strings_only() {
        let list = "0,".repeat(MAX_VALUES);
        assert!(parse(format!(r#"{{"a": "\"{list}"}}"#).into()).is_ok());
        assert!(parse(format!(r#"{{"a": [{list}0]}}"#).into()).unwrap_err().message.contains("JSON values"));
    }
}
