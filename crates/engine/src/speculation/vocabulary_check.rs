//! Checks that a drafter has the same vocabulary as the model.

use shohin_formats::Metadata;
use shohin_text::{TokenKind, TokenTable};

use crate::token_table::read_token_table;
use crate::{Error, Result};

/// Passes if no id is one real token in the model and another in the drafter. Either may have some that are
/// padding in the other, as a base model lacks the special tokens of a tuned one.
pub fn check_drafter_vocabulary(target: &Metadata, drafter: &Metadata) -> Result<()> {
    let (Some(target), Some(drafter)) = (read_token_table(target)?, read_token_table(drafter)?) else {
        log::info!("the model or the drafter has no tokenizer, so their tokens cannot be compared");
        return Ok(());
    };
    let mut one_sided = 0;
    for id in 0..target.tokens.len().max(drafter.tokens.len()) {
        match (real_token(&target, id), real_token(&drafter, id)) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                let fault =
                    format!("token {id} is {theirs:.60?} in the drafter and {ours:.60?} in the model");
                return Err(Error::DrafterMismatch(fault));
            }
            (ours, theirs) => one_sided += usize::from(ours != theirs),
        }
    }
    if one_sided > 0 {
        log::info!(
            "{one_sided} tokens are in only one of the model and the drafter, and will be guessed badly"
        );
    }
    Ok(())
}

fn real_token<'a>(vocabulary: &TokenTable<'a>, id: usize) -> Option<&'a str> {
    let &(spelling, kind) = vocabulary.tokens.get(id)?;
    // Older converters marked their padding only by its name.
    (kind != TokenKind::Unused && spelling != format!("[PAD{id}]")).then_some(spelling)
}
