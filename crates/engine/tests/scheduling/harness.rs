//! A scheduler with a fake clock, and a record of everything it does.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shohin_backend::{Candidate, KvTypes, Limits};
use shohin_engine::*;
use shohin_testkit::{GgufFile, Random, TinyModel, bits};

/// `<|im_start|>assistant\n`
pub const ASSISTANT_HEADER: [Token; 11] = [262, 97, 115, 115, 105, 115, 116, 97, 110, 116, 10];

pub fn load(
    file: &GgufFile,
    attached: Option<&GgufFile>,
    types: KvTypes,
    context: usize,
    step_rows: usize,
) -> Box<dyn Model> {
    let file = file.open().unwrap();
    let attached = attached.map(|file| file.open().unwrap());
    let mut loader = ModelLoader::new(&file).unwrap();
    loader.set_kv_types(types).unwrap();
    if let Some(file) = &attached {
        assert_ne!(loader.attach(file).unwrap(), DrafterKind::Simple);
    }
    crate::device::load(loader, None, 1, context, step_rows).unwrap()
}

/// Gives the seconds that a step takes, from its number of rows.
pub type Cost = Box<dyn FnMut(usize) -> f64 + Send>;

/// Flat up to `free_rows`, and in proportion from there.
pub fn roofline(seconds: f64, free_rows: usize) -> Cost {
    Box::new(move |rows| seconds * (rows as f64 / free_rows as f64).max(1.0))
}

#[derive(Default)]
pub struct Record {
    pub seconds: f64,
    /// The rows of each of the target's steps, and of the drafter's.
    pub steps: [Vec<usize>; 2],
    pub peak_kv_bytes: usize,
    /// The logits of an attached drafter.
    pub guesses: Vec<Vec<u32>>,
    meters: Vec<KvMeter>,
    last_logits: Vec<u32>,
}

impl Record {
    pub fn kv_bytes(&self) -> usize {
        self.meters.iter().map(KvMeter::bytes).sum()
    }
}

struct RecordingModel {
    model: Box<dyn Model>,
    info: ModelInfo,
    cost: Cost,
    /// The cost of its attached drafter's steps.
    draft_cost: Cost,
    role: usize,
    record: Arc<Mutex<Record>>,
}

impl Model for RecordingModel {
    fn info(&self) -> &ModelInfo {
        &self.info
    }

    fn run_pruned(&mut self, spans: &mut [Span<'_>], groups: Option<&[usize]>) -> Result<()> {
        let rows = spans.iter().map(|span| span.tokens.len()).sum();
        let outcome = self.model.run_pruned(spans, groups);
        let seconds = (self.cost)(rows);
        let mut record = self.record.lock().unwrap();
        record.seconds += seconds;
        record.steps[self.role].push(rows);
        record.peak_kv_bytes = record.peak_kv_bytes.max(record.kv_bytes());
        outcome
    }

    fn reserve(&mut self, sequence: &mut Sequence, count: usize) -> Result<()> {
        self.model.reserve(sequence, count)
    }

    fn logits(&self, row: usize) -> Result<&[f32]> {
        self.model.logits(row).inspect(|logits| self.record.lock().unwrap().last_logits = bits(logits))
    }

    fn best_logits(&self, row: usize) -> Option<&[Candidate]> {
        self.model.best_logits(row).filter(|_| self.logits(row).is_ok())
    }

    fn accept(&mut self, sequence: &mut Sequence, count: usize) {
        self.model.accept(sequence, count);
    }

    fn draft(
        &mut self,
        queries: &mut [DraftQuery<'_>],
        groups: Option<&[usize]>,
    ) -> Result<Vec<Option<DraftScores>>> {
        let drafter = self.info.drafter.as_ref().unwrap();
        let rows =
            queries.iter().map(|query| drafter.rows(query.sequence, query.tokens.len(), query.width)).sum();
        let outcome = self.model.draft(queries, groups);
        let mut record = self.record.lock().unwrap();
        record.guesses.extend(outcome.iter().flatten().flatten().map(|scores| bits(&scores.logits)));
        if rows > 0 {
            record.seconds += (self.draft_cost)(rows);
            record.steps[1].push(rows);
        }
        record.peak_kv_bytes = record.peak_kv_bytes.max(record.kv_bytes());
        outcome
    }

    fn measure_limits(&mut self) -> Limits {
        self.model.measure_limits()
    }
}

pub struct Drafter {
    pub file: GgufFile,
    pub cost: Cost,
    /// The size that it reports, relative to the target's.
    pub size: f64,
}

pub struct Setup {
    pub target: GgufFile,
    pub cost: Cost,
    pub drafter: Option<Drafter>,
    pub attached: Option<Drafter>,
    pub lookup: bool,
    pub lookup_history: usize,
    pub context: usize,
    pub step_rows: usize,
    pub parallel: usize,
    pub queue: usize,
    /// The KV limit, in the target's pages and recurrent states.
    pub pages: usize,
    pub states: usize,
    /// A budget to share with another harness, in place of `pages` and `states`.
    pub budget: Option<Budget>,
    pub chat_snapshots: usize,
    pub prefix_caching: bool,
    pub types: KvTypes,
    /// A folder for the cache, and its limit.
    pub disk: Option<(PathBuf, u64)>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            target: TinyModel::narrow().gguf(),
            cost: roofline(1.0, 4),
            drafter: None,
            attached: None,
            lookup: false,
            lookup_history: 0,
            context: 2048,
            step_rows: 256,
            parallel: 8,
            queue: 100,
            pages: 1000,
            states: 1000,
            budget: None,
            chat_snapshots: 1000,
            prefix_caching: true,
            types: KvTypes::default(),
            disk: None,
        }
    }
}

pub struct Harness {
    pub scheduler: Scheduler,
    pub handle: SchedulerHandle,
    pub record: Arc<Mutex<Record>>,
    pub kv_limit: usize,
    pub page_bytes: usize,
}

#[derive(Default)]
pub struct Received {
    /// Each with the logits that it was chosen from.
    pub tokens: Vec<(Token, Vec<u32>)>,
    pub end: Option<Result<Summary>>,
}

pub struct Reply {
    pub ticket: Ticket,
    pub output: Arc<Mutex<Received>>,
}

impl Reply {
    pub fn tokens(&self) -> Vec<Token> {
        self.output.lock().unwrap().tokens.iter().map(|token| token.0).collect()
    }

    pub fn is_over(&self) -> bool {
        self.output.lock().unwrap().end.is_some()
    }

    pub fn summary(&self) -> Summary {
        self.output.lock().unwrap().end.as_ref().unwrap().as_ref().unwrap().clone()
    }
}

impl Harness {
    pub fn new(setup: Setup) -> Self {
        let record = Arc::new(Mutex::new(Record::default()));
        let mut identities = Vec::new();
        let mut watch = |file: &GgufFile, attached: Option<&GgufFile>, cost, role: usize| {
            let model = load(
                file,
                attached,
                [setup.types, setup.types.for_drafter(64)][role],
                setup.context,
                setup.step_rows,
            );
            let fingerprint = |file: &GgufFile| file.open().unwrap().fingerprint().unwrap();
            let fingerprints = [file]
                .into_iter()
                .chain(attached)
                .filter(|_| setup.disk.is_some())
                .map(fingerprint)
                .collect();
            identities.push((ModelIdentity { name: "tiny".to_owned(), fingerprints }, model.info().clone()));
            record.lock().unwrap().meters.push(model.info().kv_meter.clone());
            RecordingModel {
                info: model.info().clone(),
                model,
                cost,
                draft_cost: roofline(0.0, 1),
                role,
                record: record.clone(),
            }
        };
        let mut target =
            watch(&setup.target, setup.attached.as_ref().map(|drafter| &drafter.file), setup.cost, 0);
        if let Some((Drafter { cost, size, .. }, info)) = setup.attached.zip(target.info.drafter.as_mut()) {
            target.draft_cost = cost;
            info.streamed_bytes = (size * target.info.streamed_bytes as f64) as usize;
            info.head_bytes = info.streamed_bytes / 4;
        }
        let drafter = setup.drafter.map(|Drafter { file, cost, size }| {
            let mut drafter = watch(&file, None, cost, 1);
            drafter.info.streamed_bytes = (size * target.info.streamed_bytes as f64) as usize;
            drafter.info.parameters = (size * target.info.parameters as f64) as u64;
            Box::new(drafter) as Box<dyn Model>
        });
        let Setup { parallel, queue, prefix_caching, chat_snapshots, lookup, lookup_history, .. } = setup;
        let kv_limit = setup.pages * target.info.page_bytes() + setup.states * target.info.fixed_bytes();
        let page_bytes = target.info.page_bytes();
        let time = record.clone();
        let (mut scheduler, handle) = Scheduler::new(
            Box::new(target),
            Vocabulary::read(&setup.target.metadata, TinyModel::VOCABULARY).unwrap(),
            Drafters { lookup, lookup_history, model: drafter, memory_setting: None },
            Capacity {
                parallel,
                queue,
                budget: setup.budget.unwrap_or_else(|| Budget::new(kv_limit)),
                prefix_caching,
                chat_snapshots,
            },
            Clock::new(move || Duration::from_secs_f64(time.lock().unwrap().seconds)),
        );
        if let Some((path, bytes)) = setup.disk {
            let limit = DiskLimit { bytes, setting: "the test" };
            scheduler
                .use_disk(DiskCache::new(CacheFolder::create(&path).unwrap(), limit, &identities).unwrap());
        }
        Self { scheduler, handle, record, kv_limit, page_bytes }
    }

    pub fn submit(&self, request: Request) -> Result<Reply> {
        self.submit_in(self.handle.reserve_slot(request.scope.owner())?, request)
    }

    pub fn submit_in(&self, slot: QueueSlot, request: Request) -> Result<Reply> {
        let output = Arc::new(Mutex::new(Received::default()));
        let sink = output.clone();
        let record = self.record.clone();
        let ticket = self.handle.submit_in(slot, request, move |event| {
            let mut output = sink.lock().unwrap();
            match event {
                Event::Token(token) => {
                    output.tokens.push((token.id, record.lock().unwrap().last_logits.clone()))
                }
                Event::Progress(_) | Event::PromptScores(_) | Event::States(_) | Event::Preempted => {}
                Event::Done(summary) => output.end = Some(Ok(summary)),
                Event::Failed(error) => output.end = Some(Err(error)),
            }
        })?;
        Ok(Reply { ticket, output })
    }

    /// Runs these requests to their ends, all submitted at once.
    pub fn run_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Vec<Reply> {
        let replies = requests.into_iter().map(|request| self.submit(request).unwrap()).collect();
        while self.scheduler.step() {}
        replies
    }

    pub fn run(&mut self, request: Request) -> Reply {
        self.run_all([request]).remove(0)
    }

    /// The rows of the target's and the drafter's steps since this was last called.
    pub fn take_steps(&self) -> [Vec<usize>; 2] {
        std::mem::take(&mut self.record.lock().unwrap().steps)
    }
}

pub fn text(seed: u64, len: usize) -> Vec<Token> {
    Random::new(seed).tokens(len, 256)
}

/// A seeded request for exactly `tokens` tokens.
pub fn request(prompt: &[Token], tokens: usize) -> Request {
    let mut sampling = Sampling::default();
    sampling.seed = Some(1);
    Request::new(
        prompt.to_vec(),
        Generation { max_tokens: Some(tokens), ignore_end: true, sampling, ..Generation::default() },
    )
}

/// The settings of a request that generates.
pub fn generation(request: &mut Request) -> &mut Generation {
    request.output.generation.as_mut().unwrap()
}

pub fn changed(mut request: Request, change: impl FnOnce(&mut Generation)) -> Request {
    change(generation(&mut request));
    request
}

/// The scope of one of several keys.
pub fn key(owner: usize) -> Scope {
    Scope::new(owner, Some(&format!("key {owner}")), None)
}
