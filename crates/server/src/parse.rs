//! From JSON to the routes' types, with errors that name the field.

use std::fmt::Display;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_path_to_error::Segment;
use shohin_text::whole_number;

use crate::error::{ApiError, Result};

/// Reads a `T` from a JSON value, or from a reference to one.
pub fn parse<'de, T: Deserialize<'de>>(value: impl Deserializer<'de>) -> Result<T> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        let text = error.inner().to_string();
        let fault = if let Some(name) = text.strip_prefix("missing field `") {
            ApiError::required(name.trim_end_matches('`'))
        } else if text.contains(", expected struct ") {
            // The struct's name would mean nothing to a client.
            ApiError::invalid("expected an object")
        } else {
            ApiError::invalid(format!("{text:.300}"))
        };
        error.path().iter().rev().fold(fault, |fault, segment| match segment {
            Segment::Seq { index } => fault.within(format_args!("[{index}]")),
            Segment::Map { key } => fault.within(key),
            Segment::Enum { .. } | Segment::Unknown => fault,
        })
    })
}

/// Reads the value of the field `name`.
pub fn parse_field<'de, T: Deserialize<'de>>(name: &str, value: impl Deserializer<'de>) -> Result<T> {
    parse(value).map_err(|error| error.within(name))
}

/// Converts each item of the list `name`, and names the item in any error.
pub fn each<T, U>(name: &str, items: Vec<T>, mut convert: impl FnMut(T) -> Result<U>) -> Result<Vec<U>> {
    let converted = items.into_iter().enumerate();
    converted
        .map(|(index, item)| convert(item).map_err(|error| error.within(format_args!("{name}[{index}]"))))
        .collect()
}

/// A whole number from `MIN` to `MAX`. Many clients have only one type of number, and write 40 as 40.0.
#[derive(Clone, Copy)]
pub struct Int<const MIN: i64, const MAX: i64 = { i64::MAX }>(pub i64);

impl<const MIN: i64, const MAX: i64> Int<MIN, MAX> {
    /// The number as a count; `None` if it is negative, which means no limit or the default.
    pub fn count(self) -> Option<usize> {
        self.0.try_into().ok()
    }
}

impl<'de, const MIN: i64, const MAX: i64> Deserialize<'de> for Int<MIN, MAX> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        let number = whole_number(&value).ok_or_else(|| {
            D::Error::custom(format!("expected a whole number, not {:.40}", value.to_string()))
        })?;
        check_range(number, MIN, MAX).map(Self).map_err(D::Error::custom)
    }
}

/// Checks the range of the field `name`, if it was given.
pub fn within(name: &str, number: Option<f32>, min: f32, max: f32) -> Result<Option<f32>> {
    number
        .map(|number| check_range(number, min, max))
        .transpose()
        .map_err(|fault| ApiError::field(name, fault))
}

fn check_range<T: PartialOrd + Display>(number: T, min: T, max: T) -> std::result::Result<T, String> {
    if number < min {
        Err(format!("must be at least {min}, not {number}"))
    } else if number > max {
        Err(format!("must be at most {max}, not {number}"))
    } else {
        Ok(number)
    }
}

/// An object whose `type` says which other fields it has. serde's own `tag` would lose the names of those in errors.
#[derive(Deserialize)]
#[serde(transparent)]
pub struct Tagged(pub Map<String, Value>);

impl Tagged {
    pub fn kind(&self) -> Option<&str> {
        self.0.get("type")?.as_str()
    }

    /// Reads it as the variant of the enum `T` that its type names, or `default` if it has no type. `unknown` is the start
    /// of the error for a type that `T` lacks.
    pub fn parse<T: DeserializeOwned>(self, default: Option<&str>, unknown: &str) -> Result<T> {
        let kind: Option<&str> = parse_field("type", self.0.get("type").unwrap_or(&Value::Null))?;
        let kind = kind.or(default).ok_or_else(|| ApiError::required("type"))?.to_owned();
        parse(Value::from_iter([(kind.clone(), self.0)])).map_err(|error| {
            if error.message.starts_with("unknown variant") {
                ApiError::field("type", format!("{unknown}, not {kind:?}"))
            } else {
                error
            }
        })
    }
}
