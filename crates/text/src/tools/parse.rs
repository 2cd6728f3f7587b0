//! Reading a whole call, which no grammar need have held. Its structure decides where it ends, since an argument may
//! hold any tag.

use serde_json::{Deserializer, Map, Value as Json};

use super::stream::CallStream;
use super::syntax::{Mismatch, begun_len, expect, find, trim_blank};
use super::{CALL_CLOSE, FUNCTION_OPEN, Tool, ToolCall};

/// The call in the `text` after an opening tag, and the length of its text. If that `is_all` there will be, the closing
/// tag may be missing.
pub fn read_call(text: &str, tools: &[Tool], is_all: bool) -> Result<(ToolCall, usize), Mismatch> {
    let is_json = trim_blank(text).starts_with('{');
    if !is_json {
        expect(text, FUNCTION_OPEN)?;
    }
    // Spares a long argument from being read again for each of its tokens.
    if !is_all && !text.contains(CALL_CLOSE) {
        return Err(Mismatch::Unfinished);
    }
    let read = |text: &str| {
        let (call, rest) = if is_json { read_json(text, tools) } else { read_xml(text, tools) }?;
        Ok((call, text.len() - rest.len()))
    };
    match read(text) {
        Err(Mismatch::Unfinished) if is_all => {
            let before_tag = &text[..text.len() - begun_len(text, CALL_CLOSE)];
            let (call, _) = read(&format!("{before_tag}{CALL_CLOSE}")).map_err(|_| Mismatch::Unfinished)?;
            Ok((call, text.len()))
        }
        outcome => outcome,
    }
}

fn read_json<'a>(text: &'a str, tools: &[Tool]) -> Result<(ToolCall, &'a str), Mismatch> {
    let mut values = Deserializer::from_str(text).into_iter::<Json>();
    let mut object = match values.next() {
        Some(Ok(object)) => object,
        Some(Err(error)) if !error.is_eof() => return Err(Mismatch::Wrong),
        _ => return Err(Mismatch::Unfinished),
    };
    let tool = &tools[find(tools, object["name"].as_str().unwrap_or_default())?];
    let arguments = match object["arguments"].take() {
        Json::Null => Map::new(),
        Json::Object(arguments) => arguments,
        other => other.as_str().and_then(|text| serde_json::from_str(text).ok()).ok_or(Mismatch::Wrong)?,
    };
    Ok((ToolCall::new(&tool.name, arguments), expect(&text[values.byte_offset()..], CALL_CLOSE)?))
}

fn read_xml<'a>(text: &'a str, tools: &[Tool]) -> Result<(ToolCall, &'a str), Mismatch> {
    let (mut stream, mut rest) = CallStream::start(text, tools)?;
    let mut members = String::new();
    stream.read(tools, &mut rest, &mut members)?;
    let arguments = serde_json::from_str(&format!("{{{members}}}")).map_err(|_| Mismatch::Wrong)?;
    Ok((ToolCall::new(&tools[stream.tool].name, arguments), rest))
}
