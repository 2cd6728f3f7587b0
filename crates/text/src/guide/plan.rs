//! An answer's rules, checked and compiled.

use std::sync::{Arc, OnceLock};

use llguidance::Matcher;
use serde_json::{Value as Json, json};

use super::grammars::{Grammars, fault, json_rule, quoted};
use super::{calls, gbnf};
use crate::tools::CALL_OPEN;
use crate::tools::schema::{outline, without_patterns};
use crate::{CallSyntax, Error, Result, Start, Tool};

/// What an answer's content must be.
pub enum Format {
    /// JSON that fits this schema.
    Json(Json),
    /// A sentence of this grammar.
    Gbnf(String),
}

/// What an answer may call.
pub struct Calls {
    /// With none, it may not even open a call.
    pub tools: Arc<[Tool]>,
    /// How.
    pub syntax: CallSyntax,
    /// Whether it must start with a call, and hold nothing but calls.
    pub required: bool,
    /// Whether it may go on after the first.
    pub parallel: bool,
}

/// All that an answer is held to.
pub struct Rules {
    /// Where it starts.
    pub start: Start,
    /// The tokens of reasoning after which the block is closed.
    pub reasoning_budget: Option<usize>,
    /// Of its content, with the name to blame in errors.
    pub format: Option<(Format, &'static str)>,
    /// Of its calls.
    pub calls: Option<Calls>,
}

/// What the copies of a guide share.
pub struct Plan {
    pub grammars: Arc<Grammars>,
    pub reasoning_budget: Option<usize>,
    pub calls: Option<Calls>,
    /// For the answer's start, if that is not free.
    pub answer: Option<Matcher>,
    /// For each tool, once it is called.
    arguments: Vec<OnceLock<Result<Matcher>>>,
}

impl Plan {
    pub fn new(
        grammars: Arc<Grammars>,
        Rules { reasoning_budget, format, calls, .. }: Rules,
    ) -> Result<Self> {
        let blame = |field: &str, error: Error| Error::Grammar(format!("{field}: {error}"));
        let tools = calls.as_ref().map_or(&[][..], |calls| &calls.tools);
        let answer = match format {
            _ if calls.as_ref().is_some_and(|calls| calls.required) => {
                Some(grammars.compile(format!("start: {}", quoted(CALL_OPEN)))?)
            }
            Some((format, field)) => {
                let or_call =
                    if tools.is_empty() { String::new() } else { format!(" | {}", quoted(CALL_OPEN)) };
                let lark = match format {
                    Format::Json(schema) => {
                        Ok(format!("start: value{or_call}\nvalue: {}", json_rule(&schema, false)))
                    }
                    Format::Gbnf(_) if !tools.is_empty() => Err(fault("it cannot be used beside tools")),
                    Format::Gbnf(source) => gbnf::to_lark(&source),
                };
                Some(lark.and_then(|lark| grammars.compile(lark)).map_err(|error| blame(field, error))?)
            }
            None => None,
        };
        let arguments = tools.iter().map(|_| OnceLock::new()).collect();
        let plan = Self { grammars, reasoning_budget, calls, answer, arguments };
        for tool in plan.tools().iter().filter(|tool| tool.strict) {
            plan.check(tool).map_err(|error| blame(&format!("tools: {} is strict", tool.name), error))?;
        }
        Ok(plan)
    }

    pub fn tools(&self) -> &[Tool] {
        self.calls.as_ref().map_or(&[], |calls| &calls.tools)
    }

    pub fn syntax(&self) -> CallSyntax {
        self.calls.as_ref().map_or(CallSyntax::Json, |calls| calls.syntax)
    }

    /// Whether all of a tool's schema can be enforced. What cannot be in JSON cannot be in XML either.
    fn check(&self, tool: &Tool) -> Result<()> {
        [CallSyntax::Json, self.syntax()]
            .into_iter()
            .try_for_each(|syntax| self.grammars.check(calls::arguments(syntax, tool, false)?))
    }

    /// A tool that is not strict is held to as much of its schema as can be enforced.
    pub fn arguments_of(&self, index: usize) -> Result<&Matcher> {
        let tool = &self.tools()[index];
        let compile = |parameters: Json, lenient| {
            self.grammars.compile(calls::arguments(
                self.syntax(),
                &Tool { parameters, ..tool.clone() },
                lenient,
            )?)
        };
        let best = || {
            compile(tool.parameters.clone(), false).or_else(|error| {
                log::warn!("the schema of the tool {:?} is enforced only in part: {error}", tool.name);
                let mut looser = [
                    tool.parameters.clone(),
                    without_patterns(&tool.parameters),
                    outline(tool.object()),
                    json!({}),
                ]
                .into_iter();
                looser.find_map(|parameters| compile(parameters, true).ok()).ok_or(error)
            })
        };
        self.arguments[index].get_or_init(best).as_ref().map_err(Clone::clone)
    }
}
