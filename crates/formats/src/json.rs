//! Parses the JSON files beside a model, as Python writes them. Every error names the key at fault.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::{Error, Result};

/// Python writes these without quotes, though JSON has no such numbers.
const NOT_FINITE: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
/// Below this size, every whole number is an exact `f64`.
const LARGEST_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// Parses `text`, the contents of the file `name`.
pub fn from_text<T: DeserializeOwned>(name: &str, text: &str) -> Result<T> {
    let text = normalise_numbers(text);
    let mut deserializer = serde_json::Deserializer::from_str(&text);
    let value =
        serde_path_to_error::deserialize(&mut deserializer).map_err(|error| malformed(name, error))?;
    deserializer.end().map_err(|error| malformed(name, error))?;
    Ok(value)
}

/// Deserialises part of a parsed file. `place` names the file, and any key, for error messages.
pub fn from_value<T: DeserializeOwned>(place: &str, json: &Json) -> Result<T> {
    serde_path_to_error::deserialize(json).map_err(|error| malformed(place, error))
}

fn malformed(place: &str, error: impl std::fmt::Display) -> Error {
    Error::Malformed(format!("{place}: {error}"))
}

/// Rewrites `49152.0` as `49152`, which parses as both an integer and a float. A number that is not finite becomes a
/// string, which is harmless in an unused key, and gives an error that names any other key.
fn normalise_numbers(text: &str) -> String {
    let is_in_word = |char: char| char.is_ascii_alphanumeric() || "+-.".contains(char);
    let mut normalised = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let len = match first {
            '"' => string_len(rest),
            _ if is_in_word(first) => rest.find(|char| !is_in_word(char)).unwrap_or(rest.len()),
            _ => first.len_utf8(),
        };
        let (word, after) = rest.split_at(len);
        match word.parse::<f64>() {
            Ok(_) if NOT_FINITE.contains(&word) => normalised.extend(["\"", word, "\""]),
            Ok(number) if number.fract() == 0.0 && number.abs() < LARGEST_EXACT => {
                normalised += &number.to_string()
            }
            _ => normalised += word,
        }
        rest = after;
    }
    normalised
}

/// The length of the JSON string that `text` starts with, including its quotes.
fn string_len(text: &str) -> usize {
    let mut is_escaped = false;
    for (at, byte) in text.bytes().enumerate().skip(1) {
        if byte == b'"' && !is_escaped {
            return at + 1;
        }
        is_escaped = byte == b'\\' && !is_escaped;
    }
    text.len()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_respelled_and_strings_are_not() {
        let text =
            r#"{"a": [49152.0, 1e3, -0.0, 1.5, 1e-06, 1e30, true], "\\": NaN, "é \" 2.0 NaN": -Infinity}"#;
        let expected =
            r#"{"a": [49152, 1000, -0, 1.5, 1e-06, 1e30, true], "\\": "NaN", "é \" 2.0 NaN": "-Infinity"}"#;
        assert_eq!(normalise_numbers(text), expected);
    }
}
