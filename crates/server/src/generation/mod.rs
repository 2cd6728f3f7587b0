//! The answers to one HTTP request, on their way from the engine. Dropping them, as happens when the client
//! goes away, cancels them.

mod relay;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use axum::http::StatusCode;
use shohin_catalog::ModelLease;
use shohin_chat::{Answer, Update};
use shohin_engine::{Error, Generation, Input, Output, QueueSlot, Request, Scope, Ticket};
use tokio::sync::mpsc;

use self::relay::{AnswerMemory, Message, Relay, lock};
use crate::api::shared::report::describe_settings;
use crate::caller::Context;
use crate::connections::{BusyGuard, Lease};
use crate::error::{ApiError, Result};

/// What every generating route translates its body to.
pub struct Job {
    pub prompts: Vec<Input>,
    /// How many answers each prompt gets.
    pub choices: usize,
    pub generation: Generation,
    /// Whether the prompts' own tokens get log-probabilities too.
    pub scores_prompts: bool,
    pub uses_cache: bool,
    pub scope: Scope,
    pub is_streamed: bool,
    /// An empty answer, of which each choice gets a clone.
    pub answer: Answer,
}

impl Job {
    fn request(&self, input: Input, choice: usize) -> Request {
        let mut output = Output::from(Generation { choice, ..self.generation.clone() });
        output.prompt_scores = self.generation.log_probabilities.filter(|_| self.scores_prompts);
        Request { input, output, uses_cache: self.uses_cache, scope: self.scope }
    }

    /// Roughly the memory of its prompts, and of so many requests that have been made from them.
    fn bytes(&self, requests: usize) -> usize {
        let prompts = self.prompts.iter().map(|prompt| size_of_val(&prompt.tokens[..]));
        let pictures: usize = self.prompts.iter().map(Input::picture_bytes).sum();
        let Generation { stop, sampling, .. } = &self.generation;
        let texts: usize = stop.iter().chain(&sampling.dry_sequence_breakers).map(String::len).sum();
        let settings = size_of_val(&sampling.logit_bias[..]) + texts;
        pictures + prompts.clone().sum::<usize>() + requests * (prompts.max().unwrap_or(0) + settings)
    }
}

/// One of a job's answers.
pub struct Choice {
    pub index: usize,
    /// Whether it is the first for its prompt.
    pub is_first: bool,
    pub prompt_tokens: usize,
    pub answer: Answer,
}

pub struct RunningJob {
    pub context: Context,
    pub choices: Vec<Choice>,
    pub is_streamed: bool,
    unfinished: usize,
    /// No more choices are with the engine than can run at once. The others wait here, and take no memory of their own.
    backlog: Option<Backlog>,
    /// Unbounded, so that a slow reader never holds the engine up. The account bounds it.
    messages: mpsc::UnboundedReceiver<Message>,
    account: Arc<Mutex<AnswerMemory>>,
    tickets: Vec<Ticket>,
    _prompts: Lease,
    _busy: BusyGuard,
}

/// The choices that have not been submitted yet.
struct Backlog {
    job: Job,
    /// The job's prompts, from the one that the next choice answers.
    prompts: VecDeque<Input>,
    slot: QueueSlot,
    model_lease: ModelLease,
    sender: mpsc::UnboundedSender<Message>,
}

impl RunningJob {
    /// Either all of the job is taken on, or none. `kept_bytes` are those of the body that stay until it is answered.
    pub fn start(context: Context, model_lease: ModelLease, mut job: Job, kept_bytes: usize) -> Result<Self> {
        let engine = context.engine();
        for prompt in &job.prompts {
            engine.check(&job.request(prompt.clone(), 0)).map_err(|error| match error {
                Error::MemoryExceeded { tokens, .. } => {
                    ApiError::from(error).overflowing(tokens, engine.window())
                }
                other => other.into(),
            })?;
        }
        let account = AnswerMemory::new(context.connection(), job.is_streamed);
        account.check_possible(&job, engine.window())?;

        let count = job.prompts.len() * job.choices;
        let at_once = engine.capacity().parallel.min(count);
        let mut lease = context.connection().lease("its prompts");
        lease.grow(kept_bytes + job.bytes(at_once))?;

        let choice = |index: usize| Choice {
            index,
            is_first: index.is_multiple_of(job.choices),
            prompt_tokens: job.prompts[index / job.choices].tokens.len(),
            answer: job.answer.clone(),
        };
        let (sender, messages) = mpsc::unbounded_channel();
        let slot = engine.reserve_slot(context.caller.owner)?;
        let mut running = Self {
            choices: (0..count).map(choice).collect(),
            is_streamed: job.is_streamed,
            unfinished: count,
            backlog: Some(Backlog {
                prompts: std::mem::take(&mut job.prompts).into(),
                job,
                slot,
                model_lease,
                sender,
            }),
            messages,
            account: Arc::new(Mutex::new(account)),
            tickets: Vec::new(),
            _prompts: lease,
            _busy: context.connection().busy(),
            context,
        };
        (0..at_once).try_for_each(|_| running.submit_next())?;
        Ok(running)
    }

    /// The next update and the index of its choice, until all are done. Nothing is lost if the wait is given up.
    pub async fn next(&mut self) -> Result<Option<(usize, Update)>> {
        let mut ending = self.context.caller.app.shutting_down.subscribe();
        while self.unfinished > 0 {
            let (index, event) = tokio::select! {
                biased;
                _ = ending.wait_for(|ending| *ending) => {
                    return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down"));
                }
                reason = self.context.caller.connection.evicted() => return Err(reason),
                message = self.messages.recv() => message.ok_or(Error::Stopped)??,
            };
            if let Some(update) = self.choices[index].answer.push(event)? {
                if matches!(update, Update::Done(_)) {
                    self.unfinished -= 1;
                    self.submit_next()?;
                }
                return Ok(Some((index, update)));
            }
        }
        lock(&self.account).release_text();
        Ok(None)
    }

    fn submit_next(&mut self) -> Result<()> {
        let Some(mut backlog) = self.backlog.take() else { return Ok(()) };
        let Context { caller, model, .. } = &self.context;
        let index = self.tickets.len();
        let choice = index % backlog.job.choices;
        let is_last_of_prompt = choice + 1 == backlog.job.choices;
        let prompt =
            if is_last_of_prompt { backlog.prompts.pop_front() } else { backlog.prompts.front().cloned() };
        let request = backlog.job.request(prompt.expect("a backlog is never empty"), choice);
        let mut relay = Relay {
            index,
            model_lease: Some(backlog.model_lease.clone()),
            sender: Some(backlog.sender.clone()),
            account: self.account.clone(),
            watch: caller.app.monitor.watch(
                &model.name,
                describe_settings(&backlog.job.generation),
                backlog.job.scope,
            ),
        };
        let slot = backlog.slot.clone();
        // After the last choice only the engine holds the queue slot, so the slot is free before that answer is reported.
        self.backlog = Some(backlog).filter(|backlog| !backlog.prompts.is_empty());
        let ticket = model.engine().submit_in(slot, request, move |event| relay.pass(event));
        self.tickets.push(ticket.map_err(|error| model.engines.explain(error))?);
        Ok(())
    }
}
