//! Requests with pictures: what is cached, what is encoded and when, and that none of it changes a bit.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Finish, ImageEncoder, ModelLoader, Picture, PlacedPicture, Projector, Request, Result};
use shohin_testkit::{Family, Random, TinyModel};

use crate::harness::*;

#[derive(Default)]
struct Counts {
    pieces: AtomicUsize,
    pictures: AtomicUsize,
    cancelled: AtomicUsize,
}

/// Counts an encoder's work, and makes each piece take as long as a step.
struct Counting(Box<dyn ImageEncoder>, Arc<Counts>, Arc<std::sync::Mutex<Record>>);

impl ImageEncoder for Counting {
    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn advance(&mut self, picture: &Arc<Picture>) -> Result<Option<Vec<f32>>> {
        self.2.lock().unwrap().seconds += 10.0;
        self.1.pieces.fetch_add(1, Relaxed);
        self.0.advance(picture).inspect(|rows| _ = self.1.pictures.fetch_add(rows.is_some().into(), Relaxed))
    }

    fn cancel(&mut self) {
        self.1.cancelled.fetch_add(1, Relaxed);
        self.0.cancel();
    }
}

fn seeing_on(cpu: Cpu, setup: Setup) -> (Harness, Arc<Counts>) {
    let config = ModelLoader::new(&setup.target.open().unwrap()).unwrap().config;
    let projector = Projector::new(TinyModel::narrow().projector().open().unwrap(), &config).unwrap();
    let (mut harness, counts) = (Harness::new(setup), Arc::<Counts>::default());
    harness.scheduler.use_image_encoder(Box::new(Counting(
        projector.into_encoder(cpu),
        counts.clone(),
        harness.record.clone(),
    )));
    (harness, counts)
}

fn seeing(setup: Setup) -> (Harness, Arc<Counts>) {
    seeing_on(Cpu::new(None, 1).unwrap(), setup)
}

fn hybrid() -> Setup {
    Setup { target: TinyModel::narrow().hybrid().gguf_for_images(), ..Setup::default() }
}

fn picture(seed: u64, grid: [usize; 2]) -> Arc<Picture> {
    let len = 3 * grid[0] * grid[1] * TinyModel::TOKEN_SIDE.pow(2);
    Arc::new(Picture::new(
        Random::new(seed).tokens(len, 256).into_iter().map(|value| value as u8).collect(),
        grid,
        0,
    ))
}

/// A request of 300 tokens, some of which stand for pictures of `grid`, each given by its index and its seed.
fn with_pictures(pictures: &[(usize, u64)], grid: [usize; 2]) -> Request {
    let mut request = request(&text(0, 300), 12);
    request.input.pictures =
        pictures.iter().map(|&(index, seed)| PlacedPicture { index, picture: picture(seed, grid) }).collect();
    request
}

/// Two pictures of more than one chunk, and text around them.
fn usual() -> Request {
    with_pictures(&[(20, 1), (150, 2)], [7, 11])
}

fn output(reply: &Reply) -> Vec<(u32, Vec<u32>)> {
    assert_eq!(reply.summary().finish, Finish::Length);
    reply.output.lock().unwrap().tokens.clone()
}

#[test]
fn tiers_threads_steps_neighbours_and_the_cache_change_no_bit() {
    for setup in [Setup::default, hybrid] {
        let expected = output(&seeing(setup()).0.run(usual()));
        assert_ne!(expected, output(&seeing(setup()).0.run(with_pictures(&[(20, 1), (150, 3)], [7, 11]))));
        assert_ne!(expected, output(&seeing(setup()).0.run(with_pictures(&[(20, 1), (150, 2)], [11, 7]))));
        for (isa, number) in Isa::available().into_iter().zip(1..) {
            let (mut harness, _) =
                seeing_on(Cpu::new(Some(isa), number).unwrap(), Setup { step_rows: 23 * number, ..setup() });
            let neighbours = [request(&text(1, 5), 60), with_pictures(&[(20, 1), (150, 4)], [7, 11])];
            assert_eq!(
                output(&harness.run_all(neighbours.into_iter().chain([usual()]))[2]),
                expected,
                "{isa}"
            );
            assert_eq!(output(&harness.run(usual())), expected, "{isa}, warm");
        }
    }
}

#[test]
fn every_drafter_leaves_the_answer_after_a_picture_as_it_is() {
    let tiny = TinyModel::narrow().hybrid();
    let expected = output(&seeing(hybrid()).0.run(usual()));
    let drafter = |file| Some(Drafter { file, cost: roofline(0.01, 4), size: 0.01 });
    let setups = [
        Setup { attached: drafter(TinyModel { mtp: true, ..tiny.clone() }.mtp_block()), ..hybrid() },
        Setup { attached: drafter(tiny.dflash(Family::Dflash2)), ..hybrid() },
        Setup { drafter: drafter(tiny.gguf()), ..hybrid() },
    ];
    for setup in setups {
        let reply = seeing(setup).0.run(changed(usual(), |generation| generation.drafts.min_tokens = 2));
        assert!(reply.summary().drafted_tokens > 0);
        assert_eq!(output(&reply), expected);
    }
}

#[test]
fn a_picture_limits_reuse_to_the_tokens_before_it() {
    let on_disk = |folder: &Path, pictures: &[(usize, u64)]| {
        let setup = Setup { disk: Some((folder.to_owned(), u64::MAX)), ..Setup::default() };
        seeing(setup).0.run(with_pictures(pictures, [2, 3])).summary().reused_tokens
    };
    // The disk resumes at the start of the page that has the differing picture.
    for (pictures, from_memory, from_disk) in [
        (&[(200, 1)][..], 299, 299),
        (&[(200, 2)], 200, 128),
        (&[(190, 1)], 190, 128),
        (&[], 200, 128),
        (&[(200, 1), (280, 3)], 280, 256),
        (&[(0, 3), (200, 1)], 0, 0),
    ] {
        let (mut harness, _) = seeing(Setup::default());
        harness.run(with_pictures(&[(200, 1)], [2, 3]));
        assert_eq!(
            harness.run(with_pictures(pictures, [2, 3])).summary().reused_tokens,
            from_memory,
            "{pictures:?}"
        );

        let folder = tempfile::tempdir().unwrap();
        on_disk(folder.path(), &[(200, 1)]);
        assert_eq!(on_disk(folder.path(), pictures), from_disk, "{pictures:?}");
    }
}

#[test]
fn a_picture_that_comes_again_is_neither_encoded_nor_read_again_except_for_another_key() {
    let (mut harness, counts) = seeing(hybrid());
    harness.run(usual());
    let mut other_question = usual();
    other_question.input.tokens[228] += 1;
    assert_eq!(harness.run(other_question).summary().reused_tokens, 150 + 77);
    let mut other_opening = usual();
    other_opening.input.tokens[0] += 1;
    harness.run(other_opening);
    assert_eq!(counts.pictures.load(Relaxed), 2);
    harness.run(Request { scope: key(1), ..usual() });
    assert_eq!(counts.pictures.load(Relaxed), 4);
}

#[test]
fn other_answers_flow_while_a_picture_is_encoded_and_cancelling_ends_that() {
    let (mut harness, counts) = seeing(Setup::default());
    let stream = harness.submit(request(&text(1, 5), 100)).unwrap();
    let seer = harness.submit(with_pictures(&[(0, 1)], [16, 16])).unwrap();
    (0..10).for_each(|_| _ = harness.scheduler.step());
    assert_eq!(
        (stream.tokens().len(), counts.pieces.load(Relaxed), counts.pictures.load(Relaxed)),
        (10, 10, 0)
    );
    seer.ticket.cancel();
    while harness.scheduler.step() {}
    assert_eq!((counts.pieces.load(Relaxed), counts.cancelled.load(Relaxed)), (10, 1));
    assert_eq!(seer.summary().finish, Finish::Cancelled);
}
