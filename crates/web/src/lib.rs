//! The engine as a WebAssembly module. `web/instance.js` gives it commands and hears its news, both as JSON. An instance
//! holds one model, and has no thread: it takes a step when it is told to.

#![cfg_attr(not(target_family = "wasm"), allow(missing_docs))]
#![cfg(target_family = "wasm")]

mod answer;
mod host;
mod session;

use std::cell::RefCell;

use serde::Deserialize;
use serde_json::{Value, json};
use serde_path_to_error::Segment;
use shohin_engine::SettingNames;

use self::answer::Question;
use self::session::{Options, Session};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
enum Command {
    Load {
        bytes: u64,
        options: Options,
    },
    Ask {
        id: u32,
        question: Box<Question>,
    },
    /// Also cancels the answer, if it is still being written.
    Forget(u32),
    Step,
}

thread_local! {
    static SESSION: RefCell<Option<Session>> = const { RefCell::new(None) };
}

fn obey(command: &[u8]) -> Result<()> {
    // By way of a value, so that an error has no place in a text that the user never saw.
    let command =
        serde_path_to_error::deserialize(serde_json::from_slice::<Value>(command)?).map_err(|error| {
            let field = error.path().iter().rfind(|part| matches!(part, Segment::Map { .. }));
            field.map_or_else(|| error.inner().to_string(), |field| format!("{field}: {}", error.inner()))
        })?;
    SESSION.with_borrow_mut(|slot| {
        match (command, slot.as_mut()) {
            (Command::Load { bytes, options }, _) => *slot = Some(Session::load(bytes, &options)?),
            (_, None) => return Err("no model is loaded".into()),
            (Command::Ask { id, question }, Some(session)) => session.ask(id, *question)?,
            (Command::Forget(id), Some(session)) => session.forget(id),
            (Command::Step, Some(session)) => session.step(),
        }
        Ok(())
    })
}

fn obey_or_refuse(command: &[u8]) {
    if let Err(error) = obey(command) {
        host::tell(&json!({"refusal": explain(&*error)}));
    }
}

/// The message of `error`, with advice that names the package's options.
fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let names = SettingNames {
        context: "`context`",
        kv_memory: "`cacheBytes`",
        queue: None,
        add_tokenizer: "add one with `shohin convert`",
    };
    let advice = match error.downcast_ref::<shohin_chat::Error>() {
        Some(error) => Some(error.advice(&names)),
        None => error.downcast_ref::<shohin_engine::Error>().map(|error| error.advice(&names)),
    };
    // Errors about processors name the command line's flag.
    error.to_string().replace("--isa", "`isa`") + &advice.unwrap_or_default()
}
