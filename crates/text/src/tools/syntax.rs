//! Reading the tags and the punctuation of a call, from a text that may end anywhere.

use super::{CallSyntax, FUNCTION_OPEN, Tool};

/// Why a text is not what was looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mismatch {
    /// More text could make it so.
    Unfinished,
    Wrong,
}

/// Reads the `text` after an opening tag up to the arguments. Gives the index of the tool, and the rest.
pub fn read_head<'a>(text: &'a str, tools: &[Tool]) -> Result<(usize, CallSyntax, &'a str), Mismatch> {
    if !trim_blank(text).starts_with('{') {
        let (name, rest) = name_after(text, FUNCTION_OPEN)?;
        return Ok((find(tools, name)?, CallSyntax::Xml, rest));
    }
    let (name, rest) =
        expect_all(text, &["{", "\"name\"", ":", "\""])?.split_once('"').ok_or(Mismatch::Unfinished)?;
    Ok((find(tools, name)?, CallSyntax::Json, expect_all(rest, &[",", "\"arguments\"", ":"])?))
}

/// `text` without the whitespace that a grammar allows between tags.
pub fn trim_blank(text: &str) -> &str {
    text.trim_start_matches([' ', '\t', '\r', '\n'])
}

/// What follows `tag`, which must come next, apart from whitespace.
pub fn expect<'a>(text: &'a str, tag: &str) -> Result<&'a str, Mismatch> {
    let text = trim_blank(text);
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Mismatch::Unfinished } else { Mismatch::Wrong })
}

pub fn expect_all<'a>(text: &'a str, tags: &[&str]) -> Result<&'a str, Mismatch> {
    tags.iter().try_fold(text, |text, tag| expect(text, tag))
}

/// The name in a tag such as `<function=NAME>`, and what follows that.
pub fn name_after<'a>(text: &'a str, tag: &str) -> Result<(&'a str, &'a str), Mismatch> {
    expect(text, tag)?.split_once('>').ok_or(Mismatch::Unfinished)
}

pub fn find(tools: &[Tool], name: &str) -> Result<usize, Mismatch> {
    tools.iter().position(|tool| tool.name == name).ok_or(Mismatch::Wrong)
}

/// The length of the longest start of `tag`, short of all of it, that `text` ends with.
pub fn begun_len(text: &str, tag: &str) -> usize {
    (1..tag.len()).rev().find(|&len| text.ends_with(&tag[..len])).unwrap_or(0)
}
