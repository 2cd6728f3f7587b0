"""Ollama's own Python and JavaScript clients, against a server with several models."""

import datetime
import os
import subprocess
import typing

import ollama
import pydantic
import pytest
from support import ROOT, SMOLLM, serve, stand_in, talker

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"temperature": 0, "num_predict": 24}
# It opens a block of reasoning, which SmolLM2 would not do by itself.
THINKING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}"
)


class City(pydantic.BaseModel):
    name: typing.Literal["Paris", "Rome"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    (folder / "models").mkdir()
    (folder / "models/talker.gguf").symlink_to(talker())
    (folder / "models/tiny.gguf").symlink_to(stand_in("shaped", "tiny", "--type", "q2_0"))
    (folder / "thinking.jinja").write_text(THINKING)
    thinker = f"model = {talker()}\nchat-template-file = {folder}/thinking.jinja\nreasoning-budget = 6"
    (folder / "models.ini").write_text(f"[thinker]\n{thinker}\n")
    flags = ["--models-dir", folder / "models", "--models-preset", folder / "models.ini", "-c", "2048"]
    with serve(*flags, HF_HUB_CACHE=str(folder / "hub")) as served:
        yield served


@pytest.fixture
def client(server):
    return ollama.Client(server.url)


def test_models_are_listed_and_shown(client):
    listed = {model.model: model for model in client.list().models}
    assert set(listed) == {"talker", "thinker", "tiny"}
    assert listed["talker"].details.quantization_level == "Q8_0" and listed["talker"].size > 1e8
    shown = client.show("thinker")
    assert "thinking" in shown.capabilities and "thinking" not in client.show("talker").capabilities
    assert shown.modelinfo["llama.context_length"] == 2048 and "num_ctx 2048" in shown.parameters


def test_a_chat_is_the_same_whole_or_streamed(client):
    whole = client.chat("talker", QUESTION, options=GREEDY, logprobs=True, top_logprobs=2)
    parts = list(client.chat("talker", QUESTION, options=GREEDY, stream=True))
    assert "Paris" in whole.message.content == "".join(part.message.content for part in parts)
    assert parts[-1].done and parts[-1].eval_count == whole.eval_count
    assert len(whole.logprobs[0].top_logprobs) == 2


def test_thinking_comes_apart_and_can_be_turned_off(client):
    assert client.chat("thinker", QUESTION, options=GREEDY).message.thinking
    assert client.generate("thinker", "Why?", options=GREEDY, think="low").thinking
    assert not client.chat("thinker", QUESTION, options=GREEDY, think=False).message.thinking


def test_a_format_is_enforced(client):
    answer = client.chat("talker", QUESTION, options=GREEDY, format=City.model_json_schema())
    assert City.model_validate_json(answer.message.content)


def test_a_python_function_is_a_tool_and_its_call_can_be_sent_back(client):
    def population(city: str) -> int:
        """Counts the people of a city."""
        return len(city)

    call = ollama.Message.ToolCall(function={"name": "population", "arguments": {"city": "Paris"}})
    chat = [*QUESTION, ollama.Message(role="assistant", tool_calls=[call])]
    chat += [{"role": "tool", "content": "5", "tool_name": "population"}]
    with_tools = client.chat("talker", chat, tools=[population], options=GREEDY)
    assert with_tools.prompt_eval_count > client.chat("talker", chat, options=GREEDY).prompt_eval_count + 20


def test_keep_alive_shows_in_ps_and_zero_unloads(client):
    assert client.generate("tiny", keep_alive="10m").done_reason == "load"
    (expiry,) = (model.expires_at for model in client.ps().models if model.model == "tiny")
    assert 500 < (expiry - datetime.datetime.now(datetime.UTC)).total_seconds() <= 600
    assert client.chat("tiny", keep_alive=0).done_reason == "unload"
    assert "tiny" not in [model.model for model in client.ps().models]


def test_errors_reach_the_client(client):
    with pytest.raises(ollama.ResponseError, match="talker") as error:
        client.chat("absent", QUESTION)
    assert error.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="exceeds the available context"):
        list(client.generate("talker", "word " * 3000, stream=True))


def test_a_model_is_pulled_used_and_deleted(client):
    steps = list(client.pull(f"hf.co/{SMOLLM}", stream=True))
    assert steps[-1].status == "success" and max(step.completed or 0 for step in steps) > 2e8
    assert "Paris" in client.chat(f"hf.co/{SMOLLM}:latest", QUESTION, options=GREEDY).message.content
    assert client.delete(SMOLLM).status == "success"
    assert SMOLLM not in [model.model for model in client.list().models]


def test_the_javascript_client(server):
    variables = os.environ | {"NODE_PATH": os.environ.get("OLLAMA_JS_MODULES", "")}
    subprocess.run(["node", ROOT / "conformance/ollama_client.cjs", server.url], check=True, env=variables)
