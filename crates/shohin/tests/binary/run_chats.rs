//! `shohin run` with reasoning, tools, schemas and grammars.

use serde_json::{Value, json};
use shohin_testkit::TinyModel;

use crate::support::Sandbox;

/// The model writes only "a" wherever it may.
const RUN: &str = "run -m model.gguf --chat-template-file thinking.jinja -l 97+100 -s 1 --reasoning-budget 3";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.write("thinking.jinja", TinyModel::THINKING_TEMPLATE);
    sandbox
}

#[test]
fn reasoning_goes_to_standard_error_and_back_into_the_chat_as_reasoning() {
    let sandbox = sandbox();
    let outcome = sandbox.run_with_input(&format!("{RUN} -n 16 -cnv"), b"one\ntwo\n");
    assert_eq!(outcome.stdout.replace("> ", ""), "aa\naa\n", "{}", outcome.stderr);
    assert_eq!(outcome.stderr.matches("<think>\naaa\n</think>").count(), 2);

    let inline = sandbox.run_with_input(&format!("{RUN} -n 16 -cnv --reasoning-format none"), b"one\ntwo\n");
    assert_eq!(
        inline.stdout.replace("> ", ""),
        "<think>\naaa\n</think>\n\naa\n".repeat(2),
        "{}",
        inline.stderr
    );
    assert_eq!(sandbox.succeed(&format!("-q {RUN} -n 16 -p one")).stderr, "");
    assert_eq!(sandbox.succeed(&format!("{RUN} -n 2 -p one -rea off")).stdout, "aa\n");

    let whole: Value =
        serde_json::from_str(&sandbox.succeed(&format!("{RUN} -n 16 -p one -o json")).stdout).unwrap();
    assert_eq!(
        json!([
            whole["reasoning"],
            whole["content"],
            whole["finish_reason"],
            whole["usage"]["completion_tokens"]
        ]),
        json!(["aaa", "aa", "length", 16])
    );
}

#[test]
fn schemas_and_grammars_come_from_flags_and_files() {
    let sandbox = sandbox();
    sandbox.write("schema.json", "\u{feff}{\"const\": [1]}\r\n");
    sandbox.write("grammar.gbnf", "root ::= \"[1]\"\r\n");
    for flags in [
        r#"--json-schema '{"const": [1]}'"#,
        "-jf schema.json",
        r#"--grammar 'root ::= "[1]"'"#,
        "--grammar-file grammar.gbnf",
        "--grammar-file grammar.gbnf --raw",
    ] {
        assert_eq!(sandbox.succeed(&format!("{RUN} -p x {flags}")).stdout, "[1]\n", "{flags}");
    }
    sandbox.assert_refused(&format!("{RUN} -p x -j '{{'"), &["--json-schema", "not JSON"]);
    sandbox.assert_refused(&format!("{RUN} -p x --grammar-file schema.json"), &["--grammar-file"]);
}

#[test]
fn a_call_is_printed_as_json_and_the_next_entry_is_its_result() {
    let sandbox = sandbox();
    let schema = json!({"type": "object", "properties": {"at": {"const": 7}}, "required": ["at"], "additionalProperties": false});
    let call = "{\"name\":\"heat\",\"arguments\":{\"at\":7}}\n";
    for tools in [
        json!([{"type": "function", "function": {"name": "heat", "parameters": schema, "strict": true}}]),
        json!([{"name": "heat", "input_schema": schema, "strict": true}]),
    ] {
        sandbox.write("tools.json", tools.to_string());
        assert_eq!(
            sandbox.succeed(&format!("{RUN} -p x --tools tools.json --tool-choice heat")).stdout,
            call
        );
    }
    // This template shows the results that it is given by refusing them.
    let template = "{% if '<tool_response>' in messages[-1].content %}{{ raise_exception(messages[-1].content) }}{% endif %}x";
    sandbox.write("thinking.jinja", template);
    let outcome =
        sandbox.run_with_input(&format!("{RUN} -cnv --tools tools.json --tool-choice heat"), b"?\n/tmp\n");
    assert!(outcome.stderr.contains("<tool_response> /tmp </tool_response>"), "{}", outcome.stderr);

    sandbox.assert_refused(&format!("{RUN} -p x --tools tools.json --tool-choice cold"), &["no tool named"]);
    sandbox.write("tools.json", "[{}]");
    sandbox.assert_refused(&format!("{RUN} -p x --tools tools.json"), &["tool 1 of tools.json", "name"]);
}
