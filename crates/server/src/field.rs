//! A part of a request that knows where it is, so that every complaint can name it.

use std::fmt::Display;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{ApiError, Result};

/// Null means absent, and fields that nobody asks for are ignored.
#[derive(Clone)]
pub struct Field<'a> {
    pub value: &'a Value,
    path: String,
}

impl<'a> Field<'a> {
    pub fn root(value: &'a Value) -> Self {
        Self { value, path: String::new() }
    }

    pub fn get(&self, key: &str) -> Self {
        Self {
            value: &self.value[key],
            path: if self.path.is_empty() { key.to_owned() } else { format!("{}.{key}", self.path) },
        }
    }

    /// The first that is there of some names for one thing.
    pub fn any(&self, keys: &[&str]) -> Self {
        self.get(keys.iter().find(|&&key| !self.value[key].is_null()).unwrap_or(&keys[0]))
    }

    pub fn is_absent(&self) -> bool {
        self.value.is_null()
    }

    pub fn fault(&self, fault: impl Display) -> ApiError {
        ApiError::invalid(format!("{}: {fault:.300}", self.path, fault = fault.to_string()))
    }

    pub fn optional<T: Deserialize<'a>>(&self) -> Result<Option<T>> {
        serde_path_to_error::deserialize(self.value).map_err(|error| {
            match error.path().to_string().as_str() {
                "." => self.fault(error.inner()),
                inner => Self {
                    value: self.value,
                    path: format!("{}.{inner}", self.path).trim_start_matches('.').replace(".[", "["),
                }
                .fault(error.inner()),
            }
        })
    }

    pub fn required<T: Deserialize<'a>>(&self) -> Result<T> {
        self.optional()?.ok_or_else(|| self.fault("this field is required"))
    }

    pub fn flag(&self) -> Result<bool> {
        Ok(self.optional()?.unwrap_or(false))
    }

    pub fn within<T: Deserialize<'a> + PartialOrd + Display>(
        &self,
        range: RangeInclusive<T>,
    ) -> Result<Option<T>> {
        match self.optional()? {
            Some(value) if value < *range.start() => {
                Err(self.fault(format!("must be at least {}, not {value}", range.start())))
            }
            Some(value) if value > *range.end() => {
                Err(self.fault(format!("must be at most {}, not {value}", range.end())))
            }
            value => Ok(value),
        }
    }

    /// Itself, if it is an object or absent.
    pub fn object(self) -> Result<Self> {
        if self.is_absent() || self.value.is_object() {
            Ok(self)
        } else {
            Err(self.fault("expected an object"))
        }
    }

    pub fn entries(&self) -> Result<Map<String, Value>> {
        Ok(self.optional()?.unwrap_or_default())
    }

    /// An absent list is empty.
    pub fn items(&self) -> Result<impl Iterator<Item = Self>> {
        let items = match self.value {
            Value::Array(items) => &items[..],
            Value::Null => &[],
            _ => return Err(self.fault("expected a list")),
        };
        Ok(items
            .iter()
            .enumerate()
            .map(|(index, value)| Self { value, path: format!("{}[{index}]", self.path) }))
    }
}
