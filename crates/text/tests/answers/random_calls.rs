//! Random valid calls of random tools come back with the values that were written.

use serde_json::{Map, Value, json};
use shohin_testkit::Random;
use shohin_text::CallSyntax::{Json, Xml};
use shohin_text::Tool;

use crate::valid_calls::{json_call, round_trip, xml_call};

const NAMES: [&str; 7] = ["path", "pat", "text", "größe", "a/b", "type", "x y"];
const PIECES: [&str; 14] = [
    "x",
    " ",
    "\n",
    "\t",
    "é",
    "🌳",
    "\"",
    "\\",
    "/",
    "}",
    "</parameter>",
    "</function>",
    "<tool_call>",
    "<parameter",
];

const PATTERNS: [(&str, &str); 5] = [
    (r"^\d{3}-\w+$", "123-Köln"),
    (r#"^(a|"b\\)*\n?/$"#, "a\"b\\\n/"),
    (r"^[^x]{2,}$", "</parameter>🌳"),
    (r"(?i)^é\b.?$", "É"),
    (r"^a$|^b", "b and more"),
];

struct Generator(Random);

impl Generator {
    fn pick<'a, T>(&mut self, items: &'a [T]) -> &'a T {
        &items[self.0.below(items.len())]
    }

    fn chance(&mut self, one_in: usize) -> bool {
        self.0.below(one_in) == 0
    }

    fn shuffled<T>(&mut self, items: impl IntoIterator<Item = T>) -> Vec<T> {
        let mut items = Vec::from_iter(items);
        items.sort_by_cached_key(|_| self.0.below(1 << 20));
        items
    }

    fn text(&mut self) -> String {
        (0..self.0.below(6)).map(|_| *self.pick(&PIECES)).collect()
    }

    /// A schema, and a value that is valid under it.
    fn case(&mut self, depth: usize) -> (Value, Value) {
        let (schema, value) = match self.0.below(if depth == 0 { 8 } else { 13 }) {
            0 => (json!({"type": "string"}), json!(self.text())),
            1 => {
                let text = self.text();
                let len = text.chars().count();
                (json!({"type": "string", "minLength": len, "maxLength": len + self.0.below(3)}), json!(text))
            }
            2 if self.chance(2) => {
                let (pattern, text) = *self.pick(&PATTERNS);
                (json!({"type": "string", "pattern": pattern}), json!(text))
            }
            3 if self.chance(2) => (
                json!({"type": "integer", "minimum": -100, "maximum": 120, "multipleOf": 4}),
                json!(self.0.below(56) as i64 * 4 - 100),
            ),
            2 => (json!({"type": "string", "format": "uri", "pattern": "^h"}), json!("http://a.org/Köln")),
            3 => (json!({"type": "integer", "minimum": -500}), json!(self.0.below(100) as i64 * 10 - 500)),
            4 => (json!({"type": "number"}), json!(self.0.below(1000) as f64 / 8.0 - 60.0)),
            5 => (json!({"type": "boolean"}), json!(self.chance(2))),
            6 => {
                let values = [json!(self.text() + "x"), json!("y"), json!(7), json!(null)];
                (json!({"enum": values}), self.pick(&values).clone())
            }
            7 => (json!({"$ref": "#/$defs/tree"}), json!([[], [[]]])),
            8 => {
                let (items, item) = self.case(depth - 1);
                (json!({"type": "array", "items": items, "maxItems": 3}), json!(vec![item; self.0.below(4)]))
            }
            9 => {
                let cases = [self.case(depth - 1), self.case(depth - 1)];
                (json!({"anyOf": [cases[0].0, cases[1].0]}), self.pick(&cases).1.clone())
            }
            10 => (json!({}), self.case(depth - 1).1),
            _ => self.object(depth - 1),
        };
        if self.chance(6) {
            let mut nullable = schema;
            nullable["nullable"] = true.into();
            return (nullable, if self.chance(2) { Value::Null } else { value });
        }
        (schema, value)
    }

    fn object(&mut self, depth: usize) -> (Value, Value) {
        let mut schema = json!({"type": "object", "properties": {}});
        let mut required = Vec::new();
        let mut members = Map::new();
        let count = self.0.below(5);
        for name in self.shuffled(NAMES).into_iter().take(count) {
            let value;
            (schema["properties"][name], value) = self.case(depth);
            if self.chance(2) {
                required.push(name);
            } else if self.chance(3) {
                continue;
            }
            members.insert(name.to_owned(), value);
        }
        schema["required"] = json!(required);
        if self.chance(3) {
            schema["additionalProperties"] = false.into();
        } else if self.chance(3) {
            members.insert("unlisted".to_owned(), self.case(0).1);
        }
        (schema, members.into())
    }

    fn gap(&mut self) -> &'static str {
        self.pick::<&str>(&["", "", " ", "\n    ", "\t"])
    }

    /// `value` as JSON, with its keys in any order, and any whitespace, escapes and forms of numbers.
    fn spell(&mut self, value: &Value) -> String {
        let (open, items, close) = match value {
            Value::String(text) => {
                return format!("\"{}\"", String::from_iter(text.chars().map(|char| self.escape(char))));
            }
            Value::Number(number) if self.chance(3) => {
                return format!("{:e}", number.as_f64().unwrap());
            }
            Value::Number(number) if self.chance(3) => return format!("{:.4}", number.as_f64().unwrap()),
            Value::Array(items) => ('[', Vec::from_iter(items.iter().map(|item| self.spell(item))), ']'),
            Value::Object(members) => {
                let members = self.shuffled(members).into_iter().map(|(name, value)| {
                    format!("{}{}:{}{}", self.spell(&json!(name)), self.gap(), self.gap(), self.spell(value))
                });
                ('{', members.collect(), '}')
            }
            _ => return value.to_string(),
        };
        format!(
            "{open}{}{}{}{close}",
            self.gap(),
            items.join(&format!("{},{}", self.gap(), self.gap())),
            self.gap()
        )
    }

    fn escape(&mut self, char: char) -> String {
        let units = char.encode_utf16(&mut [0; 2]).to_vec();
        match self.0.below(8) {
            0 => units.iter().map(|unit| format!("\\u{unit:04x}")).collect(),
            1 => units.iter().map(|unit| format!("\\u{unit:04X}")).collect(),
            2 | 3 if char == '/' => "\\/".to_owned(),
            _ => {
                let quoted = json!(char.to_string()).to_string();
                quoted[1..quoted.len() - 1].to_owned()
            }
        }
    }
}

/// `value` with every number as a float, since `1e1` and `10` are one number.
fn with_floats(value: &Value) -> Value {
    match value {
        Value::Number(number) => json!(number.as_f64()),
        Value::Array(items) => items.iter().map(with_floats).collect(),
        Value::Object(members) => members.iter().map(|(name, value)| (name, with_floats(value))).collect(),
        _ => value.clone(),
    }
}

#[test]
fn random_valid_calls_come_back_equal_in_both_syntaxes() {
    for seed in 0..400 {
        let mut generator = Generator(Random::new(seed));
        let (mut schema, arguments) = generator.object(2);
        schema["$defs"] = json!({"tree": {"type": "array", "items": {"$ref": "#/$defs/tree"}}});
        let tool = Tool::new("f", None, schema);

        let mut bare = Vec::new();
        for (name, value) in generator.shuffled(arguments.as_object().unwrap()) {
            bare.push((name.as_str(), value.as_str().map_or_else(|| generator.spell(value), str::to_owned)));
        }
        for (syntax, text) in [(Json, json_call(&generator.spell(&arguments))), (Xml, xml_call(&bare))] {
            let received = round_trip(syntax, &tool, &text).map(|value| with_floats(&value));
            assert_eq!(received, Some(with_floats(&arguments)), "seed {seed}: {}\n{text}", tool.parameters);
        }
    }
}
