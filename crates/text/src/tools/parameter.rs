//! One argument of an XML call. Its strings have no quotes, so only its schema tells `12` from `"12"`.

use serde_json::{Value as Json, json};

use super::object::ObjectSchema;
use super::schema::{Alternative, allows, alternatives, kind, listed};
use super::validate::fits;

/// How one template writes these in a chat's history, and so how its models may.
pub const PYTHON_WORDS: [(&str, Json); 3] =
    [("True", Json::Bool(true)), ("False", Json::Bool(false)), ("None", Json::Null)];

/// What is known of an argument before its text is read.
#[derive(Clone)]
pub struct Parameter {
    pub alternatives: Vec<Alternative>,
    pub is_required: bool,
    /// Whether a grammar holds it to those. Otherwise they only say how its text is read.
    pub is_enforced: bool,
}

/// How the text of an argument becomes JSON.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// It is the content of a string.
    String,
    /// It is JSON already.
    Json,
}

impl Parameter {
    pub fn new(object: &ObjectSchema, name: &str, root: &Json) -> Self {
        Self {
            alternatives: alternatives(object.schema_of(name), root),
            is_required: object.is_required(name),
            is_enforced: object.is_certain_of(name),
        }
    }

    /// Whether its value may be a string that the schema does not list.
    pub fn takes_any_string(&self) -> bool {
        self.alternatives.iter().any(|alternative| is_open(alternative, "string"))
    }

    /// Whether a grammar holds an array or an object to JSON here, since no string could be mistaken for one.
    pub fn holds_containers_to_json(&self) -> bool {
        let mut texts = self.alternatives.iter().filter_map(listed).flatten().filter_map(Json::as_str);
        self.is_enforced
            && !self.takes_any_string()
            && !texts.any(|text| text.trim_start().starts_with(['[', '{']))
    }

    /// The encoding of any value that begins with `start`, if that is certain already.
    pub fn encoding(&self, start: &str) -> Option<Encoding> {
        let start = start.trim();
        let takes =
            |name: &str| self.alternatives.iter().any(|other| kind(other).is_none_or(|kind| kind == name));
        let may_be_other = match start.chars().next()? {
            '[' | '{' if self.holds_containers_to_json() => return Some(Encoding::Json),
            '[' => takes("array"),
            '{' => takes("object"),
            '-' | '0'..='9' => start.chars().all(|char| char.is_ascii_digit() || "+-.eE".contains(char)),
            _ => {
                ["true", "false", "null", "True", "False", "None"].iter().any(|word| word.starts_with(start))
            }
        };
        (!may_be_other && self.takes_any_string()).then_some(Encoding::String)
    }

    /// The JSON for a whole `text`: the value that it spells if the schema allows that, and else the text as a string.
    /// `None` if the text says that the argument is not given.
    pub fn to_json(&self, text: &str, root: &Json) -> Option<String> {
        let is_allowed =
            |value: &Json| self.alternatives.iter().any(|alternative| allows(alternative, value));
        let string = json!(text);
        let trimmed = text.trim();
        if trimmed.is_empty() && !is_allowed(&string) {
            return self.is_required.then(|| "null".to_owned());
        }
        let spelled = match PYTHON_WORDS.into_iter().find(|(word, _)| *word == trimmed) {
            Some((_, value)) => Some((value.to_string(), value)),
            // The spelling is kept, since a number may have more digits than an `f64`.
            None => serde_json::from_str(trimmed).ok().map(|value| (trimmed.to_owned(), value)),
        };
        Some(match spelled {
            Some((json, value))
                if !value.is_string() && (!is_allowed(&string) || fits(&value, &self.alternatives, root)) =>
            {
                json
            }
            _ => string.to_string(),
        })
    }
}

/// Whether an alternative allows values of the type `name` without listing them.
pub fn is_open(alternative: &Alternative, name: &str) -> bool {
    kind(alternative).is_none_or(|kind| kind == name) && listed(alternative).is_none()
}
