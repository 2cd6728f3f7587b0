//! Charges a template for the lists that it keeps.
//!
//! minijinja counts the text that a template builds, but not its lists: `a + a` and `[a, a]` cost one step whatever `a`
//! holds. A list can only grow and grow by being bound to a name again, so the source is rewritten to pay at each binding.

use std::sync::LazyLock;

use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};
use regex::{Captures, Regex};

pub const FILTER: &str = "pay_for_size";
/// Text inside a list was paid for once, when it was made, so here it costs little.
const BYTES_PER_STEP: usize = 1024;

/// A comment, a `raw` block, or a `set` or `macro` tag. The first two are matched only to be left alone.
static TAGS: LazyLock<Regex> = LazyLock::new(|| {
    let inside = r#"(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|[^"'])*?"#;
    let set = format!(r"(?<set>set\s[\w\s.,()]+=)(?<value>{inside})");
    let definition = format!(r"macro\s+\w+\s*(?<parameters>\({inside})");
    let tag = format!(r"(?<open>\{{%[-+]?\s*)(?<body>{set}|{definition})(?<close>[-+]?%\}})");
    Regex::new(&format!(r"(?s)\{{#.*?#\}}|\{{%[-+]?\s*raw\s*[-+]?%\}}.*?endraw|{tag}")).expect("it is valid")
});
static PARAMETER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[(,]\s*([A-Za-z_]\w*)").expect("it is valid"));

/// `source`, with every assigned value and every macro's arguments passed through [`pay_for_size`].
pub fn add_charges(source: &str) -> String {
    let rewrite = |tag: &Captures<'_>| match (tag.name("set"), tag.name("parameters")) {
        (Some(set), _) => {
            format!("{}{} ({}) | {FILTER} {}", &tag["open"], set.as_str(), &tag["value"], &tag["close"])
        }
        (_, Some(parameters)) => {
            let names = Vec::from_iter(
                PARAMETER.captures_iter(parameters.as_str()).map(|name| name.extract::<1>().1[0]),
            );
            let charge = format!("{{% set _{FILTER} = [{}] | {FILTER} ", names.join(", "));
            format!("{}{}%}}{charge}{}", &tag["open"], &tag["body"], &tag["close"])
        }
        _ => tag[0].to_owned(),
    };
    TAGS.replace_all(source, rewrite).into_owned()
}

/// Gives `value` back, after taking a step for everything in it.
pub fn pay_for_size(state: &State, value: Value) -> Result<Value, Error> {
    let mut unvisited = vec![value.clone()];
    while let Some(next) = unvisited.pop() {
        if let Some(text) = next.as_str() {
            state.consume_fuel((text.len() / BYTES_PER_STEP) as u64)?;
            continue;
        }
        // An iterator that cannot say how long it is may be one that can be read only once.
        let Some(len) = next.len() else { continue };
        state.consume_fuel(len as u64)?;
        if next.kind() == ValueKind::Map {
            unvisited.extend(next.try_iter()?.filter_map(|key| next.get_item(&key).ok()));
        } else {
            unvisited.extend(next.try_iter()?);
        }
    }
    Ok(value)
}
