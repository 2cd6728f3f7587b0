//! A token's logits are the same bits however they were computed.

mod common;

use common::{device, load, load_on, load_with, logits_in_steps, logits_one_by_one};
use shohin_backend::{KV_TYPES, KvType, KvTypes};
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Model, Sequence, Span, Token};
use shohin_formats::BlockType::{self, *};
use shohin_testkit::{Random, TinyModel, bits};

/// Between them: every weight type, both architectures, and heads shared by 1, 2, 3 and 6 queries.
fn models() -> Vec<TinyModel> {
    let every_type =
        BlockType::ALL.into_iter().filter(|kind| ![Q2_0_G128, TQ2_0_G128].contains(kind)).collect();
    vec![
        TinyModel::new(Q2_0),
        TinyModel { heads: 2, kv_heads: 2, head_size: 128, tied_head: false, ..TinyModel::new(Q1_0) },
        TinyModel { types: every_type, ..TinyModel::new(F32) },
        TinyModel {
            architecture: "llama",
            width: 96,
            ffn_width: 160,
            heads: 6,
            head_size: 48,
            ..TinyModel::new(Q8_0)
        },
        TinyModel {
            architecture: "llama",
            width: 40,
            ffn_width: 72,
            heads: 6,
            kv_heads: 1,
            head_size: 16,
            ..TinyModel::new(F16)
        },
    ]
}

/// Rotated or not, with each kind of type for the decay's matrices, and heads of one, three and eight vectors.
fn hybrids() -> Vec<TinyModel> {
    let narrow = TinyModel { layers: 3, ..TinyModel::narrow().hybrid() };
    vec![
        TinyModel { rotation: Some(128), recurrence: [1, 2, 128], layers: 2, ..narrow.clone() },
        TinyModel {
            types: vec![Q1_0, BF16, Q8_0, F32],
            recurrence: [2, 8, 16],
            rotation: Some(32),
            tied_head: true,
            ..narrow.clone()
        },
        TinyModel { types: vec![F16], width: 40, ffn_width: 72, recurrence: [2, 6, 48], ..narrow },
    ]
}

/// Every quantised type, on both sides and beside another, over all three sizes of head.
fn quantised() -> Vec<(TinyModel, KvTypes)> {
    let mixed =
        [(KvType::Kvarn4, KvType::Kvarn2), (KvType::Q8_0, KvType::Kvarn3), (KvType::Kvarn5, KvType::F16)];
    let types = KV_TYPES[1..]
        .iter()
        .map(|&(kind, ..)| KvTypes::both(kind))
        .chain(mixed.map(|(keys, values)| KvTypes { keys, values }));
    let tiny = |index: usize| {
        let dense = TinyModel { head_size: KvTypes::HEAD_SIZES[index % 3], ..TinyModel::narrow() };
        if index % 4 == 3 { dense.hybrid() } else { dense }
    };
    types.enumerate().map(|(index, types)| (tiny(index), types)).collect()
}

fn exact(models: Vec<TinyModel>) -> Vec<(TinyModel, KvTypes)> {
    models.into_iter().map(|tiny| (tiny, KvTypes::default())).collect()
}

/// A text, the logits it must give, and a sequence somewhere along it.
struct Cursor<'a> {
    tokens: &'a [Token],
    expected: &'a [Vec<f32>],
    sequence: Sequence,
    /// An earlier point, which shares its memory.
    snapshot: Sequence,
}

/// One step of every cursor: some right tokens, perhaps followed by wrong drafts, of which some right
/// ones are accepted. Now and then a cursor is cut back, or returns to its snapshot.
fn random_step(model: &mut dyn Model, cursors: &mut [Cursor<'_>], random: &mut Random, context: &str) {
    let mut plans = Vec::new();
    for cursor in &*cursors {
        let start = cursor.sequence.len();
        let longest = [1, 4, 20, 140][random.below(4)];
        let right = random.below(longest + 1).min(cursor.tokens.len() - start);
        let wrong = random.below(2) * random.below(6);
        let tokens =
            [&cursor.tokens[start..start + right], &random.tokens(wrong, TinyModel::VOCABULARY)].concat();
        let logits = if random.below(3) == 0 { random.below(tokens.len() + 1) } else { tokens.len() };
        let kept = if random.below(4) == 0 { random.below(right + 1) } else { right };
        plans.push((tokens, right, logits, kept));
    }
    let mut spans: Vec<_> = (cursors.iter_mut().zip(&plans))
        .map(|(cursor, (tokens, _, logits, kept))| Span {
            sequence: &mut cursor.sequence,
            tokens,
            logits: *logits,
            tentative: *kept < tokens.len() || logits.is_multiple_of(3),
            image: None,
        })
        .collect();
    model.run(&mut spans).unwrap();

    let mut row = 0;
    for (cursor, (tokens, right, logits, kept)) in cursors.iter_mut().zip(plans) {
        for offset in tokens.len() - logits..tokens.len() {
            let position = cursor.sequence.len() + offset;
            assert!(
                offset >= right || bits(model.logits(row).unwrap()) == bits(&cursor.expected[position]),
                "{context}, position {position}"
            );
            row += 1;
        }
        model.accept(&mut cursor.sequence, kept);
        match random.below(16) {
            0 => cursor.sequence = cursor.snapshot.fork(usize::MAX),
            1 if model.info().config.recurrence.is_none() => {
                cursor.sequence.truncate(cursor.sequence.len().saturating_sub(random.below(60)))
            }
            2..6 => cursor.snapshot = cursor.sequence.fork(usize::MAX),
            _ => {}
        }
    }
}

#[test]
fn tiers_threads_batching_and_rejected_drafts_change_no_bit() {
    assert_equal_bits(exact([models(), hybrids()].concat()), [270, 131]);
}

#[test]
fn kv_types_and_long_contexts_change_no_bit() {
    assert_equal_bits([exact(vec![TinyModel::narrow()]), quantised()].concat(), [660, 390]);
}

fn assert_equal_bits(models: Vec<(TinyModel, KvTypes)>, lengths: [usize; 2]) {
    for ((tiny, types), seed) in models.into_iter().zip(0..).step_by(device::stride(3)) {
        let file = tiny.gguf().open().unwrap();
        let mut random = Random::new(seed);
        let texts = lengths.map(|length| random.tokens(length, TinyModel::VOCABULARY));
        let mut plain = load_with(&file, types, Some(Isa::Portable), 1);
        let expected = texts.each_ref().map(|tokens| logits_one_by_one(&mut *plain, tokens));

        for (isa, threads) in variants() {
            let mut model = load_with(&file, types, Some(isa), threads);
            let mut cursors = [0, 1].map(|i| Cursor {
                tokens: &texts[i],
                expected: &expected[i],
                sequence: Sequence::default(),
                snapshot: Sequence::default(),
            });
            while cursors[0].sequence.len() < texts[0].len() {
                random_step(
                    &mut *model,
                    &mut cursors,
                    &mut random,
                    &format!("model {seed}, {isa}, {threads} threads"),
                );
            }
        }
    }
}

/// Tiers and threads, which a GPU does not have. The portable kernels are too slow to be tried three times.
fn variants() -> Vec<(Isa, usize)> {
    let all = Isa::available().into_iter().flat_map(|isa| [1, 2, 5].map(|threads| (isa, threads)));
    // So many threads cut every job into its smallest pieces.
    let all = all.chain([(Isa::preferred(), 24)]);
    let all = all.filter(|&(isa, threads)| isa != Isa::Portable || threads == 2);
    all.take(if device::is_gpu() { 1 } else { usize::MAX }).collect()
}

#[test]
fn every_packing_of_one_model_gives_the_same_bits() {
    let tokens = Random::new(0).tokens(20, TinyModel::VOCABULARY);
    let logits = |packing| {
        let file = TinyModel::new(packing).gguf().open().unwrap();
        assert_eq!(file.tensors_by_type()[0].0, packing);
        bits(&logits_one_by_one(&mut *load(&file, None, 2), &tokens).concat())
    };
    let expected = logits(Q2_0);
    for packing in [Q2_0_G128, TQ2_0_G128, PQ2_0, PTQ1_0] {
        assert!(logits(packing) == expected, "{packing}");
    }
}

/// Under an emulator each processor is asked for its best alone.
fn tiers() -> Vec<Isa> {
    let Ok(name) = std::env::var("SHOHIN_TEST_BEST_ISA") else { return Isa::available() };
    assert_eq!(Isa::preferred().to_string(), name);
    vec![Isa::preferred()]
}

/// Pinned hashes compare machines that can never run a test side by side. They change only when the arithmetic is
/// changed on purpose, and the back end must then give that a new version.
#[test]
fn cpu_pinned_logit_hashes_match() {
    for (models, length, pinned) in [
        (exact(models()), 140, 0x21de_0069_09de_aec4),
        (exact(hybrids()), 140, 0xfe0f_4600_d266_58f9),
        (quantised(), 530, 0xfff8_8b92_0079_1a80),
    ] {
        let tokens = Random::new(0).tokens(length, TinyModel::VOCABULARY);
        for isa in tiers() {
            let logits = |(tiny, types): &(TinyModel, KvTypes)| {
                let mut model =
                    load_on(Cpu::new(Some(isa), 2).unwrap(), &tiny.gguf().open().unwrap(), *types);
                logits_in_steps(&mut *model, &tokens, [1, 2, 3, 4, 5, 6, 7, 8, 9, 27].into_iter().cycle())
            };
            let all: Vec<f32> = models.iter().flat_map(logits).flatten().collect();
            let fnv = |hash: u64, word: u32| (hash ^ u64::from(word)).wrapping_mul(0x0100_0000_01b3);
            let hash = bits(&all).into_iter().fold(0xcbf2_9ce4_8422_2325, fnv);
            assert_eq!(hash, pinned, "{isa} gives {hash:#x}");
        }
    }
}

/// A draft that is rejected after it has filled a tile must leave nothing of itself in that tile.
#[test]
fn truncation_and_rejected_drafts_at_tile_edges_change_no_bit() {
    let tokens = Random::new(0).tokens(400, TinyModel::VOCABULARY);
    for (tiny, types) in
        quantised().into_iter().filter(|(tiny, _)| !tiny.shape().is_hybrid()).step_by(device::stride(4))
    {
        let mut model = load_with(&tiny.gguf().open().unwrap(), types, None, 2);
        let expected = logits_one_by_one(&mut *model, &tokens);
        let mut whole = Sequence::default();
        model.extend(&mut whole, &tokens).unwrap();
        for cut in [1, 127, 128, 129, 254, 255, 256, 257, 383, 384, 385] {
            let mut sequence = whole.fork(cut);
            let is_inside_a_tile = types.are_tiled() && (128..384).contains(&cut);
            assert_eq!(sequence.len(), if is_inside_a_tile { cut / 128 * 128 } else { cut }, "{types}");
            let before = &tokens[sequence.len()..cut];
            model.extend(&mut sequence, before).unwrap();
            let draft = [tokens[cut], 1, 2, 3];
            model
                .run(&mut [Span {
                    sequence: &mut sequence,
                    tokens: &draft,
                    logits: 4,
                    tentative: true,
                    image: None,
                }])
                .unwrap();
            assert!(bits(model.logits(0).unwrap()) == bits(&expected[cut]), "{types}, at {cut}");
            model.accept(&mut sequence, 1);
            model.extend(&mut sequence, &tokens[cut + 1..]).unwrap();
            assert!(bits(model.logits(0).unwrap()) == bits(&expected[399]), "{types}, after {cut}");
        }
    }
}
