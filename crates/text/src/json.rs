//! Helpers for JSON values that requests, schemas and templates share.

use std::fmt;

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::{Map, Value as Json};

/// Up to this size, every whole number is an exact `f64`.
const LARGEST_EXACT: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

/// Roughly the memory that `value` takes, with all that it holds.
pub fn json_bytes(value: &Json) -> usize {
    let held = match value {
        Json::String(text) => text.len(),
        Json::Array(items) => items.iter().map(json_bytes).sum(),
        Json::Object(fields) => {
            fields.iter().map(|(key, value)| size_of::<String>() + key.len() + json_bytes(value)).sum()
        }
        Json::Null | Json::Bool(_) | Json::Number(_) => 0,
    };
    size_of::<Json>() + held
}

/// The whole number that `value` is, however it was spelled: `40`, `40.0` or `4e1`.
pub fn whole_number(value: &Json) -> Option<i64> {
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() <= LARGEST_EXACT;
    value.as_i64().or_else(|| value.as_f64().filter(is_whole).map(|number| number as i64))
}

/// The whole members at the start of an object's JSON, which may be cut off anywhere.
pub fn leading_members(json: &str) -> Map<String, Json> {
    struct Collector<'a>(&'a mut Map<String, Json>);

    impl<'de> Visitor<'de> for Collector<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<(), A::Error> {
            while let Some((key, value)) = members.next_entry()? {
                self.0.insert(key, value);
            }
            Ok(())
        }
    }

    let mut members = Map::new();
    // The error is the cut.
    let _ = serde_json::Deserializer::from_str(json).deserialize_map(Collector(&mut members));
    members
}
