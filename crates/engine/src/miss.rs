//! Why the prefix cache did not spare a request from reading much of its prompt.

use std::fmt;

/// A miss of up to this many tokens is not worth explaining.
pub(crate) const SMALL_MISS: usize = 256;

/// Over 256 tokens that a request read and might have been spared. New text after a reused prefix is no miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheMiss {
    /// The tokens that were missed, for all reasons together.
    pub tokens: usize,
    /// The reason that accounts for most of them.
    pub reason: MissReason,
}

/// Why tokens did not come from the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MissReason {
    /// The prefix cache is turned off.
    Disabled,
    /// The request asked not to use the cache.
    OptedOut,
    /// The request wants the score or the hidden state of every prompt token, and those are not cached.
    PromptOutputs,
    /// Nothing like the prompt is cached, or is remembered to have been.
    NewPrompt,
    /// The prompt repeats text of the closest cached one, but only after they differ.
    Diverged {
        /// The index of the first token that differs.
        at: usize,
    },
    /// The tokens match, but a hybrid model can resume only at a snapshot of its recurrent state.
    NoSnapshot {
        /// The number of leading tokens that match.
        matched: usize,
    },
    /// The tokens had been cached, and were evicted to make room.
    Evicted,
    /// The request was paused to make room for another, and lost its KV before it resumed.
    Preempted,
}

impl MissReason {
    /// A stable name in snake case, for reports that programs read.
    pub fn name(self) -> &'static str {
        match self {
            Self::Disabled => "disabled",
            Self::OptedOut => "opted_out",
            Self::PromptOutputs => "prompt_outputs",
            Self::NewPrompt => "new_prompt",
            Self::Diverged { .. } => "diverged",
            Self::NoSnapshot { .. } => "no_snapshot",
            Self::Evicted => "evicted",
            Self::Preempted => "preempted",
        }
    }
}

/// One line for a log. It quotes nothing of the prompt.
impl fmt::Display for CacheMiss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cache miss of {} tokens: ", self.tokens)?;
        match self.reason {
            MissReason::Disabled => write!(f, "the prefix cache is off"),
            MissReason::OptedOut => write!(f, "the request asked not to use the cache"),
            MissReason::PromptOutputs => write!(f, "the request wants an output for every prompt token"),
            MissReason::NewPrompt => write!(f, "nothing like this prompt is cached"),
            MissReason::Diverged { at } => {
                write!(f, "the prompt differs from the closest cached one at token {at}")
            }
            MissReason::NoSnapshot { matched } => {
                write!(f, "the first {matched} match, but the recurrent state has no snapshot near there")
            }
            MissReason::Evicted => write!(f, "they had been cached, and were evicted to make room"),
            MissReason::Preempted => write!(f, "the request was paused for another, and read them again"),
        }
    }
}
