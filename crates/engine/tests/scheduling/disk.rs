//! The disk cache. Each harness stands for a process: it starts with nothing in memory, and has saved everything once
//! dropped.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use sha2::{Digest, Sha256};
use shohin_backend::{KvType, KvTypes};
use shohin_engine::{CacheFolder, Request, Scope, Token};
use shohin_testkit::{Family, TinyModel};

use crate::harness::{Drafter, Harness, Setup, generation, request, roofline, text};

fn on(folder: &Path, tiny: TinyModel, kind: KvType) -> Setup {
    Setup {
        target: tiny.gguf(),
        types: KvTypes::both(kind),
        disk: Some((folder.to_owned(), u64::MAX)),
        ..Setup::default()
    }
}

fn dense(folder: &Path) -> Setup {
    on(folder, TinyModel::narrow(), KvType::F16)
}

/// The tokens reused, and the answer with its logits.
fn answer(setup: Setup, request: Request) -> (usize, Vec<(Token, Vec<u32>)>) {
    let reply = Harness::new(setup).run(request);
    (reply.summary().reused_tokens, std::mem::take(&mut reply.output.lock().unwrap().tokens))
}

fn reused(setup: Setup, prompt: &[Token]) -> usize {
    answer(setup, request(prompt, 1)).0
}

fn files(folder: &Path) -> BTreeMap<String, Vec<u8>> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    entries.map(|entry| (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())).collect()
}

#[test]
fn disk_restores_as_much_of_a_prompt_as_memory_would() {
    let prompt = text(0, 420);
    let narrow = TinyModel::narrow();
    let branch = [&prompt[..300], &[256]].concat();
    for (tiny, kind, expected) in [
        (narrow.clone(), KvType::F16, [419, 300]),
        (narrow.clone(), KvType::Q4_0, [419, 300]),
        (narrow.clone(), KvType::Kvarn3, [419, 256]),
        (narrow.clone().hybrid(), KvType::Kvarn3, [419, 0]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let setup = || on(folder.path(), tiny.clone(), kind);
        let [cold, warm] = [(); 2].map(|()| answer(setup(), request(&prompt, 20)));
        assert!(cold.0 == 0 && cold.1 == warm.1, "{kind}");
        assert_eq!([warm.0, reused(setup(), &branch)], expected, "{kind}");
    }
}

/// Wrong KV in a drafter would only lower its acceptance, so its logits are compared too.
#[test]
fn restored_drafters_give_the_same_logits() {
    for tiny in [TinyModel::narrow(), TinyModel::narrow().hybrid()] {
        let mtp = TinyModel { mtp: true, ..tiny.clone() }.mtp_block();
        for (file, is_attached) in [(tiny.gguf(), false), (mtp, true), (tiny.dflash(Family::Dflash2), true)] {
            let folder = tempfile::tempdir().unwrap();
            let run = || {
                let drafter = Some(Drafter { file: file.clone(), cost: roofline(0.01, 8), size: 0.01 });
                let (attached, drafter) = if is_attached { (drafter, None) } else { (None, drafter) };
                let mut harness = Harness::new(Setup {
                    attached,
                    drafter,
                    ..on(folder.path(), tiny.clone(), KvType::Kvarn4)
                });
                let mut request = request(&text(0, 300), 40);
                generation(&mut request).drafts.min_tokens = 2;
                generation(&mut request).drafts.max_tokens = 2;
                let summary = harness.run(request).summary();
                let [rows, drafter_rows] = harness.take_steps().map(|steps| steps.iter().sum::<usize>());
                (
                    summary.reused_tokens,
                    rows,
                    drafter_rows,
                    std::mem::take(&mut harness.record.lock().unwrap().guesses),
                )
            };
            let [cold, warm] = [run(), run()];
            assert!(warm.0 >= 298 && cold.1 - warm.1 >= 290, "{:?}", (warm.0, cold.1, warm.1));
            // A small hybrid has a state only where its last request ended.
            assert!(is_attached || tiny.shape().is_hybrid() || cold.2 - warm.2 >= 298);
            assert!(cold.3 == warm.3 && cold.3.is_empty() != is_attached);
        }
    }
}

#[test]
fn another_model_or_kv_type_misses_and_removes_no_file() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = text(0, 200);
    reused(dense(folder.path()), &prompt);
    assert_eq!(
        reused(on(folder.path(), TinyModel { seed: 1, ..TinyModel::narrow() }, KvType::F16), &prompt),
        0
    );
    assert_eq!(reused(on(folder.path(), TinyModel::narrow(), KvType::Q8_0), &prompt), 0);
    assert_eq!(reused(dense(folder.path()), &prompt), 199);
}

#[test]
fn damaged_file_is_a_miss_and_is_rewritten() {
    type Damage = fn(&mut Vec<u8>, &[u8]);
    let damages: [Damage; 8] = [
        |bytes, _| bytes.clear(),
        |bytes, _| bytes.truncate(30),
        |bytes, _| bytes.truncate(bytes.len() - 1),
        |bytes, _| bytes[8] = 2,
        |bytes, _| bytes[12..16].fill(0xff),
        |bytes, _| bytes[4000] ^= 1,
        |bytes, _| *bytes = b"<html>".repeat(9999),
        |bytes, other| *bytes = other.to_vec(),
    ];
    for tiny in [TinyModel::narrow(), TinyModel::narrow().hybrid()] {
        let folder = tempfile::tempdir().unwrap();
        let run =
            |tokens| answer(on(folder.path(), tiny.clone(), KvType::Kvarn4), request(&text(0, 300), tokens));
        let cold = run(1).1;
        let sound = files(folder.path());
        let mut misses = 0;
        for ((name, bytes), other) in sound.iter().zip(sound.values().cycle().skip(1)) {
            for damage in damages {
                let mut bytes = bytes.clone();
                damage(&mut bytes, other);
                CacheFolder::at(folder.path()).clear().unwrap();
                sound.iter().for_each(|(name, bytes)| fs::write(folder.path().join(name), bytes).unwrap());
                fs::write(folder.path().join(name), bytes).unwrap();
                let (hit, tokens) = run(1);
                assert!(tokens == cold, "{name}");
                assert_eq!(run(1).0, 299, "{name}");
                misses += usize::from(hit < 299);
            }
        }
        // A hybrid's last file is its state after the whole prompt, which this request cannot use.
        assert!(misses >= (sound.len() - usize::from(tiny.shape().is_hybrid())) * damages.len(), "{misses}");
    }
}

#[test]
fn the_limit_holds_and_the_ends_of_the_oldest_prompts_go_first() {
    let folder = tempfile::tempdir().unwrap();
    let page = Harness::new(Setup::default()).page_bytes as u64 + 1000;
    let limited =
        |pages: u64| Setup { disk: Some((folder.path().to_owned(), pages * page)), ..Setup::default() };
    let prompts = [0, 1, 2].map(|seed| [vec![seed as Token], text(seed, 383)].concat());
    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    let hits = [0, 1, 0, 2, 0, 1].map(|index| reused(limited(7), &prompts[index]));
    assert_eq!(hits, [0, 0, 383, 0, 383, 128]);
    assert_eq!(files(folder.path()).len(), 7 + 1);

    assert_eq!([(); 2].map(|()| reused(limited(2), &prompts[1])), [256, 256]);
    CacheFolder::at(folder.path()).clear().unwrap();
    assert_eq!(files(folder.path()), [("notes.txt".to_owned(), b"mine".to_vec())].into());
}

#[test]
fn damaged_run_of_files_falls_back_to_an_earlier_snapshot_and_is_rewritten() {
    let folder = tempfile::tempdir().unwrap();
    let prompt = text(0, 1400);
    let hit = || reused(on(folder.path(), TinyModel::narrow().hybrid(), KvType::F16), &prompt);
    hit();
    for (name, mut bytes) in files(folder.path())
        .into_iter()
        .filter(|(name, _)| name.starts_with(['8', '9']) || name.starts_with("10"))
    {
        bytes[4000] ^= 1;
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    assert_eq!([hit(), hit()], [1024, 1399]);
}

#[test]
fn prefix_hit_in_memory_is_not_evicted_from_disk_by_short_requests() {
    let folder = tempfile::tempdir().unwrap();
    let shared = text(0, 400);
    let setup = || Setup {
        disk: Some((folder.path().to_owned(), 2 << 20)),
        ..on(folder.path(), TinyModel::narrow().hybrid(), KvType::F16)
    };
    let chat = |seed| [&shared[..], &[256], &text(seed, 200)].concat();
    let mut harness = Harness::new(setup());
    (1..30).for_each(|seed| _ = harness.run(request(&chat(seed), 1)));
    (1..60).for_each(|seed| _ = harness.run(request(&text(seed, 3), 1)));
    drop(harness);
    assert!(reused(setup(), &chat(99)) >= 400);
}

#[test]
fn unfinished_request_has_its_prompt_saved() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = Harness::new(dense(folder.path()));
    let running = harness.submit(request(&text(0, 300), 1000)).unwrap();
    while running.tokens().len() < 4 {
        harness.scheduler.step();
    }
    drop(harness);
    assert_eq!(reused(dense(folder.path()), &text(0, 300)), 256);
}

#[cfg(target_os = "linux")]
#[test]
fn restore_reads_in_the_background_and_does_not_block_decoding() {
    let bytes_read = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap()
    };
    let folder = tempfile::tempdir().unwrap();
    let prompt = text(0, 1300);
    reused(dense(folder.path()), &prompt);
    let mut harness = Harness::new(dense(folder.path()));
    let stream = harness.submit(request(&[256], 2000)).unwrap();
    while stream.tokens().is_empty() {
        harness.scheduler.step();
    }
    let before = bytes_read();
    let twins = [(); 2].map(|()| harness.submit(request(&prompt, 1)).unwrap());
    while !twins.iter().all(crate::harness::Reply::is_over) {
        let tokens = stream.tokens().len();
        harness.scheduler.step();
        assert!(stream.is_over() || stream.tokens().len() == tokens + 1);
    }
    assert_eq!(twins.map(|twin| twin.summary().reused_tokens), [1299; 2]);
    assert!(bytes_read() - before < harness.page_bytes);
    // The two shared the prompt's ten full pages.
    let stream_pages = stream.tokens().len() / 128 + 1;
    assert!(harness.record.lock().unwrap().peak_kv_bytes <= (13 + stream_pages) * harness.page_bytes);
}

#[test]
fn a_growing_chat_leaves_one_file_for_each_page() {
    let folder = tempfile::tempdir().unwrap();
    let chat = text(0, 300);
    assert_eq!(
        [40, 90, 200, 300, 150].map(|len| reused(dense(folder.path()), &chat[..len])),
        [0, 40, 90, 200, 149]
    );
    assert_eq!(files(folder.path()).len(), 3);
}

#[test]
fn evicted_prefix_is_restored_within_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = Harness::new(Setup { pages: 3, ..dense(folder.path()) });
    let prompts = [0, 1, 0, 1].map(|seed| [vec![seed as Token], text(seed, 379)].concat());
    assert_eq!(
        prompts.map(|prompt| harness.run(request(&prompt, 2)).summary().reused_tokens),
        [0, 0, 379, 379]
    );
    assert!(harness.record.lock().unwrap().peak_kv_bytes <= harness.kv_limit);
}

#[test]
fn rejected_drafts_do_not_change_the_saved_files() {
    let [plain, drafted] = [0, 5].map(|depth| {
        let folder = tempfile::tempdir().unwrap();
        let file = TinyModel { seed: 9, ..TinyModel::narrow() }.gguf();
        let drafter = Some(Drafter { file, cost: roofline(0.01, 8), size: 0.01 }).filter(|_| depth > 0);
        let mut request = request(&text(0, 120), 265);
        generation(&mut request).drafts.min_tokens = depth;
        generation(&mut request).drafts.max_tokens = depth;
        let summary =
            Harness::new(Setup { drafter, ..on(folder.path(), TinyModel::narrow(), KvType::Kvarn4) })
                .run(request)
                .summary();
        assert!(summary.drafted_tokens - summary.accepted_tokens >= 200 * depth);
        files(folder.path())
    });
    assert!(plain.len() == 3 && plain.iter().all(|(name, bytes)| drafted.get(name) == Some(bytes)));
}

/// Users keep these files. If this hash changes, those that they have must still be read.
#[test]
fn cpu_pinned_cache_files_match_format_1() {
    let folder = tempfile::tempdir().unwrap();
    for (tiny, kind) in [
        (TinyModel::narrow(), KvType::F16),
        (TinyModel::narrow(), KvType::Q4_0),
        (TinyModel::narrow().hybrid(), KvType::Kvarn3),
    ] {
        let file = TinyModel { mtp: true, ..tiny.clone() }.mtp_block();
        let attached = Some(Drafter { file, cost: roofline(0.01, 8), size: 0.01 });
        reused(Setup { attached, ..on(folder.path(), tiny, kind) }, &text(0, 300));
    }
    let bytes =
        files(folder.path()).into_iter().flat_map(|(name, bytes)| [name.into_bytes(), bytes].concat());
    let hash = bytes.fold(0xcbf2_9ce4_8422_2325, |hash: u64, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    assert_eq!(hash, 0xc9b0_9d84_add7_d056, "{hash:#x}");
}

#[test]
fn salted_file_names_are_those_of_format_1() {
    let folder = tempfile::tempdir().unwrap();
    let mut harness = Harness::new(dense(folder.path()));
    let info = harness.handle.info().clone();
    harness.run(Request { scope: Scope::new(0, Some("key"), Some("salt")), ..request(&text(0, 10), 1) });
    drop(harness);

    let hash = |bytes: &[u8]| u128::from_le_bytes(Sha256::digest(bytes).as_chunks().0[0]);
    let salt = hash(&[&Sha256::digest("key")[..], &Sha256::digest("salt")[..]].concat());
    let model = TinyModel::narrow().gguf().open().unwrap().fingerprint().unwrap();
    let root =
        format!("1\n{}\n{model:032x}\n{}\n\n{salt:032x}", info.arithmetic, info.config.attention.types);
    let names: Vec<_> = files(folder.path()).into_keys().collect();
    let expected = format!("0-{:032x}-", hash(root.as_bytes()));
    assert!(names.len() == 1 && names[0].starts_with(&expected), "{names:?}");
}
