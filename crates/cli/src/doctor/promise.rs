//! Checks on a device that no speed-up changes a result. Random models answer a few prompts plainly, and then again with
//! each speed-up, and every token and its log-probability must be the same bits.

use std::sync::mpsc;

use anyhow::{Result, ensure};
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{
    Budget, Capacity, Clock, Drafters, Event, Generation, Model, ModelLoader, Request, Scheduler, Summary,
    Token, Vocabulary,
};
use shohin_formats::{BlockType, ModelFile};
use shohin_gpu::{Gpu, Size};
use shohin_standin::{Random, Shape};

use super::Report;

const CONTEXT: usize = 1024;
const ANSWER_TOKENS: usize = 8;
const DRAFT_TOKENS: usize = 3;

/// Loads a model onto the device, with so many rows in a step.
type Load<'a> = &'a dyn Fn(ModelLoader<'_>, usize) -> shohin_engine::Result<Box<dyn Model>>;

/// One way to answer the prompts.
#[derive(Clone, Copy)]
struct Setup {
    step_rows: usize,
    parallel: usize,
    caches: bool,
    drafter: Option<Drafter>,
}

#[derive(Clone, Copy, PartialEq)]
enum Drafter {
    /// The model itself, which is always right.
    Copy,
    /// A random MTP head, which is nearly always wrong.
    Mtp,
}

const PLAIN: Setup = Setup { step_rows: 256, parallel: 1, caches: false, drafter: None };
const SPEED_UPS: [(&str, Setup); 5] = [
    ("prompts in chunks of 37", Setup { step_rows: 37, ..PLAIN }),
    ("a batch", Setup { parallel: 3, ..PLAIN }),
    ("the prefix cache", Setup { caches: true, ..PLAIN }),
    ("drafts that are accepted", Setup { drafter: Some(Drafter::Copy), ..PLAIN }),
    ("drafts that are rejected", Setup { drafter: Some(Drafter::Mtp), ..PLAIN }),
];

/// The tokens of an answer, each with the bits of its log-probability, which depends on every logit.
type Answer = Vec<(Token, u32)>;

/// A random model, and its plain answers.
struct Trial {
    name: &'static str,
    model: ModelFile,
    mtp_head: Option<ModelFile>,
    prompts: Vec<Vec<Token>>,
    expected: Vec<Answer>,
}

pub(super) fn check_cpu(report: &mut Report, threads: usize) -> Result<()> {
    let on = |isa, threads| {
        move |loader: ModelLoader<'_>, rows| loader.load(Cpu::new(isa, threads)?, CONTEXT, rows)
    };
    for trial in Trial::all(Size::Small, &on(None, threads))? {
        trial.check_speed_ups(report, &on(None, threads))?;
        trial.check(report, "one thread", &on(None, 1), PLAIN)?;
        for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::preferred()) {
            trial.check(report, &format!("--isa {isa}"), &on(Some(isa), threads), PLAIN)?;
        }
    }
    Ok(())
}

pub(super) fn check_gpu(report: &mut Report, gpu: &Gpu, size: Size) -> Result<()> {
    let on = |packs_trits| {
        move |loader: ModelLoader<'_>, rows| {
            loader.load(gpu.sibling().packing_trits(packs_trits), CONTEXT, rows)
        }
    };
    for trial in Trial::all(size, &on(false))? {
        trial.check_speed_ups(report, &on(false))?;
        if trial.mtp_head.is_some() {
            trial.check(report, "weights at 1.75 bits", &on(true), PLAIN)?;
        }
    }
    Ok(())
}

impl Trial {
    /// At the full size, the layers are those of the 8B and the 27B, and there are just few of them.
    fn all(size: Size, load: Load<'_>) -> Result<Vec<Self>> {
        let shorten = |name: &str, layers: usize| {
            let shape = Shape {
                layers,
                vocabulary: 16_384,
                attention_interval: 2,
                ..Shape::named(name).expect("it is a Bonsai")
            };
            let small = Shape {
                width: 256,
                ffn_width: 512,
                heads: 2,
                kv_heads: 1,
                vocabulary: 512,
                recurrence: [1, 2, 128],
                rotation: shape.rotation.map(|_| 256),
                ..shape
            };
            if size == Size::Full { shape } else { small }
        };
        let models = [
            ("dense 1-bit", shorten("8b", 2), BlockType::Q1_0),
            ("hybrid ternary", shorten("27b", 2), BlockType::PQ2_0),
        ];
        models.into_iter().map(|(name, shape, packing)| Self::new(name, shape, packing, load)).collect()
    }

    fn new(name: &'static str, shape: Shape, packing: BlockType, load: Load<'_>) -> Result<Self> {
        let mut random = Random::new(0);
        let mut trial = Self {
            name,
            model: shape.random_model(packing),
            mtp_head: shape.is_hybrid().then(|| shape.random_mtp_head(packing)),
            prompts: vec![random.tokens(125, shape.vocabulary), random.tokens(5, shape.vocabulary)],
            expected: Vec::new(),
        };
        // The last prompt goes on from the first answer, as a chat does, so that it can come from the cache.
        let (answers, _) = trial.answer(load, PLAIN)?;
        let reply = answers[0].iter().map(|&(token, _)| token);
        trial.prompts.push(
            trial.prompts[0].iter().copied().chain(reply).chain(random.tokens(9, shape.vocabulary)).collect(),
        );
        trial.expected = trial.answer(load, PLAIN)?.0;
        ensure!(trial.expected.starts_with(&answers), "the {name} model gave two answers to one request");
        Ok(trial)
    }

    fn check_speed_ups(&self, report: &mut Report, load: Load<'_>) -> Result<()> {
        let applies = |setup: &Setup| setup.drafter != Some(Drafter::Mtp) || self.mtp_head.is_some();
        let mut setups = SPEED_UPS.into_iter().filter(|(_, setup)| applies(setup));
        setups.try_for_each(|(what, setup)| self.check(report, what, load, setup))
    }

    fn check(&self, report: &mut Report, what: &str, load: Load<'_>, setup: Setup) -> Result<()> {
        let (answers, summaries) = self.answer(load, setup)?;
        let total = |count: fn(&Summary) -> usize| summaries.iter().map(count).sum::<usize>();
        let was_used = match setup.drafter {
            Some(Drafter::Copy) => total(|summary| summary.accepted_tokens) > 0,
            Some(Drafter::Mtp) => total(|summary| summary.drafted_tokens - summary.accepted_tokens) > 0,
            None => !setup.caches || total(|summary| summary.reused_tokens) > 0,
        };
        let subject = format!("the promise, {}, with {what}", self.name);
        Ok(match (answers == self.expected, was_used) {
            (true, true) => report.line(format!("  {subject}: equal bits")),
            (true, false) => report.fail(format!("{subject}: that never came into play")),
            (false, _) => report.fail(format!("{subject}: the bits differ")),
        }?)
    }

    fn answer(&self, load: Load<'_>, setup: Setup) -> Result<(Vec<Answer>, Vec<Summary>)> {
        let mut loader = ModelLoader::new(&self.model)?;
        let vocabulary = Vocabulary::read(&self.model.metadata, loader.config.vocabulary)?;
        let mut drafters = Drafters::default();
        match (setup.drafter, &self.mtp_head) {
            (Some(Drafter::Copy), _) => drafters.model = Some(load(loader.clone(), setup.step_rows)?),
            (Some(Drafter::Mtp), Some(head)) => _ = loader.attach(head)?,
            _ => {}
        }
        let capacity = Capacity {
            parallel: setup.parallel,
            queue: self.prompts.len(),
            budget: Budget::new(usize::MAX),
            prefix_caching: setup.caches,
            chat_snapshots: self.prompts.len(),
        };
        let (mut scheduler, handle) =
            Scheduler::new(load(loader, setup.step_rows)?, vocabulary, drafters, capacity, Clock::default());

        let (sender, events) = mpsc::channel();
        let mut tickets = Vec::new();
        for (index, prompt) in self.prompts.iter().enumerate() {
            let sender = sender.clone();
            tickets.push(handle.submit(Request::new(prompt.clone(), generation()), move |event| {
                _ = sender.send((index, event))
            })?);
        }
        while scheduler.step() {}

        let mut answers = vec![Answer::new(); self.prompts.len()];
        let mut summaries = Vec::new();
        for (index, event) in events.try_iter() {
            match event {
                Event::Token(token) => answers[index]
                    .extend(token.log_probabilities.map(|scores| (token.id, scores.chosen.to_bits()))),
                Event::Done(summary) => summaries.push(summary),
                Event::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        Ok((answers, summaries))
    }
}

fn generation() -> Generation {
    let mut generation =
        Generation { max_tokens: Some(ANSWER_TOKENS), log_probabilities: Some(0), ..Generation::default() };
    generation.sampling.seed = Some(0);
    generation.drafts.min_tokens = DRAFT_TOKENS;
    generation.drafts.max_tokens = DRAFT_TOKENS;
    generation
}
