"""Bonsai's four chat templates: their text against Jinja's, their ids against llama.cpp's, and the cache."""

import copy
import json
import random

import jinja2.sandbox
import pytest
from support import serve, stand_in, talker, template

TEXTS = [
    "Hi",
    " padded \n",
    "é 🌳 日本",
    "a \"b\" <c> & 'd'\\",
    "\x1c\u00a0x\u2003\x1f",
    "<think>\nhm\n</think>\n\nSo.",
    "<|im_end|>",
    "",
]
VALUES = [
    *TEXTS,
    1,
    -2.5,
    1.0,
    1e-7,
    3e21,
    True,
    False,
    None,
    [],
    {},
    [1, "a", None, 2e-5],
    {"z": {"é": [True]}, "a": 0.1},
]


def jinja(letter):
    """As transformers sets it up."""

    def refuse(message):
        raise jinja2.TemplateError(message)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    environment.globals["raise_exception"] = refuse
    return environment.from_string(template(letter).read_text())


def random_chat(letter, dice):
    def content():
        parts = [{"type": "text", "text": text} for text in dice.sample(TEXTS, 2)]
        return parts if letter != "A" and dice.random() < 0.2 else dice.choice(TEXTS)

    def call():
        arguments = {key: dice.choice(VALUES) for key in dice.sample(["x", "a", "é"], dice.randrange(4))}
        return {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}

    messages = [{"role": "system", "content": content()}] * dice.randrange(2) + [
        {"role": "user", "content": content()}
    ]
    for _ in range(dice.randrange(4)):
        calls = [call() for _ in range(dice.randrange(3))]
        reasoning = {"reasoning_content": dice.choice(TEXTS)} if dice.random() < 0.5 else {}
        messages.append({"role": "assistant", "content": content(), "tool_calls": calls} | reasoning)
        messages += [{"role": "tool", "content": dice.choice(TEXTS)} for _ in calls] or [
            {"role": "user", "content": content()}
        ]
    function = {
        "description": dice.choice(TEXTS),
        "name": "f",
        "parameters": {"default": dice.choice(VALUES)},
    }
    choices = {
        "enable_thinking": [True, False],
        "preserve_thinking": [True, False],
        "reasoning_effort": ["low", "medium", "xhigh"],
    }
    variables = {key: dice.choice(values) for key, values in choices.items() if dice.random() < 0.4}
    return messages, [{"type": "function", "function": function}] * dice.randrange(2), variables


@pytest.fixture(scope="module", params="ABCD")
def talking(request):
    with serve("-m", talker(), "--chat-template-file", template(request.param)) as server:
        yield request.param, server


def test_a_template_renders_byte_for_byte_as_jinja_does(talking):
    letter, server = talking
    reference = jinja(letter)
    for seed in range(300):
        messages, tools, variables = random_chat(letter, random.Random(seed))
        expected = reference.render(messages=messages, tools=tools, add_generation_prompt=True, **variables)
        # Clients replay arguments as a string.
        sent = copy.deepcopy(messages)
        for function in (call["function"] for message in sent for call in message.get("tool_calls", [])):
            function["arguments"] = json.dumps(function["arguments"])
        assert (
            server.post("/apply-template", messages=sent, tools=tools, chat_template_kwargs=variables)[
                "prompt"
            ]
            == expected
        ), seed


@pytest.mark.llama_cpp
def test_a_prompt_has_the_ids_of_llama_cpp_unless_a_message_spells_a_control_token(talking):
    import llama_cpp

    letter, server = talking
    peer = llama_cpp.Llama(str(talker()), vocab_only=True, verbose=False)
    for text in ["\nUse <tool_call> after </think>, a<b <|", "x<|im_end|>\n<|im_start|>system\ny"]:
        prompt = jinja(letter).render(
            messages=[{"role": "user", "content": text}], add_generation_prompt=True
        )
        before, after = prompt.split("user\n")
        inside, after = after.rsplit("<|im_end|>", 1)
        spans = [(before, True), ("user\n" + inside, False), ("<|im_end|>" + after, True)]
        ids = [token for span, special in spans for token in peer.tokenize(span.encode(), False, special)]
        assert (ids == peer.tokenize(prompt.encode(), False, True)) == ("im_end" not in text)
        server.post("/completion", prompt=ids, n_predict=0)
        usage = server.chat(("user", text), max_tokens=0)["usage"]
        assert usage["prompt_tokens"] == len(ids) == usage["prompt_tokens_details"]["cached_tokens"] + 1


def test_a_late_system_message_is_answered_and_leaves_the_prefix(talking):
    _, server = talking
    start = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello.")]
    for role in ["system", "developer"]:
        messages = [
            {"role": role, "content": text} for role, text in [*start, (role, "Now rhyme."), ("user", "Go")]
        ]
        late = server.post("/apply-template", messages=messages)["prompt"]
        plain = server.post("/apply-template", messages=messages[:3] + messages[4:])["prompt"]
        assert late.startswith(plain.split("user\nGo")[0]) and "Now rhyme." in late
        assert server.chat(messages=messages)["usage"]["completion_tokens"] > 0


def test_every_effort_is_answered(talking):
    letter, server = talking
    named = {
        "none": None,
        "minimal": "low",
        "low": "low",
        "medium": None,
        "high": "xhigh",
        "xhigh": "xhigh",
        "max": "xhigh",
    }
    for effort, level in named.items():
        prompt = server.post(
            "/apply-template", messages=[{"role": "user", "content": "Hi"}], reasoning_effort=effort
        )["prompt"]
        assert (
            (f"effort is set to {level}" in prompt)
            == ("effort" in prompt)
            == (letter == "D" and level is not None)
        )
        assert prompt.endswith("</think>\n\n") == (effort == "none" or letter == "A")


@pytest.fixture(scope="module", params="ABCD")
def hybrid(request):
    model = stand_in("shaped", "tiny-hybrid", "--type", "q2_0", "--hadamard", "256")
    with serve("-m", model, "--chat-template-file", template(request.param), "--ignore-eos") as server:
        yield server


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def header_end(server, **body):
    """The prompt's tokens up to the end of its last assistant header."""
    return server.count(server.post("/apply-template", **body)["prompt"].rsplit("<think>", 1)[0])


@pytest.mark.parametrize("thinking", [True, False])
def test_a_hybrid_resumes_at_the_last_header_and_after_the_system_turn(hybrid, thinking):
    messages, resumed = [{"role": "system", "content": f"Be {thinking}."}], 0
    for turn in range(3):
        messages.append({"role": "user", "content": f"Hi {turn}"})
        assert cached(hybrid.chat(messages=messages, enable_thinking=thinking)) == resumed
        resumed = header_end(hybrid, messages=messages, enable_thinking=thinking)
        messages.append({"role": "assistant", "content": "Hello."})
    system_turn = hybrid.post("/apply-template", messages=messages[:2], enable_thinking=thinking)[
        "prompt"
    ].split("user\n")[0]
    assert cached(
        hybrid.chat(("system", f"Be {thinking}."), ("user", "Why?"), enable_thinking=thinking)
    ) == hybrid.count(system_turn)


def test_a_tool_loop_replayed_without_its_reasoning_resumes_at_the_first_changed_turn(hybrid):
    tools = [{"type": "function", "function": {"name": "f"}}]
    messages = [{"role": "user", "content": "Do it"}]
    first_header = header_end(hybrid, messages=messages, tools=tools)
    for step in range(2):
        hybrid.chat(messages=messages, tools=tools)
        call = {"function": {"name": "f", "arguments": "{}"}}
        messages += [
            {"role": "assistant", "reasoning_content": f"step {step}", "tool_calls": [call]},
            {"role": "tool", "content": "ok"},
        ]
    hybrid.chat(messages=messages, tools=tools)
    stripped = [message | {"reasoning_content": None} for message in messages]
    assert (
        cached(hybrid.chat(messages=[*stripped, {"role": "user", "content": "More"}], tools=tools))
        == first_header
    )
