//! The members that a schema gives an object.

use std::collections::HashMap;

use regex::RegexBuilder;
use serde_json::{Map, Value as Json, json};

use super::schema::{Alternative, alternatives, kind};

/// The memory that one of a schema's patterns may take, once it is compiled.
const MAX_PATTERN_BYTES: usize = 256 << 10;
/// Each is compiled for every name that is looked up.
const MAX_PATTERNS: usize = 16;

/// The names that an object may and must have, and the schemas of their values.
#[derive(Clone)]
pub struct ObjectSchema {
    /// Every name that the schema mentions, the required ones first.
    pub names: Vec<String>,
    /// How many of them are required.
    pub required: usize,
    schemas: HashMap<String, Json>,
    /// `patternProperties`.
    patterns: Map<String, Json>,
    /// The schema for the values of any other names; `None` if there may be no others.
    pub others: Option<Json>,
    /// Whether other names are asked for, as in a map. Otherwise they are only not forbidden.
    pub expects_others: bool,
    /// Whether it stands for several objects, so that a name's schema may hold in only some of them.
    is_union: bool,
}

impl ObjectSchema {
    pub fn new(alternative: &Alternative) -> Self {
        let has_patterns = alternative.contains_key("patternProperties");
        let stated = alternative.get("additionalProperties");
        let others = match stated {
            Some(Json::Bool(false)) if !has_patterns => None,
            Some(schema) if !has_patterns => Some(schema.clone()),
            _ => Some(json!({})),
        };
        let expects_others = others.is_some() && (has_patterns || stated.is_some());
        let patterns =
            alternative.get("patternProperties").and_then(Json::as_object).cloned().unwrap_or_default();
        let mut object = Self { patterns, others, expects_others, ..Self::empty() };

        let properties = alternative.get("properties").and_then(Json::as_object);
        let required = alternative.get("required").and_then(Json::as_array).into_iter().flatten();
        for name in required.filter_map(Json::as_str) {
            let listed = properties.and_then(|properties| properties.get(name));
            object.add(name, listed.or(object.others.as_ref()).cloned().unwrap_or_default());
        }
        object.required = object.names.len();
        for (name, schema) in properties.into_iter().flatten() {
            object.add(name, schema.clone());
        }
        object
    }

    /// The branches of a tool's `parameters` that are objects. There is at least one. A tool without a schema takes no arguments.
    pub fn branches(parameters: &Json) -> Vec<Self> {
        if parameters.is_null() {
            return vec![Self { others: None, ..Self::empty() }];
        }
        let mut branches = alternatives(parameters, parameters);
        branches.retain(|branch| kind(branch).is_none_or(|kind| kind == "object"));
        if branches.is_empty() {
            branches.push(Alternative::new());
        }
        branches.iter().map(Self::new).collect()
    }

    /// One object that has the members of all these `branches`.
    pub fn union<'a>(branches: impl Iterator<Item = &'a Self>) -> Self {
        let mut union = Self { is_union: true, ..Self::empty() };
        for (name, schema) in branches.flat_map(|branch| &branch.schemas) {
            union.add(name, json!({"anyOf": []}));
            if let Some(Json::Array(known)) = union.schemas.get_mut(name).map(|all| &mut all["anyOf"]) {
                known.push(schema.clone());
            }
        }
        union.names.sort();
        union
    }

    /// The schema of a name's value. Null, which allows anything, if the name is forbidden.
    pub fn schema_of(&self, name: &str) -> &Json {
        let matches = |pattern: &str| {
            RegexBuilder::new(pattern)
                .size_limit(MAX_PATTERN_BYTES)
                .build()
                .is_ok_and(|regex| regex.is_match(name))
        };
        let by_pattern =
            || Some(self.patterns.iter().take(MAX_PATTERNS).find(|(pattern, _)| matches(pattern))?.1);
        self.schemas.get(name).or_else(by_pattern).or(self.others.as_ref()).unwrap_or(&Json::Null)
    }

    /// Whether [`schema_of`](Self::schema_of) is known before the call is written, so that a grammar can enforce it.
    pub fn is_certain_of(&self, name: &str) -> bool {
        !self.is_union && (self.patterns.is_empty() || self.schemas.contains_key(name))
    }

    pub fn may_have(&self, name: &str) -> bool {
        self.others.is_some() || self.schemas.contains_key(name)
    }

    pub fn is_required(&self, name: &str) -> bool {
        self.names[..self.required].iter().any(|required| required == name)
    }

    fn empty() -> Self {
        Self {
            names: Vec::new(),
            required: 0,
            schemas: HashMap::new(),
            patterns: Map::new(),
            others: Some(json!({})),
            expects_others: false,
            is_union: false,
        }
    }

    fn add(&mut self, name: &str, schema: Json) {
        if !self.schemas.contains_key(name) {
            self.names.push(name.to_owned());
            self.schemas.insert(name.to_owned(), schema);
        }
    }
}
