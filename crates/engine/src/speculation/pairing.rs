//! Whether a drafter's tokens are the model's.

use shohin_formats::Metadata;
use shohin_text::{TokenKind, Vocabulary};

use crate::language::read_vocabulary;
use crate::{Error, Result};

/// Passes if every id is the same token in both files, or a real token in neither.
pub fn check_drafter_vocabulary(target: &Metadata, drafter: &Metadata) -> Result<()> {
    let (Some(target), Some(drafter)) = (read_vocabulary(target)?, read_vocabulary(drafter)?) else {
        log::warn!("the model or the drafter has no tokenizer, so their tokens cannot be compared");
        return Ok(());
    };
    let mut ids = 0..target.tokens.len().max(drafter.tokens.len());
    let Some(id) = ids.find(|&id| real_token(&target, id) != real_token(&drafter, id)) else { return Ok(()) };
    let [ours, theirs] = [&target, &drafter].map(|vocabulary| {
        real_token(vocabulary, id).map_or("unused".to_owned(), |token| format!("{token:.60?}"))
    });
    Err(Error::DrafterMismatch(format!("token {id} is {theirs} in the drafter and {ours} in the model")))
}

fn real_token<'a>(vocabulary: &Vocabulary<'a>, id: usize) -> Option<&'a str> {
    let &(spelling, kind) = vocabulary.tokens.get(id)?;
    // Older converters marked their padding only by its name.
    (kind != TokenKind::Unused && spelling != format!("[PAD{id}]")).then_some(spelling)
}
