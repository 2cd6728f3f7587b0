//! The public interface, as a dependent program sees it.

use serde_json::json;
use shohin::{
    Device, Effort, ErrorKind, Event, Finish, Format, Message, Model, Options, Settings, Tool, ToolChoice,
};
use shohin_formats::BlockType;
use shohin_testkit::TinyModel;

fn load(context: usize) -> Model {
    load_with(context, None)
}

fn load_with(context: usize, template: Option<&str>) -> Model {
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    options.context = Some(context);
    options.device = Device::Cpu;
    options.chat_template = template.map(str::to_owned);
    Model::load(TinyModel::new(BlockType::Q1_0).gguf().write_in(folder.path()), &options).unwrap()
}

/// A model that thinks, and settings with which it writes only "a" wherever it may.
fn thinker() -> (Model, Settings) {
    let model = load_with(2000, Some(TinyModel::THINKING_TEMPLATE));
    let mut settings = model.settings();
    settings.sampling.logit_bias = vec![(b'a'.into(), 100.0)];
    settings.sampling.seed = Some(1);
    settings.reasoning.budget = Some(3);
    settings.max_tokens = Some(16);
    (model, settings)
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

#[test]
fn reasoning_comes_apart_from_the_answer_and_goes_back_as_reasoning() {
    let (model, mut settings) = thinker();
    let mut chat = vec![Message::user("?")];
    assert_eq!(model.chat(&chat, &settings).unwrap().collect::<shohin::Result<String>>().unwrap(), "aa");

    let mut reply = model.chat(&chat, &settings).unwrap();
    assert_eq!(reply.events().next().unwrap().unwrap(), Event::Reasoning("a".to_owned()));
    assert!(reply.summary().is_none());
    let answer = reply.message().unwrap();
    assert_eq!((answer.reasoning.as_deref(), answer.content.as_str()), (Some("aaa"), "aa"));
    assert_eq!(reply.reasoning_tokens(), "aaa\n</think>".len());
    assert_eq!(reply.summary().unwrap().prompt_tokens(), model.count_tokens(&chat, &settings).unwrap());

    chat.extend([answer, Message::user("?")]);
    settings.reasoning.effort = Some(Effort::None);
    assert_eq!(model.chat(&chat, &settings).unwrap().message().unwrap().reasoning, None);
}

#[test]
fn an_answer_is_held_to_a_tool_a_schema_or_a_grammar() {
    let (model, mut settings) = thinker();
    settings.max_tokens = Some(200);
    let schema = json!({"type": "object", "properties": {"at": {"const": 7}}, "required": ["at"], "additionalProperties": false});
    let mut chat = vec![Message::user("?")];

    let mut calling = settings.clone();
    calling.tools = vec![Tool::new("heat", Some("How warm it is"), schema.clone())];
    calling.tool_choice = ToolChoice::Named("heat".to_owned());
    assert!(model.count_tokens(&chat, &calling).unwrap() > model.count_tokens(&chat, &settings).unwrap());
    let answer = model.chat(&chat, &calling).unwrap().message().unwrap();
    assert_eq!(
        json!([answer.tool_calls[0].name, answer.tool_calls[0].arguments]),
        json!(["heat", {"at": 7}])
    );
    calling.tool_choice = ToolChoice::Named("cold".to_owned());
    assert_eq!(model.chat(&chat, &calling).err().unwrap().kind(), ErrorKind::Request);

    chat.extend([answer, Message::tool("20")]);
    settings.format = Some(Format::Json(schema));
    let text = model.chat(&chat, &settings).unwrap().message().unwrap().content;
    assert_eq!(text.replace(' ', ""), r#"{"at":7}"#);
    settings.format = Some(Format::Gbnf("root ::= \"yes\"".to_owned()));
    assert_eq!(model.complete("x", &settings).unwrap().message().unwrap().content, "yes");
    settings.format = Some(Format::Gbnf("root ::= (".to_owned()));
    assert_eq!(model.complete("x", &settings).err().unwrap().kind(), ErrorKind::Request);
}

#[test]
fn advice_names_the_options_and_not_the_flags() {
    let model = load(4);
    let error = model.complete("12345", &model.settings()).err().unwrap().to_string();
    assert!(error.ends_with("raise `Options::context`") && model.context() == 4, "{error}");
}
