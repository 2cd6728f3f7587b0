//! What the engine reports about a request.

use std::fmt;
use std::time::Duration;

use crate::{CacheMiss, Error, LogProbabilities, Token};

/// Something that has happened to a request. Its last event is `Done` or `Failed`.
#[derive(Debug)]
pub enum Event {
    /// The counts and times so far. Sent when the request starts, when its whole prompt has been read (before the first
    /// token), and after each of its steps but the last.
    Progress(Summary),
    /// The [scores](crate::Output::prompt_scores) of one prompt token. Sent in order, from the second token on.
    PromptScores(LogProbabilities),
    /// The [hidden states](crate::Output::states) of one token. Sent in order, for every token but the last generated
    /// one.
    States(Vec<f32>),
    /// The request went back to the queue to make room for another. It resumes with the next
    /// [`Progress`](Self::Progress).
    Preempted,
    /// A token was generated.
    Token(GeneratedToken),
    /// The answer is complete.
    Done(Summary),
    /// The answer cannot be completed.
    Failed(Error),
}

/// One token of an answer.
#[derive(Clone, Debug)]
pub struct GeneratedToken {
    /// The token's id.
    pub id: Token,
    /// The text that can be shown now. Concatenating these gives the answer.
    pub text: String,
    /// Whether it came from an accepted draft, and so needed no step of its own.
    pub drafted: bool,
    /// Its log-probability and those of the likeliest tokens, if the request asked for them.
    pub log_probabilities: Option<LogProbabilities>,
}

/// Why an answer ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model ended its turn.
    End,
    /// It wrote this stop string.
    Stop(String),
    /// It reached the limit on tokens.
    Length,
    /// It filled the context.
    ContextFull,
    /// It filled all the memory that the KV cache may take.
    MemoryFull,
    /// The caller stopped it.
    Cancelled,
}

/// How an answer went.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// Why it ended.
    pub finish: Finish,
    /// The seed that gives this answer again.
    pub seed: u64,
    /// The prompt tokens that came from the cache.
    pub reused_tokens: usize,
    /// The index at which the prompt first differs from the closest cached one, unless one is a prefix of the other.
    pub diverged_at: Option<usize>,
    /// Set if over 256 tokens were computed that the cache might have supplied.
    pub cache_miss: Option<CacheMiss>,
    /// The prompt tokens that were computed.
    pub read_tokens: usize,
    /// The time from starting on the prompt to having the first token.
    pub prompt_time: Duration,
    /// The tokens of the answer, including one that ended it.
    pub generated_tokens: usize,
    /// The time from the first token to the last.
    pub generation_time: Duration,
    /// The draft tokens that the model verified.
    pub drafted_tokens: usize,
    /// The draft tokens that were accepted.
    pub accepted_tokens: usize,
}

impl Summary {
    /// The prompt's tokens, reused or read.
    pub fn prompt_tokens(&self) -> usize {
        self.reused_tokens + self.read_tokens
    }

    /// Prompt tokens computed per second.
    pub fn prompt_rate(&self) -> f64 {
        rate(self.read_tokens, self.prompt_time)
    }

    /// Tokens generated per second. The first comes from the prefill, so it does not count.
    pub fn generation_rate(&self) -> f64 {
        rate(self.generated_tokens.saturating_sub(1), self.generation_time)
    }
}

/// The one line of counts and rates that the command line prints after an answer.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "prompt: {} tokens at {:.1} tokens/s", self.read_tokens, self.prompt_rate())?;
        if self.reused_tokens > 0 {
            write!(f, " ({} more reused)", self.reused_tokens)?;
        }
        write!(f, "; answer: {} tokens at {:.1} tokens/s", self.generated_tokens, self.generation_rate())?;
        if self.drafted_tokens > 0 {
            write!(f, " ({} of {} drafts accepted)", self.accepted_tokens, self.drafted_tokens)?;
        }
        match self.finish {
            Finish::Length => write!(f, "; cut off at the token limit"),
            Finish::ContextFull => write!(f, "; cut off because the context is full"),
            Finish::MemoryFull => write!(f, "; cut off because the KV cache is full"),
            Finish::Cancelled => write!(f, "; stopped"),
            Finish::End | Finish::Stop(_) => Ok(()),
        }
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}
