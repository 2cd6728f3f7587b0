//! Jinja chat templates, rendered the way `transformers` sets Python's Jinja up to render them.

use std::fmt::Write;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind, State, Value};
use regex::{Captures, Regex};
use serde_json::{Map, Value as Json};
use shohin_text::json_bytes;

use super::bindings;
use super::python::{self, invalid};
use crate::TemplateError;

type Result<T> = std::result::Result<T, TemplateError>;

const NAME: &str = "chat template";
/// A template comes from a file, and must not be able to loop for ever or fill the memory. So it gets a number of
/// steps that grows with its input. A step is one instruction, 64 bytes of text that it makes, or one item of a list that it keeps.
const BASE_STEPS: u64 = 200_000;
const STEPS_PER_BYTE: u64 = 4;
/// Some templates look through the whole chat for each message.
const STEPS_PER_PAIR_OF_MESSAGES: u64 = 16;
const MAX_STEPS: u64 = 20_000_000;

/// A compiled chat template.
pub struct Jinja(Environment<'static>);

impl Jinja {
    /// Compiles `source`, which may use the spellings of the first and last token.
    pub fn new(source: &str, bos_token: &str, eos_token: &str) -> Result<Self> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_unknown_method_callback(|state, value, method, arguments| {
            arguments.iter().try_for_each(|argument| python::prepay(state, argument))?;
            minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
        });
        jinja.set_formatter(|out, state, value| {
            python::prepay(state, value)?;
            minijinja::escape_formatter(out, state, value)
        });
        jinja.add_filter("tojson", python::to_json);
        jinja.add_filter("string", python::to_string);
        jinja.add_filter(bindings::FILTER, bindings::pay_for_size);
        jinja.add_filter("trim", python::trim);
        jinja.add_function("raise_exception", |state: &State, message: &Value| {
            Err::<Value, _>(invalid(python::to_string(state, message)?))
        });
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
        jinja.add_template_owned(NAME, bindings::add_charges(&source))?;
        Ok(Self(jinja))
    }

    /// The prompt for the assistant's next turn. `variables` are such as `enable_thinking`.
    pub fn render(&self, messages: Vec<Json>, mut variables: Map<String, Json>) -> Result<String> {
        let pairs = (messages.len() as u64).pow(2);
        variables.insert("messages".to_owned(), messages.into());
        variables.entry("add_generation_prompt").or_insert(true.into());
        let bytes = variables.values().map(json_bytes).sum::<usize>() as u64;
        let steps = (BASE_STEPS + STEPS_PER_BYTE * bytes + STEPS_PER_PAIR_OF_MESSAGES * pairs).min(MAX_STEPS);
        let mut jinja = self.0.clone();
        jinja.set_fuel(Some(steps));
        jinja.get_template(NAME)?.render(Serde(variables)).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => TemplateError::Runaway(steps),
            _ => error.into(),
        })
    }
}

impl From<minijinja::Error> for TemplateError {
    fn from(error: minijinja::Error) -> Self {
        Self::Failed(error.to_string().replace('\n', " "))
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
        Jinja::new(source, "<s>", "</s>")?
            .render(vec![json!({"role": "user", "content": content})], Map::new())
    }

    #[test]
    fn chatml_opens_the_assistants_turn() {
        let prompt = render(crate::CHATML, json!("Hi")).unwrap();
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
        let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        assert!(matches!(render(endless, json!("")), Err(TemplateError::Runaway(..300_000))));
        let long = json!("x".repeat(8 << 20));
        assert!(matches!(render(endless, long), Err(TemplateError::Runaway(MAX_STEPS))));
        assert!(message("{% if %}").contains("syntax"));
    }

    #[test]
    fn a_macro_pays_for_its_arguments_and_the_charges_change_no_output() {
        let doubling =
            "{% macro f(a, n=0) %}{{ f(a + a, n + 1) if n < 40 else a | length }}{% endmacro %}{{ f([1]) }}";
        assert!(matches!(render(doubling, json!("")), Err(TemplateError::Runaway(_))));
        let source = "{# {% set it's #}{%- set a, b = 1, '%}' -%} {% macro f(x, y='(z') -%}\n {{ x }}{{ y }}{% endmacro %}\
            {% set c = none_such %}{% set d %}e={% endset %}{{ f(a) }}{{ b }}{{ c is defined }}{{ d }}{% raw %}{% set r = 1 %}{% endraw %}";
        assert_eq!(render(source, json!("")).unwrap().to_lowercase(), "1(z%}falsee={% set r = 1 %}");
    }

    #[test]
    fn doubling_a_text_or_a_list_does_not_get_past_the_allowance() {
        for (start, doubled, shown) in [
            ("'x'", "ns.x ~ ns.x", "ns.x"),
            ("'x'", "ns.x + ns.x", "ns.x"),
            ("'x'", "ns.x * 2", "ns.x"),
            ("'x'", "ns.x.replace('x', 'xx')", "ns.x"),
            ("'xx'", "ns.x.replace('x', ns.x)", "ns.x"),
            ("'x'", "[ns.x, ns.x] | join", "ns.x"),
            ("'x'", "ns.x.join(['', '', ''])", "ns.x"),
            ("'\"'", "ns.x | tojson", "ns.x"),
            ("1", "[ns.x, ns.x]", "''.join(ns.x)"),
            ("1", "[ns.x, ns.x]", "ns.x"),
            ("[1]", "ns.x + ns.x", "ns.x | length"),
            ("[1]", "ns.x * 2", "ns.x | length"),
            ("1", "[ns.x, ns.x]", "ns.x ~ ''"),
            ("1", "{'a': ns.x, 'b': ns.x}", "ns.x ~ ''"),
            ("1", "[ns.x, ns.x]", "ns.x | tojson"),
            ("1", "[ns.x, ns.x]", "ns.x | tojson(indent=9)"),
            ("1", "[ns.x, ns.x]", "ns.x | string"),
            ("1", "[ns.x, ns.x]", "ns.x | trim"),
            ("1", "[ns.x, ns.x]", "raise_exception(ns.x)"),
        ] {
            let source = format!(
                "{{% set ns = namespace(x={start}) %}}{{% for _ in range(40) %}}{{% set ns.x = {doubled} %}}{{% endfor %}}{{{{ {shown} }}}}"
            );
            assert!(matches!(render(&source, json!("")), Err(TemplateError::Runaway(_))), "{source}");
        }
    }
}
