//! Lark for JSON that has a schema's shape. llguidance's own rules for JSON fix the order of keys, and refuse some escapes.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value as Json, json};

use super::BLANK;
use super::scalars::{NUMBERS, any_spelling, character, counts, repeat, scalars, short_list};
use crate::guide::members::Members;
use crate::json_bytes;
use crate::tools::object::ObjectSchema;
use crate::tools::schema::{Alternative, alternatives, kind};

/// The schemas that are followed for one tool. A union copies what stands beside it, so they could otherwise multiply.
const MAX_SCHEMA_BYTES: usize = 32 << 20;
/// Past this much grammar, the values that are left may be any JSON.
const MAX_LARK_BYTES: usize = 1 << 20;
/// Writes one rule for each distinct schema.
pub struct JsonRules<'a> {
    /// What references refer into.
    root: &'a Json,
    /// The names of the rules, by the text of their schemas. A schema that refers to itself finds its own name here.
    names: HashMap<String, String>,
    unwritten: Vec<(String, Json)>,
    schema_bytes: usize,
    objects: usize,
    lark: String,
}

impl<'a> JsonRules<'a> {
    pub fn new(root: &'a Json) -> Self {
        let character = character();
        let lark = format!(
            "{NUMBERS}STRING: /\\x22{character}*\\x22/\n\
             COMMA: {BLANK} \",\" {BLANK}\nCOLON: {BLANK} \":\" {BLANK}\n\
             OPEN_OBJECT: \"{{\" {BLANK}\nCLOSE_OBJECT: {BLANK} \"}}\"\n\
             OPEN_ARRAY: \"[\" {BLANK}\nCLOSE_ARRAY: {BLANK} \"]\"\n"
        );
        Self { root, names: HashMap::new(), unwritten: Vec::new(), schema_bytes: 0, objects: 0, lark }
    }

    /// All the rules that have been named.
    pub fn finish(mut self) -> String {
        while let Some((name, schema)) = self.unwritten.pop() {
            let mut choices = Vec::new();
            for alternative in alternatives(if self.is_full() { &Json::Null } else { &schema }, self.root) {
                self.schema_bytes += alternative.values().map(json_bytes).sum::<usize>();
                choices.extend(scalars(&alternative, true));
                choices.extend(self.containers(&alternative));
            }
            let _ = writeln!(self.lark, "{name}: {}", choices.join(" | "));
        }
        self.lark
    }

    /// Lark for the arrays and the objects that an alternative allows.
    pub fn containers(&mut self, alternative: &Alternative) -> Vec<String> {
        let mut choices = Vec::new();
        if takes(alternative, "array", Json::is_array) {
            choices.push(self.array(alternative));
        }
        if takes(alternative, "object", Json::is_object) {
            choices.push(self.object(&ObjectSchema::new(alternative)));
        }
        choices
    }

    /// Lark for an object.
    pub fn object(&mut self, object: &ObjectSchema) -> String {
        if object.names.is_empty() && object.others.is_none() {
            return "OPEN_OBJECT CLOSE_OBJECT".to_owned();
        }
        self.objects += 1;
        let id = self.objects;
        let members = Members::new(object.names.len(), object.required);
        let rest = format!("rest{id}");
        let mut choices = Vec::new();
        let mut keys = Vec::new();
        for (index, name) in object.names.iter().enumerate() {
            let key = format!("KEY{id}_{index}");
            let _ = writeln!(self.lark, "{key}: /{}/", any_spelling(name));
            let value = self.value(object.schema_of(name));
            let or_null = if index < object.required { "" } else { " | \"null\"" };
            choices.push(format!("{key} COLON ({value}{or_null}) {}", members.after_name(index, &rest)));
            keys.push(key);
        }
        let mut if_more = String::new();
        match &object.others {
            Some(schema) => {
                let unlisted =
                    if keys.is_empty() { String::new() } else { format!(" & ~({})", keys.join(" | ")) };
                let _ = writeln!(self.lark, "OTHER{id}: STRING{unlisted}");
                choices.push(format!(
                    "OTHER{id} COLON {} {}",
                    self.value(schema),
                    members.after_other(object, &rest)
                ));
            }
            None => if_more = members.if_any_left(),
        }
        let _ = writeln!(self.lark, "member{id}::_ : {}", choices.join("\n | "));
        let _ = writeln!(
            self.lark,
            "{rest}::_ : CLOSE_OBJECT{}\n | COMMA member{id}::_{if_more}",
            members.if_complete()
        );
        let or_empty = if object.required == 0 { " | CLOSE_OBJECT" } else { "" };
        format!("OPEN_OBJECT (member{id}::0x0{or_empty})")
    }

    fn array(&mut self, alternative: &Alternative) -> String {
        let items = alternative.get("items").filter(|_| !alternative.contains_key("prefixItems"));
        let item = self.value(items.unwrap_or(&Json::Null));
        let (least, most) = counts(alternative, "minItems", "maxItems");
        let more = repeat(
            &format!("(COMMA {item})"),
            least.saturating_sub(1),
            most.map(|most| most.saturating_sub(1)),
        );
        match (least, most) {
            (_, Some(0)) => "OPEN_ARRAY CLOSE_ARRAY".to_owned(),
            (0, _) => format!("OPEN_ARRAY ({item} {more})? CLOSE_ARRAY"),
            _ => format!("OPEN_ARRAY {item} {more} CLOSE_ARRAY"),
        }
    }

    /// The name of the rule for a value of `schema`.
    fn value(&mut self, schema: &Json) -> String {
        let any = json!({});
        let schema = if schema.is_object() && !self.is_full() { schema } else { &any };
        let known = self.names.len();
        let name = self.names.entry(schema.to_string()).or_insert_with(|| {
            self.unwritten.push((format!("value{known}"), schema.clone()));
            format!("value{known}")
        });
        name.clone()
    }

    fn is_full(&self) -> bool {
        self.schema_bytes > MAX_SCHEMA_BYTES || self.lark.len() > MAX_LARK_BYTES
    }
}

/// Whether an alternative allows any value of the type `name`, which `is_of_type` recognises.
fn takes(alternative: &Alternative, name: &str, is_of_type: fn(&Json) -> bool) -> bool {
    match short_list(alternative) {
        Some(values) => values.into_iter().any(is_of_type),
        None => kind(alternative).is_none_or(|kind| kind == name),
    }
}
