//! A file of prompts: plain lines, JSON Lines, or a JSON list.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};
use shohin_chat::{Chat, Message, Role};
use shohin_engine::Token;
use shohin_runtime::LoadedModel;

use crate::text_input;

const DEFAULT_KIND: &str = "other";

#[derive(Debug)]
pub struct Prompt {
    /// Where the prompt came from, for error messages: "line 3 of prompts.txt".
    place: String,
    pub kind: String,
    pub messages: Vec<Message>,
}

impl Prompt {
    /// The prompt's tokens. It is an error if they leave no room for an answer.
    pub fn tokens(&self, model: &LoadedModel) -> Result<Vec<Token>> {
        let tokens =
            model.processor.chat(Chat::new(self.messages.clone())).context(self.place.clone())?.input.tokens;
        let len = tokens.len();
        let most = model.engine().window();
        ensure!(
            len < most,
            "{}: it has {len} tokens, and a request may have {most}; shorten it, or raise -c",
            self.place
        );
        Ok(tokens)
    }

    /// The prompt as a line of JSON that [`read`] accepts.
    pub fn to_line(&self) -> String {
        format!("{}\n", json!({"kind": self.kind, "messages": self.messages}))
    }
}

/// The built-in, model-written prompts for evaluation. `draft data` always holds them out from training.
pub fn built_in() -> Vec<Prompt> {
    parse(include_str!("prompts.jsonl"), Path::new("the built-in prompts")).expect("they are valid")
}

pub fn read(path: &Path) -> Result<Vec<Prompt>> {
    let prompts = parse(&text_input::read(path)?, path)?;
    ensure!(!prompts.is_empty(), "{} has no prompts", path.display());
    Ok(prompts)
}

fn parse(text: &str, path: &Path) -> Result<Vec<Prompt>> {
    let opens_with =
        |marks: &str| text.chars().filter(|letter| !letter.is_whitespace()).take(2).eq(marks.chars());
    let prompt = |place: String, entry: Result<Value>| {
        let (kind, messages) = entry.and_then(|entry| interpret(&entry)).context(place.clone())?;
        Ok(Prompt { place, kind, messages })
    };
    if opens_with("[{") || opens_with("[\"") {
        let list: Vec<Value> =
            serde_json::from_str(text).with_context(|| format!("{} is not a JSON list", path.display()))?;
        return list
            .into_iter()
            .zip(1..)
            .map(|(entry, number)| prompt(format!("entry {number} of {}", path.display()), Ok(entry)))
            .collect();
    }
    // Files that were joined have a byte-order mark at the start of each.
    let lines = text
        .lines()
        .map(|line| line.trim_start_matches('\u{feff}').trim())
        .zip(1..)
        .filter(|(line, _)| !line.is_empty());
    let is_json = opens_with("{\"")
        || path.extension().is_some_and(|end| end == "jsonl" || end == "json")
        || lines.clone().any(|(line, _)| serde_json::from_str(line).is_ok_and(|entry| is_prompt(&entry)));
    let entry = |line: &str| match is_json {
        true => serde_json::from_str(line).map_err(|error| {
            anyhow!("it is not JSON, from column {} on; plain lines go in a .txt file", error.column())
        }),
        false => Ok(line.into()),
    };
    lines.map(|(line, number)| prompt(format!("line {number} of {}", path.display()), entry(line))).collect()
}

fn is_prompt(entry: &Value) -> bool {
    entry.is_object() && interpret(entry).is_ok()
}

/// Extracts the kind of prompt and the messages from an entry of a data set.
fn interpret(entry: &Value) -> Result<(String, Vec<Message>)> {
    let field = |name: &str| match &entry[name] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.as_str()).filter(|text| !text.trim().is_empty())),
        _ => Err(anyhow!("its {name} is not text")),
    };
    let mut messages = Vec::from_iter(field("system")?.map(Message::system));
    if let Some(list) = entry["messages"].as_array().or(entry["prompt"].as_array()) {
        for (turn, number) in list.iter().zip(1..) {
            let (role, content) = turn["role"]
                .as_str()
                .zip(text_of(&turn["content"]))
                .with_context(|| format!("its message {number} needs a role, and text as its content"))?;
            let role = serde_json::from_value(json!(role)).map_err(|_| {
                anyhow!("its message {number} has the role {role:?}; use system, user, assistant or tool")
            })?;
            messages.push(Message::new(role, content));
        }
        // Drop the data set's own answer: training needs the model's.
        while messages.pop_if(|last| last.role == Role::Assistant).is_some() {}
    } else if let Some(question) = entry.as_str().or(field("prompt")?).or(field("instruction")?) {
        messages
            .push(Message::user(Vec::from_iter([question].into_iter().chain(field("input")?)).join("\n\n")));
    } else {
        bail!("it needs a prompt, a list of messages or an instruction");
    }
    ensure!(messages.iter().any(|message| message.role == Role::User), "it has no message from the user");
    let kind = entry["kind"].as_str().or(entry["category"].as_str()).unwrap_or(DEFAULT_KIND);
    Ok((kind.to_owned(), messages))
}

fn text_of(content: &Value) -> Option<String> {
    match content {
        Value::Array(parts) => parts.iter().map(|part| part["text"].as_str()).collect(),
        _ => content.as_str().map(str::to_owned),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(text: &str) -> Result<Vec<Vec<Message>>, String> {
        let prompts = parse(text, Path::new("p")).map_err(|error| format!("{error:#}"))?;
        Ok(prompts.into_iter().map(|prompt| prompt.messages).collect())
    }

    #[test]
    fn every_form_gives_the_same_prompt() {
        let expected = Ok(vec![vec![Message::user("Add.\n\n1 2")]]);
        for text in [
            r#"{"prompt": "Add.\n\n1 2"}"#,
            r#"["Add.\n\n1 2"]"#,
            r#"{"instruction": "Add.", "input": "1 2", "output": "3"}"#,
            r#"[ {"instruction": "Add.\n\n1 2", "input": ""} ]"#,
            r#"{"messages": [{"role": "user", "content": "Add.\n\n1 2"}, {"role": "assistant", "content": "3"}]}"#,
            r#"{"prompt": [{"role": "user", "content": [{"type": "text", "text": "Add.\n\n1 2"}]}]}"#,
        ] {
            assert_eq!(messages(&format!("\n{text}\n \n")), expected, "{text}");
        }
        assert_eq!(messages("{x} is a set\n\n[1] is a list").unwrap().len(), 2);
    }

    #[test]
    fn a_bad_line_is_named() {
        for (line, fault) in [
            ("{\"prompt\": ", "it is not JSON"),
            ("{\"question\": \"Why?\"}", "it needs a prompt"),
            ("{\"prompt\": 7}", "its prompt is not text"),
            ("{\"messages\": [{\"role\": \"user\"}]}", "its message 1 needs"),
            ("{\"messages\": [{\"role\": \"human\", \"content\": \"a\"}]}", "its message 1 has the role"),
            ("{\"messages\": []}", "it has no message from the user"),
        ] {
            let error = messages(&format!("{{\"prompt\": \"a\"}}\n\n{line}")).unwrap_err();
            assert!(error.starts_with(&format!("line 3 of p: {fault}")), "{error}");
        }
        assert!(messages("a title\n{\"prompt\": \"a\"}").unwrap_err().starts_with("line 1 of p"));
    }
}
