//! The commands of a chat in the terminal.

use serde_json::{Value, json};
use shohin_testkit::TinyModel;

use crate::support::{Outcome, Sandbox};

/// The model answers "aa" to everything.
const RUN: &str = "run -i -m model.gguf -l 97+100 -n 2";

/// Types `lines`, and returns what was printed, with the role and the text of each message of the chat at the end.
fn chat(sandbox: &Sandbox, flags: &str, lines: &str) -> (Outcome, Vec<String>) {
    let outcome = sandbox.run_with_input(
        &format!("{RUN} {flags}"),
        format!("{lines}\n/save end.json\n/bye\nunread\n").as_bytes(),
    );
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    let saved: Value = serde_json::from_slice(&std::fs::read(sandbox.path("end.json")).unwrap()).unwrap();
    std::fs::remove_file(sandbox.path("end.json")).unwrap();
    let line = |message: &Value| {
        format!("{}: {}", message["role"].as_str().unwrap(), message["content"].as_str().unwrap())
    };
    (outcome, saved["messages"].as_array().unwrap().iter().map(line).collect())
}

#[test]
fn commands_are_never_sent_and_quoted_text_always_is() {
    let lines = "/help\n/nothing here\n/system \"\"\"Be\nbrief.\"\"\"\n\"\"\"\n/bye\n  two \\\n\"\"\"\n/etc/hosts is \\\nwhat?";
    let (outcome, messages) = chat(&Sandbox::new(), "", lines);
    assert_eq!(
        messages,
        [
            "system: Be\nbrief.",
            "user: /bye\n  two \\",
            "assistant: aa",
            "user: /etc/hosts is \nwhat?",
            "assistant: aa"
        ]
    );
    assert!(outcome.stderr.contains("/retry ") && outcome.stderr.contains("there is no command /nothing"));
    assert_eq!(chat(&Sandbox::new(), "-sys old", "/system new\none\n/clear").1, ["system: new"]);
    assert_eq!(chat(&Sandbox::new(), "-sys old", "/system off").1, [""; 0]);
}

#[test]
fn set_changes_later_answers_and_a_bad_value_changes_nothing() {
    let lines = "/set parameter num_predict 3\n/set temp 0,7\n/set top-k 1,000\n/set top-p 7\n/set colour red\none\n/set max_tokens=1\n/retry";
    let (outcome, messages) = chat(&Sandbox::new(), "", lines);
    assert_eq!(outcome.stdout.replace("> ", ""), "aaa\na\n");
    assert_eq!(messages, ["user: one", "assistant: a"]);
    assert_eq!(outcome.stderr.matches("error: ").count(), 3, "{}", outcome.stderr);
    assert!(outcome.stderr.lines().any(|line| line.split_whitespace().eq(["temp", "0.7"])));
}

#[test]
fn retry_gives_another_answer_even_with_a_seed() {
    let outcome = Sandbox::with_model(&TinyModel::narrow().gguf())
        .run_with_input("run -i -m model.gguf -s 1 -n 8 -o json", b"/retry\none\n/retry\n");
    let answers = Vec::from_iter(
        outcome
            .stdout
            .lines()
            .map(|line| line.trim_start_matches("> ").split("\"reasoning\"").next().unwrap()),
    );
    assert!(answers[0] != answers[1] && outcome.stderr.contains("no answer to retry"), "{answers:?}");
}

#[test]
fn think_turns_reasoning_on_and_off_and_reasoning_is_dimmed_on_request() {
    let sandbox = Sandbox::new();
    sandbox.write("thinking.jinja", TinyModel::THINKING_TEMPLATE);
    let flags = "--chat-template-file thinking.jinja";
    let thoughts = |flags: &str, lines: &str| chat(&sandbox, flags, lines).0.stderr;
    assert!(!thoughts(flags, "/think off\none").contains("<think>"));
    assert!(thoughts(&format!("{flags} -rea off"), "/think high\none").contains("<think>\naa"));
    assert!(thoughts(&format!("--color {flags}"), "one").contains("\x1b[2ma\x1b[0m"));
    assert!(!thoughts(&format!("--color off {flags}"), "one").contains('\x1b'));
    sandbox.succeed("run --color model.gguf hello -n 1");
}

#[test]
fn a_chat_with_an_image_is_saved_loaded_and_taken_to_another_model() {
    let tiny = TinyModel::narrow();
    let sandbox = Sandbox::with_model(&tiny.gguf_for_images());
    sandbox.write("mmproj-model.gguf", tiny.projector().to_bytes());
    sandbox.write("other.gguf", tiny.gguf().to_bytes());
    image::RgbImage::new(40, 40).save(sandbox.path("my tree.png")).unwrap();
    sandbox.write("taken.json", "precious");

    let lines = "/image none.png\n/image 'my tree.png'\none\n/save taken.json\nno\n/save chat.json";
    let (first, _) = chat(&sandbox, "-o json", lines);
    assert_eq!(std::fs::read(sandbox.path("taken.json")).unwrap(), b"precious");
    let (second, messages) = chat(
        &sandbox,
        "-o json",
        "/load taken.json\n/load chat.json\n/retry\n/model absent\n/model other.gguf\ntwo",
    );
    assert_eq!(messages, ["user: one", "assistant: aa", "user: two", "assistant: aa"]);
    let tokens = |outcome: &Outcome| {
        let answer: Value =
            serde_json::from_str(outcome.stdout.replace("> ", "").lines().next().unwrap()).unwrap();
        answer["usage"]["prompt_tokens"].clone()
    };
    assert!(tokens(&first) == tokens(&second) && tokens(&first) != json!(0));
    assert!(
        second.stderr.contains("taken.json is not a saved chat")
            && second.stderr.contains("The model is other.")
    );
}

#[test]
fn a_full_context_offers_to_drop_the_oldest_turns() {
    let sandbox = Sandbox::new();
    let [one, two, three] = ["x", "y", "z"].map(|letter| letter.repeat(50));
    let typed = |reply: &str| chat(&sandbox, "-c 200 -sys s", &format!("{one}\n{two}\n{three}\n{reply}"));
    let (outcome, messages) = typed("yes");
    assert!(outcome.stderr.contains("drop the 4 oldest messages"), "{}", outcome.stderr);
    assert_eq!(messages, ["system: s", &format!("user: {three}"), "assistant: aa"]);
    assert_eq!(typed("no").1.len(), 5);
    assert_eq!(typed("/clear").1, ["system: s"]);
}
