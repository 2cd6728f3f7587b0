//! The formulas of a model.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use shohin_engine::Token;
use shohin_formats::ModelFile;
use shohin_testkit::TinyModel;

pub type Rows = Vec<Vec<f64>>;

/// A file's weights in the ordinary basis, under their names without `.weight`.
pub struct Reference {
    pub tiny: TinyModel,
    pub tensors: BTreeMap<String, Rows>,
}

pub fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub fn combine(a: &[Vec<f64>], b: &[Vec<f64>], with: fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| with(a, b)).collect()).collect()
}

pub fn add(a: &[Vec<f64>], b: &[Vec<f64>]) -> Rows {
    combine(a, b, |a, b| a + b)
}

pub fn side_by_side(a: &[Vec<f64>], b: &[Vec<f64>]) -> Rows {
    a.iter().zip(b).map(|(a, b)| [&a[..], b].concat()).collect()
}

pub fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

pub fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// Equal infinities are no gap, and a NaN is an endless one.
pub fn max_error(found: &[f32], expected: &[f64]) -> f64 {
    assert_eq!(found.len(), expected.len());
    let errors = found
        .iter()
        .zip(expected)
        .filter(|&(&a, &b)| f64::from(a) != b)
        .map(|(&a, b)| (f64::from(a) - b).abs());
    errors.map(|error| if error.is_nan() { f64::INFINITY } else { error }).fold(0.0, f64::max)
}

/// Undoes the rotation of a stored row, by the definition of the Hadamard matrix.
fn unrotate(file: &ModelFile, row: &[f64]) -> Vec<f64> {
    let block: usize = file.metadata.require("prism.hadamard.block_size").unwrap();
    let widths: Vec<usize> = file.metadata.require("prism.hadamard.sign_widths").unwrap();
    let signs: Vec<i64> = file.metadata.require("prism.hadamard.sign_values").unwrap();
    let signs = &signs[widths.iter().take_while(|&&width| width != row.len()).sum()..];
    let entry = |r: usize, c: usize| if (r & c).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 } / (block as f64).sqrt();
    let column = |c: usize| (0..block).map(|r| entry(r, c % block) * row[c - c % block + r]).sum::<f64>();
    (0..row.len()).map(|c| signs[c] as f64 * column(c)).collect()
}

impl Reference {
    pub fn new(tiny: &TinyModel, file: &ModelFile) -> Self {
        let listed = |key: &str| {
            file.metadata.get::<Vec<&str>>(&format!("prism.hadamard.{key}")).unwrap().unwrap_or_default()
        };
        let rotated = [listed("weight_names"), listed("inverse_weight_names")].concat();
        let tensors = file.tensors.iter().map(|(name, tensor)| {
            let values: Vec<_> = tensor.read_values().unwrap().into_iter().map(f64::from).collect();
            let row = |row: &[f64]| {
                if rotated.contains(&name.as_str()) { unrotate(file, row) } else { row.to_vec() }
            };
            (name.trim_end_matches(".weight").to_owned(), values.chunks(tensor.columns()).map(row).collect())
        });
        Self { tiny: tiny.clone(), tensors: tensors.collect() }
    }

    pub fn look_up(&self, table: &str, tokens: &[Token]) -> Rows {
        tokens.iter().map(|&token| self.tensors[table][token as usize].clone()).collect()
    }

    pub fn project(&self, name: &str, rows: &[Vec<f64>]) -> Rows {
        rows.iter().map(|row| self.tensors[name].iter().map(|weights| dot(weights, row)).collect()).collect()
    }

    pub fn logits(&self, hidden: &[Vec<f64>]) -> Rows {
        self.project(if self.tiny.tied_head { "token_embd" } else { "output" }, hidden)
    }

    /// Over each run of the weight's width.
    pub fn norm(&self, name: &str, rows: &[Vec<f64>]) -> Rows {
        let weight = &self.tensors[name][0];
        let normalise = |run: &[f64]| {
            let size = (dot(run, run) / run.len() as f64 + 1e-6).sqrt();
            run.iter().zip(weight).map(|(x, weight)| weight * x / size).collect::<Vec<_>>()
        };
        rows.iter().map(|row| row.chunks(weight.len()).flat_map(normalise).collect()).collect()
    }

    /// Applies the per-head norm and the rotary embedding.
    fn rope(&self, name: &str, mut rows: Rows, first_position: usize) -> Rows {
        let tiny = &self.tiny;
        let is_llama = self.tiny.architecture == "llama";
        let size = if tiny.shape().is_hybrid() { tiny.head_size / 2 } else { tiny.head_size };
        if !is_llama {
            rows = self.norm(&format!("{name}_norm"), &rows);
        }
        let pair_turning = |turns: f64| size as f64 * (128.0 / (TAU * turns)).ln() / (2.0 * 1e4f64.ln());
        let low = pair_turning(32.0).floor().max(0.0);
        let high = pair_turning(1.0).ceil();
        for (row, position) in rows.iter_mut().zip(first_position..) {
            for head in row.chunks_mut(tiny.head_size) {
                for pair in 0..size / 2 {
                    let ramp = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
                    let (slowing, magnitude) = if tiny.shape().has_yarn() {
                        (1.0 - ramp + ramp / 4.0, 1.0 + 0.1 * 4f64.ln())
                    } else {
                        (1.0, 1.0)
                    };
                    let (a, b) = if is_llama { (2 * pair, 2 * pair + 1) } else { (pair, pair + size / 2) };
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

    /// The rows of `input` follow those of `context`, which only give keys and values. `sees` takes the
    /// positions of a query and of a key.
    pub fn attention(
        &self,
        layer: usize,
        context: &[Vec<f64>],
        input: &[Vec<f64>],
        sees: impl Fn(usize, usize) -> bool,
    ) -> Rows {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let size = self.tiny.head_size;
        let projected = self.project(&name("attn_q"), input);
        let every_other = |first: usize| {
            Rows::from_iter(
                projected
                    .iter()
                    .map(|row| row.chunks(size).skip(first).step_by(2).flatten().copied().collect()),
            )
        };
        let queries = self.rope(
            &name("attn_q"),
            if self.tiny.shape().is_hybrid() { every_other(0) } else { projected.clone() },
            context.len(),
        );
        let all = [context, input].concat();
        let keys = self.rope(&name("attn_k"), self.project(&name("attn_k"), &all), 0);
        let values = self.project(&name("attn_v"), &all);

        let attend_head = |row: usize, head: usize| {
            let query = &queries[row][head * size..][..size];
            let first = head / (self.tiny.heads / self.tiny.kv_heads) * size;
            let weight = |key: usize| {
                f64::from(sees(context.len() + row, key))
                    * (dot(query, &keys[key][first..]) / (size as f64).sqrt()).exp()
            };
            let weights: Vec<_> = (0..keys.len()).map(weight).collect();
            let total: f64 = weights.iter().sum();
            Vec::from_iter((first..first + size).map(|i| {
                weights.iter().zip(&values).map(|(weight, value)| weight * value[i]).sum::<f64>() / total
            }))
        };
        let mut attended: Rows = (0..input.len())
            .map(|row| (0..self.tiny.heads).flat_map(|head| attend_head(row, head)).collect())
            .collect();
        if self.tiny.shape().is_hybrid() {
            attended = combine(&attended, &every_other(1), |x, gate| x * sigmoid(gate));
        }
        self.project(&name("attn_output"), &attended)
    }

    fn delta_net(&self, layer: usize, input: &[Vec<f64>]) -> Rows {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let [key_heads, value_heads, size] = self.tiny.recurrence;
        let [mixed, gates, alphas, betas] =
            ["attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta"].map(|part| self.project(&name(part), input));
        let [taps, rates, biases] =
            ["ssm_conv1d", "ssm_a", "ssm_dt.bias"].map(|part| &self.tensors[&name(part)]);
        let mut matrices = vec![vec![vec![0.0; size]; size]; value_heads];
        let mut outputs = vec![Vec::new(); input.len()];
        for (t, output) in outputs.iter_mut().enumerate() {
            let convolved =
                |c: usize| silu((0..=t.min(3)).map(|back| taps[c][3 - back] * mixed[t - back][c]).sum());
            let head = |index: usize| Vec::from_iter((index * size..(index + 1) * size).map(convolved));
            let unit =
                |x: Vec<f64>| Vec::from_iter(x.iter().map(|value| value / (dot(&x, &x) + 1e-6).sqrt()));
            for (j, matrix) in matrices.iter_mut().enumerate() {
                let query = unit(head(j % key_heads));
                let key = unit(head(key_heads + j % key_heads));
                let decay = (rates[0][j] * (alphas[t][j] + biases[0][j]).exp().ln_1p()).exp();
                for (row, value) in matrix.iter_mut().zip(head(2 * key_heads + j)) {
                    row.iter_mut().for_each(|x| *x *= decay);
                    let delta = sigmoid(betas[t][j]) * (value - dot(row, &key));
                    row.iter_mut().zip(&key).for_each(|(x, key)| *x += delta * key);
                    output.push(dot(row, &query) / (size as f64).sqrt());
                }
            }
        }
        let mut gated = combine(&self.norm(&name("ssm_norm"), &outputs), &gates, |x, gate| x * silu(gate));
        if self.tiny.rotation.is_some() {
            let by_key_head = || (0..key_heads).flat_map(|first| (first..value_heads).step_by(key_heads));
            gated = gated
                .iter()
                .map(|row| by_key_head().flat_map(|j| &row[j * size..][..size]).copied().collect())
                .collect();
        }
        self.project(&name("ssm_out"), &gated)
    }

    pub fn feed_forward(&self, layer: usize, input: &[Vec<f64>]) -> Rows {
        let [gate, up] = ["gate", "up"].map(|part| self.project(&format!("blk.{layer}.ffn_{part}"), input));
        self.project(&format!("blk.{layer}.ffn_down"), &combine(&gate, &up, |gate, up| silu(gate) * up))
    }

    pub fn block(&self, layer: usize, x: &[Vec<f64>]) -> Rows {
        let input = self.norm(&format!("blk.{layer}.attn_norm"), x);
        let x = match self.tensors.contains_key(&format!("blk.{layer}.ssm_a")) {
            true => add(x, &self.delta_net(layer, &input)),
            false => add(x, &self.attention(layer, &[], &input, |query, key| key <= query)),
        };
        let norm = if self.tiny.shape().is_hybrid() { "post_attention_norm" } else { "ffn_norm" };
        add(&x, &self.feed_forward(layer, &self.norm(&format!("blk.{layer}.{norm}"), &x)))
    }

    /// The input of each block, and the output of the last.
    pub fn streams(&self, tokens: &[Token]) -> Vec<Rows> {
        let mut streams = vec![self.look_up("token_embd", tokens)];
        (0..self.tiny.layers).for_each(|layer| streams.push(self.block(layer, &streams[layer])));
        streams
    }
}
