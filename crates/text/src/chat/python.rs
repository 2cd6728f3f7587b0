//! The filters that would otherwise differ from Python's by a byte.

use std::io;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};

use crate::tokenizer::is_mark;

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Python counts the four ASCII separators as whitespace too.
pub fn trim(value: &Value, chars: Option<&str>) -> String {
    let is_trimmed = |char: char| {
        chars.map_or(char.is_whitespace() || ('\x1c'..='\x1f').contains(&char), |chars| chars.contains(char))
    };
    to_string(value).trim_matches(is_trimmed).to_owned()
}

pub fn to_string(value: &Value) -> String {
    match value.kind() {
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        _ => value.to_string(),
    }
}

/// `repr`. Rust turns to an exponent at the same sizes, but gives it no sign or padding.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// `json.dumps`: spaces after separators, and no escaping of HTML.
pub fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = Vec::new();
    match options.get::<Option<u8>>("indent")? {
        Some(width) => {
            let indent = vec![b' '; width.into()];
            value.serialize(&mut Serializer::with_formatter(&mut json, PrettyFormatter::with_indent(&indent)))
        }
        None => value.serialize(&mut Serializer::with_formatter(&mut json, Spaced)),
    }
    .map_err(invalid)?;
    let json = String::from_utf8(json).map_err(invalid)?;
    let only_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape = |char: char| match char.is_ascii() || is_mark(char) {
        true => char.to_string(),
        false => char.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect(),
    };
    Ok(if only_ascii { json.chars().map(escape).collect() } else { json })
}

struct Spaced;

impl Formatter for Spaced {
    fn write_f64<W: ?Sized + io::Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        out.write_all(float(number).as_bytes())
    }

    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}
