//! Reading JSON schemas: their unions, references and types.

use serde_json::{Map, Value as Json, json};

use crate::{json_bytes, whole_number};

/// References and unions followed for one value. There may be cycles.
const MAX_STEPS: usize = 256;
/// The memory that one value's alternatives may take. Each has a copy of the keywords beside its union.
const MAX_BYTES: usize = 8 << 20;
const UNIONS: [&str; 2] = ["anyOf", "oneOf"];
const TYPES: [&str; 7] = ["null", "boolean", "integer", "number", "string", "array", "object"];
/// The keywords whose values must be whole numbers.
const COUNTS: [&str; 6] =
    ["minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"];

/// One branch of a union, with the keywords that stood beside the union. It has one known `type`, or none.
pub type Alternative = Map<String, Json>;

/// The branches of `schema`. Together they allow every value that it does. They may allow more, since of two
/// keywords with one name only the inner is kept.
pub fn alternatives(schema: &Json, root: &Json) -> Vec<Alternative> {
    let mut open = vec![schema.as_object().cloned().unwrap_or_default()];
    let mut found = Vec::new();
    let mut steps = 0;
    let mut bytes = 0_usize;
    while let Some(mut schema) = open.pop() {
        steps += 1;
        let parts = (bytes <= MAX_BYTES).then(|| take_parts(&mut schema, root)).flatten();
        let beside: usize = schema.iter().map(|(key, value)| key.len() + json_bytes(value)).sum();
        bytes = parts.iter().flatten().fold(bytes, |sum, part| sum.saturating_add(beside + json_bytes(part)));
        match parts.filter(|parts| !parts.is_empty() && steps < MAX_STEPS && bytes <= MAX_BYTES) {
            Some(parts) => open.extend(parts.into_iter().rev().map(|part| merge(schema.clone(), part))),
            None => {
                // Google's tools write types in capitals, and some others invent their own.
                let name = kind(&schema).map(str::to_lowercase).filter(|name| TYPES.contains(&name.as_str()));
                match name {
                    Some(name) => schema.insert("type".to_owned(), name.into()),
                    None => schema.remove("type"),
                };
                found.push(schema);
            }
        }
    }
    // zod writes an optional value as a union with `{"not": {}}`, which allows nothing.
    let is_empty = |branch: &Alternative| branch.get("not").is_some_and(|negated| *negated == json!({}));
    if !found.iter().all(is_empty) {
        found.retain(|branch| !is_empty(branch));
    }
    found
}

/// Removes one keyword that stands for other schemas, and returns those.
fn take_parts(schema: &mut Alternative, root: &Json) -> Option<Vec<Json>> {
    // OpenAPI's spelling of a union with null.
    if schema.get("nullable") == Some(&Json::Bool(true)) {
        schema.remove("nullable");
        let others = Json::Object(std::mem::take(schema));
        return Some(vec![others, json!({"type": "null"})]);
    }
    if let Some(target) = resolve(schema.get("$ref"), root) {
        schema.remove("$ref");
        return Some(vec![target.clone()]);
    }
    if let Some(Json::Array(parts)) = UNIONS.into_iter().find_map(|key| schema.remove(key)) {
        return Some(parts);
    }
    if let Some(Json::Array(parts)) = schema.get_mut("allOf")
        && let Some(last) = parts.pop()
    {
        // Where several parts are merged, a constraint may be lost. The mark lets a strict tool refuse that.
        if parts.is_empty() {
            schema.remove("allOf");
        } else {
            schema.insert(MERGED.to_owned(), true.into());
        }
        return Some(vec![last]);
    }
    let types = schema.get("type")?.as_array()?.iter().map(|name| json!({"type": name})).collect();
    schema.remove("type");
    Some(types)
}

/// The key that marks an alternative that was made from an `allOf` of several parts.
pub const MERGED: &str = "x-merged-allOf";

fn merge(mut outer: Alternative, inner: Json) -> Alternative {
    let Json::Object(inner) = inner else { return outer };
    for (key, value) in inner {
        match (key.as_str(), outer.get_mut(&key), value) {
            ("properties", Some(Json::Object(known)), Json::Object(more)) => {
                for (name, schema) in more {
                    let both = match known.get(&name) {
                        Some(first) => json!({"allOf": [schema, first]}),
                        None => schema,
                    };
                    known.insert(name, both);
                }
            }
            ("required" | "allOf", Some(Json::Array(known)), Json::Array(more)) => known.extend(more),
            (_, _, value) => _ = outer.insert(key, value),
        }
    }
    outer
}

/// The `type` of an alternative.
pub fn kind(alternative: &Alternative) -> Option<&str> {
    alternative.get("type")?.as_str()
}

/// The value of a keyword such as `maxLength`.
pub fn count(alternative: &Alternative, keyword: &str) -> Option<u64> {
    whole_number(alternative.get(keyword)?)?.try_into().ok()
}

/// To JSON Schema `5.0` is a whole number, and to llguidance it is not.
pub fn respell_counts(schema: &mut Json) {
    match schema {
        Json::Array(items) => items.iter_mut().for_each(respell_counts),
        Json::Object(fields) => {
            for (key, value) in fields {
                match whole_number(value) {
                    Some(count) if COUNTS.contains(&key.as_str()) => *value = count.into(),
                    _ => respell_counts(value),
                }
            }
        }
        _ => {}
    }
}

pub fn resolve<'a>(reference: Option<&Json>, root: &'a Json) -> Option<&'a Json> {
    root.pointer(reference?.as_str()?.strip_prefix('#')?)
}

/// The only values that an alternative allows, if it lists them.
pub fn listed(alternative: &Alternative) -> Option<Vec<&Json>> {
    let values = match alternative.get("const") {
        Some(only) => std::slice::from_ref(only),
        None => alternative.get("enum")?.as_array()?,
    };
    Some(values.iter().filter(|value| has_type(alternative, value)).collect())
}

/// Whether `value` has the type of an alternative, and is among any values that it lists.
pub fn allows(alternative: &Alternative, value: &Json) -> bool {
    listed(alternative).map_or(has_type(alternative, value), |values| values.contains(&value))
}

fn has_type(alternative: &Alternative, value: &Json) -> bool {
    match (kind(alternative), value) {
        (Some("integer"), Json::Number(number)) => {
            number.as_f64().is_some_and(|number| number.fract() == 0.0)
        }
        (kind, _) => kind.is_none_or(|kind| kind == type_name(value)),
    }
}

fn type_name(value: &Json) -> &'static str {
    match value {
        Json::Null => "null",
        Json::Bool(_) => "boolean",
        Json::Number(_) => "number",
        Json::String(_) => "string",
        Json::Array(_) => "array",
        Json::Object(_) => "object",
    }
}
