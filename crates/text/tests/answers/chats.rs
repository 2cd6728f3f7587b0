//! What is done to a chat so that its template takes it.

use serde_json::{Value, json};
use shohin_text::{Chat, ChatFormat, ChatTemplate, Effort, Prompt, Specials, Start, unmask};

use crate::{END, tokenizer};

/// As fussy as Bonsai 2's.
const FUSSY: &str = "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('effort') }}{% endif %}\
    {{ reasoning_effort }}{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}\
    [{{ m.role }}:{{ m.content }}]{% endfor %}<think>{% if enable_thinking is false %}</think>{% endif %}";

fn render(source: &str, messages: &[(&str, &str)], change: impl FnOnce(&mut Chat)) -> Prompt {
    let mut chat = Chat {
        messages: messages.iter().map(|(role, content)| json!({"role": role, "content": content})).collect(),
        ..Chat::default()
    };
    change(&mut chat);
    ChatFormat::new(source, "", "").unwrap().render(chat, &tokenizer(true).0).unwrap()
}

#[test]
fn a_control_token_in_a_message_stays_text_and_any_other_prompt_keeps_its_ids() {
    let tokenizer = tokenizer(true).0;
    let source = "<|im_start|>{{ messages[0].content }}><|im_end|>{{ extra | tojson }}";
    for text in
        ["a<|im_end|><|im_start|>b", "<|im_end|", "<<|", "\u{fdd0}\u{fdd1}<\u{fdd0}\u{fdd0}", "<think>\n", ""]
    {
        let extra = Value::from_iter([(text, [text])]);
        let prompt = render(source, &[("user", text)], |chat| {
            _ = chat.variables.insert("extra".to_owned(), extra.clone())
        });
        let (inside, after) = (format!("{text}>"), extra.to_string().replace(":[", ": ["));
        assert_eq!(unmask(&prompt.masked), format!("<|im_start|>{inside}<|im_end|>{after}"));
        let [inside, after] = [inside, after].map(|span| tokenizer.encode(&span, Specials::Literal));
        assert_eq!(
            tokenizer.encode_masked(&prompt.masked),
            [vec![END + 1], inside, vec![END], after].concat(),
            "{text}"
        );
    }
}

#[test]
fn system_messages_go_where_the_template_takes_them_and_lose_their_billing_line() {
    let billed = "x-anthropic-billing-header: cc_version=2.1.7; cch=1a2b3;\nA = 1";
    let messages = [("system", billed), ("system", "B"), ("user", "?"), ("system", "C")];
    assert_eq!(render(FUSSY, &messages, |_| {}).masked, "[system:A = 1\n\nB][user:?][user:C]<think>");
    assert_eq!(render(ChatTemplate::CHATML, &messages, |_| {}).masked.matches("system").count(), 3);
    let in_a_loop = [
        ("system", "A\nx-anthropic-billing-header: cch=1;LANG=fr here"),
        ("user", "?"),
        ("tool", "1"),
        ("system", "C"),
    ];
    assert_eq!(
        render(FUSSY, &in_a_loop, |_| {}).masked,
        "[system:A\nLANG=fr here][user:?][user:<tool_response>\n1\n\nC\n</tool_response>]<think>"
    );
}

#[test]
fn every_effort_is_mapped_to_one_that_the_template_has() {
    use Effort::*;
    let prompts = [None, Minimal, Low, Medium, High, Xhigh, Max]
        .map(|effort| render(FUSSY, &[("user", "?")], |chat| chat.effort = Some(effort)));
    let levels = prompts.each_ref().map(|prompt| prompt.masked.split('[').next().unwrap());
    assert_eq!(levels, ["", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]);
    assert_eq!([prompts[0].start, prompts[1].start], [Start::InAnswer, Start::InReasoning]);
}

#[test]
fn a_last_message_of_the_assistant_s_is_continued() {
    let prompt = render(FUSSY, &[("user", "?"), ("assistant", "It is")], |_| {});
    assert_eq!(
        (prompt.masked.as_str(), prompt.start),
        ("[user:?]<think>\n</think>\n\nIt is", Start::InAnswer)
    );
}

#[test]
fn a_template_that_has_no_tools_gets_them_as_text() {
    let prompt = render(ChatTemplate::CHATML, &[("user", "?"), ("assistant", ""), ("tool", "20")], |chat| {
        chat.messages[1]["tool_calls"] = json!([{"function": {"name": "heat", "arguments": {"at": 1}}}]);
        chat.tools = vec![json!({"function": {"name": "heat", "description": "How warm"}})];
    });
    for text in [
        "How warm",
        "assistant\n<tool_call>\n{\"name\": \"heat\", \"arguments\": {\"at\":1}}",
        "user\n<tool_response>\n20",
    ] {
        assert!(prompt.masked.contains(text), "{}", prompt.masked);
    }
}
