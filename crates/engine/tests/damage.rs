//! Damaged files may be refused, or may run, but must never panic.

#[path = "common/device.rs"]
mod device;

use shohin_engine::{DraftQuery, ModelLoader, Result, Sequence, Vocabulary};
use shohin_formats::{BlockType, ModelFile};
use shohin_testkit::{Family, GgufFile, Random, TinyModel};
use shohin_text::Specials;

fn load_and_run(model: &ModelFile, drafter: Option<&ModelFile>) -> Result<()> {
    let mut loader = ModelLoader::new(model)?;
    loader.attach_embedded_mtp()?;
    drafter.map(|drafter| loader.attach(drafter)).transpose()?;
    let tokens = Vocabulary::read(&model.metadata, loader.config.vocabulary)?
        .encode("hello there", Specials::Parse)?;
    let mut model = device::load(loader, None, 1, 64, 8)?;
    let mut sequence = Sequence::default();
    model.extend(&mut sequence, &tokens)?;
    model.draft(&mut [DraftQuery { sequence: &mut sequence, tokens: &[1], width: 1 }], None).map(drop)
}

fn damage(gguf: &GgufFile, rounds: usize, try_out: impl Fn(&ModelFile) -> Result<()>) {
    let bytes = gguf.to_bytes();
    let rounds = rounds / device::stride(10);
    let header_bytes =
        bytes.len() - gguf.tensors.iter().map(|tensor| tensor.data.len().next_multiple_of(32)).sum::<usize>();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut random = Random::new(0);
    let mut refused = 0;
    let mut ran = 0;
    for _ in 0..rounds {
        // The middle of the header is the vocabulary; the keys and the tensor table are at its ends.
        let place = [random.below(1000), header_bytes - 1 - random.below(1000), random.below(header_bytes)]
            [random.below(3)];
        let mut damaged = bytes.clone();
        damaged[place] = [0, 0xff, 0x7f, b'\n', bytes[place] ^ 1 << random.below(8)][random.below(5)];
        std::fs::write(&file, damaged).unwrap();
        match ModelFile::open(file.path()).map_err(Into::into).and_then(|file| try_out(&file)) {
            Ok(()) => ran += 1,
            Err(error) => {
                assert!(!error.to_string().contains('\n'), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > rounds / 3 && ran > rounds / 30, "{refused} refused, {ran} ran");
}

#[test]
fn damaged_model_header_never_panics() {
    let dense = TinyModel { layers: 1, width: 128, ffn_width: 128, ..TinyModel::new(BlockType::Q2_0) };
    for tiny in [dense, TinyModel { rotation: Some(64), mtp: true, ..TinyModel::narrow().hybrid() }] {
        damage(&tiny.gguf(), 3000, |file| load_and_run(file, None));
    }
}

#[test]
fn damaged_drafter_header_never_panics() {
    let tiny = TinyModel { mtp: true, ..TinyModel::narrow().hybrid() };
    let model = tiny.gguf().open().unwrap();
    for drafter in [tiny.mtp_block(), tiny.dflash(Family::Dflash2), tiny.old_dflash(Family::Dspark)] {
        damage(&drafter, 1500, |file| load_and_run(&model, Some(file)));
    }
}
