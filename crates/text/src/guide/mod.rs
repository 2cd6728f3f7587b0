//! Which tokens an answer may go on with.
//!
//! An answer passes through phases: reasoning, which may have a budget; then free text or a grammar; and
//! from a call's opening tag on, the grammar of a call. A guide sees only the tokens, so it gives the same
//! masks however they were come by.

mod calls;
mod gbnf;
mod grammars;
mod plan;

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;

pub use self::grammars::Grammars;
use self::grammars::{fault, quoted};
use self::plan::Plan;
pub use self::plan::{Calls, Format, Rules};
use crate::answer::{THINK_CLOSE, THINK_OPEN};
use crate::tools::CALL_OPEN;
use crate::{Error, Result, Specials, Start, Token};

/// More than any tag.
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
    Opening,
    /// With the tokens so far.
    Reasoning(usize),
    /// Up to the answer's start.
    Spelling(VecDeque<Token>),
    Free,
    Matching(Stage, Box<Matcher>),
    Over,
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
    /// Of this phase, or the end of it.
    text: Vec<u8>,
}

impl fmt::Debug for Guide {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guide").finish_non_exhaustive()
    }
}

impl Guide {
    /// Checks that the rules can be enforced.
    pub fn new(grammars: Arc<Grammars>, rules: Rules) -> Result<Self> {
        let (start, plan) = (rules.start, Arc::new(Plan::new(grammars, rules)?));
        let mut guide = Self { plan, phase: Phase::Opening, text: Vec::new() };
        guide.phase = match start {
            Start::InReasoning => guide.reasoning(0),
            Start::Undecided if guide.plan.answer.is_none() => Phase::Opening,
            Start::Undecided | Start::InAnswer => guide.answer(),
        };
        Ok(guide)
    }

    /// Where the answer really starts. One that is held to a grammar cannot choose to reason first.
    pub fn start(&self) -> Start {
        match self.phase {
            Phase::Opening => Start::Undecided,
            Phase::Reasoning(_) | Phase::Spelling(_) => Start::InReasoning,
            _ => Start::InAnswer,
        }
    }

    /// `None` if anything may come.
    pub fn allowed(&mut self) -> Result<Option<Allowed>> {
        let (Plan { grammars, calls, answer, .. }, tail) = (&*self.plan, &self.text);
        // A token that ran on past a tag would slip its last bytes by the grammar that starts there.
        let banned: Vec<_> = match &mut self.phase {
            Phase::Spelling(tokens) => return Ok(Some(Allowed(Set::Only(tokens[0])))),
            Phase::Matching(_, matcher) => {
                return Ok(Some(Allowed(Set::Among(matcher.compute_mask().map_err(lost)?))));
            }
            Phase::Over => return Ok(Some(Allowed(Set::Only(grammars.end_tokens[0])))),
            Phase::Reasoning(_) if answer.is_some() => {
                let overshooting =
                    grammars.think_close.completions(tail).filter(|(_, overshoots)| *overshoots);
                overshooting.map(|(token, _)| token).chain(grammars.end_tokens.iter().copied()).collect()
            }
            Phase::Opening | Phase::Free if calls.is_some() => {
                let is_banned = |(_, overshoots): &(Token, bool)| *overshoots || self.plan.tools().is_empty();
                let banned = grammars.call_open.completions(tail).filter(is_banned);
                banned.map(|(token, _)| token).collect()
            }
            Phase::Opening | Phase::Reasoning(_) | Phase::Free => return Ok(None),
        };
        Ok((!banned.is_empty()).then_some(Allowed(Set::AllBut(banned))))
    }

    /// Whether a stop string may end the answer at the next token. It must not cut a call in half, nor end an answer
    /// before the part that was demanded of it.
    pub fn admits_stops(&self) -> bool {
        match self.phase {
            Phase::Opening | Phase::Free | Phase::Over => true,
            Phase::Reasoning(_) => self.plan.answer.is_none(),
            Phase::Matching(Stage::Start, _) => self.plan.tools().is_empty(),
            Phase::Spelling(_) | Phase::Matching(..) => false,
        }
    }

    /// The next token, if there is no choice.
    pub fn forced(&mut self) -> Option<Token> {
        match &mut self.phase {
            Phase::Spelling(tokens) => tokens.front().copied(),
            Phase::Matching(_, matcher) => matcher.compute_ff_tokens().first().copied(),
            _ => None,
        }
    }

    /// Fails if `token` is not allowed, and is then of no more use.
    pub fn advance(&mut self, token: Token) -> Result<()> {
        let plan = self.plan.clone();
        if plan.grammars.end_tokens.contains(&token) {
            return Ok(());
        }
        self.text.extend(plan.grammars.tokenizer.bytes(token));
        let next = match &mut self.phase {
            Phase::Opening if self.text.trim_ascii_start().starts_with(THINK_OPEN.as_bytes()) => {
                self.reasoning(0)
            }
            Phase::Opening if THINK_OPEN.as_bytes().starts_with(self.text.trim_ascii_start()) => {
                return Ok(());
            }
            Phase::Opening | Phase::Free
                if !plan.tools().is_empty() && plan.grammars.call_open.is_in(&self.text) =>
            {
                self.name()?
            }
            Phase::Opening | Phase::Free => Phase::Free,
            &mut Phase::Reasoning(spent) if !plan.grammars.think_close.is_in(&self.text) => {
                self.reasoning(spent + 1)
            }
            Phase::Reasoning(_) if plan.answer.is_some() => self.spelling("\n\n"),
            Phase::Reasoning(_) => Phase::Free,
            Phase::Spelling(tokens) => match tokens.pop_front() {
                next if next != Some(token) => return Err(fault("another token is forced")),
                _ if tokens.is_empty() => self.answer(),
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
        // A phase that watches for a tag needs the last few bytes, and any other starts afresh.
        let watches = |phase: &Phase| matches!(phase, Phase::Opening | Phase::Reasoning(_) | Phase::Free);
        let kept = if watches(&self.phase) && watches(&next) { TAIL_BYTES } else { 0 };
        self.text.drain(..self.text.len().saturating_sub(kept));
        self.phase = next;
        Ok(())
    }

    fn reasoning(&self, spent: usize) -> Phase {
        match self.plan.reasoning_budget {
            Some(budget) if spent >= budget => self.spelling(&format!("\n{THINK_CLOSE}\n\n")),
            _ => Phase::Reasoning(spent),
        }
    }

    fn spelling(&self, text: &str) -> Phase {
        // A tokenizer that collapses whitespace may have no tokens for it.
        match self.plan.grammars.tokenizer.encode(text, Specials::Literal) {
            tokens if tokens.is_empty() => self.answer(),
            tokens => Phase::Spelling(tokens.into()),
        }
    }

    fn answer(&self) -> Phase {
        self.plan
            .answer
            .as_ref()
            .map_or(Phase::Free, |matcher| Phase::Matching(Stage::Start, Box::new(matcher.deep_clone())))
    }

    fn matching(&self, stage: Stage, choices: impl Iterator<Item = String>) -> Result<Phase> {
        let choices: Vec<_> = choices.map(|text| quoted(&text)).collect();
        Ok(Phase::Matching(
            stage,
            Box::new(self.plan.grammars.compile(format!("start: {}", choices.join(" | ")))?),
        ))
    }

    fn name(&self) -> Result<Phase> {
        self.matching(Stage::Name, self.plan.tools().iter().map(|tool| calls::head(self.plan.syntax(), tool)))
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
                let index = plan
                    .tools()
                    .iter()
                    .position(|tool| calls::head(plan.syntax(), tool).as_bytes() == self.text);
                let matcher = plan.arguments_of(index.ok_or_else(|| fault("the call names no tool"))?)?;
                Ok(Phase::Matching(Stage::Arguments, Box::new(matcher.deep_clone())))
            }
            (Stage::Arguments, Some(Calls { parallel: true, .. })) if plan.answer.is_none() => {
                Ok(Phase::Free)
            }
            (Stage::Arguments, Some(Calls { parallel: true, .. })) => {
                self.matching(Stage::Start, [String::new(), format!("\n{CALL_OPEN}")].into_iter())
            }
            _ => Ok(Phase::Over),
        }
    }
}

fn lost(error: impl ToString) -> Error {
    Error::Grammar(format!("the grammar or schema could not be followed further: {}", fault(error)))
}
