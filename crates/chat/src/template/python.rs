//! The filters that would otherwise differ from Python's by a byte.

use std::io::{self, Write};

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};
use serde::Serialize;
use serde_json::ser::{Formatter, PrettyFormatter, Serializer};
use shohin_text::is_mask_char;

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// Text that is paid for as it is written, out of the template's steps. A list that holds another twice, forty deep,
/// takes few steps to build and terabytes to spell.
struct Metered<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    bytes: Vec<u8>,
}

impl Write for Metered<'_, '_, '_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const BYTES_PER_STEP: usize = 16;
        let paid = self.bytes.len() / BYTES_PER_STEP;
        self.bytes.extend_from_slice(bytes);
        self.state
            .consume_fuel((self.bytes.len() / BYTES_PER_STEP - paid) as u64)
            .map_err(io::Error::other)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The text that `write` writes, unless the steps run out.
fn metered(state: &State, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<String, Error> {
    let mut out = Metered { state, bytes: Vec::new() };
    let written = write(&mut out);
    // If the steps have run out, this says so in the error's kind.
    state.consume_fuel(0)?;
    written.map_err(invalid)?;
    String::from_utf8(out.bytes).map_err(invalid)
}

/// Pays for spelling a list or a map before minijinja does, which would ask for payment only afterwards.
pub fn prepay(state: &State, value: &Value) -> Result<(), Error> {
    if value.as_object().is_some() { metered(state, |out| write!(out, "{value}")).map(drop) } else { Ok(()) }
}

/// Python counts the four ASCII separators as whitespace too.
pub fn trim(state: &State, value: &Value, chars: Option<&str>) -> Result<String, Error> {
    let is_trimmed = |char: char| {
        chars.map_or(char.is_whitespace() || ('\x1c'..='\x1f').contains(&char), |chars| chars.contains(char))
    };
    Ok(to_string(state, value)?.trim_matches(is_trimmed).to_owned())
}

pub fn to_string(state: &State, value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "None".to_owned(),
        ValueKind::Bool => if value.is_true() { "True" } else { "False" }.to_owned(),
        ValueKind::Number if !value.is_integer() => {
            f64::try_from(value.clone()).map_or_else(|_| value.to_string(), float)
        }
        ValueKind::String => value.to_string(),
        _ => metered(state, |out| write!(out, "{value}"))?,
    })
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
pub fn to_json(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<u8>>("indent")?.map(|width| vec![b' '; width.into()]);
    let json = metered(state, |out| {
        Ok(match &indent {
            Some(indent) => {
                value.serialize(&mut Serializer::with_formatter(out, PrettyFormatter::with_indent(indent)))
            }
            None => value.serialize(&mut Serializer::with_formatter(out, Spaced)),
        }?)
    })?;
    let only_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape = |char: char| match char.is_ascii() || is_mask_char(char) {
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
