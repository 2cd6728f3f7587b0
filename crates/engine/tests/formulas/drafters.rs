//! What the attached drafters predict. A wrong convention would only lower their acceptance, so equal
//! output shows nothing here, and their own logits are checked.

use shohin_engine::{DraftQuery, DraftScores, Model, ModelLoader, Sequence, Span, Token};
use shohin_formats::Value;
use shohin_testkit::{Family, GgufFile, Random, TinyModel, bits};

use crate::common::device;
use crate::models::small;
use crate::reference::{Reference, max_error};
use crate::reference_drafters::{self, Answer, Question};

const VOCABULARY: usize = TinyModel::VOCABULARY;

/// With no `drafter`, the model's own MTP block is attached.
fn load(model: &GgufFile, drafter: Option<&GgufFile>) -> Box<dyn Model> {
    let model = model.open().unwrap();
    let drafter = drafter.map(|file| file.open().unwrap());
    let mut loader = ModelLoader::new(&model).unwrap();
    match &drafter {
        Some(drafter) => _ = loader.attach(drafter).unwrap(),
        None => assert!(loader.attach_embedded_mtp().unwrap()),
    }
    device::load(loader, None, 2, 512, 50).unwrap()
}

/// Two sequences side by side, one from the start and one over the edge of a page. Each round drafts some
/// right tokens and then wrong ones, not all of which the drafter is asked about, and accepts the right.
fn check_rounds(tiny: &TinyModel, mut model: Box<dyn Model>, expected: impl Fn(&Question<'_>) -> Answer) {
    let reference = Reference::new(tiny, &tiny.gguf().open().unwrap());
    let mut random = Random::new(3);
    let texts = [40, 150].map(|len| random.tokens(len, VOCABULARY));
    let streams = texts.each_ref().map(|text| reference.streams(text));
    let mut sequences = [Sequence::default(), Sequence::default()];
    model.extend(&mut sequences[0], &texts[0][..1]).unwrap();
    model.extend(&mut sequences[1], &texts[1][..122]).unwrap();

    for (width, right) in [(4, [2, 0]), (3, [0, 3]), (1, [1, 0]), (4, [4, 1]), (2, [1, 2])] {
        let drafts = [0, 1].map(|i| {
            [&texts[i][sequences[i].len()..][..=right[i]], &random.tokens(width - right[i], VOCABULARY)]
                .concat()
        });
        for count in (1..=width).filter(|&count| (width, count) != (4, 2)) {
            let mut queries: Vec<_> = sequences
                .iter_mut()
                .zip(&drafts)
                .map(|(sequence, draft)| DraftQuery { sequence, tokens: &draft[..count], width })
                .collect();
            for (i, scores) in model.draft(&mut queries, None).unwrap().into_iter().enumerate() {
                let len = sequences[i].len();
                let DraftScores { logits, confidence } = scores.unwrap();
                let streams = streams[i].iter().map(|stream| &stream[..len]).collect();
                let mut answer = expected(&Question {
                    model: &reference,
                    streams,
                    text: &texts[i][..len],
                    tokens: &drafts[i][..count],
                    width,
                });
                let ties = answer.0.iter_mut().zip(&logits).filter(|(logit, _)| logit.is_nan());
                assert!(ties.map(|(logit, &found)| *logit = found.into()).count() <= 3);
                if device::is_gpu() {
                    drop_the_worst(&mut answer.0, &logits);
                }
                let gaps =
                    [max_error(&logits, &answer.0), max_error(confidence.as_slice(), answer.1.as_slice())];
                assert!(
                    gaps[0] < 0.02 && gaps[1] < 0.005,
                    "{}: {gaps:?} after {len} tokens and {count} more",
                    tiny.architecture
                );
            }
        }
        let mut spans: Vec<_> = sequences
            .iter_mut()
            .zip(&drafts)
            .map(|(sequence, tokens)| Span { sequence, tokens, logits: 1, tentative: true, image: None })
            .collect();
        model.run(&mut spans).unwrap();
        sequences.iter_mut().zip(right).for_each(|(sequence, right)| model.accept(sequence, 1 + right));
    }
}

/// A GPU gives a drafter only the best of its logits.
fn drop_the_worst(expected: &mut [f64], found: &[f32]) {
    let mut sorted = expected.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    for (logit, _) in expected.iter_mut().zip(found).filter(|(_, found)| **found == f32::NEG_INFINITY) {
        *logit = if *logit < sorted[64] { f64::NEG_INFINITY } else { *logit };
    }
}

fn targets() -> [TinyModel; 3] {
    let small = TinyModel { mtp: true, ..small() };
    [
        TinyModel { rotation: Some(32), tied_head: false, ..small.clone().hybrid() },
        TinyModel { rotation: Some(16), ..small.clone() },
        TinyModel { architecture: "llama", layers: 3, ..small },
    ]
}

#[test]
fn embedded_and_separate_mtp_match_the_reference() {
    for tiny in targets() {
        let file = tiny.gguf();
        let own = Reference::new(&tiny, &tiny.gguf().open().unwrap());
        for drafter in [None, Some(&tiny.mtp_block()), Some(&file)] {
            check_rounds(&tiny, load(&file, drafter), |question| reference_drafters::mtp(&own, question));
        }
    }
}

#[test]
fn the_dflash_family_follows_its_formulas_in_every_schema() {
    for (tiny, family) in targets().iter().flat_map(|tiny| Family::ALL.map(|family| (tiny, family))) {
        let own = Reference::new(&tiny.dflash_shape(), &tiny.dflash(family).open().unwrap());
        for drafter in [tiny.dflash(family)]
            .into_iter()
            .chain((family != Family::Dflash2).then(|| tiny.old_dflash(family)))
        {
            check_rounds(tiny, load(&tiny.gguf(), Some(&drafter)), |question| {
                reference_drafters::dflash(&own, family, question)
            });
        }
    }
}

fn first_guess(model: &mut dyn Model, sequence: &mut Sequence, text: &[Token]) -> Vec<u32> {
    let unread = &text[sequence.len()..];
    model.extend(sequence, unread).unwrap();
    bits(
        &model
            .draft(&mut [DraftQuery { sequence, tokens: &[7], width: 3 }], None)
            .unwrap()
            .remove(0)
            .unwrap()
            .logits,
    )
}

#[test]
fn truncated_sequence_drafts_like_a_fresh_one() {
    let tiny = &targets()[1];
    let text = Random::new(4).tokens(260, VOCABULARY);
    for (drafter, lost) in [(None, 1), (Some(&tiny.dflash(Family::Dflash)), 0)] {
        let model = &mut *load(&tiny.gguf(), drafter);
        let mut whole = Sequence::default();
        model.extend(&mut whole, &text).unwrap();
        for len in [1, 2, 17, 127, 128, 129, 259] {
            let mut fork = whole.fork(len);
            let other = [&text[..len], &[1, 2]].concat();
            assert_eq!(fork.len(), len - lost);
            assert!(
                first_guess(model, &mut fork, &other) == first_guess(model, &mut Sequence::default(), &other),
                "cut at {len}"
            );
        }
    }
}

#[test]
fn pruned_head_matches_the_full_head_for_every_token_map_encoding() {
    let tiny = TinyModel { mtp: true, rotation: Some(64), ..TinyModel::narrow().hybrid() };
    let guess = |drafter: &GgufFile| {
        first_guess(&mut *load(&tiny.gguf(), Some(drafter)), &mut Sequence::default(), &[3, 4, 5])
    };
    let kept_of =
        |whole: &[u32], tokens: &[Token]| {
            Vec::from_iter((0..VOCABULARY).map(|id| {
                if tokens.contains(&(id as Token)) { whole[id] } else { f32::NEG_INFINITY.to_bits() }
            }))
        };
    // Of the whole head, a GPU gives only the best.
    let agrees = |found: Vec<u32>, expected: Vec<u32>| {
        let known = found.iter().zip(&expected).filter(|(_, bits)| f32::from_bits(**bits).is_finite());
        found == expected
            || device::is_gpu() && known.clone().count() > 10 && known.clone().all(|(a, b)| a == b)
    };
    let pruned = |mut file: GgufFile, name: &str, tokens: &[Token]| {
        file.tensors.push(tiny.pruned_head(name, tokens));
        tiny.gguf()
            .metadata
            .iter()
            .filter(|(key, _)| key.starts_with("prism"))
            .for_each(|(key, value)| _ = file.metadata.insert(key, value.clone()));
        file.metadata.insert("prism.hadamard.weight_names", vec![name]);
        file
    };
    let shuffled = Vec::from_iter((0..70).map(|row| row * 50 % 267));
    let sorted = Vec::from_iter((0..70).map(|row| 3 * row + 1));
    let by_row = |change: fn(i64, i64) -> i64| {
        Vec::from_iter(shuffled.iter().zip(0..).map(|(&id, row)| change(id.into(), row)))
    };
    let row_of = |tokens: &[Token], id: usize| {
        tokens.iter().position(|&token| token as usize == id).map_or(-1, |row| row as i64)
    };
    let maps = [
        (&shuffled, by_row(|id, _| id)),
        (&shuffled, by_row(|id, row| id - row)),
        (&shuffled, (0..VOCABULARY).map(|id| row_of(&shuffled, id)).collect()),
        (&sorted, (0..VOCABULARY).map(|id| (row_of(&sorted, id) >= 0).into()).collect()),
    ];
    let whole = guess(&tiny.mtp_block());
    let head = "blk.2.nextn.shared_head_head.weight";
    // With a row that is not the model's, matching rows cannot stand in for reading the map.
    let spoilt = |tokens: &[Token]| pruned(tiny.mtp_block(), head, &[&tokens[..69], &tokens[..1]].concat());
    let expected = |tokens: &[Token]| {
        let mut logits = kept_of(&whole, tokens);
        logits[tokens[69] as usize] = whole[tokens[0] as usize];
        logits
    };
    for (index, (tokens, map)) in maps.iter().enumerate() {
        let mut file = spoilt(tokens);
        file.add_integers("blk.2.nextn.any_name", [8, 4][index % 2], map);
        assert!(agrees(guess(&file), expected(tokens)), "map {index}");
    }
    let mut file = spoilt(&shuffled);
    assert!(guess(&file) == whole);
    file.metadata.insert(
        "qwen35.nextn.draft_vocab_ids",
        Value::Array(maps[0].1.iter().copied().map(Value::Int).collect()),
    );
    assert!(agrees(guess(&file), expected(&shuffled)));

    let mut file = pruned(tiny.mtp_block(), head, &shuffled);
    file.add_integers("d2t", 8, &Vec::from_iter(0..70));
    assert!(agrees(guess(&file), kept_of(&whole, &shuffled)), "a wrong map");

    let mut file = pruned(tiny.dflash(Family::Dflash), "output.weight", &shuffled);
    file.add_integers("d2t", 8, &maps[0].1);
    assert!(agrees(guess(&file), kept_of(&guess(&tiny.dflash(Family::Dflash)), &shuffled)));
}
