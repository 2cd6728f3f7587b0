//! The public interface, as a dependent program sees it.

use shohin::{Device, ErrorKind, Finish, Message, Model, Options};
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

fn load(context: usize) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    options.context = Some(context);
    options.device = Device::Cpu;
    Model::load(TinyModel::new(BlockType::Q1_0).gguf().write_in(folder.path()), &options).unwrap()
}

#[test]
fn a_seeded_chat_repeats_and_says_how_it_ended() {
    let model = load(100);
    let mut settings = model.settings();
    settings.max_tokens = Some(12);
    settings.sampling.logit_bias = vec![(TinyModel::END_TOKEN, f32::NEG_INFINITY), (261, f32::NEG_INFINITY)];
    let messages = [Message::system("Be brief."), Message::user("hello")];

    let mut reply = model.chat(&messages, &settings).unwrap();
    let text: String = reply.by_ref().map(Result::unwrap).collect();
    let summary = reply.summary().unwrap();
    assert_eq!((&summary.finish, summary.generated_tokens), (&Finish::Length, 12));

    settings.sampling.seed = Some(summary.seed);
    assert_eq!(model.chat(&messages, &settings).unwrap().collect::<shohin::Result<String>>().unwrap(), text);
}

#[test]
fn dropping_a_reply_stops_it() {
    // Left alone, the answer would take hours.
    let model = load(10_000_000);
    let mut settings = model.settings();
    settings.sampling.logit_bias = vec![(b'A'.into(), 100.0)];
    for _ in 0..2 {
        assert_eq!(model.complete("x", &settings).unwrap().next().unwrap().unwrap(), "A");
    }
}

#[test]
fn errors_have_kinds() {
    let model = load(4);
    let kind = |prompt| model.complete(prompt, &model.settings()).err().unwrap().kind();
    assert_eq!([kind("12345"), kind("")], [ErrorKind::ContextExceeded, ErrorKind::Request]);
    assert_eq!(Model::load("nowhere.gguf", &Options::default()).err().unwrap().kind(), ErrorKind::Model);
    assert_eq!(shohin::pull("no slash").unwrap_err().kind(), ErrorKind::Hub);
}
