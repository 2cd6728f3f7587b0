//! Whether a value fits a schema, as far as is needed to tell which branch of a union a model meant.

use serde_json::Value as Json;

use super::object::ObjectSchema;
use super::schema::{Alternative, allows, alternatives, count};

/// The nested values that are looked at. Any beyond them are taken to fit.
const MAX_VALUES: usize = 256;

/// Whether `value` fits any of `branches`, by its type, range, size and members.
pub fn fits(value: &Json, branches: &[Alternative], root: &Json) -> bool {
    Validator { root, values_left: MAX_VALUES }.fits_any(value, branches)
}

struct Validator<'a> {
    root: &'a Json,
    values_left: usize,
}

impl Validator<'_> {
    fn fits_any(&mut self, value: &Json, branches: &[Alternative]) -> bool {
        branches.iter().any(|branch| allows(branch, value) && self.fits_keywords(value, branch))
    }

    fn fits_schema(&mut self, value: &Json, schema: &Json) -> bool {
        self.values_left = self.values_left.saturating_sub(1);
        self.values_left == 0 || self.fits_any(value, &alternatives(schema, self.root))
    }

    fn fits_keywords(&mut self, value: &Json, branch: &Alternative) -> bool {
        match value {
            Json::Number(number) => {
                let order = |keyword: &str| number.as_f64()?.partial_cmp(&branch.get(keyword)?.as_f64()?);
                order("minimum").is_none_or(|order| order.is_ge())
                    && order("maximum").is_none_or(|order| order.is_le())
                    && order("exclusiveMinimum").is_none_or(|order| order.is_gt())
                    && order("exclusiveMaximum").is_none_or(|order| order.is_lt())
            }
            Json::Array(items) => {
                let sizes =
                    count(branch, "minItems").unwrap_or(0)..=count(branch, "maxItems").unwrap_or(u64::MAX);
                let schema = branch.get("items").filter(|_| !branch.contains_key("prefixItems"));
                sizes.contains(&(items.len() as u64))
                    && schema.is_none_or(|schema| items.iter().all(|item| self.fits_schema(item, schema)))
            }
            Json::Object(members) => {
                let object = ObjectSchema::new(branch);
                object.names[..object.required].iter().all(|name| members.contains_key(name))
                    && members.iter().all(|(name, member)| {
                        let is_omitted = member.is_null() && !object.is_required(name);
                        object.may_have(name)
                            && (is_omitted || self.fits_schema(member, object.schema_of(name)))
                    })
            }
            Json::Null | Json::Bool(_) | Json::String(_) => true,
        }
    }
}
