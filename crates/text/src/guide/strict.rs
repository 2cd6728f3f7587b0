//! The grammar of a call to a strict tool, which is held to every keyword of its schema or refused.

use std::fmt::Write;

use llguidance::regex_to_lark;
use serde_json::{Map, Value as Json, json};

use super::grammars::{MOST_LARK_BYTES, check_size, fault, json_rule, quoted};
use super::members::{Members, TRACKED_NAMES};
use crate::tools::object::ObjectSchema;
use crate::tools::parameter::PYTHON_WORDS;
use crate::tools::schema::{MERGED, alternatives, count, listed, resolve};
use crate::tools::{CALL_CLOSE, FUNCTION_CLOSE, FUNCTION_OPEN, PARAMETER_CLOSE, PARAMETER_OPEN};
use crate::{CallSyntax, Result, Tool};

/// Keywords that bare strings and the list of arguments cannot be held to.
const BEYOND_XML_STRINGS: [&str; 4] = ["not", "allOf", "if", "$ref"];
const BEYOND_XML_OBJECTS: [&str; 11] = [
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
];

/// The formats that a bare string can be held to. A day is not checked against its month.
const FORMATS: [(&str, &str); 6] = [
    ("date", "DATE"),
    ("time", "TIME"),
    ("date-time", "DATETTIME"),
    ("uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
    ("email", r"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*\.[a-zA-Z]{2,}"),
    ("uri", r"[a-zA-Z][a-zA-Z0-9+.-]*:([!#$&-;=?-Z_a-z~]|%[0-9a-fA-F]{2})*"),
];
const DATE: &str = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])";
const TIME: &str = r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";

/// From just after the opening tag to the end of the name.
pub fn head(syntax: CallSyntax, tool: &Tool) -> String {
    match syntax {
        CallSyntax::Json => format!("\n{{\"name\": {}, \"arguments\":", quoted(&tool.name)),
        CallSyntax::Xml => format!("\n{FUNCTION_OPEN}{}>\n", tool.name),
    }
}

/// From there to the end of the closing tag.
pub fn arguments(syntax: CallSyntax, tool: &Tool) -> Result<String> {
    match syntax {
        CallSyntax::Json => {
            let mut schema =
                if tool.parameters.is_null() { json!({"properties": {}}) } else { tool.parameters.clone() };
            schema["type"] = "object".into();
            if is_closed(&schema) && BEYOND_XML_OBJECTS.iter().all(|&keyword| schema[keyword].is_null()) {
                schema["additionalProperties"] = false.into();
            }
            Ok(format!(
                "start: \" \" value {}\nvalue: {}",
                quoted(&format!("}}\n{CALL_CLOSE}")),
                json_rule(&schema)
            ))
        }
        CallSyntax::Xml => xml_arguments(tool),
    }
}

/// A schema that lists its arguments means no others, unless it says so or requires one.
fn is_closed(object: &Json) -> bool {
    let is_listed = |name: &Json| !object["properties"][name.as_str().unwrap_or_default()].is_null();
    let others = &object["additionalProperties"];
    *others == false
        || others.is_null() && object["properties"].is_object() && required(object).iter().all(is_listed)
}

fn required(object: &Json) -> &[Json] {
    object["required"].as_array().map_or(&[], Vec::as_slice)
}

fn refuse_any(keywords: &[&str], has: impl Fn(&str) -> bool) -> Result<()> {
    match keywords.iter().find(|keyword| has(keyword)) {
        Some(keyword) => {
            Err(fault(format!("the keyword {keyword:?} cannot be enforced there in this model's XML calls")))
        }
        None => Ok(()),
    }
}

/// Each at most once, in any order.
fn xml_arguments(tool: &Tool) -> Result<String> {
    let object = resolve(tool.parameters.get("$ref"), &tool.parameters).unwrap_or(&tool.parameters);
    refuse_any(&BEYOND_XML_OBJECTS, |keyword| !object[keyword].is_null())?;
    let schema = ObjectSchema::new(object.as_object().unwrap_or(&Map::new()));
    let names = &schema.names;
    refuse_any(&["properties"], |_| {
        names.len() > TRACKED_NAMES || names.iter().any(|name| name.contains(['>', '\n']))
    })?;

    let members = Members::new(names.len(), schema.required);
    let end = quoted(&format!("{FUNCTION_CLOSE}\n{CALL_CLOSE}"));
    let mut choices = vec![format!("{end}{}", members.if_complete())];
    let mut rules = String::new();
    for (index, name) in names.iter().enumerate() {
        let tag = quoted(&format!("{PARAMETER_OPEN}{name}>\n"));
        choices.push(format!("{tag} value{index} {}", members.after_name(index, "rest")));
        rules += &xml_value(&format!("value{index}"), schema.schema_of(name), &tool.parameters)?;
        check_size(&rules, MOST_LARK_BYTES)?;
    }
    if !tool.parameters.is_null() && !is_closed(object) {
        let listed: String = names.iter().map(|name| format!(" & ~{}", quoted(name))).collect();
        let _ = writeln!(rules, "OTHER: {} (/[^<>\\n]+/{listed}) \">\\n\"", quoted(PARAMETER_OPEN));
        rules += &xml_value("other", &object["additionalProperties"], &tool.parameters)?;
        choices.push("OTHER other rest::_".to_owned());
    }
    // llguidance refuses a rule that has a parameter and no use for it.
    if names.is_empty() {
        return Ok(format!(
            "start: rest\nrest: {}\n{rules}",
            choices.join("\n | ").replace("rest::_", "rest")
        ));
    }
    Ok(format!("start: rest::0x0\nrest::_ : {}\n{rules}", choices.join("\n | ")))
}

/// Rules for `name`: a value, and the line of its closing tag.
fn xml_value(name: &str, schema: &Json, root: &Json) -> Result<String> {
    let close = quoted(&format!("\n{PARAMETER_CLOSE}"));
    let mut strings = Vec::new();
    let mut others = Vec::new();
    let mut is_merged = false;
    for alternative in alternatives(schema, root) {
        let kind = alternative.get("type").and_then(Json::as_str);
        let bounds = string_bounds(&alternative)?;
        is_merged |= alternative.contains_key(MERGED);
        let constants = match kind {
            Some("boolean") => Some(vec![&Json::Bool(true), &Json::Bool(false)]),
            Some("null") => Some(vec![&Json::Null]),
            _ => None,
        };
        if let Some(values) = listed(&alternative).or(constants) {
            let words = PYTHON_WORDS
                .into_iter()
                .filter(|(_, value)| values.contains(&value))
                .map(|(word, _)| word.to_owned());
            let spell = |value: &&Json| match value.as_str() {
                Some(text) => format!("({})", [&[quoted(text)], &bounds[..]].concat().join(" & ")),
                None => quoted(&value.to_string()),
            };
            strings.extend(values.iter().map(spell).chain(words.map(|word| quoted(&word))));
        } else if kind == Some("string")
            || kind.is_none()
                && !["properties", "items", "allOf"].iter().any(|&key| alternative.contains_key(key))
        {
            refuse_any(&BEYOND_XML_STRINGS, |keyword| alternative.contains_key(keyword))?;
            if bounds.is_empty() && !is_merged {
                // The tag is text in the middle of a line. Anywhere else it ends the value, so that what follows can be enforced.
                let tag = quoted(PARAMETER_CLOSE);
                return Ok(format!(
                    "{name}: {name}_text \"\\n\"?\n\
                     {name}_text[lazy]: (/(?s:.*)\\n/)? {tag} | /(?s:.*)/ {tag} /[ \\t\\r]*\\n/\n"
                ));
            }
            strings.push(format!("({})", bounds.join(" & ")));
        } else {
            others.push(Json::Object(alternative));
        }
    }
    refuse_any(&["allOf"], |_| is_merged && !strings.is_empty())?;
    let mut choices = Vec::new();
    let mut rules = String::new();
    if !strings.is_empty() {
        choices.push(format!("{name}_text"));
        let _ = writeln!(rules, "{name}_text[lazy]: ({}) {close}", strings.join(" | "));
    }
    if !others.is_empty() {
        choices.push(format!("{name}_json {close}"));
        // Taking a union apart loses how its keywords combine, so that is done only to part it from strings.
        let parts = if strings.is_empty() { vec![schema.clone()] } else { others };
        let _ = writeln!(rules, "{name}_json: {}", json_rule(&standing_alone(json!({"anyOf": parts}), root)));
    }
    if choices.is_empty() {
        return Err(fault("an \"enum\" allows no value"));
    }
    Ok(format!("{name}: ({}) \"\\n\"\n{rules}", choices.join(" | ")))
}

/// Lark terminals that a bare string must match.
fn string_bounds(schema: &Map<String, Json>) -> Result<Vec<String>> {
    let [least, most] = ["minLength", "maxLength"].map(|key| count(schema, key));
    let length = least.or(most).map(|_| {
        format!(
            "/(?s:.){{{},{}}}/",
            least.unwrap_or(0),
            most.map(|most| most.to_string()).unwrap_or_default()
        )
    });
    let pattern = schema.get("pattern").and_then(Json::as_str).map(|pattern| {
        // A pattern may match anywhere, unless it has an anchor on that side.
        let padding = |is_anchored: bool| if is_anchored { "" } else { "/(?s:.*)/" };
        let (before, after) =
            (padding(pattern.replace("[^", "").contains('^')), padding(pattern.contains('$')));
        format!("({before} /{}/ {after})", regex_to_lark(pattern, "dw"))
    });
    let format = schema.get("format").filter(|_| schema.get("type").is_none_or(|kind| kind == "string"));
    let known = FORMATS.iter().find(|(name, _)| format.is_some_and(|format| format == name));
    refuse_any(&["format"], |_| format.is_some() && known.is_none())?;
    let format =
        known.map(|(_, pattern)| format!("/{}/", pattern.replace("DATE", DATE).replace("TIME", TIME)));
    Ok(length.into_iter().chain(pattern).chain(format).collect())
}

/// A part of `root`, with what it refers to.
fn standing_alone(mut part: Json, root: &Json) -> Json {
    fn redirect(value: &mut Json) -> bool {
        match value {
            Json::Array(items) => items.iter_mut().fold(false, |found, item| redirect(item) | found),
            Json::Object(fields) => fields.iter_mut().fold(false, |found, (key, value)| {
                let path = value.as_str().and_then(|text| text.strip_prefix('#')).filter(|_| key == "$ref");
                let target = path.map(|path| format!("#/$defs/root{path}"));
                found | target.map(|target| *value = target.into()).is_some() | redirect(value)
            }),
            _ => false,
        }
    }
    if redirect(&mut part) {
        let mut root = root.clone();
        redirect(&mut root);
        root.as_object_mut()
            .into_iter()
            .for_each(|root| root.retain(|key, _| key != "$id" && key != "$schema"));
        part["$defs"] = json!({"root": root});
    }
    part
}
