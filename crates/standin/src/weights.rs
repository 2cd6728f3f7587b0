//! Random weights that are made as they are read, so that a stand-in takes no memory until it is loaded.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use shohin_formats::BlockType::{self, *};
use shohin_formats::{Container, Metadata, ModelFile, Tensor};

use crate::{Random, Shape, TensorShapes, declare_rotation};

/// The packings in which Bonsai is published.
pub const PACKINGS: [BlockType; 4] = [PQ2_0, PTQ1_0, Q2_0, Q1_0];

/// A matrix is made of runs of this many weights, each copied from a stock. That is as fast as reading a file.
const RUN_WEIGHTS: usize = 128;
const STOCK_BITS: u32 = 10;
/// The size of a weight that is not zero. The norms keep activations in range whatever the width.
const SCALE: f32 = 1.0 / 64.0;
/// The rows of the published MTP head's own output head.
const DRAFT_TOKENS: usize = 65_536;

impl Shape {
    /// A model with this shape, whose matrices are of `packing`. It has no tokenizer.
    pub fn random_model(&self, packing: BlockType) -> ModelFile {
        let [usual, small] = [packing, BF16].map(Stock::new);
        let is_small = |name: &str| name.contains("ssm_alpha") || name.contains("ssm_beta");
        self.file(self.metadata(), self.tensors(), |name| if is_small(name) { &small } else { &usual })
    }

    /// An MTP head for [that model](Self::random_model), laid out as the one published for Bonsai 2 27B: a block and an
    /// embedding in `Q4_0`, and a copy of some of the model's head.
    pub fn random_mtp_head(&self, packing: BlockType) -> ModelFile {
        let draft_tokens = DRAFT_TOKENS.min(self.vocabulary / 2);
        let mut tensors = self.block_tensors(self.layers);
        tensors.insert("token_embd.weight".to_owned(), vec![self.width, self.vocabulary]);
        tensors.insert("output.weight".to_owned(), vec![self.width, draft_tokens]);
        let mut metadata = Self { mtp: true, ..*self }.metadata();
        metadata
            .insert(format!("{}.nextn.draft_vocab_ids", self.architecture), Vec::from_iter(0..draft_tokens));
        let [usual, head] = [Q4_0, packing].map(Stock::new);
        self.file(metadata, tensors, |name| if name == "output.weight" { &head } else { &usual })
    }

    fn file<'a>(
        &self,
        mut metadata: Metadata,
        shapes: TensorShapes,
        stock: impl Fn(&str) -> &'a Stock,
    ) -> ModelFile {
        declare_rotation(&mut metadata, self, &shapes);
        let tensor = |(name, dims): (String, Vec<usize>)| {
            // A drafter's head must have the rows of the model's, which may be its embedding.
            let seed =
                seed_of(if self.tied_head && name == "output.weight" { "token_embd.weight" } else { &name });
            let Some((low, high)) = plain_range(&name, &dims) else {
                return stock(&name).matrix(&name, dims, seed);
            };
            let values = Random::new(seed).floats(dims.iter().product(), low, high);
            Tensor::in_memory(&name, dims, F32, values.into_iter().flat_map(f32::to_le_bytes).collect())
        };
        ModelFile::new(Container::Gguf, metadata, shapes.into_iter().map(tensor).collect())
            .expect("a map's names differ")
    }
}

/// The range of values that keeps a model stable, for a tensor that is stored as floats. `None` for a matrix.
pub fn plain_range(name: &str, dims: &[usize]) -> Option<(f32, f32)> {
    match dims {
        _ if name.contains("conv1d") || name.contains("conv_base") => Some((-0.8, 0.8)),
        [_, _] => None,
        _ if name.ends_with("ssm_a") => Some((-1.0, -0.05)),
        _ if name.ends_with(".bias") => Some((-2.0, 0.5)),
        _ => Some((0.7, 1.3)),
    }
}

fn seed_of(name: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    hasher.finish()
}

/// Runs of random ternary weights, stored as one type.
struct Stock {
    block_type: BlockType,
    runs: Arc<[u8]>,
}

impl Stock {
    fn new(block_type: BlockType) -> Self {
        let mut random = Random::new(0);
        let weight = |_| {
            SCALE
                * if block_type == Q1_0 { [-1.0, 1.0][random.below(2)] } else { random.below(3) as f32 - 1.0 }
        };
        let weights = Vec::from_iter((0..RUN_WEIGHTS << STOCK_BITS).map(weight));
        let mut runs = vec![0; block_type.bytes(weights.len())];
        block_type.encode(&weights, &mut runs);
        Self { block_type, runs: runs.into() }
    }

    fn matrix(&self, name: &str, dims: Vec<usize>, seed: u64) -> Tensor {
        assert!(dims[0].is_multiple_of(RUN_WEIGHTS), "the rows of {name} are whole runs");
        let runs_in_row = dims[0] / RUN_WEIGHTS;
        let run_bytes = self.block_type.bytes(RUN_WEIGHTS);
        let runs = self.runs.clone();
        Tensor::new(name, dims, self.block_type, move |rows, out| {
            for (index, run) in (rows.start * runs_in_row..).zip(out.chunks_exact_mut(run_bytes)) {
                let choice = (scramble(seed.wrapping_add(index as u64)) >> (u64::BITS - STOCK_BITS)) as usize;
                run.copy_from_slice(&runs[choice * run_bytes..][..run_bytes]);
            }
            Ok(())
        })
    }
}

/// A multiplicative hash. Its high bits look random even for consecutive numbers.
fn scramble(number: u64) -> u64 {
    let spread = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (spread ^ spread >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
