//! Whatever else goes on, a request gets the logits and tokens of its cold, lone, plain run.

use std::collections::BTreeMap;
use std::path::Path;

use shohin_backend::{KV_TYPES, KvTypes};
use shohin_engine::{Error, Finish, Language, Model, Request, Sampler, Sampling, Sequence, Summary, Token};
use shohin_testkit::{Family, Random, TinyModel, bits};
use shohin_text::{Format, Guide, Rules, Start, TextStream};

use crate::device;
use crate::rig::{self, Drafter, Reply, Rig, Setup};

const END_TOKENS: [Token; 2] = [261, TinyModel::END_TOKEN];

/// The plain twin of the scheduler: a token at a time, from nothing.
fn plain_run(model: &mut dyn Model, language: &Language, request: &Request) -> Vec<(Token, Vec<u32>)> {
    let mut sampling = request.sampling.clone();
    sampling
        .logit_bias
        .extend(END_TOKENS.map(|end| (end, f32::NEG_INFINITY)).into_iter().filter(|_| request.ignore_end));
    let (mut sampler, mut sequence, mut tokens) =
        (Sampler::new(sampling), Sequence::default(), request.prompt.clone());
    let mut guide = request.guide.clone();
    let (mut answer, mut text) = (Vec::new(), TextStream::new(request.stop.clone()));
    while Some(answer.len()) < request.max_tokens && tokens.len() < model.info().context {
        let unread = &tokens[sequence.len()..];
        model.extend(&mut sequence, unread).unwrap();
        let logits = model.logits(0).unwrap();
        let allowed = guide.as_mut().and_then(|guide| guide.allowed().unwrap());
        let token = sampler.sample_among(logits, &tokens, allowed.as_ref());
        let may_stop = guide.as_ref().is_none_or(Guide::admits_stops);
        guide.iter_mut().for_each(|guide| guide.advance(token).unwrap());
        tokens.push(token);
        answer.push((token, bits(logits)));
        text.push(language.bytes(token), may_stop);
        if END_TOKENS.contains(&token) || text.stop().is_some() {
            break;
        }
    }
    answer
}

fn pick<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

/// With names for its model and its drafter.
fn random_setup(random: &mut Random) -> (Setup, [&'static str; 2]) {
    let dense = TinyModel {
        tied_head: random.below(2) == 0,
        rotation: pick(random, &[None, Some(64)]),
        ..TinyModel::narrow()
    };
    let tiny = if random.below(2) == 0 { dense.clone().hybrid() } else { dense.clone() };
    let (target, often_right) = match tiny.is_hybrid() || tiny.rotation.is_some() {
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
    let drafter = |file| Drafter { file, cost: rig::roofline(0.02, 16), size: 0.02 };
    let (mut noise, free_rows) = (Random::new(random.below(1000) as u64), pick(random, &[2.0, 4.0, 64.0]));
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
        keeps_prefixes: random.below(6) > 0,
        types,
        ..Setup::default()
    };
    (setup, [tiny.architecture, kind])
}

/// The prompt begins as an earlier prompt and its answer did, is often cut near the edge of a page, and
/// may then differ from it in a single token.
fn random_request(random: &mut Random, earlier: &[Vec<Token>]) -> Request {
    let mut prompt =
        if earlier.is_empty() { Vec::new() } else { earlier[random.below(earlier.len())].clone() };
    let anywhere = random.below(prompt.len() + 1);
    prompt.truncate(pick(random, &[0, 1, 127, 128, 129, 255, 256, 257, 300, 300, anywhere, anywhere]));
    if !prompt.is_empty() && random.below(4) == 0 {
        let at = random.below(prompt.len());
        prompt[at] = (prompt[at] + 1) % 256;
    }
    let more = pick(random, &[0, 1, 5, 20, 110, 120, 250]).max(prompt.is_empty().into());
    let alphabet = pick(random, &[3, TinyModel::VOCABULARY]);
    prompt.extend(random.tokens(more, alphabet));
    if random.below(3) == 0 {
        prompt.extend(rig::ASSISTANT_HEADER);
    }

    let mut sampling = Sampling::default();
    sampling.seed = Some(random.below(1000) as u64);
    sampling.temperature = pick(random, &[0.0, 0.0, 0.3, 1.5]);
    (sampling.top_k, sampling.top_p) = (pick(random, &[0, 2, 40]), pick(random, &[0.8, 1.0]));
    sampling.min_p = pick(random, &[0.0, 0.05]);
    sampling.repeat_penalty = pick(random, &[1.0, 1.0, 1.3]);
    sampling.presence_penalty = pick(random, &[0.0, 0.0, 1.5]);
    sampling.frequency_penalty = pick(random, &[0.0, 0.0, 0.2]);
    sampling.logit_bias =
        vec![(pick(random, &[1, 1, TinyModel::END_TOKEN]), pick(random, &[0.0, 2.0, 4.0, 7.0]))];
    let mut request = Request::new(prompt, sampling);
    request.max_tokens = Some(pick(random, &[0, 1, 2, 20, 50, 140]));
    (request.ignore_end, request.reuse_prefix) = (random.below(2) == 0, random.below(8) > 0);
    let stops = pick(random, &[0, 0, 8]);
    request.stop = (0..stops).map(|_| char::from(random.below(128) as u8).into()).collect();
    request.drafts.max_tokens = pick(random, &[0, 1, 3, 31, 31, 1000]);
    request.drafts.min_tokens = pick(random, &[0, 0, 0, 3]);
    request.drafts.min_confidence = pick(random, &[0.0, 0.0, 0.0, 0.4]);
    request
}

/// Reasoning with a budget, and then a grammar with both fixed and free parts.
fn guide(language: &Language) -> Guide {
    let format = Format::Gbnf(r#"root ::= ("the hell" [a-c\x01]{1,5} ", " root?)+"#.to_owned());
    language
        .guide(Rules {
            start: Start::InReasoning,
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
    let (summary, output) = (reply.summary(), reply.output.lock().unwrap());
    for (index, token) in output.tokens.iter().enumerate() {
        assert!(Some(token) == expected.get(index), "{label}: token {index} or its logits differ");
    }
    match summary.finish {
        Finish::Cancelled => assert!(cancel_at.is_some(), "{label}"),
        Finish::MemoryFull => assert_eq!((request.prompt.len() + output.tokens.len()) % 128, 1, "{label}"),
        _ => assert_eq!(
            (output.tokens.len(), summary.prompt_tokens()),
            (expected.len(), request.prompt.len()),
            "{label}"
        ),
    }
    assert!(request.drafts.max_tokens > 0 || summary.drafted_tokens == 0, "{label}");
    assert!(request.reuse_prefix || summary.reused_tokens == 0, "{label}");
    let events = [
        ("accepted drafts", summary.accepted_tokens > 0),
        ("rejected drafts", summary.drafted_tokens > summary.accepted_tokens),
        ("hits of more than a page", summary.reused_tokens > 128),
        ("hits with drafts", summary.reused_tokens > 0 && summary.accepted_tokens > 0),
        ("drafts under a grammar", request.guide.is_some() && summary.accepted_tokens > 0),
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
    let (earlier, has_tiles) = (texts.len(), setup.types.are_tiled());
    let mut random = Random::new(random.below(1 << 30) as u64 + earlier as u64);
    let drafts_alone = !setup.lookup && drafter != "no drafter";
    let language = Language::read(&setup.target.metadata, TinyModel::VOCABULARY).unwrap();
    let (mut plain, mut rig) =
        (rig::load(&setup.target, None, setup.types, setup.context, 1), Rig::new(setup));
    let (mut cases, pace) = (Vec::<Case>::new(), pick(&mut random, &[1, 5, 40]));
    for step in 0.. {
        assert!(step < 100_000, "session {seed} makes no progress");
        if texts.len() < earlier + 14 && random.below(pace) == 0 {
            let guide = (seed.is_multiple_of(4) && random.below(2) == 0).then(|| guide(&language));
            let request = Request { guide, ..random_request(&mut random, texts) };
            let expected = plain_run(&mut *plain, &language, &request);
            texts.push(request.prompt.iter().copied().chain(expected.iter().map(|token| token.0)).collect());
            let cancel_at = (random.below(5) == 0).then(|| step + random.below(12));
            match rig.submit(request.clone()) {
                Ok(reply) => cases.push(Case { request, expected, reply, cancel_at }),
                Err(error) => assert!(
                    matches!(error, Error::MemoryExceeded { .. } | Error::ContextExceeded { .. }),
                    "{error}"
                ),
            }
        }
        cases.iter().filter(|case| case.cancel_at == Some(step)).for_each(|case| case.reply.ticket.cancel());

        let lengths = || cases.iter().map(|case| case.reply.tokens().len()).collect::<Vec<_>>();
        let (before, busy, after) = (lengths(), rig.scheduler.step(), lengths());
        // A stream gets a token from every step, unless it has been set aside.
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
        let known =
            texts[earlier..].iter().filter(|text| text.starts_with(&case.request.prompt[..reused_tokens]));
        let came_from_disk = earlier > 0 && known.count() == 1;
        note(seen, &format!("{architecture}: hits after a restart"), came_from_disk);
        note(seen, &format!("{architecture}: hits past a sealed tile"), has_tiles && reused_tokens >= 256);
        note(
            seen,
            &format!("{architecture}: rejections with tiles"),
            has_tiles && drafted_tokens > accepted_tokens,
        );
        if drafts_alone && case.request.guide.is_none() {
            note(seen, &format!("drafts accepted from {drafter}"), case.reply.summary().accepted_tokens > 0);
        }
    }
    let record = rig.record.clone();
    let peak = record.lock().unwrap().peak_kv_bytes;
    assert!(peak <= rig.kv_limit, "session {seed} took {peak} bytes of {}", rig.kv_limit);
    note(seen, &format!("{architecture}: full caches"), peak + rig.page_bytes > rig.kv_limit);
    drop(rig);
    assert_eq!(record.lock().unwrap().kv_bytes(), 0);
}

#[test]
fn drafters_caches_neighbours_and_cancellations_change_no_bit() {
    let mut seen = Seen::new();
    let stride = device::stride(61);
    for seed in (0..720).step_by(stride) {
        let (folder, mut texts) = ((seed % 3 == 0).then(|| tempfile::tempdir().unwrap()), Vec::new());
        for _ in 0..1 + usize::from(folder.is_some()) {
            random_session(seed, folder.as_ref().map(|folder| folder.path()), &mut texts, &mut seen);
        }
    }
    println!("{seen:#?}");
    let (least, most_missed) = if stride == 1 { (20, 0) } else { (1, seen.len() / 3) };
    let missed = seen.values().filter(|&&count| count < least).count();
    assert!(missed <= most_missed, "too little was exercised: {seen:#?}");
}
