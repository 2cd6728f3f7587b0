//! Parsing a body, within limits.

use serde_json::Value;
use shohin_text::json_bytes;

use crate::error::{ApiError, Result};

/// A value takes far more memory than its text. This many hold the longest context as token ids.
const MAX_VALUES: usize = 1 << 20;
/// The memory of a parsed value, and the least of a list or an object that has anything in it.
const VALUE_BYTES: usize = 96;
const CONTAINER_BYTES: usize = 320;

/// The object that `bytes` spell. `reserve` is first asked for the memory that the result will take.
pub fn parse(bytes: &mut [u8], reserve: impl FnOnce(usize) -> Result<()>) -> Result<Value> {
    let (values, containers) = mend_and_count(bytes);
    if values > MAX_VALUES {
        return Err(ApiError::invalid(format!("the body is over the limit of {MAX_VALUES} JSON values")));
    }
    reserve(bytes.len() + values * VALUE_BYTES + containers * CONTAINER_BYTES)?;
    match serde_json::from_slice(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(bytes)) {
        Ok(Value::Object(mut fields)) => {
            // Null means absent.
            fields.retain(|_, value| !value.is_null());
            Ok(fields.into())
        }
        Ok(_) => Err(ApiError::invalid("the body must be a JSON object")),
        Err(error) if error.to_string().contains("recursion limit") => Err(ApiError::invalid(format!(
            "the body's nesting is over the limit of 127, at column {}",
            error.column()
        ))),
        Err(error) => Err(ApiError::invalid(format!("the body is not valid JSON: {error}"))),
    }
}

/// Roughly the memory of an object's fields, but for those with these `keys`.
pub fn bytes_apart_from(object: &Value, keys: &[&str]) -> usize {
    let fields = object.as_object().into_iter().flatten();
    fields.filter(|(key, _)| !keys.contains(&key.as_str())).map(|(_, value)| json_bytes(value)).sum()
}

/// Roughly counts the values and the containers among them, and turns half a surrogate pair into U+FFFD. JavaScript sends those when it cuts a text
/// inside an emoji, and a refusal would fail every later turn of that chat.
fn mend_and_count(bytes: &mut [u8]) -> (usize, usize) {
    let escape = |bytes: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(bytes.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    let mut in_string = false;
    let mut commas = 0;
    let mut containers = 0;
    while at < bytes.len() {
        match bytes[at] {
            b'"' => in_string ^= true,
            b',' if !in_string => commas += 1,
            b'[' | b'{' if !in_string => containers += 1,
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
    (commas + containers, containers)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(mut bytes: Vec<u8>) -> Result<Value> {
        super::parse(&mut bytes, |_| Ok(()))
    }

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
