pub mod device;

use shohin_backend::{Backend, KvTypes};
use shohin_cpu::Isa;
use shohin_engine::{Model, ModelLoader, Sequence, Span, Token};
use shohin_formats::ModelFile;
use shohin_testkit::TinyModel;

#[allow(dead_code, reason = "not every test program uses it")]
pub fn load(file: &ModelFile, isa: Option<Isa>, threads: usize) -> Box<dyn Model> {
    load_with(file, KvTypes::default(), isa, threads)
}

pub fn load_with(file: &ModelFile, types: KvTypes, isa: Option<Isa>, threads: usize) -> Box<dyn Model> {
    device::load(loader(file, types), isa, threads, 2 * TinyModel::CONTEXT, TinyModel::CONTEXT).unwrap()
}

/// Loads onto `backend`, whatever `SHOHIN_TEST_DEVICE` says.
#[allow(dead_code, reason = "not every test program uses it")]
pub fn load_on(backend: impl Backend, file: &ModelFile, types: KvTypes) -> Box<dyn Model> {
    loader(file, types).load(backend, 2 * TinyModel::CONTEXT, TinyModel::CONTEXT).unwrap()
}

fn loader(file: &ModelFile, types: KvTypes) -> ModelLoader<'_> {
    let mut loader = ModelLoader::new(file).unwrap();
    loader.set_kv_types(types).unwrap();
    loader
}

/// Every token's logits, from a cold run of one token at a time.
#[allow(dead_code, reason = "not every test program uses it")]
pub fn logits_one_by_one(model: &mut dyn Model, tokens: &[Token]) -> Vec<Vec<f32>> {
    logits_in_steps(model, tokens, std::iter::repeat(1))
}

/// Every token's logits, from a cold run in steps of these lengths.
pub fn logits_in_steps(
    model: &mut dyn Model,
    mut tokens: &[Token],
    mut lengths: impl Iterator<Item = usize>,
) -> Vec<Vec<f32>> {
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    while !tokens.is_empty() {
        let rows = lengths.next().unwrap().min(tokens.len());
        let step = tokens.split_off(..rows).unwrap();
        model
            .run(&mut [Span {
                sequence: &mut sequence,
                tokens: step,
                logits: rows,
                tentative: false,
                image: None,
            }])
            .unwrap();
        model.accept(&mut sequence, rows);
        logits.extend((0..rows).map(|row| model.logits(row).unwrap().to_vec()));
    }
    logits
}
