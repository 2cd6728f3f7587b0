//! From a schema's `pattern` to a regular expression that accepts at least the same strings, however they are escaped.
//!
//! Clients disagree on whether `\w` and `\d` cover other scripts, so a class with any character beyond ASCII takes all of those.

use regex_syntax::hir::{Class, Hir, HirKind, Look};

use super::scalars::repeat;
use crate::tools::schema::Alternative;

/// A longer pattern is left to the client.
const MAX_BYTES: usize = 1024;
/// Any escape of JSON. A surrogate comes only in a pair, or the call could not be read.
pub const ESCAPE: &str = concat!(
    r"\x5c[\x22\x5c\x2fbfnrt]|\x5cu([0-9a-ce-fA-CE-F][0-9a-fA-F]{3}|[dD][0-7][0-9a-fA-F]{2}",
    r"|[dD][89abAB][0-9a-fA-F]{2}\x5cu[dD][c-fC-F][0-9a-fA-F]{2})",
);

/// For the inside of a JSON string; `None` if the alternative has no pattern that can be enforced.
pub fn in_json(alternative: &Alternative) -> Option<String> {
    translate(&parse(alternative)?, &|ranges| {
        let bare = class(ranges, |char| char >= ' ' && char != '"' && char != '\\');
        Some(bare.map_or(format!("({ESCAPE})"), |bare| format!("({bare}|{ESCAPE})")))
    })
}

/// For the text of an XML argument. `None` also if such a text could hold a tag, which would hide where it ends.
pub fn in_xml(alternative: &Alternative) -> Option<String> {
    translate(&parse(alternative)?, &|ranges| class(ranges, |_| true).filter(|_| !has(ranges, '<')))
}

/// Only a pattern for the whole string is of use. Any other is known to be broken only when the string ends.
fn parse(alternative: &Alternative) -> Option<Hir> {
    let pattern = alternative.get("pattern")?.as_str().filter(|pattern| pattern.len() <= MAX_BYTES)?;
    regex_syntax::parse(pattern).ok().filter(|hir| {
        hir.properties().look_set_prefix().contains(Look::Start)
            && hir.properties().look_set_suffix().contains(Look::End)
    })
}

type Ranges<'a> = &'a [(char, char)];

/// `one_of` gives the expression for one character out of some ranges.
fn translate(hir: &Hir, one_of: &dyn Fn(Ranges<'_>) -> Option<String>) -> Option<String> {
    let all = |parts: &[Hir]| parts.iter().map(|part| translate(part, one_of)).collect::<Option<Vec<_>>>();
    let regex = match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => String::new(),
        HirKind::Literal(literal) => str::from_utf8(&literal.0)
            .ok()?
            .chars()
            .map(|char| one_of(&[(char, char)]))
            .collect::<Option<_>>()?,
        HirKind::Class(Class::Unicode(class)) => {
            one_of(&Vec::from_iter(class.iter().map(|range| (range.start(), range.end()))))?
        }
        HirKind::Class(Class::Bytes(_)) => return None,
        HirKind::Repetition(times) => {
            repeat(&translate(&times.sub, one_of)?, times.min.into(), times.max.map(u64::from))
        }
        HirKind::Capture(group) => translate(&group.sub, one_of)?,
        HirKind::Concat(parts) => all(parts)?.concat(),
        HirKind::Alternation(parts) => all(parts)?.join("|"),
    };
    Some(format!("({regex})"))
}

/// A class of the characters in `ranges` that `is_kept`; `None` if there are none.
fn class(ranges: Ranges<'_>, is_kept: fn(char) -> bool) -> Option<String> {
    let ascii = ('\0'..='\x7f').filter(|&char| is_kept(char) && has(ranges, char));
    let mut members: String = ascii.map(|char| format!(r"\x{:02x}", u32::from(char))).collect();
    if ranges.iter().any(|(_, last)| !last.is_ascii()) {
        members += r"\x{80}-\x{10ffff}";
    }
    (!members.is_empty()).then(|| format!("[{members}]"))
}

fn has(ranges: Ranges<'_>, char: char) -> bool {
    ranges.iter().any(|&(first, last)| (first..=last).contains(&char))
}
