//! The forward pass against its plain twin: the formulas in f64, with no cache, pages or lanes.

mod common;

use std::f64::consts::TAU;

use common::{load, logits_one_by_one};
use shohin_engine::Token;
use shohin_formats::{BlockType, ModelFile};
use shohin_testkit::{Random, TinyModel};

type Rows = Vec<Vec<f64>>;

struct Plain<'a> {
    tiny: &'a TinyModel,
    file: &'a ModelFile,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn combine(a: &Rows, b: &Rows, with: fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| with(a, b)).collect()).collect()
}

impl Plain<'_> {
    fn tensor(&self, name: &str) -> Rows {
        let tensor = &self.file.tensors[&format!("{name}.weight")];
        tensor
            .read_values()
            .unwrap()
            .chunks(tensor.columns())
            .map(|row| row.iter().map(|&x| x.into()).collect())
            .collect()
    }

    fn project(&self, name: &str, rows: &Rows) -> Rows {
        let matrix = self.tensor(name);
        rows.iter().map(|row| matrix.iter().map(|weights| dot(weights, row)).collect()).collect()
    }

    /// Over each run of the weight's width.
    fn norm(&self, name: &str, rows: &Rows) -> Rows {
        let weight = self.tensor(name).remove(0);
        let normalise = |run: &[f64]| {
            let size = (dot(run, run) / run.len() as f64 + 1e-6).sqrt();
            run.iter().zip(&weight).map(|(x, weight)| weight * x / size).collect::<Vec<_>>()
        };
        rows.iter().map(|row| row.chunks(weight.len()).flat_map(normalise).collect()).collect()
    }

    fn rotated(&self, name: &str, input: &Rows) -> Rows {
        let (size, is_qwen) = (self.tiny.head_size, self.tiny.architecture == "qwen3");
        let mut rows = self.project(name, input);
        if is_qwen {
            rows = self.norm(&format!("{name}_norm"), &rows);
        }
        let pair_turning = |turns: f64| size as f64 * (128.0 / (TAU * turns)).ln() / (2.0 * 1e4f64.ln());
        let (low, high) = (pair_turning(32.0).floor().max(0.0), pair_turning(1.0).ceil());
        for (position, row) in rows.iter_mut().enumerate() {
            for head in row.chunks_mut(size) {
                for pair in 0..size / 2 {
                    let ramp = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
                    let (a, b, slowing, magnitude) = match is_qwen {
                        true => (pair, pair + size / 2, 1.0 - ramp + ramp / 4.0, 1.0 + 0.1 * 4f64.ln()),
                        false => (2 * pair, 2 * pair + 1, 1.0, 1.0),
                    };
                    let (sin, cos) =
                        (position as f64 * 1e4f64.powf(-2.0 * pair as f64 / size as f64) * slowing).sin_cos();
                    (head[a], head[b]) = (
                        magnitude * (head[a] * cos - head[b] * sin),
                        magnitude * (head[a] * sin + head[b] * cos),
                    );
                }
            }
        }
        rows
    }

    fn attend(&self, queries: &Rows, keys: &Rows, values: &Rows) -> Rows {
        let (size, group) = (self.tiny.head_size, self.tiny.heads / self.tiny.kv_heads);
        let attend_head = |position: usize, head: usize| {
            let (query, first) = (&queries[position][head * size..][..size], head / group * size);
            let weights: Vec<_> = keys[..=position]
                .iter()
                .map(|key| (dot(query, &key[first..]) / (size as f64).sqrt()).exp())
                .collect();
            let total: f64 = weights.iter().sum();
            (first..first + size).map(move |i| {
                weights.iter().zip(values).map(|(weight, value)| weight * value[i]).sum::<f64>() / total
            })
        };
        (0..queries.len())
            .map(|position| (0..self.tiny.heads).flat_map(|head| attend_head(position, head)).collect())
            .collect()
    }

    fn logits(&self, tokens: &[Token]) -> Rows {
        let table = self.tensor("token_embd");
        let mut x: Rows = tokens.iter().map(|&token| table[token as usize].clone()).collect();
        for layer in 0..self.tiny.layers {
            let name = |part: &str| format!("blk.{layer}.{part}");
            let input = self.norm(&name("attn_norm"), &x);
            let [queries, keys] = ["attn_q", "attn_k"].map(|part| self.rotated(&name(part), &input));
            let attended = self.attend(&queries, &keys, &self.project(&name("attn_v"), &input));
            x = combine(&x, &self.project(&name("attn_output"), &attended), |a, b| a + b);

            let input = self.norm(&name("ffn_norm"), &x);
            let [gate, up] = ["ffn_gate", "ffn_up"].map(|part| self.project(&name(part), &input));
            let inner = combine(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
            x = combine(&x, &self.project(&name("ffn_down"), &inner), |a, b| a + b);
        }
        self.project(if self.tiny.tied_head { "token_embd" } else { "output" }, &self.norm("output_norm", &x))
    }
}

/// The largest gap between the engine's logits and the formulas', over three KV pages.
fn worst_gap(tiny: &TinyModel) -> f64 {
    let (file, tokens) = (tiny.gguf().open().unwrap(), Random::new(1).tokens(260, TinyModel::VOCABULARY));
    let found = logits_one_by_one(&mut *load(&file, None, 2), &tokens).concat();
    let expected = Plain { tiny, file: &file }.logits(&tokens).concat();
    found
        .iter()
        .zip(expected)
        .map(|(&found, expected)| (f64::from(found) - expected).abs())
        .fold(0.0, f64::max)
}

#[test]
fn float_models_differ_from_the_formulas_by_the_rounding_of_the_kv_cache() {
    let qwen3 = TinyModel { width: 64, ffn_width: 96, head_size: 32, ..TinyModel::new(BlockType::F32) };
    for tiny in [TinyModel { architecture: "llama", heads: 6, tied_head: false, ..qwen3.clone() }, qwen3] {
        let gap = worst_gap(&tiny);
        assert!(gap < 0.02, "{}: {gap}", tiny.architecture);
    }
}

#[test]
fn a_ternary_model_differs_by_the_rounding_of_its_activations() {
    let gap = worst_gap(&TinyModel::new(BlockType::Q2_0));
    assert!(gap < 0.3, "{gap}");
}
