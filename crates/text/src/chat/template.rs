//! Jinja chat templates, rendered the way `transformers` sets Python's Jinja up to render them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, Value};
use regex::{Captures, Regex};
use serde_json::{Map, Value as Json};

use super::python::{self, invalid};
use crate::{Error, Result};

const NAME: &str = "chat template";
/// A template comes from a file, and must not be able to loop for ever.
const MAX_INSTRUCTIONS: u64 = 20_000_000;

/// A compiled chat template.
pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    /// The format of every Bonsai model, for files that have no template of their own.
    pub const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
        {{ message.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

    /// Compiles `source`, which may use the spellings of the first and last token.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_fuel(Some(MAX_INSTRUCTIONS));
        jinja.add_filter("tojson", python::to_json);
        jinja.add_filter("string", python::to_string);
        jinja.add_filter("trim", python::trim);
        jinja.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_global("bos_token", bos_token);
        jinja.add_global("eos_token", eos_token);
        // Python's Jinja reads every kind of line break in a template as "\n".
        let source = source.replace("\r\n", "\n");
        // `generation` blocks only mark the assistant's text for training.
        let marks =
            Regex::new(r"(\{%[-+]?\s*)(?:(end)generation|generation)(\s*[-+]?%\})").expect("it is valid");
        let source = marks.replace_all(&source, |tag: &Captures<'_>| {
            [&tag[1], if tag.get(2).is_some() { "endif" } else { "if true" }, &tag[3]].concat()
        });
        jinja.add_template_owned(NAME, source.into_owned())?;
        Ok(Self(jinja))
    }

    /// The prompt for the assistant's next turn. `variables` are such as `enable_thinking`.
    pub fn render(&self, messages: Vec<Json>, mut variables: Map<String, Json>) -> Result<String> {
        variables.insert("messages".to_owned(), messages.into());
        variables.entry("add_generation_prompt").or_insert(true.into());
        Ok(self.0.get_template(NAME)?.render(Serde(variables))?)
    }
}

impl From<minijinja::Error> for Error {
    fn from(error: minijinja::Error) -> Self {
        if error.kind() == ErrorKind::OutOfFuel {
            return Self::Template(format!(
                "it needs more than {MAX_INSTRUCTIONS} steps; send fewer messages"
            ));
        }
        Self::Template(error.to_string().replace('\n', " "))
    }
}

fn strftime_now(format: &str) -> std::result::Result<String, minijinja::Error> {
    let (now, mut text) = (chrono::DateTime::UNIX_EPOCH + shohin_platform::unix_time(), String::new());
    write!(text, "{}", now.format(format)).map_err(|_| invalid("invalid time format"))?;
    Ok(text)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render(source: &str, content: Json) -> Result<String> {
        ChatTemplate::new(source, "<s>", "</s>")?
            .render(vec![json!({"role": "user", "content": content})], Map::new())
    }

    #[test]
    fn chatml_opens_the_assistants_turn() {
        let prompt = render(ChatTemplate::CHATML, json!("Hi")).unwrap();
        assert_eq!(prompt, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n");
    }

    #[test]
    fn python_habits_work() {
        let source = "{{ bos_token }}{% for m in messages[::-1] %}\r\n  {% if m.content.startswith(' a') %}\r\n\
            {{ m.content.split('|')[0].lstrip() }}{% endif %}{% endfor %}{{ eos_token }}";
        assert_eq!(render(source, json!(" a<b|c")).unwrap(), "<s>a<b</s>");
    }

    #[test]
    fn generation_marks_leave_their_text() {
        assert_eq!(render("a {%- generation %}b {%- endgeneration %}", json!("")).unwrap(), "ab");
    }

    #[test]
    fn tojson_writes_as_python_does() {
        let json = |filter: &str| {
            render(&format!("{{{{ messages[0].content | {filter} }}}}"), json!({"z": ["<é'", 1], "a": null}))
        };
        assert_eq!(json("tojson").unwrap(), r#"{"z": ["<é'", 1], "a": null}"#);
        assert_eq!(json("tojson(ensure_ascii=true)").unwrap(), r#"{"z": ["<\u00e9'", 1], "a": null}"#);
        assert_eq!(json("tojson(indent=1)").unwrap(), "{\n \"z\": [\n  \"<é'\",\n  1\n ],\n \"a\": null\n}");
    }

    #[test]
    fn scalars_are_written_as_python_writes_them() {
        let source = "{% for x in messages[0].content %}{{ x | string }} {{ x | tojson }},{% endfor %}";
        let rendered = render(source, json!([true, null, 1.0, 1e-5, 0.0001, 1e16, 1.5e300, -7])).unwrap();
        assert_eq!(
            rendered,
            "True true,None null,1.0 1.0,1e-05 1e-05,0.0001 0.0001,1e+16 1e+16,1.5e+300 1.5e+300,-7 -7,"
        );
    }

    #[test]
    fn refusals_and_endless_loops_are_errors() {
        let message = |source| render(source, json!("")).unwrap_err().to_string();
        assert!(
            message("{{ raise_exception('no system message here') }}").contains("no system message here")
        );
        assert!(
            message("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
                .contains("20000000 steps")
        );
        assert!(message("{% if %}").contains("syntax"));
    }
}
