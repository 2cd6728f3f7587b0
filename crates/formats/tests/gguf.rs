//! Reading GGUF files: the meanings of type 42, old drafters, and damage.

use shohin_formats::BlockType::{self, *};
use shohin_formats::{ModelFile, Result};
use shohin_testkit::{Family, GgufFile, Random, TinyModel, pack_ternary};

fn open_bytes(bytes: &[u8]) -> Result<ModelFile> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    ModelFile::open(file.path())
}

fn detected_type(file: &GgufFile) -> BlockType {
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
fn type_42_is_detected_whatever_the_file_type_says() {
    for block_type in [Q2_0, Q2_0_G128, TQ2_0_G128] {
        for unpadded in [false, true] {
            let mut file =
                GgufFile { unpadded, ..TinyModel { tied_head: false, ..TinyModel::new(block_type) }.gguf() };
            file.metadata.insert("general.file_type", 41);
            assert_eq!(detected_type(&file), block_type);
        }
        assert_eq!(
            detected_type(&one_matrix(block_type, 64, &[-1, 0, 1], None)),
            block_type,
            "as the last tensor"
        );
    }
}

#[test]
fn code_three_does_not_look_like_the_oxibonsai_layout() {
    for scale in [None, Some(0.125)] {
        assert_eq!(detected_type(&one_matrix(Q2_0_G128, 64, &[-1, 0, 1, 2], scale)), Q2_0_G128);
    }
}

#[test]
fn oxibonsai_markers_decide_where_the_bytes_cannot() {
    // This scale's bytes are also valid codes, so the blocks alone are ambiguous.
    for key in ["general.quantization_version", "oxibonsai.quant_format"] {
        let mut file = one_matrix(TQ2_0_G128, 64, &[-1, 0, 1], Some(1.0 / 128.0));
        assert_eq!(detected_type(&file), Q2_0_G128);
        file.metadata.insert(key, "TQ2_0_G128");
        assert_eq!(detected_type(&file), TQ2_0_G128);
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
fn truncation_anywhere_is_reported() {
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
    let model = TinyModel::narrow().gguf().open().unwrap();
    let out = tempfile::NamedTempFile::new().unwrap();
    model.write(out.as_file(), 1, |_| assert!(ModelFile::open(out.path()).is_err())).unwrap();
    assert_eq!(ModelFile::open(out.path()).unwrap().tensor_bytes(), model.tensor_bytes());
}

#[test]
fn an_old_drafter_opens_in_the_current_schema_and_keeps_its_fingerprint() {
    let tiny = TinyModel::narrow();
    // Disk caches that version 0.1.0 made with these files are keyed by these values.
    for (family, architecture, fingerprint) in [
        (Family::Dflash, "dflash-draft", 0xe5a7_cba2_9973_a34a_fd40_4c0a_cd4e_0084),
        (Family::Dspark, "dspark", 0x637c_98d2_7db9_00d4_f2d5_443f_e92e_cd2a),
    ] {
        let file = tiny.old_dflash(family).open().unwrap();
        let current = tiny.dflash(family).open().unwrap();
        assert!(file.tensors.keys().eq(current.tensors.keys()));
        assert_eq!(file.metadata.require::<&str>("general.architecture").unwrap(), "dflash");
        assert_eq!(file.metadata.require::<Vec<usize>>("dflash.target_layers").unwrap(), [1, 2]);
        assert_eq!(file.fingerprint().unwrap(), fingerprint);
        let original = file.original.unwrap();
        assert_eq!(original.metadata.require::<&str>("general.architecture").unwrap(), architecture);
    }
}

#[test]
fn the_list_of_rotated_tensors_follows_an_old_drafter_into_the_current_schema() {
    const ROTATED: &str = "prism.hadamard.weight_names";
    let mut old = TinyModel::narrow().old_dflash(Family::Dspark);
    old.metadata.insert(ROTATED, vec!["dspark.fc.weight", "blk.0.ffn_up.weight"]);
    let file = old.open().unwrap();
    assert_eq!(file.metadata.require::<Vec<&str>>(ROTATED).unwrap(), ["fc.weight", "blk.0.ffn_up.weight"]);
}
