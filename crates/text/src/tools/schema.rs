//! What a tool's schema says of one argument. The XML form needs that, since its strings have no quotes.

use serde_json::{Map, Value as Json};

/// References and unions followed for one argument. There may be cycles.
const MOST_STEPS: usize = 256;
const UNIONS: [&str; 2] = ["anyOf", "oneOf"];

/// The schemas of which `schema` is the union, each with one `type` or with none.
pub fn alternatives(schema: &Json, root: &Json) -> Vec<Map<String, Json>> {
    let (mut found, mut open, mut steps) =
        (Vec::new(), vec![schema.as_object().cloned().unwrap_or_default()], 0);
    while let Some(mut schema) = open.pop() {
        steps += 1;
        match take_parts(&mut schema, root).filter(|_| steps < MOST_STEPS) {
            Some(parts) => open.extend(parts.into_iter().rev().map(|part| {
                schema.clone().into_iter().chain(part.as_object().cloned().unwrap_or_default()).collect()
            })),
            None => found.push(schema),
        }
    }
    found
}

/// Removes one keyword that stands for other schemas, and returns those.
fn take_parts(schema: &mut Map<String, Json>, root: &Json) -> Option<Vec<Json>> {
    let list = |key: &str| schema.get(key).and_then(Json::as_array);
    let each =
        |key: &str, values: &[Json]| values.iter().map(|value| serde_json::json!({key: value})).collect();
    let (key, parts) = if let Some(target) = resolve(schema.get("$ref"), root) {
        ("$ref", vec![target.clone()])
    } else if let Some((key, parts)) = UNIONS.into_iter().find_map(|key| Some((key, list(key)?))) {
        (key, parts.clone())
    } else if let Some(only) = list("allOf").filter(|parts| parts.len() == 1) {
        ("allOf", only.clone())
    } else {
        ("type", each("type", list("type")?))
    };
    schema.remove(key);
    Some(parts)
}

pub fn resolve<'a>(reference: Option<&Json>, root: &'a Json) -> Option<&'a Json> {
    root.pointer(reference?.as_str()?.strip_prefix('#')?)
}

/// The only values that an alternative allows, if it lists them.
pub fn listed(alternative: &Map<String, Json>) -> Option<Vec<&Json>> {
    let values = match alternative.get("const") {
        Some(only) => std::slice::from_ref(only),
        None => alternative.get("enum")?.as_array()?,
    };
    Some(values.iter().filter(|value| has_type(alternative, value)).collect())
}

fn has_type(alternative: &Map<String, Json>, value: &Json) -> bool {
    match (alternative.get("type").and_then(Json::as_str), value) {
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

/// Regular expressions are what most often cannot be enforced.
pub fn without_patterns(schema: &Json) -> Json {
    match schema {
        Json::Array(items) => items.iter().map(without_patterns).collect(),
        Json::Object(fields) => {
            let kept = fields.iter().filter(|(key, value)| *key != "pattern" || !value.is_string());
            kept.map(|(key, value)| (key, without_patterns(value))).collect()
        }
        other => other.clone(),
    }
}

/// Of an object's schema: which properties it has and needs, and their types or values.
pub fn outline(object: &Json) -> Json {
    let only = |schema: &Json, keys: &[&str]| -> Json {
        keys.iter().filter_map(|&key| Some((key, schema.get(key)?.clone()))).collect()
    };
    let (mut outline, properties) =
        (only(object, &["required"]), object["properties"].as_object().into_iter().flatten());
    outline["properties"] =
        properties.map(|(name, schema)| (name, only(schema, &["type", "enum"]))).collect();
    outline
}

/// How one template writes these in a chat's history, and so how its models may.
pub const PYTHON_WORDS: [(&str, Json); 3] =
    [("True", Json::Bool(true)), ("False", Json::Bool(false)), ("None", Json::Null)];

/// The value that `text` stands for: JSON if the schema allows what that gives, and else the text itself.
pub fn typed(text: &str, schema: &Json, root: &Json) -> Json {
    let word = PYTHON_WORDS.into_iter().find(|(word, _)| *word == text.trim()).map(|(_, value)| value);
    let parsed = word.or_else(|| serde_json::from_str(text).ok()).filter(|value: &Json| !value.is_string());
    let alternatives = alternatives(schema, root);
    let allows = |value: &Json| {
        (alternatives.iter())
            .any(|schema| listed(schema).map_or(has_type(schema, value), |values| values.contains(&value)))
    };
    let text = Json::from(text);
    parsed.filter(|value| allows(value) || !allows(&text)).unwrap_or(text)
}
