//! Reading GGUF files: the meanings of type 42, and damage.

use shohin_formats::BlockType::{self, *};
use shohin_formats::{ModelFile, Result};
use shohin_testkit::{GgufFile, Random, TinyModel, pack_ternary};

fn open_bytes(bytes: &[u8]) -> Result<ModelFile> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    ModelFile::open(file.path())
}

fn verdict(file: &GgufFile) -> BlockType {
    file.open().unwrap().tensors_by_type()[0].0
}

/// A file with one matrix of `rows` rows, whose weights are taken from `levels`.
fn one_matrix(block_type: BlockType, rows: usize, levels: &[i8], scale: Option<f32>) -> GgufFile {
    let mut random = Random::new(1);
    let weights: Vec<_> = (0..128 * rows).map(|_| levels[random.below(levels.len())]).collect();
    let scales = scale.map_or_else(|| random.floats(rows, 0.007, 0.036), |scale| vec![scale; rows]);
    let mut file = GgufFile::default();
    file.add("matrix", &[128, rows], block_type, pack_ternary(block_type, &weights, &scales, 128));
    file
}

#[test]
fn type_42_is_told_from_the_file_whatever_its_file_type_says() {
    for block_type in [Q2_0, Q2_0_G128, TQ2_0_G128] {
        for unpadded in [false, true] {
            let mut file =
                GgufFile { unpadded, ..TinyModel { tied_head: false, ..TinyModel::new(block_type) }.gguf() };
            file.metadata.insert("general.file_type", 41);
            assert_eq!(verdict(&file), block_type);
        }
        assert_eq!(verdict(&one_matrix(block_type, 64, &[-1, 0, 1], None)), block_type, "as the last tensor");
    }
}

#[test]
fn code_three_does_not_make_a_file_look_like_oxibonsais() {
    for scale in [None, Some(0.125)] {
        assert_eq!(verdict(&one_matrix(Q2_0_G128, 64, &[-1, 0, 1, 2], scale)), Q2_0_G128);
    }
}

#[test]
fn oxibonsais_markers_decide_where_the_bytes_cannot() {
    // The bytes of this scale could be codes.
    for key in ["general.quantization_version", "oxibonsai.quant_format"] {
        let mut file = one_matrix(TQ2_0_G128, 64, &[-1, 0, 1], Some(1.0 / 128.0));
        assert_eq!(verdict(&file), Q2_0_G128);
        file.metadata.insert(key, "TQ2_0_G128");
        assert_eq!(verdict(&file), TQ2_0_G128);
    }
}

#[test]
fn type_42_is_refused_rather_than_guessed() {
    assert!(one_matrix(Q2_0, 1, &[1], None).open().unwrap_err().to_string().contains("either 64 or 128"));
    let mut file = TinyModel::new(Q2_0).gguf();
    file.tensor("blk.0.ffn_up.weight").data.extend([0; 64]);
    assert!(file.open().unwrap_err().to_string().contains("neither 64 nor 128"));
}

#[test]
fn a_file_cut_anywhere_is_said_to_be_cut() {
    for block_type in [Q1_0, Q2_0, Q2_0_G128] {
        let bytes = TinyModel::new(block_type).gguf().to_bytes();
        for length in (1..100).chain((100..bytes.len() - 32).step_by(1999)) {
            let message = open_bytes(&bytes[..length]).unwrap_err().to_string();
            assert!(message.contains("cut short"), "{block_type} at {length}: {message}");
        }
    }
}

#[test]
fn absurd_counts_are_refused_before_anything_is_allocated() {
    let bytes = TinyModel::new(Q1_0).gguf().to_bytes();
    let after =
        |text: &[u8]| bytes.windows(text.len()).position(|window| window == text).unwrap() + text.len();
    let places = [
        (8, "tensors"),
        (16, "metadata keys"),
        (24, "bytes in a name"),
        (after(b"general.architecture") + 4, "bytes in a string"),
        (after(b"tokenizer.ggml.tokens") + 8, "items in tokenizer.ggml.tokens"),
        (after(b"token_embd.weight") + 4, "impossible shape"),
    ];
    for (offset, cause) in places {
        for count in [1 << 41, u64::MAX] {
            let mut bytes = bytes.clone();
            bytes[offset..offset + 8].copy_from_slice(&u64::to_le_bytes(count));
            let message = open_bytes(&bytes).unwrap_err().to_string();
            assert!(message.contains(cause), "{message}");
        }
    }
}

#[test]
fn a_file_is_no_model_until_all_of_it_is_written() {
    let (model, out) = (TinyModel::narrow().gguf().open().unwrap(), tempfile::NamedTempFile::new().unwrap());
    model.write(out.as_file(), 1, |_| assert!(ModelFile::open(out.path()).is_err())).unwrap();
    assert_eq!(ModelFile::open(out.path()).unwrap().tensor_bytes(), model.tensor_bytes());
}
