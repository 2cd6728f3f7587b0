//! A model's answer. Its reasoning, content and calls must be the same however it is cut into pieces.

#![no_main]

use std::sync::{Arc, LazyLock};

use serde_json::json;
use shohin_fuzz::seeds;
use shohin_testkit::parse_answer;
use shohin_text::{Section, Tool};

static TOOLS: LazyLock<Arc<[Tool]>> = LazyLock::new(|| {
    let properties = json!({
        "list": {"type": "array"},
        "flag": {"type": "boolean"},
        "text": {"type": "string"},
        "either": {"anyOf": [{"type": "integer"}, {"type": "number"}, {"type": "null"}]},
        "level": {"$ref": "#/$defs/level"},
    });
    let parameters = json!({"properties": properties, "$defs": {"level": {"enum": ["1", 2]}}});
    [Tool::new("f", None, parameters)].into()
});

libfuzzer_sys::fuzz_target!(init: seeds::write_corpus("answers", seeds::answers()), |text: &str| {
    for start in [Section::Undecided, Section::Reasoning, Section::Content] {
        for was_cut in [false, true] {
            let whole = parse_answer(start, &TOOLS, [text], was_cut);
            let in_pieces = parse_answer(start, &TOOLS, text.split_inclusive(|_| true), was_cut);
            assert_eq!(whole, in_pieces, "{start:?}, cut short: {was_cut}");
        }
    }
});
