//! The metadata under one prefix.

use shohin_formats::{Error, FromValue, Metadata, Result};

#[derive(Clone, Copy)]
pub struct MetadataKeys<'a> {
    metadata: &'a Metadata,
    pub prefix: &'a str,
}

impl<'a> MetadataKeys<'a> {
    pub fn new(metadata: &'a Metadata, prefix: &'a str) -> Self {
        Self { metadata, prefix }
    }

    pub fn get<T: FromValue<'a>>(&self, key: &str) -> Result<Option<T>> {
        self.metadata.get(&format!("{}.{key}", self.prefix))
    }

    pub fn require<T: FromValue<'a>>(&self, key: &str) -> Result<T> {
        self.metadata.require(&format!("{}.{key}", self.prefix))
    }

    /// A number above zero, which must be there unless it has a default.
    pub fn positive<T: FromValue<'a> + Default + PartialOrd>(
        &self,
        key: &str,
        default: Option<T>,
    ) -> Result<T> {
        let value = match default {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.require(key)?,
        };
        if value > T::default() { Ok(value) } else { Err(self.malformed(key, "is not above zero")) }
    }

    /// Refuses unimplemented settings, unless each is absent or has its neutral value.
    pub fn refuse_unless_neutral(&self, settings: &[(&str, f32)]) -> Result<()> {
        for &(key, neutral) in settings {
            if let Some(value) = self.get::<f32>(key)?.filter(|&value| value != neutral) {
                return Err(self.unsupported(key, value));
            }
        }
        Ok(())
    }

    pub fn malformed(&self, key: &str, fault: &str) -> Error {
        Error::Malformed(format!("the key {}.{key} {fault}", self.prefix))
    }

    pub fn unsupported(&self, key: &str, value: impl std::fmt::Display) -> Error {
        Error::Unsupported(format!(
            "{}.{key} is {value}, which is not supported; use a file without it",
            self.prefix
        ))
    }
}
