//! What is done to a chat so that its template takes it.

use serde_json::{Value, json};
use shohin_chat::{CHATML, Chat, ChatTemplate, Effort, Message, RenderedChat, Tool, ToolCall};
use shohin_testkit::{END, tokenizer};
use shohin_text::{Section, Specials, unmask};

/// As fussy as Bonsai 2's.
const FUSSY: &str = "{% if reasoning_effort | default('low') not in ['low', 'medium', 'xhigh'] %}{{ raise_exception('effort') }}{% endif %}\
    {{ reasoning_effort }}{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('late') }}{% endif %}\
    [{{ m.role }}:{{ m.content }}]{% endfor %}<think>{% if enable_thinking is false %}</think>{% endif %}";

fn render(source: &str, messages: &[(&str, &str)], change: impl FnOnce(&mut Chat)) -> RenderedChat {
    let mut chat = Chat {
        messages: messages
            .iter()
            .map(|(role, content)| Message::new(serde_json::from_value(json!(role)).unwrap(), *content))
            .collect(),
        ..Chat::default()
    };
    change(&mut chat);
    ChatTemplate::new(source, "", "").unwrap().render(&chat, &tokenizer(true).0, "").unwrap()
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
    assert_eq!(render(CHATML, &messages, |_| {}).masked.matches("system").count(), 3);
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
        .map(|effort| render(FUSSY, &[("user", "?")], |chat| chat.reasoning.effort = Some(effort)));
    let levels = prompts.each_ref().map(|prompt| prompt.masked.split('[').next().unwrap());
    assert_eq!(levels, ["", "low", "low", "medium", "xhigh", "xhigh", "xhigh"]);
    assert_eq!([prompts[0].section, prompts[1].section], [Section::Content, Section::Reasoning]);
}

#[test]
fn a_last_message_of_the_assistant_s_is_continued() {
    let prompt = render(FUSSY, &[("user", "?"), ("assistant", "It is")], |_| {});
    assert_eq!(
        (prompt.masked.as_str(), prompt.section),
        ("[user:?]<think>\n</think>\n\nIt is", Section::Content)
    );
}

#[test]
fn a_template_that_has_no_tools_gets_them_as_text() {
    let prompt = render(CHATML, &[("user", "?"), ("assistant", ""), ("tool", "20")], |chat| {
        chat.messages[1].tool_calls =
            vec![ToolCall::new("heat", [("at".to_owned(), json!(1))].into_iter().collect())];
        chat.tools = vec![Tool::new("heat", Some("How warm"), Value::Null)];
    });
    for text in [
        "How warm",
        "assistant\n<tool_call>\n{\"name\": \"heat\", \"arguments\": {\"at\":1}}",
        "user\n<tool_response>\n20",
    ] {
        assert!(prompt.masked.contains(text), "{}", prompt.masked);
    }
}

/// Like Bonsai 2's, it needs a user's message and writes a think block for every turn.
const DEMANDING: &str = "{% if not messages | selectattr('role', 'eq', 'user') | list %}{{ raise_exception('no query') }}{% endif %}\
    {% for m in messages %}[{{ m.role }}:{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}]\
    {% endfor %}<think>{% if enable_thinking is false %}</think>{% endif %}";

#[test]
fn a_chat_without_the_user_gets_an_empty_turn_only_where_the_template_needs_one() {
    let messages = [("system", "A"), ("tool", "1")];
    let result = "<tool_response>\n1\n</tool_response>";
    assert_eq!(
        render(DEMANDING, &messages, |_| {}).masked,
        format!("[system:A][user:][user:{result}]<think>")
    );
    assert_eq!(render(FUSSY, &messages, |_| {}).masked, format!("[system:A][user:{result}]<think>"));
}

#[test]
fn think_tags_in_a_last_message_are_never_doubled() {
    for thinks in [true, false] {
        for (content, section) in
            [("<think>\nso", Section::Reasoning), ("<think>so</think>Yes", Section::Content)]
        {
            let messages = [("user", "?"), ("assistant", content)];
            let prompt = render(DEMANDING, &messages, |chat| chat.reasoning.enabled = Some(thinks));
            assert_eq!((prompt.masked, prompt.section), (format!("[user:?]{content}"), section));
        }
    }
    let unopened = render(DEMANDING, &[("user", "?"), ("assistant", "so</think>Yes")], |_| {});
    assert_eq!(unopened.masked, "[user:?]<think>so</think>Yes");
}
