//! Damaged files may be refused, or may run, but must never panic.

use shohin_cpu::Cpu;
use shohin_engine::{Blueprint, Language, Result, Sequence};
use shohin_formats::{BlockType, ModelFile};
use shohin_testkit::{Random, TinyModel};
use shohin_text::Specials;

fn load_and_run(path: &std::path::Path) -> Result<()> {
    let file = ModelFile::open(path, BlockType::Q8_0)?;
    let blueprint = Blueprint::new(&file)?;
    let tokens = Language::read(&file.metadata, blueprint.config.vocabulary)?
        .encode("hello there", Specials::Parse)?;
    blueprint.load(Cpu::new(None, 1)?, 64, 8)?.extend(&mut Sequence::default(), &tokens)
}

#[test]
fn random_damage_to_the_header_gives_one_line_or_a_model() {
    let gguf = TinyModel { layers: 1, width: 128, ffn_width: 128, ..TinyModel::new(BlockType::Q2_0) }.gguf();
    let bytes = gguf.to_bytes();
    let header_bytes = bytes.len() - gguf.tensors.iter().map(|tensor| tensor.data.len()).sum::<usize>();
    let (file, mut random) = (tempfile::NamedTempFile::new().unwrap(), Random::new(0));
    let (mut refused, mut ran) = (0, 0);
    for _ in 0..3000 {
        // The middle of the header is the vocabulary; the keys and the tensor table are at its ends.
        let place = [random.below(1000), header_bytes - 1 - random.below(1000), random.below(header_bytes)]
            [random.below(3)];
        let mut damaged = bytes.clone();
        damaged[place] = [0, 0xff, 0x7f, b'\n', bytes[place] ^ 1 << random.below(8)][random.below(5)];
        std::fs::write(&file, damaged).unwrap();
        match load_and_run(file.path()) {
            Ok(()) => ran += 1,
            Err(error) => {
                assert!(!error.to_string().contains('\n'), "{error}");
                refused += 1;
            }
        }
    }
    assert!(refused > 1000 && ran > 100, "{refused} refused, {ran} ran");
}
