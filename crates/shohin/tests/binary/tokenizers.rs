//! `shohin tokenizer`, and SentencePiece models. `conformance/` compares the latter with the SentencePiece library.

use shohin_formats::BlockType;
use shohin_testkit::{TinyModel, checkpoint};

use crate::mock_hub::MockHub;
use crate::support::Sandbox;

/// Encodes a length-delimited protobuf field of under 128 bytes.
fn field(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, bytes.len() as u8], bytes].concat()
}

/// `kind` is 1 for unigram, and 2 for BPE.
fn sentencepiece_model(kind: u8) -> Vec<u8> {
    let specials = [("<unk>", 0.0, 2), ("<s>", 0.0, 3), ("</s>", 0.0, 3), ("<b>", 0.0, 4)];
    let pieces =
        [("▁", -3.0), ("a", -3.0), ("b", -3.0), ("c", -9.0), ("ab", -1.0), ("bc", -2.0), ("▁a", -2.5f32)];
    let piece = |(text, score, kind): (&str, f32, u8)| {
        field(
            1,
            &[field(1, text.as_bytes()), vec![0x15], score.to_le_bytes().to_vec(), vec![0x18, kind]].concat(),
        )
    };
    let all = specials.into_iter().chain(pieces.map(|(text, score)| (text, score, 1)));
    all.flat_map(piece).chain(field(2, &[0x18, kind])).chain(field(3, &[])).collect()
}

#[test]
fn sentencepiece_unigram_and_bpe_encode_under_any_file_name() {
    let sandbox = Sandbox::new();
    for (kind, name, ids) in [(1, "unigram", "[10, 9, 3, 0, 4, 8]\n"), (2, "BPE", "[4, 8, 7, 3, 0, 4, 8]\n")]
    {
        sandbox.write("tokenizer.json", sentencepiece_model(kind));
        let run =
            |line: &str| sandbox.succeed(&format!("tokenizer {line} --tokenizer tokenizer.json")).stdout;
        assert_eq!(run("encode ' abc<b>xy   ab '"), ids);
        assert_eq!(run(&format!("decode {ids}")), "abc<b><unk> ab\n");
        assert_eq!(run("encode --add-special 'c</s>'"), "[1, 4, 7, 2]\n");
        assert!(run("info").contains(&format!("SentencePiece {name}\ntokens: 11\nopens a prompt: 1 <s>")));
    }
    sandbox.succeed("convert model.gguf -o out.gguf --tokenizer tokenizer.json");
    assert_eq!(sandbox.succeed("tokenizer encode -m out.gguf abc").stdout, "[4, 8, 7]\n");
    sandbox.succeed("run -m out.gguf -p abc -n 3");
}

#[test]
fn truncated_unsupported_and_oversized_tokenizers_are_refused() {
    let sandbox = Sandbox::new();
    let model = sentencepiece_model(1);
    for len in 1..model.len() {
        sandbox.write("cut", &model[..len]);
        assert!(shohin_formats::read_tokenizer(&sandbox.path("cut"), 0).is_err(), "{len}");
    }
    sandbox
        .assert_refused("run -m model.gguf --tokenizer cut -p x", &["cut", "SentencePiece", "--tokenizer"]);
    sandbox.assert_refused("tokenizer decode -m model.gguf 1,265", &["265"]);
    let mut large = checkpoint::tokenizer(&TinyModel::narrow().gguf());
    large["added_tokens"][0]["id"] = 400.into();
    sandbox.write("large.json", large.to_string());
    sandbox.assert_refused("run -m model.gguf --tokenizer large.json -p x", &["large.json", "401 tokens"]);
    large["normalizer"] = serde_json::json!({"type": "Lowercase"});
    sandbox.write("lower.json", large.to_string());
    sandbox.assert_refused("tokenizer encode --tokenizer lower.json x", &["Lowercase"]);
}

#[test]
fn download_copies_the_tokenizer_alone_and_replaces_nothing() {
    let mut sandbox = Sandbox::new();
    let hub = MockHub::start("o/r", checkpoint::folder(&TinyModel::new(BlockType::F32)));
    sandbox.use_hub(hub.url());
    sandbox.succeed("tokenizer download o/r -o models");
    assert_eq!(hub.state().downloads.len(), 2);
    sandbox.assert_refused("tokenizer download o/r -o models", &["exists"]);
    let ids = ["-m model.gguf", "--tokenizer models", "-hf o/r", "--tokenizer o/r"].map(|source| {
        sandbox.run_with_input(&format!("tokenizer encode {source}"), "hello é<|im_end|>".as_bytes()).stdout
    });
    assert!(ids[0].ends_with(", 263]\n") && ids.iter().all(|other| *other == ids[0]), "{ids:?}");
    assert_eq!(
        sandbox.run_with_input("tokenizer decode -m model.gguf", ids[0].as_bytes()).stdout,
        "hello é<|im_end|>\n"
    );
}
