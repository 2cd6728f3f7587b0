//! What is asked of the engine, and what it answers.

use std::fmt;
use std::time::Duration;

use shohin_text::Guide;

use crate::{DraftLimits, Error, LogProbabilities, Sampling, Token};

/// A prompt to continue.
#[derive(Clone, Debug)]
pub struct Request {
    /// The whole prompt. The engine decides how much of it has to be read.
    pub prompt: Vec<Token>,
    /// The most tokens to generate. The context is a limit in any case.
    pub max_tokens: Option<usize>,
    /// How to choose them.
    pub sampling: Sampling,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Whether to ban the tokens that end an answer.
    pub ignore_end: bool,
    /// With each token, report its log-probability and those of this many of the likeliest.
    pub log_probabilities: Option<usize>,
    /// Whether to report those for the prompt's tokens too. The whole prompt is then read.
    pub scores_prompt: bool,
    /// Whether to report the [hidden states](crate::Model::states) of every token that is run. The whole prompt is then read.
    pub reports_states: bool,
    /// Which of several answers to one prompt and seed this is.
    pub choice: usize,
    /// What the answer is held to.
    pub guide: Option<Guide>,
    /// Whether what other requests have read may be reused. The result is the same either way.
    pub reuse_prefix: bool,
    /// Bounds on speculation, which changes the result no more than that does.
    pub drafts: DraftLimits,
}

impl Request {
    /// A request with no limits or stop strings.
    pub fn new(prompt: Vec<Token>, sampling: Sampling) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling,
            stop: Vec::new(),
            ignore_end: false,
            log_probabilities: None,
            scores_prompt: false,
            reports_states: false,
            choice: 0,
            guide: None,
            reuse_prefix: true,
            drafts: DraftLimits::default(),
        }
    }
}

/// A request's last event is one of the last two.
#[derive(Debug)]
pub enum Event {
    /// The figures so far. It comes when the request starts, and after each of its steps but the last.
    Progress(Summary),
    /// The [scores](Request::scores_prompt) of the prompt's next token, from the second on.
    PromptScores(LogProbabilities),
    /// The [states](Request::reports_states) after the next token, from the prompt's first on. The answer's last has none.
    States(Vec<f32>),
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
    /// Its id.
    pub id: Token,
    /// The text that became certain with it. Joined, these are the answer.
    pub text: String,
    /// Whether it was guessed ahead, and so needed no step of its own.
    pub drafted: bool,
    /// If they were asked for.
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
    /// The prompt's tokens that did not have to be read again.
    pub reused_tokens: usize,
    /// Where the prompt parted from the known one that was most like it, if neither ended there.
    pub diverged_at: Option<usize>,
    /// The prompt's tokens that were read.
    pub read_tokens: usize,
    /// The time from starting on the prompt to having the first token.
    pub prompt_time: Duration,
    /// The tokens of the answer, including one that ended it.
    pub generated_tokens: usize,
    /// The time from the first token to the last.
    pub generation_time: Duration,
    /// The guessed tokens that the model checked.
    pub drafted_tokens: usize,
    /// Those of them that were right.
    pub accepted_tokens: usize,
}

impl Summary {
    /// The prompt's tokens, reused or read.
    pub fn prompt_tokens(&self) -> usize {
        self.reused_tokens + self.read_tokens
    }

    /// Prompt tokens read in a second.
    pub fn prompt_rate(&self) -> f64 {
        rate(self.read_tokens, self.prompt_time)
    }

    /// Tokens generated in a second. The first came with the prompt, so it does not count.
    pub fn generation_rate(&self) -> f64 {
        rate(self.generated_tokens.saturating_sub(1), self.generation_time)
    }
}

/// The speed line.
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
            Finish::MemoryFull => write!(f, "; cut off because the KV cache is full (see --cache-ram)"),
            Finish::Cancelled => write!(f, "; stopped"),
            Finish::End | Finish::Stop(_) => Ok(()),
        }
    }
}

fn rate(tokens: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { tokens as f64 / time.as_secs_f64() }
}
