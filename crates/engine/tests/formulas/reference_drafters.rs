//! The formulas of the attached drafters. Each answer is worked out from nothing.

use shohin_engine::Token;
use shohin_testkit::Family;

use crate::reference::{Reference, Rows, add, dot, side_by_side, sigmoid, silu};

/// What a drafter is asked.
pub struct Question<'a> {
    pub model: &'a Reference,
    /// The model's [streams](Reference::streams) over `text`.
    pub streams: Vec<&'a [Vec<f64>]>,
    pub text: &'a [Token],
    /// The last sampled token, and the draft so far.
    pub tokens: &'a [Token],
    pub width: usize,
}

/// Logits, and perhaps a confidence. A logit is NaN if rounding decides whether its token is a candidate.
pub type Answer = (Vec<f64>, Option<f64>);

pub fn mtp(own: &Reference, Question { model, streams, text, tokens, .. }: &Question<'_>) -> Answer {
    let layer = model.tiny.layers;
    let name = |part: &str| format!("blk.{layer}.nextn.{part}");
    let mut hidden = [vec![vec![0.0; model.tiny.width]], model.norm("output_norm", streams[layer])].concat();
    for count in 1..=tokens.len() {
        let embedded = model.look_up("token_embd", &[text, &tokens[..count]].concat());
        let joined = side_by_side(&own.norm(&name("enorm"), &embedded), &own.norm(&name("hnorm"), &hidden));
        hidden.extend(
            own.norm(&name("shared_head_norm"), &own.block(layer, &own.project(&name("eh_proj"), &joined)))
                .pop(),
        );
    }
    (model.logits(&hidden[hidden.len() - 1..]).remove(0), None)
}

/// A layer, with DFlash 2's convolutions around it if there are any.
fn wrapped(own: &Reference, name: &str, input: &Rows, layer: impl Fn(&Rows) -> Rows) -> Rows {
    let Some(base) = own.tensors.get(&format!("{name}_conv_base")) else { return layer(input) };
    let shifts = own.project(&format!("{name}_conv_proj"), input);
    let width = own.tiny.width;
    let convolve = |side: usize, z: &Rows| {
        let weight = |i: usize, t: usize, c: usize| {
            base[2 * side + t][c] + shifts[i][((2 * side + t) * width + c) / Family::GROUP]
        };
        let value = |i: usize, c: usize| (0..=i.min(1)).map(|t| weight(i, t, c) * z[i - t][c]).sum();
        Rows::from_iter((0..z.len()).map(|i| (0..width).map(|c| value(i, c)).collect()))
    };
    convolve(1, &layer(&convolve(0, input)))
}

fn log_snr_term(own: &Reference, level: f64) -> Vec<f64> {
    let linear = |name: &str, x: Vec<f64>| {
        add(&own.project(name, &[x]), &own.tensors[&format!("{name}.bias")]).remove(0)
    };
    let angles = || (0..64).map(|j| level * 1e4f64.powf(-f64::from(j) / 64.0));
    let waves = angles().map(f64::sin).chain(angles().map(f64::cos)).collect();
    linear("log_snr_fc2", linear("log_snr_fc1", waves).into_iter().map(silu).collect())
}

pub fn dflash(
    own: &Reference,
    family: Family,
    Question { model, streams, tokens, width, .. }: &Question<'_>,
) -> Answer {
    let context = own
        .norm("enc.output_norm", &own.project("fc", &side_by_side(streams[1], streams[model.tiny.layers])));
    let shift = usize::from(family == Family::Dspark);
    let mut x = model.look_up("token_embd", &[vec![tokens[0]], vec![Family::MASK; width - shift]].concat());
    if family == Family::Dspark {
        x = add(
            &x,
            &Rows::from_iter((0..x.len()).map(|row| log_snr_term(own, if row == 0 { 1000.0 } else { 0.0 }))),
        );
    }
    for layer in 0..2 {
        let name = |part: &str| format!("blk.{layer}.{part}");
        let sees = |query: usize, key: usize| {
            layer == 1 || query < key + Family::WINDOW && (key <= query || family != Family::Dflash)
        };
        x = add(
            &x,
            &wrapped(own, &name("attn"), &own.norm(&name("attn_norm"), &x), |input| {
                own.attention(layer, &context, input, sees)
            }),
        );
        x = add(
            &x,
            &wrapped(own, &name("ffn"), &own.norm(&name("ffn_norm"), &x), |input| {
                own.feed_forward(layer, input)
            }),
        );
    }
    let y = own.norm("output_norm", &x[tokens.len() - shift..][..1]);
    let previous = &tokens[tokens.len() - 1..];
    let logits = model.logits(&y);
    match family {
        Family::Dflash => (logits.concat(), None),
        Family::Dflash2 => {
            let context = crate::reference::combine(
                &own.look_up("selector_predecessor", previous),
                &own.project("selector_hidden", &y),
                |a, b| a * b,
            );
            let is_candidate = |logit: f64, margin: f64| {
                logits[0].iter().filter(|&&other| other > logit + margin && other != logit).count()
                    < Family::CANDIDATES
            };
            let scores = logits[0].iter().zip(&own.tensors["selector_successor"]);
            let score = |(&logit, successor): (&f64, &Vec<f64>)| match [-0.002, 0.002]
                .map(|margin| is_candidate(logit, margin))
            {
                [true, _] => logit + dot(&context[0], successor),
                [_, false] => f64::NEG_INFINITY,
                _ => f64::NAN,
            };
            (scores.map(score).collect(), None)
        }
        Family::Dspark => {
            let code = own.look_up("markov_w1", previous);
            let confidence = sigmoid(
                own.project("conf_proj", &side_by_side(&y, &code))[0][0]
                    + own.tensors["conf_proj.bias"][0][0],
            );
            (add(&logits, &own.project("markov_w2", &code)).concat(), Some(confidence))
        }
    }
}
