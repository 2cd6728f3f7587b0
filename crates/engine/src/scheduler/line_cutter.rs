//! Holds an answer's text to its [`LineLimits`].

use std::time::Duration;

use crate::{Clock, LineLimits};

pub struct LineCutter {
    limits: LineLimits,
    clock: Clock,
    first_token_at: Option<Duration>,
    /// The spaces and tabs since the last line break, while nothing else has followed it.
    indent: Option<usize>,
}

impl LineCutter {
    /// `None` if there are no limits.
    pub fn new(limits: LineLimits, clock: &Clock) -> Option<Self> {
        (limits != LineLimits::default()).then(|| Self {
            limits,
            clock: clock.clone(),
            first_token_at: None,
            indent: None,
        })
    }

    /// Takes the text of each token in turn. If the answer ends in it, returns how many of its bytes to keep.
    pub fn find_end(&mut self, text: &str) -> Option<usize> {
        let now = self.clock.now();
        let elapsed = now - *self.first_token_at.get_or_insert(now);
        let is_late = self.limits.time.is_some_and(|time| elapsed > time);
        for (index, byte) in text.bytes().enumerate() {
            self.indent = match (byte, self.indent) {
                (b' ' | b'\t', Some(indent)) => Some(indent + 1),
                (_, Some(indent)) if indent < self.limits.min_indent => return Some(index),
                (b'\n', _) if is_late => return Some(index + 1),
                (b'\n', _) => Some(0),
                _ => None,
            };
        }
        None
    }
}
