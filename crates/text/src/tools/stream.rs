//! Reading a call while it is written. What has been given out cannot be taken back, so this is only for calls that a
//! grammar holds.

use super::syntax::{Mismatch, expect_all, read_head};
use super::xml::XmlReader;
use super::{CALL_CLOSE, CallSyntax, Tool};

/// A call whose name is known.
#[derive(Clone)]
pub struct CallStream {
    /// The index of its tool.
    pub tool: usize,
    reader: Reader,
}

#[derive(Clone)]
enum Reader {
    Json(JsonReader),
    Xml(XmlReader),
}

impl CallStream {
    /// Reads the `text` after an opening tag up to the first argument, and gives the rest.
    pub fn start<'a>(text: &'a str, tools: &[Tool]) -> Result<(Self, &'a str), Mismatch> {
        let (tool, syntax, rest) = read_head(text, tools)?;
        Ok(match syntax {
            CallSyntax::Json => {
                (Self { tool, reader: Reader::Json(JsonReader::default()) }, expect_all(rest, &["{"])?)
            }
            CallSyntax::Xml => (Self { tool, reader: Reader::Xml(XmlReader::new(&tools[tool])) }, rest),
        })
    }

    /// Takes what is certain from the front of `text`, and adds it to `json`, which gets all but the arguments' braces.
    /// It succeeds at the end of the call.
    pub fn read(&mut self, tools: &[Tool], text: &mut &str, json: &mut String) -> Result<(), Mismatch> {
        match &mut self.reader {
            Reader::Json(reader) => reader.read(text, json),
            Reader::Xml(reader) => reader.read(&tools[self.tool], text, json),
        }
    }
}

/// Passes JSON through, and finds the brace that closes it.
#[derive(Clone, Default)]
struct JsonReader {
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
}

impl JsonReader {
    fn read(&mut self, text: &mut &str, json: &mut String) -> Result<(), Mismatch> {
        while let Some(char) = text.chars().next().filter(|&char| self.is_inside(char)) {
            match char {
                '\t' | '\r' | '\n' if self.is_in_string => json.extend(char.escape_default()),
                _ => json.push(char),
            }
            *text = &text[char.len_utf8()..];
        }
        expect_all(text, &["}", "}", CALL_CLOSE]).map(|rest| *text = rest)
    }

    /// Follows one more character, unless that closes the arguments.
    fn is_inside(&mut self, char: char) -> bool {
        match char {
            _ if self.is_escaped => self.is_escaped = false,
            '"' => self.is_in_string = !self.is_in_string,
            _ if self.is_in_string => self.is_escaped = char == '\\',
            '{' | '[' => self.depth += 1,
            '}' | ']' if self.depth == 0 => return false,
            '}' | ']' => self.depth -= 1,
            _ => {}
        }
        true
    }
}
