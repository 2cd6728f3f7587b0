//! Reading one call. Its structure decides where it ends, since an argument may hold any tag.

use serde_json::{Deserializer, Map, Value as Json};

use super::schema::typed;
use super::{CALL_CLOSE, Call, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN, Tool};

pub enum Reading {
    /// With the length of its text.
    Whole(Call, usize),
    /// More text could make it a call.
    Unfinished,
    NoCall,
}

/// `text` follows an opening tag. If it `is_all` there will be, the closing tag may be missing.
pub fn read_call(text: &str, tools: &[Tool], is_all: bool) -> Reading {
    let read = || {
        let is_json = text.trim_start().starts_with('{');
        if !is_json {
            expect(text, FUNCTION_OPEN)?;
        }
        // Spares a long argument from being read again for each of its tokens.
        if !is_all && !text.contains(CALL_CLOSE) {
            return Err(Reading::Unfinished);
        }
        let (call, rest) = if is_json { read_json(text, tools) } else { read_xml(text, tools) }?;
        let rest = match expect(rest, CALL_CLOSE) {
            Err(Reading::Unfinished) if is_all => "",
            other => other?,
        };
        Ok(Reading::Whole(call, text.len() - rest.len()))
    };
    read().unwrap_or_else(|failure| failure)
}

/// What follows `tag`, which must come next, apart from whitespace.
fn expect<'a>(text: &'a str, tag: &str) -> Result<&'a str, Reading> {
    let text = text.trim_start();
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Reading::Unfinished } else { Reading::NoCall })
}

fn find<'a>(tools: &'a [Tool], name: &str) -> Result<&'a Tool, Reading> {
    tools.iter().find(|tool| tool.name == name).ok_or(Reading::NoCall)
}

fn read_json<'a>(text: &'a str, tools: &[Tool]) -> Result<(Call, &'a str), Reading> {
    let mut values = Deserializer::from_str(text).into_iter::<Json>();
    let mut object = match values.next() {
        Some(Ok(object)) => object,
        Some(Err(error)) if !error.is_eof() => return Err(Reading::NoCall),
        _ => return Err(Reading::Unfinished),
    };
    let name = find(tools, object["name"].as_str().unwrap_or_default())?.name.clone();
    let arguments = match object["arguments"].take() {
        Json::Null => Map::new(),
        Json::Object(arguments) => arguments,
        other => other.as_str().and_then(|text| serde_json::from_str(text).ok()).ok_or(Reading::NoCall)?,
    };
    Ok((Call { name, arguments }, &text[values.byte_offset()..]))
}

fn read_xml<'a>(text: &'a str, tools: &[Tool]) -> Result<(Call, &'a str), Reading> {
    let name_after = |text: &'a str, tag: &str| expect(text, tag)?.split_once('>').ok_or(Reading::Unfinished);
    let (name, mut rest) = name_after(text, FUNCTION_OPEN)?;
    let (tool, mut arguments) = (find(tools, name)?, Map::new());
    loop {
        match expect(rest, FUNCTION_CLOSE) {
            Err(Reading::NoCall) => {}
            after => return Ok((Call { name: tool.name.clone(), arguments }, after?)),
        }
        let (key, body) = name_after(rest, PARAMETER_OPEN)?;
        let ends_value = |&end: &usize| {
            let after = body[end + PARAMETER_CLOSE.len()..].trim_start();
            after.starts_with(PARAMETER_OPEN) || after.starts_with(FUNCTION_CLOSE)
        };
        let end = body
            .match_indices(PARAMETER_CLOSE)
            .map(|(end, _)| end)
            .find(ends_value)
            .ok_or(Reading::Unfinished)?;
        let value = body[..end].strip_prefix('\n').unwrap_or(&body[..end]);
        let value = value.strip_suffix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), typed(value, &tool.properties()[key], &tool.parameters));
        rest = &body[end + PARAMETER_CLOSE.len()..];
    }
}
