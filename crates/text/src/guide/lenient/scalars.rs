//! Regular expressions for JSON's strings and numbers, in every spelling.

use std::fmt::Write;

use serde_json::{Number, Value as Json};

use super::pattern;
use crate::tools::schema::{Alternative, count, kind, listed};
use crate::whole_number;

/// A range with more whole numbers than this is not spelled out, and so not enforced.
const MAX_RANGE: i64 = 256;
/// A longer list of values is not spelled out, and only its types are enforced.
const MAX_LISTED_BYTES: usize = 16 << 10;
/// A greater limit on a length is left to the client.
const MAX_COUNT: u64 = 10_000;

/// An exponent stays within what an `f64` holds, or the call could not be read.
pub const NUMBERS: &str = r"
WHOLE: /-?(0|[1-9][0-9]*)/
POWER: /[eE]\+?0{0,2}([12]?[0-9]?[0-9]|30[0-8])/
INTEGER: WHOLE (/\.0{1,8}/ | /\.[0-9]+/? POWER)?
NUMBER: WHOLE /\.[0-9]+/? (POWER | /[eE]-[0-9]+/)?
";
const SHORT_ESCAPES: [(char, char); 8] = [
    ('"', '"'),
    ('\\', '\\'),
    ('/', '/'),
    ('\x08', 'b'),
    ('\x0c', 'f'),
    ('\n', 'n'),
    ('\r', 'r'),
    ('\t', 't'),
];

/// One character of a string. A bare line break is no valid JSON, but refusing it would cut the text short, so the reader
/// escapes it.
pub fn character() -> String {
    format!(r"([^\x22\x5c\x00-\x1f]|[\t\r\n]|{})", pattern::ESCAPE)
}

/// The values that an alternative lists, unless there are none or too many to spell out.
pub fn short_list(alternative: &Alternative) -> Option<Vec<&Json>> {
    let bytes = |values: &[&Json]| values.iter().map(|value| value.to_string().len()).sum::<usize>();
    listed(alternative).filter(|values| (1..=MAX_LISTED_BYTES).contains(&bytes(values)))
}

/// Lark terminals for the values of an alternative that are neither arrays nor objects.
pub fn scalars(alternative: &Alternative, with_strings: bool) -> Vec<String> {
    if let Some(values) = short_list(alternative) {
        let spell = |value: &Json| match value {
            Json::String(text) if with_strings => Some(any_spelling(text)),
            Json::Null | Json::Bool(_) => Some(value.to_string()),
            Json::Number(number) => Some(number_spellings(number)),
            _ => None,
        };
        let spellings = Vec::from_iter(values.into_iter().filter_map(spell));
        return Vec::from_iter((!spellings.is_empty()).then(|| format!("/{}/", spellings.join("|"))));
    }
    if let Some(numbers) = short_range(alternative) {
        let spellings = Vec::from_iter(numbers.into_iter().map(|number| number_spellings(&number.into())));
        return vec![format!("/{}/", spellings.join("|"))];
    }
    let string = match (pattern::in_json(alternative), counts(alternative, "minLength", "maxLength")) {
        (Some(regex), _) => format!("/\\x22{regex}\\x22/"),
        (None, (0, None)) => "STRING".to_owned(),
        (None, (least, most)) => format!("/\\x22{}\\x22/", repeat(&character(), least, most)),
    };
    let types =
        [("null", "\"null\""), ("boolean", "/true|false/"), ("integer", "INTEGER"), ("number", "NUMBER")];
    let types = types.into_iter().chain(with_strings.then_some(("string", string.as_str())));
    let allowed = types.filter(|(name, _)| kind(alternative).is_none_or(|kind| kind == *name));
    allowed.map(|(_, terminal)| terminal.to_owned()).collect()
}

/// The integers that an alternative allows, if there are few.
fn short_range(alternative: &Alternative) -> Option<Vec<i64>> {
    let number = |keyword: &str| whole_number(alternative.get(keyword)?);
    let least = number("minimum").or(number("exclusiveMinimum").map(|bound| bound.saturating_add(1)))?;
    let most = number("maximum").or(number("exclusiveMaximum").map(|bound| bound.saturating_sub(1)))?;
    let step = number("multipleOf").filter(|&step| step > 0).unwrap_or(1);
    let is_short = kind(alternative) == Some("integer") && most.saturating_sub(least) < MAX_RANGE;
    let numbers = is_short.then(|| Vec::from_iter((least..=most).filter(|number| number % step == 0)));
    numbers.filter(|numbers| !numbers.is_empty())
}

/// The least and the greatest size that an alternative allows, as far as those are enforced.
pub fn counts(alternative: &Alternative, min_keyword: &str, max_keyword: &str) -> (u64, Option<u64>) {
    let least = count(alternative, min_keyword).unwrap_or(0).min(MAX_COUNT);
    (least, count(alternative, max_keyword).filter(|most| (least..=MAX_COUNT).contains(most)))
}

/// `item` so many times, in the notation that Lark and regular expressions share.
pub fn repeat(item: &str, least: u64, most: Option<u64>) -> String {
    match most {
        Some(0) => String::new(),
        Some(most) => format!("{item}{{{least},{most}}}"),
        None => format!("{item}{{{least},}}"),
    }
}

/// A regular expression for `text` as a JSON string, with each character as it is or escaped.
pub fn any_spelling(text: &str) -> String {
    let exactly = |char: char| format!("\\x{{{:x}}}", u32::from(char));
    let mut regex = r"\x22".to_owned();
    for char in text.chars() {
        let units: String =
            char.encode_utf16(&mut [0; 2]).iter().map(|unit| format!(r"\x5cu(?i:{unit:04x})")).collect();
        let mut spellings = vec![units];
        if let Some(&(_, letter)) = SHORT_ESCAPES.iter().find(|(escaped, _)| *escaped == char) {
            spellings.push(format!(r"\x5c{}", exactly(letter)));
        }
        if char >= ' ' && char != '"' && char != '\\' {
            spellings.push(exactly(char));
        }
        let _ = write!(regex, "({})", spellings.join("|"));
    }
    regex + r"\x22"
}

/// A regular expression for a number, in decimal or in scientific notation, and with any zeros after its last digit.
fn number_spellings(number: &Number) -> String {
    let with_zeros = |digits: &str| match digits.contains('.') {
        true => format!("{}0{{0,8}}", regex::escape(digits)),
        false => format!(r"{digits}(\.0{{1,8}})?"),
    };
    let value = number.as_f64().unwrap_or_default();
    let decimal = if number.is_f64() { value.to_string() } else { number.to_string() };
    let scientific = format!("{value:e}");
    let (mantissa, exponent) = scientific.split_once('e').expect("that format has an exponent");
    let exponent =
        exponent.strip_prefix('-').map_or(format!(r"\+?0?{exponent}"), |digits| format!("-0?{digits}"));
    format!("{}|{}[eE]{exponent}", with_zeros(&decimal), with_zeros(mantissa))
}
