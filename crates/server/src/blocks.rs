//! An answer's parts as the blocks that some APIs open, fill and close.

use shohin_text::Part;

/// What has happened to the block of that number.
pub enum Change {
    /// With its first piece, which is also given as a change of its own.
    Opened(usize, Part),
    Grew(usize, Part),
    /// With all of it.
    Closed(usize, Part),
}

/// Neighbouring pieces of one kind are one block, and each call is another.
#[derive(Default)]
pub struct Blocks {
    pub all: Vec<Part>,
    is_open: bool,
}

impl Blocks {
    pub fn push(&mut self, piece: Part, changes: &mut Vec<Change>) {
        match (self.all.last_mut(), &piece) {
            (Some(Part::Reasoning(text)), Part::Reasoning(more))
            | (Some(Part::Content(text)), Part::Content(more)) => *text += more,
            _ => {
                self.close(changes);
                changes.push(Change::Opened(self.all.len(), piece.clone()));
                self.all.push(piece.clone());
                self.is_open = true;
            }
        }
        let is_whole = matches!(piece, Part::Call(_));
        changes.push(Change::Grew(self.all.len() - 1, piece));
        if is_whole {
            self.close(changes);
        }
    }

    pub fn close(&mut self, changes: &mut Vec<Change>) {
        if let Some(last) = self.all.last().filter(|_| std::mem::take(&mut self.is_open)) {
            changes.push(Change::Closed(self.all.len() - 1, last.clone()));
        }
    }
}
