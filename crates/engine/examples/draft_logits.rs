//! Prints an attached drafter's scores as JSON, for comparing with another implementation.
//!
//! ```text
//! draft_logits CONTEXT DRAFT MODEL [DRAFTER]
//! ```
//!
//! `CONTEXT` and `DRAFT` are JSON lists of token ids. There is one answer after each token of `DRAFT`. With
//! no `DRAFTER`, the model's own MTP block is used.

use std::error::Error;

use serde_json::json;
use shohin_cpu::Cpu;
use shohin_engine::{DraftQuery, ModelLoader, Sequence, Token};
use shohin_formats::ModelFile;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [context, draft, model, drafter @ ..] = &arguments[..] else {
        return Err("usage: draft_logits CONTEXT DRAFT MODEL [DRAFTER]".into());
    };
    let (context, draft): (Vec<Token>, Vec<Token>) =
        (serde_json::from_str(context)?, serde_json::from_str(draft)?);
    let open = |path: &String| ModelFile::open(path.as_ref());
    let model = open(model)?;
    let drafter = drafter.first().map(open).transpose()?;

    let mut loader = ModelLoader::new(&model)?;
    loader.attach_embedded_mtp()?;
    drafter.as_ref().map(|drafter| loader.attach(drafter)).transpose()?;
    let mut model = loader.load(Cpu::new(None, 1)?, context.len() + draft.len(), 64)?;
    let mut sequence = Sequence::default();
    model.extend(&mut sequence, &context)?;

    let mut answers = Vec::new();
    for count in 1..=draft.len() {
        let query = DraftQuery { sequence: &mut sequence, tokens: &draft[..count], width: draft.len() };
        let scores = model.draft(&mut [query], None)?.remove(0).ok_or("the drafter has no answer")?;
        answers.push(json!({"logits": scores.logits, "confidence": scores.confidence}));
    }
    println!("{}", json!(answers));
    Ok(())
}
