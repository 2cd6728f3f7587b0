//! Whatever else is running, a request gets the same logits and tokens as it does alone, with no cache or drafts.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use shohin_backend::{KV_TYPES, KvTypes};
use shohin_engine::{
    Error, Finish, Generation, Model, Request, Sampler, Sampling, Sequence, Summary, Token, Vocabulary,
};
use shohin_testkit::{Family, Random, TinyModel, bits};
use shohin_text::{Format, Guide, Rules, Section, TextStream};

use crate::device;
use crate::harness::{self, Drafter, Harness, Reply, Setup};

const END_TOKENS: [Token; 2] = [261, TinyModel::END_TOKEN];

/// The reference for the scheduler: generates a token at a time, with no cache.
fn reference_run(
    model: &mut dyn Model,
    vocabulary: &Vocabulary,
    request: &Request,
) -> Vec<(Token, Vec<u32>)> {
    let Some(generation) = &request.output.generation else { return Vec::new() };
    let mut sampling = generation.sampling.clone();
    sampling
        .logit_bias
        .extend(END_TOKENS.map(|end| (end, f32::NEG_INFINITY)).into_iter().filter(|_| generation.ignore_end));
    let mut sampler = Sampler::new(sampling).with_vocabulary(vocabulary);
    let mut sequence = Sequence::default();
    let mut tokens = request.input.tokens.clone();
    let mut guide = generation.guide.clone();
    let mut answer = Vec::new();
    let mut text = TextStream::new(generation.stop.clone());
    while Some(answer.len()) < generation.max_tokens && tokens.len() < model.info().context {
        let unread = &tokens[sequence.len()..];
        model.extend(&mut sequence, unread).unwrap();
        let logits = model.logits(0).unwrap();
        let allowed = guide.as_mut().and_then(|guide| guide.allowed().unwrap());
        let token = sampler.sample_among(logits, &tokens, allowed.as_ref());
        let may_stop = guide.as_ref().is_none_or(Guide::admits_stops);
        if let Some(guide) = &mut guide {
            guide.advance(token).unwrap();
        }
        tokens.push(token);
        answer.push((token, bits(logits)));
        text.push(vocabulary.bytes(token), may_stop);
        if END_TOKENS.contains(&token) || text.stop().is_some() {
            break;
        }
    }
    answer
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

/// A random setup, with the names of its architecture and its drafter.
fn random_setup(random: &mut Random) -> (Setup, [&'static str; 2]) {
    let dense = TinyModel {
        tied_head: random.below(2) == 0,
        rotation: pick(random, &[None, Some(64)]),
        ..TinyModel::narrow()
    };
    let tiny = if random.below(2) == 0 { dense.clone().hybrid() } else { dense.clone() };
    let (target, often_right) = match tiny.shape().is_hybrid() || tiny.rotation.is_some() {
        true => (tiny.gguf(), tiny.gguf()),
        false => tiny.gguf_and_drafter(),
    };
    let (kind, file, attached) = match random.below(9) {
        0 => ("no drafter", None, None),
        1 => ("a small hybrid", Some(TinyModel { seed: 9, ..dense }.hybrid().gguf()), None),
        2 => ("the model itself", Some(target.clone()), None),
        3 => ("a small model", Some(often_right), None),
        4 | 5 => ("MTP", None, Some(TinyModel { mtp: true, ..tiny.clone() }.mtp_block())),
        6 => ("DFlash", None, Some(tiny.dflash(Family::Dflash))),
        7 => ("DFlash 2", None, Some(tiny.dflash(Family::Dflash2))),
        _ => ("DSpark", None, Some(tiny.old_dflash(Family::Dspark))),
    };
    let drafter = |file| Drafter { file, cost: harness::roofline(0.02, 16), size: 0.02 };
    let mut noise = Random::new(random.below(1000) as u64);
    let free_rows = pick(random, &[2.0, 4.0, 64.0]);
    let step_rows = pick(random, &[5, 37, 256]);
    let [keys, values] = [(); 2].map(|()| pick(random, &KV_TYPES).0);
    let types = pick(random, &[KvTypes::default(), KvTypes::both(keys), KvTypes { keys, values }]);
    let setup = Setup {
        target,
        cost: Box::new(move |rows| f64::from(noise.between(0.5, 2.0)) * (rows as f64 / free_rows).max(1.0)),
        drafter: file.map(drafter),
        attached: attached.map(drafter),
        lookup: random.below(2) > 0,
        context: pick(random, &[140, 300, 2048]),
        step_rows,
        parallel: 1 + random.below(5),
        pages: pick(random, &[3, 4, 6, 10, 100]),
        states: pick(random, &[1, 3, 20]),
        chat_snapshots: pick(random, &[2, 100]),
        prefix_caching: random.below(6) > 0,
        types,
        ..Setup::default()
    };
    (setup, [tiny.architecture, kind])
}

/// The prompt begins as an earlier prompt and its answer did, is often cut near the edge of a page, and
/// may then differ from it in a single token.
fn random_request(random: &mut Random, earlier: &[Vec<Token>], guide: Option<Guide>) -> Request {
    let mut prompt =
        if earlier.is_empty() { Vec::new() } else { earlier[random.below(earlier.len())].clone() };
    let anywhere = random.below(prompt.len() + 1);
    prompt.truncate(pick(
        random,
        &[0, 1, 127, 128, 129, 255, 256, 257, 300, 300, 400, 400, anywhere, anywhere],
    ));
    if !prompt.is_empty() && random.below(4) == 0 {
        let at = random.below(prompt.len());
        prompt[at] = (prompt[at] + 1) % 256;
    }
    let more = pick(random, &[0, 1, 5, 20, 110, 120, 250]).max(prompt.is_empty().into());
    let alphabet = pick(random, &[3, TinyModel::VOCABULARY]);
    prompt.extend(random.tokens(more, alphabet));
    if random.below(3) == 0 {
        prompt.extend(harness::ASSISTANT_HEADER);
    }

    let mut sampling = Sampling::default();
    sampling.seed = Some(random.below(1000) as u64);
    sampling.temperature = pick(random, &[0.0, 0.0, 0.3, 1.5]);
    sampling.top_k = pick(random, &[0, 2, 40]);
    sampling.top_p = pick(random, &[0.8, 1.0]);
    sampling.min_p = pick(random, &[0.0, 0.05]);
    sampling.repeat_penalty = pick(random, &[1.0, 1.0, 1.3]);
    sampling.presence_penalty = pick(random, &[0.0, 0.0, 1.5]);
    sampling.frequency_penalty = pick(random, &[0.0, 0.0, 0.2]);
    sampling.logit_bias =
        vec![(pick(random, &[1, 1, TinyModel::END_TOKEN]), pick(random, &[0.0, 2.0, 4.0, 7.0]))];
    add_further_samplers(&mut sampling);
    let mut generation = Generation { sampling, ..Generation::default() };
    generation.max_tokens = Some(pick(random, &[0, 1, 2, 20, 50, 140]));
    generation.ignore_end = random.below(2) == 0;
    let uses_cache = random.below(8) > 0;
    let stops = pick(random, &[0, 0, 8]);
    generation.stop = (0..stops).map(|_| char::from(random.below(128) as u8).into()).collect();
    generation.drafts.max_tokens = pick(random, &[0, 1, 3, 31, 31, 1000]);
    generation.drafts.min_tokens = pick(random, &[0, 0, 0, 3]);
    generation.drafts.min_confidence = pick(random, &[0.0, 0.0, 0.0, 0.4]);
    Request { uses_cache, ..Request::new(prompt, Generation { guide, ..generation }) }
}

/// Gives a third of the requests some of DRY, XTC, typical-p and top-n-sigma, often in another order.
fn add_further_samplers(sampling: &mut Sampling) {
    let random = &mut Random::new(sampling.seed.unwrap());
    if random.below(3) > 0 {
        return;
    }
    sampling.dry_multiplier = pick(random, &[0.0, 0.1, 0.8]);
    sampling.dry_allowed_length = pick(random, &[1, 2]);
    sampling.dry_window = pick(random, &[30, usize::MAX]);
    sampling.dry_sequence_breakers.push(pick(random, &["\u{2}", "\u{1}\u{2}"]).to_owned());
    sampling.xtc_probability = pick(random, &[0.0, 0.5]);
    sampling.xtc_threshold = pick(random, &[0.01, 0.1]);
    sampling.typical_p = pick(random, &[1.0, 0.7]);
    sampling.top_n_sigma = pick(random, &[-1.0, 1.0]);
    sampling.min_keep = pick(random, &[0, 3]);
    let count = sampling.samplers.len();
    for _ in 0..pick(random, &[0, 1, 8]) {
        sampling.samplers.swap(random.below(count), random.below(count));
    }
}

/// Reasoning with a budget, and then a grammar with both fixed and free parts.
fn guide(vocabulary: &Vocabulary) -> Guide {
    let format = Format::Gbnf(r#"root ::= ("the hell" [a-c\x01]{1,5} ", " root?)+"#.to_owned());
    vocabulary
        .guide(Rules {
            start: Section::Reasoning,
            reasoning_budget: Some(4),
            format: Some((format, "")),
            calls: None,
        })
        .unwrap()
}

struct Case {
    request: Request,
    expected: Vec<(Token, Vec<u32>)>,
    reply: Reply,
    cancel_at: Option<usize>,
}

/// How often each thing that the test is about really happened.
type Seen = BTreeMap<String, usize>;

fn note(seen: &mut Seen, event: &str, happened: bool) {
    *seen.entry(event.to_owned()).or_default() += usize::from(happened);
}

fn check(
    Case { request, expected, reply, cancel_at }: &Case,
    seen: &mut Seen,
    architecture: &str,
    label: &str,
) {
    let summary = reply.summary();
    let output = reply.output.lock().unwrap();
    for (index, token) in output.tokens.iter().enumerate() {
        assert!(Some(token) == expected.get(index), "{label}: token {index} or its logits differ");
    }
    match summary.finish {
        Finish::Cancelled => assert!(cancel_at.is_some(), "{label}"),
        Finish::MemoryFull => {
            assert_eq!((request.input.tokens.len() + output.tokens.len()) % 128, 1, "{label}")
        }
        _ => assert_eq!(
            (output.tokens.len(), summary.prompt_tokens()),
            (expected.len(), request.input.tokens.len()),
            "{label}"
        ),
    }
    let generation = request.output.generation.as_ref();
    assert!(
        generation.is_some_and(|generation| generation.drafts.max_tokens > 0) || summary.drafted_tokens == 0,
        "{label}"
    );
    assert!(request.uses_cache || summary.reused_tokens == 0, "{label}");
    let events = [
        ("accepted drafts", summary.accepted_tokens > 0),
        ("rejected drafts", summary.drafted_tokens > summary.accepted_tokens),
        ("hits of more than a page", summary.reused_tokens > 128),
        ("hits with drafts", summary.reused_tokens > 0 && summary.accepted_tokens > 0),
        (
            "drafts under a grammar",
            generation.is_some_and(|generation| generation.guide.is_some()) && summary.accepted_tokens > 0,
        ),
        ("cancellations", summary.finish == Finish::Cancelled),
        ("stop strings", matches!(summary.finish, Finish::Stop(_))),
        ("full contexts", summary.finish == Finish::ContextFull),
        ("end tokens", summary.finish == Finish::End),
    ];
    events.into_iter().for_each(|(name, happened)| note(seen, &format!("{architecture}: {name}"), happened));
}

/// The setup comes from `seed` alone. `texts` are those of the sessions before, if it is a restart.
fn random_session(seed: u64, folder: Option<&Path>, texts: &mut Vec<Vec<Token>>, seen: &mut Seen) {
    let mut random = Random::new(seed);
    let (mut setup, [architecture, drafter]) = random_setup(&mut random);
    setup.disk = folder.map(|folder| (folder.to_owned(), pick(&mut random, &[1 << 20, u64::MAX])));
    let earlier = texts.len();
    let has_tiles = setup.types.are_tiled();
    let mut random = Random::new(random.below(1 << 30) as u64 + earlier as u64);
    let drafts_alone = !setup.lookup && drafter != "no drafter";
    let vocabulary = Vocabulary::read(&setup.target.metadata, TinyModel::VOCABULARY).unwrap();
    let mut plain = harness::load(&setup.target, None, setup.types, setup.context, 1);
    let mut harness = Harness::new(setup);
    // With so short a timeout, guides are late at every point where they can be.
    if seed.is_multiple_of(8) {
        harness.scheduler.use_guide_threads(Duration::from_micros(seed % 3 * 100));
    }
    let mut slot = None;
    let mut cases = Vec::<Case>::new();
    let pace = pick(&mut random, &[1, 5, 40]);
    for step in 0.. {
        assert!(step < 100_000, "session {seed} makes no progress");
        if texts.len() < earlier + 14 && random.below(pace) == 0 {
            let guide = (seed.is_multiple_of(4) && random.below(2) == 0).then(|| guide(&vocabulary));
            let request = random_request(&mut random, texts, guide);
            let expected = reference_run(&mut *plain, &vocabulary, &request);
            texts.push(
                request.input.tokens.iter().copied().chain(expected.iter().map(|token| token.0)).collect(),
            );
            let cancel_at = (random.below(5) == 0).then(|| step + random.below(12));
            // In some sessions, runs of requests share a queue slot, and are preempted for those of another.
            if !seed.is_multiple_of(5) || texts.len().is_multiple_of(4) {
                slot = None;
            }
            let slot = slot.get_or_insert_with(|| harness.handle.reserve_slot(0).unwrap());
            match harness.submit_in(slot.clone(), request.clone()) {
                Ok(reply) => cases.push(Case { request, expected, reply, cancel_at }),
                Err(error) => assert!(
                    matches!(error, Error::MemoryExceeded { .. } | Error::ContextExceeded { .. }),
                    "{error}"
                ),
            }
        }
        cases.iter().filter(|case| case.cancel_at == Some(step)).for_each(|case| case.reply.ticket.cancel());

        let lengths = || cases.iter().map(|case| case.reply.tokens().len()).collect::<Vec<_>>();
        let before = lengths();
        let busy = harness.scheduler.step();
        let after = lengths();
        // A decoding request gets a token from every step, unless it has been preempted.
        let stalled = |index: usize| {
            before[index] > 0 && before[index] == after[index] && !cases[index].reply.is_over()
        };
        note(seen, &format!("{architecture}: steps with a stream set aside"), (0..cases.len()).any(stalled));
        if !busy && texts.len() == earlier + 14 {
            break;
        }
    }
    for (index, case) in cases.iter().enumerate() {
        check(case, seen, architecture, &format!("session {seed}, request {index}"));
        let Summary { reused_tokens, drafted_tokens, accepted_tokens, .. } = case.reply.summary();
        let known = texts[earlier..]
            .iter()
            .filter(|text| text.starts_with(&case.request.input.tokens[..reused_tokens]));
        let came_from_disk = earlier > 0 && known.count() == 1;
        note(seen, &format!("{architecture}: hits after a restart"), came_from_disk);
        note(seen, &format!("{architecture}: hits past a sealed tile"), has_tiles && reused_tokens >= 256);
        note(
            seen,
            &format!("{architecture}: rejections with tiles"),
            has_tiles && drafted_tokens > accepted_tokens,
        );
        if drafts_alone
            && case.request.output.generation.as_ref().is_none_or(|generation| generation.guide.is_none())
        {
            note(seen, &format!("drafts accepted from {drafter}"), case.reply.summary().accepted_tokens > 0);
        }
    }
    let record = harness.record.clone();
    let peak = record.lock().unwrap().peak_kv_bytes;
    assert!(peak <= harness.kv_limit, "session {seed} took {peak} bytes of {}", harness.kv_limit);
    note(seen, &format!("{architecture}: full caches"), peak + harness.page_bytes > harness.kv_limit);
    drop(harness);
    assert_eq!(record.lock().unwrap().kv_bytes(), 0);
}

#[test]
fn drafters_caches_neighbours_and_cancellations_change_no_bit() {
    let mut seen = Seen::new();
    let stride = device::stride(61);
    for seed in (0..720).step_by(stride) {
        let folder = (seed % 3 == 0).then(|| tempfile::tempdir().unwrap());
        let mut texts = Vec::new();
        for _ in 0..1 + usize::from(folder.is_some()) {
            random_session(seed, folder.as_ref().map(|folder| folder.path()), &mut texts, &mut seen);
        }
    }
    println!("{seen:#?}");
    let (least, most_missed) = if stride == 1 { (20, 0) } else { (1, seen.len() / 3) };
    let missed = seen.values().filter(|&&count| count < least).count();
    assert!(missed <= most_missed, "too little was exercised: {seen:#?}");
}
