"""The official OpenAI and Anthropic SDKs, validating every answer, on SmolLM2 in Bonsai's templates."""

import json
import typing

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from support import serve, stand_in, talker, template

KEY = "sesame"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# SmolLM2 has never seen the tags, and would end its turn right after one.
KEEP_TALKING = {"logit_bias": [[token, -100] for token in range(9)]}
WEATHER = {
    "type": "object",
    "properties": {
        "unit": {"type": "string", "enum": ["celsius", "kelvin"]},
        "zip": {"type": "string", "pattern": "^\\d{5}$"},
        "days": {"type": "integer", "minimum": 2, "maximum": 14, "multipleOf": 2},
    },
    "required": ["unit", "zip", "days"],
    "additionalProperties": False,
}
FUNCTIONS = [
    {"name": "clock", "parameters": {"type": "object", "properties": {}}},
    {"name": "weather", "parameters": WEATHER},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


class City(pydantic.BaseModel):
    name: typing.Literal["Paris", "Rome"]
    is_capital: bool


@pytest.fixture(
    scope="module",
    params=[("A", True), ("C", False), ("D", True)],
    ids=["JSON calls", "XML calls, spelled tags", "XML calls"],
)
def served(request):
    letter, has_tags = request.param
    model = talker() if has_tags else stand_in("plain", "135M", "--type", "q8_0")
    flags = ["--api-key", KEY, "--temp", "0", "-c", "30000", "--reasoning-budget", "12", "-n", "120"]
    with serve("-m", model, "--chat-template-file", template(letter), *flags) as server:
        yield server, letter != "A"


@pytest.fixture
def client(served):
    return openai.OpenAI(
        base_url=served[0].url + "/v1", api_key=KEY, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def claude(served):
    return anthropic.Anthropic(
        base_url=served[0].url, api_key=KEY, max_retries=0, _strict_response_validation=True
    )


def test_chat_completions_streamed_or_not(client, served):
    ask = {
        "model": client.models.list().data[0].id,
        "messages": QUESTION,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 2,
        "extra_body": KEEP_TALKING,
    }
    whole = client.chat.completions.create(**ask)
    chunks = list(client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True}))
    choice, deltas = whole.choices[0], [choice for chunk in chunks for choice in chunk.choices]
    assert "".join(delta.delta.content or "" for delta in deltas) == choice.message.content != ""
    assert [
        token for delta in deltas if delta.logprobs for token in delta.logprobs.content
    ] == choice.logprobs.content
    assert chunks[-1].usage.total_tokens == whole.usage.total_tokens
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    # The budget closes the block, and an answer follows.
    thinks = served[1]
    assert (
        hasattr(choice.message, "reasoning_content")
        == thinks
        == (whole.usage.completion_tokens_details.reasoning_tokens >= 12)
    )


def test_a_named_tool_is_called_at_once_and_its_result_is_taken_back(client):
    ask = {
        "model": "any",
        "messages": QUESTION,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
    }
    choice = client.chat.completions.create(**ask).choices[0]
    with client.chat.completions.stream(**ask) as stream:
        [streamed] = stream.get_final_completion().choices[0].message.tool_calls
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == (
        "tool_calls",
        None,
        "weather",
    )
    assert streamed.function.arguments == call.function.arguments
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "20"}]
    assert (
        client.chat.completions.create(
            model="any", messages=history, tools=TOOLS, max_tokens=2
        ).usage.completion_tokens
        > 0
    )


def test_structured_output(client):
    assert (
        client.chat.completions.parse(model="any", messages=QUESTION, response_format=City)
        .choices[0]
        .message.parsed.name
    )
    assert client.responses.parse(model="any", input=QUESTION, text_format=City).output_parsed.name
    bare = client.chat.completions.create(
        model="any", messages=QUESTION, response_format={"type": "json_object"}, max_tokens=30
    )
    assert bare.choices[0].message.content.startswith("{")
    with pytest.raises(openai.BadRequestError, match="response_format.*uniqueItems"):
        schema = {"name": "list", "schema": {"type": "array", "uniqueItems": True}}
        client.chat.completions.create(
            model="any", messages=QUESTION, response_format={"type": "json_schema", "json_schema": schema}
        )


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_echo_and_score(client):
    ask = {
        "model": "any",
        "prompt": ["The capital of France is", "One, two,"],
        "max_tokens": 3,
        "logprobs": 2,
        "n": 2,
    }
    whole = client.completions.create(**ask)
    assert [choice.index for choice in whole.choices] == [0, 1, 2, 3] and whole.usage.completion_tokens == 12
    assert (
        whole.choices[0].text.startswith(" Paris")
        and "".join(whole.choices[2].logprobs.tokens) == whole.choices[2].text
    )
    # The SDK's own types forbid the nulls that OpenAI sends in a stream, and for an echoed first token.
    lenient = openai.OpenAI(base_url=client.base_url, api_key=KEY)
    pieces = [chunk.choices[0] for chunk in lenient.completions.create(**ask, echo=True, stream=True)]
    assert "".join(piece.text for piece in pieces if piece.index == 3) == "One, two," + whole.choices[3].text


def test_responses_streamed_or_not(client, served):
    ask = {
        "model": "any",
        "instructions": "Be brief.",
        "input": QUESTION[0]["content"],
        "extra_body": {"grammar": 'root ::= "It is " [A-Z] [a-z]{4} "."'},
        "reasoning": {"effort": "none"},
    }
    with client.responses.stream(**ask) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert (
            stream.get_final_response().output_text
            == text
            == client.responses.create(**ask).output_text
            != ""
        )

    with client.responses.stream(
        model="any", input=QUESTION, max_output_tokens=20, extra_body={"ignore_eos": True}
    ) as stream:
        cut = list(stream)[-1].response
    assert (cut.status, [item.type for item in cut.output]) == (
        "incomplete",
        ["reasoning"] * served[1] + ["message"],
    )

    tools = [
        {"type": "web_search"},
        *({"type": "function", "strict": True} | function for function in FUNCTIONS),
    ]
    with client.responses.stream(
        model="any", input=QUESTION, tools=tools, tool_choice={"type": "function", "name": "weather"}
    ) as stream:
        [call] = stream.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), WEATHER)


def test_messages_streamed_or_not(claude, served):
    ask = {
        "model": "any",
        "messages": QUESTION,
        "max_tokens": 30,
        "thinking": {"type": "enabled", "budget_tokens": 8},
        "extra_body": KEEP_TALKING,
    }
    whole = claude.messages.create(**ask)
    with claude.messages.stream(**ask) as stream:
        streamed = stream.get_final_message()
    assert [block.type for block in whole.content] == ["thinking"] * served[1] + ["text"]
    assert [block.to_dict() for block in whole.content[:-1]] == [
        block.to_dict() for block in streamed.content[:-1]
    ]
    assert (streamed.content[-1].text, streamed.stop_reason) == (whole.content[-1].text, whole.stop_reason)
    counted = claude.messages.count_tokens(
        model="any", messages=QUESTION, thinking=ask["thinking"]
    ).input_tokens
    assert (streamed.usage.input_tokens, streamed.usage.cache_read_input_tokens) == (1, counted - 1)

    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    stopped = claude.messages.create(
        model="any", messages=begun, max_tokens=9, stop_sequences=["is"], thinking={"type": "disabled"}
    )
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        " Par",
        "stop_sequence",
        "is",
    )


def test_messages_call_tools_and_hit_the_cache_behind_a_billing_line(claude):
    def ask(salt):
        system = [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1.{salt}; cch={salt}f;"}
        ]
        system.append({"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}})
        tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in FUNCTIONS]
        choice = {"type": "tool", "name": "weather"}
        return {
            "model": "any",
            "messages": QUESTION,
            "max_tokens": 99,
            "system": system,
            "tools": tools,
            "tool_choice": choice,
        }

    [call] = claude.messages.create(**ask(1)).content
    with claude.beta.messages.stream(**ask(2), metadata={"user_id": "u"}) as stream:
        again = stream.get_final_message()
    jsonschema.validate(call.input, WEATHER)
    assert (again.content[0].input, again.stop_reason, again.usage.input_tokens) == (
        call.input,
        "tool_use",
        1,
    )


def test_errors_are_the_sdks_own(client, claude):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 30000") as refusal:
        claude.messages.create(
            model="any", max_tokens=1, messages=[{"role": "user", "content": "a " * 30001}]
        )
    assert refusal.value.body["type"] == "error"


@pytest.mark.parametrize("letter", "AC")
def test_a_hundred_strict_tools_with_long_strings_and_patterns(letter):
    properties = WEATHER["properties"] | {
        "body": {"type": "string", "maxLength": 65536, "description": "word " * 20}
    }
    functions = [
        {"name": f"tool_{index}", "strict": True, "parameters": WEATHER | {"properties": properties}}
        for index in range(100)
    ]
    tools = [{"type": "function", "function": function} for function in functions]
    with serve(
        "-m", stand_in("shaped", "tiny", "--type", "q2_0"), "--chat-template-file", template(letter)
    ) as server:
        # Left to itself, a random model would start the long string and never end it.
        pieces = ["}"] if letter == "A" else ["\n", "</", "parameter", ">"]
        ends = [server.post("/tokenize", content=text)["tokens"][0] for text in pieces]
        ask = {
            "tools": tools,
            "tool_choice": "required",
            "parallel_tool_calls": False,
            "max_tokens": 2000,
            "seed": 1,
        }
        answer = server.chat(("user", "Go"), logit_bias=[[token, 20] for token in ends], **ask)
    [call] = answer["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), functions[0]["parameters"])
