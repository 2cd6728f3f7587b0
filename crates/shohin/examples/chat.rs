//! Asks a model one question: `cargo run --release --example chat -- MODEL "Why are bonsai small?"`.
//! MODEL is a GGUF file, a folder of safetensors or a hub repository.

use std::io::Write;
use std::path::PathBuf;

use shohin::{Message, Model, Options};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [model, question]: [String; 2] =
        std::env::args().skip(1).collect::<Vec<_>>().try_into().map_err(|_| "usage: chat MODEL QUESTION")?;
    let path = if std::fs::exists(&model)? { PathBuf::from(model) } else { shohin::pull(&model)? };
    let model = Model::load(path, &Options::default())?;

    let mut settings = model.settings();
    settings.sampling.seed = Some(7);
    settings.max_tokens = Some(200);

    let mut reply = model.chat(&[Message::user(question)], &settings)?;
    for text in &mut reply {
        print!("{}", text?);
        std::io::stdout().flush()?;
    }
    if let Some(summary) = reply.summary() {
        println!("\n{summary}");
    }
    Ok(())
}
