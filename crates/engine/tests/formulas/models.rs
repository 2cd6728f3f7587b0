//! The forward pass.

use shohin_formats::BlockType::{F32, Q2_0};
use shohin_testkit::{GgufFile, Random, TinyModel, bits};

use crate::common::{load, logits_one_by_one};
use crate::reference::{Reference, max_error};

pub fn small() -> TinyModel {
    TinyModel { width: 64, ffn_width: 96, head_size: 32, recurrence: [2, 6, 16], ..TinyModel::new(F32) }
}

/// The largest gap between the engine's logits and the formulas', over three KV pages.
fn logit_error(tiny: &TinyModel) -> f64 {
    let file = tiny.gguf().open().unwrap();
    let tokens = Random::new(1).tokens(260, TinyModel::VOCABULARY);
    let reference = Reference::new(tiny, &file);
    let expected = reference.logits(&reference.norm("output_norm", &reference.streams(&tokens)[tiny.layers]));
    max_error(&logits_one_by_one(&mut *load(&file, None, 2), &tokens).concat(), &expected.concat())
}

#[test]
fn float_models_differ_from_the_formulas_by_the_rounding_of_the_kv_cache() {
    let models = [
        small(),
        TinyModel { architecture: "llama", heads: 6, tied_head: false, ..small() },
        TinyModel { rotation: Some(8), ..small() },
        TinyModel { layers: 4, recurrence: [2, 4, 48], ..small().hybrid() },
        TinyModel { layers: 3, rotation: Some(32), ..small().hybrid() },
        TinyModel { rotation: Some(16), tied_head: false, ..small().hybrid() },
    ];
    for (index, tiny) in models.iter().enumerate() {
        let error = logit_error(tiny);
        assert!(error < 0.02, "model {index}: {error}");
    }
}

#[test]
fn a_ternary_model_differs_by_the_rounding_of_its_activations() {
    let error = logit_error(&TinyModel::new(Q2_0));
    assert!(error < 0.3, "{error}");
}

#[test]
fn stacked_matrices_and_a_list_of_recurrent_blocks_mean_the_same() {
    let logits = |file: &GgufFile| {
        bits(&logits_one_by_one(&mut *load(&file.open().unwrap(), None, 2), &[5, 6, 7]).concat())
    };
    let mut file = TinyModel::narrow().hybrid().gguf();
    let expected = logits(&file);
    for [both, first, second] in
        [["attn_qkv_gate", "attn_qkv", "attn_gate"], ["ssm_beta_alpha", "ssm_beta", "ssm_alpha"]]
    {
        let [both, first, second] = [both, first, second].map(|part| format!("blk.0.{part}.weight"));
        let lower = file.tensor(&second).clone();
        file.tensors.retain(|tensor| tensor.name != second);
        let upper = file.tensor(&first);
        upper.name = both;
        upper.dims[1] += lower.dims[1];
        upper.data.extend(lower.data);
    }
    file.metadata.insert("qwen35.full_attention_interval", 4);
    file.metadata.insert("qwen35.attention.recurrent_layers", vec![true, false]);
    assert!(logits(&file) == expected);
}
