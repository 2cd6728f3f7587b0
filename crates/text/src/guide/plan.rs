//! An answer's rules, checked and compiled.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use llguidance::Matcher;
use serde_json::{Value as Json, json};

use super::grammars::{COMPILING_LIMIT, Grammars, fault, json_rule, quoted, too_slow};
use super::{gbnf, lenient, strict};
use crate::tools::CALL_OPEN;
use crate::{CallSyntax, Error, Result, Section, Tool};

/// What an answer's content must be.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Format {
    /// JSON that fits this schema.
    Json(Json),
    /// A sentence of this grammar, in llama.cpp's GBNF.
    Gbnf(String),
}

/// What an answer may call.
pub struct Calls {
    /// The tools on offer. With none, it may not even open a call.
    pub tools: Arc<[Tool]>,
    /// The form that the model writes calls in.
    pub syntax: CallSyntax,
    /// Whether it must start with a call, and hold nothing but calls.
    pub required: bool,
    /// Whether it may go on after the first.
    pub parallel: bool,
}

/// All that an answer is held to.
pub struct Rules {
    /// The section that the prompt leaves the answer in.
    pub start: Section,
    /// The tokens of reasoning after which the block is closed.
    pub reasoning_budget: Option<usize>,
    /// The format of its content, with the request's field to name in errors.
    pub format: Option<(Format, &'static str)>,
    /// The calls that it may make.
    pub calls: Option<Calls>,
}

/// What the copies of a guide share.
pub struct Plan {
    pub grammars: Arc<Grammars>,
    pub reasoning_budget: Option<usize>,
    pub calls: Option<Calls>,
    /// The grammar that the content starts under, if any.
    pub answer: Option<Matcher>,
    head: OnceLock<Result<Matcher>>,
    /// The grammar of each tool's arguments, compiled when it is first called.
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
                        Ok(format!("start: value{or_call}\nvalue: {}", json_rule(&schema)))
                    }
                    Format::Gbnf(_) if !tools.is_empty() => Err(fault("it cannot be used beside tools")),
                    Format::Gbnf(source) => gbnf::to_lark(&source),
                };
                Some(lark.and_then(|lark| grammars.compile(lark)).map_err(|error| blame(field, error))?)
            }
            None => None,
        };
        let arguments = tools.iter().map(|_| OnceLock::new()).collect();
        let plan = Self { grammars, reasoning_budget, calls, answer, head: OnceLock::new(), arguments };
        let start = Instant::now();
        for tool in plan.tools().iter().filter(|tool| tool.strict) {
            if start.elapsed() > COMPILING_LIMIT {
                return Err(blame("tools", too_slow()));
            }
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
            .try_for_each(|syntax| self.grammars.check(strict::arguments(syntax, tool)?))
    }

    /// The grammar from a call's opening tag to its arguments. Only then is the tool known, and its schema compiled.
    pub fn head(&self) -> Result<&Matcher> {
        let compile = || {
            let syntax = self.syntax();
            // A call that is required was not the model's idea, so it has no spelling of its own to keep.
            let is_exact =
                syntax == CallSyntax::Xml || self.calls.as_ref().is_some_and(|calls| calls.required);
            let (exact, spaced): (Vec<_>, Vec<_>) =
                self.tools().iter().partition(|tool| is_exact || tool.strict);
            let mut heads = Vec::from_iter(exact.iter().map(|tool| quoted(&strict::head(syntax, tool))));
            if !spaced.is_empty() {
                heads.push(lenient::json_head(&spaced));
            }
            self.grammars.compile(format!("start: HEAD\nHEAD: {}", heads.join(" | ")))
        };
        self.head.get_or_init(compile).as_ref().map_err(Clone::clone)
    }

    /// The grammar from there to the end of a call that has not named its tool yet.
    pub fn arguments_then_name(&self) -> Result<Matcher> {
        let tools = Vec::from_iter(self.tools().iter().filter(|tool| !tool.strict));
        self.grammars.compile(lenient::arguments_then_name(&tools))
    }

    /// The grammar from there to the end of a call of the tool at `index`.
    pub fn arguments_of(&self, index: usize) -> Result<&Matcher> {
        let tool = &self.tools()[index];
        let compile = || {
            if tool.strict {
                return self.grammars.compile(strict::arguments(self.syntax(), tool)?);
            }
            self.grammars.compile(lenient::arguments(self.syntax(), tool)).or_else(|error| {
                log::warn!("calls of the tool {:?} are not held to its schema: {error}", tool.name);
                let any_arguments = Tool { parameters: json!({}), ..tool.clone() };
                self.grammars.compile(lenient::arguments(self.syntax(), &any_arguments))
            })
        };
        self.arguments[index].get_or_init(compile).as_ref().map_err(Clone::clone)
    }
}
