use shohin_backend::KvTypes;
use shohin_cpu::{Cpu, Isa};
use shohin_engine::{Blueprint, Model, Sequence, Span, Token};
use shohin_formats::ModelFile;
use shohin_testkit::TinyModel;

pub fn load(file: &ModelFile, isa: Option<Isa>, threads: usize) -> Box<dyn Model> {
    load_with(file, KvTypes::default(), isa, threads)
}

pub fn load_with(file: &ModelFile, types: KvTypes, isa: Option<Isa>, threads: usize) -> Box<dyn Model> {
    let mut blueprint = Blueprint::new(file).unwrap();
    blueprint.set_kv_types(types).unwrap();
    blueprint.load(Cpu::new(isa, threads).unwrap(), 2 * TinyModel::CONTEXT, TinyModel::CONTEXT).unwrap()
}

/// Every token's logits, from a cold run of one token at a time.
pub fn logits_one_by_one(model: &mut dyn Model, tokens: &[Token]) -> Vec<Vec<f32>> {
    let mut sequence = Sequence::default();
    let mut logits = Vec::new();
    for tokens in tokens.chunks(1) {
        model.run(&mut [Span { sequence: &mut sequence, tokens, logits: 1, tentative: false }]).unwrap();
        model.accept(&mut sequence, 1);
        logits.push(model.logits(0).unwrap().to_vec());
    }
    logits
}
