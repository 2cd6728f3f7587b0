//! A model's keys and values.

use std::collections::BTreeMap;
use std::fmt;

use crate::{Error, Result};

/// A metadata value. Integers of every width share one variant, since writers disagree on which width to use.
#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    /// An integer. Unsigned ones above `i64::MAX` saturate.
    Int(i64),
    /// A floating-point number.
    Float(f64),
    /// A flag.
    Bool(bool),
    /// Text.
    String(String),
    /// A list of values of one kind.
    Array(Vec<Value>),
}

/// A model's keys and values, in the order of the keys.
#[derive(Clone, Debug, Default)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    /// Sets `key`, and returns what it held.
    pub fn insert(&mut self, key: impl Into<String>, value: impl Into<Value>) -> Option<Value> {
        self.0.insert(key.into(), value.into())
    }

    /// Removes `key`, and returns what it held.
    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.0.remove(key)
    }

    /// Removes the keys that start with `prefix`, and returns them.
    pub fn take(&mut self, prefix: &str) -> Vec<(String, Value)> {
        self.0.extract_if(.., |key, _| key.starts_with(prefix)).collect()
    }

    /// Whether `key` is there.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// Sets all of `other`'s keys.
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Every key with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// The value of `key`, if it is there. A value of another kind is an error.
    pub fn get<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        let wrong =
            |value| Error::Malformed(format!("the key {key} holds {value}, which is not {}", T::KIND));
        self.0.get(key).map(|value| T::from_value(value).ok_or_else(|| wrong(value))).transpose()
    }

    /// The value of a key that must be there.
    pub fn require<'a, T: FromValue<'a>>(&'a self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| Error::Malformed(format!("the key {key} is missing")))
    }
}

/// A type that a [`Value`] can be read as.
pub trait FromValue<'a>: Sized {
    /// The type in words, for error messages.
    const KIND: &'static str;

    /// The value, if it is of this type.
    fn from_value(value: &'a Value) -> Option<Self>;
}

macro_rules! read_as {
    ($($type:ty, $kind:literal, $($pattern:pat => $read:expr),+;)+) => {$(
        impl<'a> FromValue<'a> for $type {
            const KIND: &'static str = $kind;

            fn from_value(value: &'a Value) -> Option<Self> {
                match value {
                    $($pattern => $read,)+
                    _ => None,
                }
            }
        }
    )+};
}

read_as! {
    i64, "an integer", Value::Int(n) => Some(*n);
    usize, "a count", Value::Int(n) => i32::try_from(*n).ok()?.try_into().ok();
    f32, "a finite number", Value::Float(x) => Some(*x as f32).filter(|x| x.is_finite()), Value::Int(n) => Some(*n as f32);
    bool, "true or false", Value::Bool(flag) => Some(*flag);
    &'a str, "text", Value::String(text) => Some(text);
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Vec<T> {
    const KIND: &'static str = "a list of the expected kind";

    fn from_value(value: &'a Value) -> Option<Self> {
        match value {
            Value::Array(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }
}

macro_rules! made_from {
    ($($name:ident: $type:ty => $value:expr;)+) => {$(
        impl From<$type> for Value {
            fn from($name: $type) -> Self {
                $value
            }
        }
    )+};
}

made_from! {
    n: usize => Self::Int(n.try_into().unwrap_or(i64::MAX));
    x: f64 => Self::Float(x);
    flag: bool => Self::Bool(flag);
    text: &str => Self::String(text.to_owned());
    text: String => Self::String(text);
}

impl<T: Into<Self>> From<Vec<T>> for Value {
    fn from(items: Vec<T>) -> Self {
        Self::Array(items.into_iter().map(Into::into).collect())
    }
}

/// Formats any value as one short line.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN_CHARS: usize = 60;
        const SHOWN_ITEMS: usize = 4;
        match self {
            Self::Int(n) => write!(f, "{n}"),
            Self::Float(x) => write!(f, "{:?}", *x as f32),
            Self::Bool(flag) => write!(f, "{flag}"),
            Self::String(text) => match text.char_indices().nth(SHOWN_CHARS) {
                Some((end, _)) => write!(f, "{:?}... ({} bytes)", &text[..end], text.len()),
                None => write!(f, "{text:?}"),
            },
            Self::Array(items) => {
                let shown: Vec<_> = items.iter().take(SHOWN_ITEMS).map(Self::to_string).collect();
                write!(f, "[{}", shown.join(", "))?;
                if items.len() > SHOWN_ITEMS {
                    write!(f, ", ...] ({} items)", items.len())
                } else {
                    write!(f, "]")
                }
            }
        }
    }
}
