//! Constrained decoding: which tokens an answer may go on with.
//!
//! Reasoning and plain content are free, and an [`AnswerParser`] says where they end. A grammar takes over for
//! constrained content, and from a call's opening tag on. A guide sees only the answer's tokens, so its masks are the
//! same whether or not those were drafted.

mod gbnf;
mod grammars;
mod lenient;
mod members;
mod plan;
mod strict;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use llguidance::toktrie::SimpleVob;
use llguidance::{CancellationHandle, Matcher};

pub use self::grammars::Grammars;
use self::grammars::{fault, quoted};
use self::plan::Plan;
pub use self::plan::{Calls, Format, Rules};
use crate::answer::THINK_CLOSE;
use crate::tools::{CALL_OPEN, read_head};
use crate::{AnswerParser, Error, Result, Section, Specials, TextStream, Token};

/// The end of the free text that is kept, to see whether a tag has begun. It is longer than any tag.
const TAIL_BYTES: usize = 16;

/// The tokens that may come next.
pub struct Allowed(Set);

enum Set {
    Only(Token),
    Among(SimpleVob),
    AllBut(Vec<Token>),
}

impl Allowed {
    /// Sets the logits of the others to negative infinity.
    pub fn apply(&self, logits: &mut [f32]) {
        let mut keep = |is_kept: &dyn Fn(Token) -> bool| {
            logits
                .iter_mut()
                .zip(0..)
                .filter(|(_, token)| !is_kept(*token))
                .for_each(|(logit, _)| *logit = f32::NEG_INFINITY);
        };
        match &self.0 {
            Set::Only(only) => keep(&|token| token == *only),
            Set::Among(set) => keep(&|token| set.is_allowed(token)),
            Set::AllBut(banned) => {
                banned.iter().for_each(|&token| logits[token as usize] = f32::NEG_INFINITY)
            }
        }
    }
}

#[derive(Clone)]
enum Phase {
    /// No grammar applies.
    Free(Box<FreeText>),
    /// These tokens must come, to close the reasoning and start the content.
    Forced(VecDeque<Token>),
    /// A grammar applies.
    Matching(Stage, Box<Matcher>),
    /// Only the end of the answer may come.
    Over,
}

/// Follows text that no grammar applies to.
#[derive(Clone)]
struct FreeText {
    decoder: TextStream,
    parser: AnswerParser,
    reasoning_tokens: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// Content, or the opening tag of a call.
    Start,
    Name,
    Arguments,
}

/// Follows one answer. A clone can be sent ahead along a draft.
#[derive(Clone)]
pub struct Guide {
    plan: Arc<Plan>,
    phase: Phase,
    /// What a grammar has matched so far, or the last bytes of free text.
    text: Vec<u8>,
}

/// Stops, from another thread, what a [`Guide`] is working out. That guide is then of no more use.
#[derive(Default)]
pub struct Interrupter(Option<CancellationHandle>);

impl Interrupter {
    /// Asks the work to stop, and does not wait for that.
    pub fn interrupt(&self) {
        if let Some(handle) = &self.0 {
            handle.cancel();
        }
    }
}

impl fmt::Debug for Guide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guide").finish_non_exhaustive()
    }
}

impl Guide {
    /// Checks that the rules can be enforced.
    pub fn new(grammars: Arc<Grammars>, rules: Rules) -> Result<Self> {
        let start = rules.start;
        let plan = Arc::new(Plan::new(grammars, rules)?);
        let mut guide = Self { plan, phase: Phase::Over, text: Vec::new() };
        guide.phase = match start {
            Section::Reasoning if guide.plan.reasoning_budget == Some(0) => guide.close_reasoning(),
            Section::Reasoning => guide.free(start),
            Section::Undecided if guide.plan.answer.is_none() => guide.free(start),
            Section::Undecided | Section::Content => guide.content(),
        };
        Ok(guide)
    }

    /// The section that the next token will be in. An answer that is held to a grammar cannot choose to reason first.
    pub fn section(&self) -> Section {
        match &self.phase {
            Phase::Free(free) => free.parser.section(),
            Phase::Forced(_) => Section::Reasoning,
            Phase::Matching(..) | Phase::Over => Section::Content,
        }
    }

    /// A way to interrupt this guide's work, until it is next [advanced](Self::advance).
    pub fn interrupter(&self) -> Interrupter {
        match &self.phase {
            Phase::Matching(_, matcher) => Interrupter(matcher.cancellation_handle()),
            _ => Interrupter::default(),
        }
    }

    /// The tokens that may come next; `None` if any may.
    pub fn allowed(&mut self) -> Result<Option<Allowed>> {
        let Plan { grammars, calls, answer, .. } = &*self.plan;
        let tail = &self.text;
        let is_reasoning = self.section() == Section::Reasoning;
        // A token that goes on past a tag is banned, since the grammar that starts at the tag would not check the rest.
        let banned: Vec<_> = match &mut self.phase {
            Phase::Forced(tokens) => return Ok(Some(Allowed(Set::Only(tokens[0])))),
            Phase::Matching(_, matcher) => {
                return Ok(Some(Allowed(Set::Among(matcher.compute_mask().map_err(lost)?))));
            }
            Phase::Over => return Ok(Some(Allowed(Set::Only(grammars.end_tokens[0])))),
            Phase::Free(_) if is_reasoning && answer.is_some() => {
                let overshooting =
                    grammars.think_close.completions(tail).filter(|(_, overshoots)| *overshoots);
                overshooting.map(|(token, _)| token).chain(grammars.end_tokens.iter().copied()).collect()
            }
            Phase::Free(_) if !is_reasoning && calls.is_some() => {
                let is_banned = |(_, overshoots): &(Token, bool)| *overshoots || self.plan.tools().is_empty();
                let banned = grammars.call_open.completions(tail).filter(is_banned);
                banned.map(|(token, _)| token).collect()
            }
            Phase::Free(_) => return Ok(None),
        };
        Ok((!banned.is_empty()).then_some(Allowed(Set::AllBut(banned))))
    }

    /// Whether a stop string may end the answer at the next token. It must not cut a call in half, nor end an answer
    /// before the part that was demanded of it.
    pub fn admits_stops(&self) -> bool {
        match self.phase {
            Phase::Free(_) => self.section() != Section::Reasoning || self.plan.answer.is_none(),
            Phase::Over => true,
            Phase::Matching(Stage::Start, _) => self.plan.tools().is_empty(),
            Phase::Forced(_) | Phase::Matching(..) => false,
        }
    }

    /// The next token, if there is no choice.
    pub fn forced(&mut self) -> Option<Token> {
        match &mut self.phase {
            Phase::Forced(tokens) => tokens.front().copied(),
            Phase::Matching(_, matcher) => matcher.compute_ff_tokens().first().copied(),
            _ => None,
        }
    }

    /// Takes the answer's next token. If that is not allowed, the guide fails and is of no more use.
    pub fn advance(&mut self, token: Token) -> Result<()> {
        let plan = self.plan.clone();
        if plan.grammars.end_tokens.contains(&token) {
            return Ok(());
        }
        let bytes = plan.grammars.tokenizer.bytes(token);
        self.text.extend(bytes);
        let next = match &mut self.phase {
            Phase::Free(free) => {
                let was_reasoning = free.parser.section() == Section::Reasoning;
                free.reasoning_tokens += usize::from(was_reasoning);
                free.parser.push(&free.decoder.push(bytes, false));
                let is_budget_spent =
                    plan.reasoning_budget.is_some_and(|budget| free.reasoning_tokens >= budget);
                match free.parser.section() {
                    Section::Reasoning if is_budget_spent => self.close_reasoning(),
                    Section::Content if was_reasoning && plan.answer.is_some() => self.force("\n\n"),
                    Section::Content if free.parser.is_in_call() => self.name()?,
                    _ => {
                        self.text.drain(..self.text.len().saturating_sub(TAIL_BYTES));
                        return Ok(());
                    }
                }
            }
            Phase::Forced(tokens) => match tokens.pop_front() {
                next if next != Some(token) => return Err(fault("another token is forced")),
                _ if tokens.is_empty() => self.content(),
                _ => return Ok(()),
            },
            Phase::Matching(stage, matcher) => {
                matcher.consume_token(token).map_err(lost)?;
                let stage = *stage;
                if !matcher.is_stopped() {
                    return Ok(());
                }
                self.after(stage)?
            }
            Phase::Over => return Err(fault("the answer is complete")),
        };
        self.text.clear();
        self.phase = next;
        Ok(())
    }

    fn free(&self, section: Section) -> Phase {
        let tools = self.plan.calls.as_ref().map_or_else(Arc::default, |calls| calls.tools.clone());
        let parser = AnswerParser::new(section, tools);
        Phase::Free(Box::new(FreeText { decoder: TextStream::new(Vec::new()), parser, reasoning_tokens: 0 }))
    }

    /// Ends the reasoning for a model that has used up its budget.
    fn close_reasoning(&self) -> Phase {
        self.force(&format!("\n{THINK_CLOSE}\n\n"))
    }

    /// Forces `text`, and then starts the content.
    fn force(&self, text: &str) -> Phase {
        // A tokenizer that collapses whitespace may have no tokens for it.
        match self.plan.grammars.tokenizer.encode(text, Specials::Literal) {
            tokens if tokens.is_empty() => self.content(),
            tokens => Phase::Forced(tokens.into()),
        }
    }

    fn content(&self) -> Phase {
        match &self.plan.answer {
            Some(matcher) => Phase::Matching(Stage::Start, Box::new(matcher.deep_clone())),
            None => self.free(Section::Content),
        }
    }

    fn name(&self) -> Result<Phase> {
        Ok(Phase::Matching(Stage::Name, Box::new(self.plan.head()?.deep_clone())))
    }

    /// What follows a grammar that has been matched to its end.
    fn after(&self, stage: Stage) -> Result<Phase> {
        let plan = &self.plan;
        match (stage, &plan.calls) {
            (Stage::Start, _)
                if !plan.tools().is_empty() && self.text.trim_ascii_start() == CALL_OPEN.as_bytes() =>
            {
                self.name()
            }
            (Stage::Name, _) => {
                let matcher = match read_head(&String::from_utf8_lossy(&self.text), plan.tools()) {
                    Ok((index, ..)) => plan.arguments_of(index)?.deep_clone(),
                    Err(_) => plan.arguments_then_name()?,
                };
                Ok(Phase::Matching(Stage::Arguments, Box::new(matcher)))
            }
            (Stage::Arguments, Some(Calls { parallel: true, .. })) if plan.answer.is_none() => {
                Ok(self.free(Section::Content))
            }
            (Stage::Arguments, Some(Calls { parallel: true, .. })) => {
                let another_call = format!("start: {}?", quoted(&format!("\n{CALL_OPEN}")));
                Ok(Phase::Matching(Stage::Start, Box::new(plan.grammars.compile(another_call)?)))
            }
            _ => Ok(Phase::Over),
        }
    }
}

fn lost(error: impl ToString) -> Error {
    Error::Grammar(format!("the grammar or schema could not be followed further: {}", fault(error)))
}
