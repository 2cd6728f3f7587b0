//! Attention with every KV type, compared with the formula in f64 on the unquantised inputs.

use std::ops::Range;

use shohin_backend::*;
use shohin_cpu::{Cpu, Isa};
use shohin_testkit::{Random, bits};

/// Two KV splits, the second ending in a page that is not full.
const TOKENS: usize = 700;
/// These rows cross the edge of a page.
const QUERIED: Range<usize> = 635..TOKENS;

struct Case {
    shape: AttentionShape,
    mask: AttentionMask,
    /// Queries, keys and values, token by token.
    rows: [Vec<f32>; 3],
}

impl Case {
    fn new(types: KvTypes, head_size: usize, mask: AttentionMask) -> Self {
        let shape = AttentionShape { layers: 1, heads: 3, kv_heads: 1, head_size, types };
        let mut random = Random::new(1);
        // Tokens differ in size and channels in mean, as in a real model.
        let rows = [(3, 0.0), (1, 1.0), (1, 0.2)].map(|(heads, mean)| {
            let sizes: Vec<_> = (0..TOKENS).map(|_| random.between(0.5, 2.0)).collect();
            let value = |index: usize| {
                sizes[index / (heads * head_size)] * random.between(-1.0, 1.0) + mean * (index % 4) as f32
            };
            (0..TOKENS * heads * head_size).map(value).collect()
        });
        Self { shape, mask, rows }
    }

    fn by_formula(&self) -> Vec<f64> {
        let size = self.shape.head_size;
        let [queries, keys, values] = &self.rows;
        let mut out = Vec::new();
        for (index, query) in queries.chunks(size).enumerate().skip(3 * QUERIED.start) {
            let end = index / 3 + 1;
            let seen = self.mask.window.map_or(0, |window| end - window)..if self.mask.bidirectional {
                TOKENS
            } else {
                end
            };
            let score = |token: usize| {
                query.iter().zip(&keys[token * size..]).map(|(q, k)| f64::from(q * k)).sum::<f64>()
            };
            let weights: Vec<_> =
                seen.clone().map(|token| (score(token) / (size as f64).sqrt()).exp()).collect();
            let total: f64 = weights.iter().sum();
            let channel = |channel: usize| {
                seen.clone()
                    .zip(&weights)
                    .map(|(token, weight)| weight * f64::from(values[token * size + channel]))
                    .sum::<f64>()
            };
            out.extend((0..size).map(channel).map(|sum| sum / total));
        }
        out
    }

    fn by_kernels(&self, isa: Isa, threads: usize) -> Vec<f32> {
        let mut cpu = Cpu::new(Some(isa), threads).unwrap();
        let shape = self.shape;
        let mut pages =
            |shape| Vec::from_iter((0..TOKENS.div_ceil(PAGE_TOKENS)).map(|_| cpu.new_page(shape).unwrap()));
        let (mut open, mut sealed) = (pages(shape.open()), pages(shape));
        let [queries, keys, values] =
            [(0, QUERIED), (1, 0..TOKENS), (2, 0..TOKENS)].map(|(which, tokens)| {
                let width = self.rows[which].len() / TOKENS;
                let mut buffer = cpu.new_buffer(TOKENS, width).unwrap();
                cpu.write(&self.rows[which][tokens.start * width..], &mut buffer);
                buffer
            });
        let is_sealed = |index: usize| shape.types.are_tiled() && (1..TOKENS / PAGE_TOKENS).contains(&index);
        let pairs = open.iter_mut().zip(&mut sealed).enumerate();
        let open_pages = pairs
            .map(|(index, (page, sealed))| OpenPage { page, sealed: is_sealed(index).then_some(sealed) })
            .collect();
        let mut all = [Segment { rows: 0..TOKENS, position: 0, earlier_pages: Vec::new(), open_pages }];
        cpu.store_kv(&KvEntries { shape, layer: 0, keys: &keys, values: &values }, &mut all);

        let [Segment { open_pages: mut earlier, .. }] = all;
        let open_pages = earlier.split_off(QUERIED.start / PAGE_TOKENS);
        let earlier_pages =
            earlier.into_iter().map(|OpenPage { page, sealed }| &*sealed.unwrap_or(page)).collect();
        let segment = Segment { rows: 0..QUERIED.len(), position: QUERIED.start, earlier_pages, open_pages };
        let mut out = cpu.new_buffer(TOKENS, 3 * shape.head_size).unwrap();
        cpu.attend(
            &Attention { shape, layer: 0, queries: &queries, gates: None, mask: self.mask },
            &[segment],
            &mut out,
        );
        (0..QUERIED.len()).flat_map(|row| cpu.read(&out, row).to_vec()).collect()
    }

    /// The root of the mean squared error, which must be the same on every tier.
    fn error(&self) -> f64 {
        let plain = self.by_kernels(Isa::Portable, 1);
        for isa in Isa::available() {
            assert!(bits(&self.by_kernels(isa, 3)) == bits(&plain), "{isa}, {:?}", self.shape);
        }
        let squares =
            plain.iter().zip(self.by_formula()).map(|(&ours, exact)| (f64::from(ours) - exact).powi(2));
        (squares.sum::<f64>() / plain.len() as f64).sqrt()
    }
}

#[test]
fn each_bit_of_a_code_halves_the_error_on_either_side() {
    for head_size in KvTypes::HEAD_SIZES {
        for (kind, _, width) in KV_TYPES {
            for types in
                [KvTypes { keys: kind, ..KvTypes::default() }, KvTypes { values: kind, ..KvTypes::default() }]
            {
                // f16 has 11 bits of precision.
                let error = Case::new(types, head_size, AttentionMask::default()).error()
                    * f64::from(1 << width.min(11));
                assert!((0.02..0.25).contains(&error), "{types}, heads of {head_size}: {error}");
            }
        }
    }
}

#[test]
fn sliding_window_and_bidirectional_masks_hold_across_kv_splits() {
    for (window, bidirectional) in [(Some(5), false), (Some(150), true), (None, true)] {
        for (kind, most) in [(KvType::F16, 0.001), (KvType::Q8_0, 0.02)] {
            let error = Case::new(KvTypes::both(kind), 64, AttentionMask { window, bidirectional }).error();
            assert!(error < most, "{kind}, {window:?}, {bidirectional}: {error}");
        }
    }
}

#[test]
fn kv_bytes_per_token_match_the_published_sizes() {
    let bytes = |(kind, ..): (KvType, _, _)| {
        AttentionShape { layers: 16, heads: 24, kv_heads: 4, head_size: 256, types: KvTypes::both(kind) }
            .kv_bytes_per_token()
    };
    assert_eq!(
        KV_TYPES.map(bytes).map(|bytes| bytes as f64 / 1024.0),
        [64.0, 34.0, 18.0, 9.5, 13.5, 17.5, 21.5, 25.5, 33.5]
    );
}
