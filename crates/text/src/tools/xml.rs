//! Turns the arguments of an XML call into JSON, as they are written.
//!
//! A string may hold any tag. So `</parameter>` ends a value only if the call's next tag follows it, and only at the start or
//! the end of a line, unless the value began on the line of its name. The grammars end a value at the same place.

use serde_json::{Value as Json, json};

use super::object::ObjectSchema;
use super::parameter::{Encoding, Parameter};
use super::schema::{alternatives, listed};
use super::syntax::{Mismatch, begun_len, expect, expect_all, name_after, trim_blank};
use super::{CALL_CLOSE, FUNCTION_CLOSE, PARAMETER_CLOSE, PARAMETER_OPEN, Tool};

#[derive(Clone)]
pub struct XmlReader {
    /// The branches of the tool's schema that the arguments so far fit. A tag such as `kind` often settles the others' types.
    branches: Vec<ObjectSchema>,
    is_union: bool,
    /// The argument that is being read.
    value: Option<OpenValue>,
    has_members: bool,
}

#[derive(Clone)]
struct OpenValue {
    name: String,
    parameter: Parameter,
    /// Whether it began on the line of its name; `None` before its first character.
    is_inline: Option<bool>,
    /// Set once its first part has been written out.
    encoding: Option<Encoding>,
}

impl XmlReader {
    pub fn new(tool: &Tool) -> Self {
        let branches = ObjectSchema::branches(&tool.parameters);
        Self { is_union: branches.len() > 1, branches, value: None, has_members: false }
    }

    /// Takes what is certain from the front of `text`, and adds it to `json`, which gets no braces. It succeeds at the
    /// end of the call.
    pub fn read(&mut self, tool: &Tool, text: &mut &str, json: &mut String) -> Result<(), Mismatch> {
        loop {
            self.read_value(&tool.parameters, text, json)?;
            match expect_all(text, &[FUNCTION_CLOSE, CALL_CLOSE]) {
                Err(Mismatch::Wrong) => {}
                end => return end.map(|rest| *text = rest),
            }
            let name;
            (name, *text) = name_after(text, PARAMETER_OPEN)?;
            let union = self.is_union.then(|| ObjectSchema::union(self.branches.iter()));
            let parameter =
                Parameter::new(union.as_ref().unwrap_or(&self.branches[0]), name, &tool.parameters);
            self.value =
                Some(OpenValue { name: name.to_owned(), parameter, is_inline: None, encoding: None });
        }
    }

    /// Reads on in any open value, and succeeds at its end.
    fn read_value(&mut self, root: &Json, text: &mut &str, json: &mut String) -> Result<(), Mismatch> {
        let Some(value) = &mut self.value else { return Ok(()) };
        let first = text.chars().next().ok_or(Mismatch::Unfinished)?;
        let (end, is_whole) = value_end(text, *value.is_inline.get_or_insert(first != '\n'));
        let before_tag = &text[..end];
        let opening = usize::from(value.encoding.is_none() && before_tag.starts_with('\n'));
        let mut part = before_tag[opening..].strip_suffix('\n').unwrap_or(&before_tag[opening..]);

        let mut write_name = |json: &mut String| {
            let separator = if std::mem::replace(&mut self.has_members, true) { "," } else { "" };
            *json += &format!("{separator}{}:", json!(value.name));
        };
        if value.encoding.is_none() && is_whole {
            if let Some(whole) = value.parameter.to_json(part, root) {
                write_name(json);
                *json += &whole;
                // A string that might have been streamed must not count, or the result would depend on how the text was cut.
                if !value.parameter.takes_any_string() {
                    keep_fitting(&mut self.branches, &value.name, &whole, root);
                }
            }
        } else {
            let mut taken = opening;
            if value.encoding.is_none() {
                let encoding = value.parameter.encoding(part).ok_or(Mismatch::Unfinished)?;
                write_name(json);
                if encoding == Encoding::String {
                    json.push('"');
                } else {
                    taken += part.len() - part.trim_start().len();
                    part = part.trim_start();
                }
                value.encoding = Some(encoding);
            }
            if value.encoding == Some(Encoding::String) {
                let quoted = Json::from(part).to_string();
                *json += &quoted[1..quoted.len() - usize::from(!is_whole)];
            } else {
                part = part.trim_end();
                *json += part;
            }
            if !is_whole {
                *text = &text[taken + part.len()..];
                return Err(Mismatch::Unfinished);
            }
        }
        *text = &text[end + PARAMETER_CLOSE.len()..];
        self.value = None;
        Ok(())
    }
}

/// Drops the branches that list other values for an argument, unless that would leave none.
fn keep_fitting(branches: &mut Vec<ObjectSchema>, name: &str, json: &str, root: &Json) {
    let Some(value) = (branches.len() > 1).then(|| serde_json::from_str::<Json>(json).ok()).flatten() else {
        return;
    };
    let fits = |branch: &ObjectSchema| {
        let listing = alternatives(branch.schema_of(name), root);
        listing.iter().any(|alternative| listed(alternative).is_none_or(|values| values.contains(&&value)))
    };
    if branches.iter().any(fits) {
        branches.retain(fits);
    }
}

/// Where the value's closing tag is, and `true`; or else the first place where it may yet turn out to be.
fn value_end(text: &str, is_inline: bool) -> (usize, bool) {
    for (start, _) in text.match_indices(PARAMETER_CLOSE) {
        let after = &text[start + PARAMETER_CLOSE.len()..];
        let next = trim_blank(after);
        let ends_line = next.is_empty() || after[..after.len() - next.len()].contains('\n');
        if !is_inline && !ends_line && !text[..start].ends_with('\n') {
            continue;
        }
        match (expect(next, PARAMETER_OPEN), expect_all(next, &[FUNCTION_CLOSE, CALL_CLOSE])) {
            (Ok(_), _) | (_, Ok(_)) => return (start, true),
            (Err(Mismatch::Wrong), Err(Mismatch::Wrong)) => {}
            _ => return (start, false),
        }
    }
    (text.len() - begun_len(text, PARAMETER_CLOSE), false)
}
