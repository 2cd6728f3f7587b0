"""Many clients, many prompts, and more than one server."""

import json
import random
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest
from support import Server, serve, stand_in, talker, template

TOPICS = ["trees", "rivers", "bread", "clocks", "bees", "maps", "tea", "snow"]


def request(index):
    """Four system prompts between them, and a mix of samplings and constraints."""
    system = f"You are guide number {index % 4}. " + "Answer plainly and in few words. " * 12
    messages = [
        {"role": "system", "content": system},
        {"role": "user", "content": f"Tell me fact {index} about {TOPICS[index % 8]}."},
    ]
    more = [
        {},
        {"temperature": 0},
        {"response_format": {"type": "json_object"}},
        {"n": 2, "presence_penalty": 1},
    ][index // 4 % 4]
    return {"model": "any", "messages": messages, "seed": index, "max_tokens": 24} | more


def answer(client, index, streamed=False):
    """Each choice's text, and the probability of every token."""
    ask = request(index) | {"logprobs": True}
    if not streamed:
        choices = client.chat.completions.create(**ask).choices
        return [
            (choice.message.content, [token.logprob for token in choice.logprobs.content])
            for choice in choices
        ]
    pieces = [
        choice for chunk in client.chat.completions.create(**ask, stream=True) for choice in chunk.choices
    ]
    choices = [[piece for piece in pieces if piece.index == number] for number in range(ask.get("n", 1))]
    return [
        (
            "".join(piece.delta.content or "" for piece in choice),
            [token.logprob for piece in choice if piece.logprobs for token in piece.logprobs.content],
        )
        for choice in choices
    ]


def connect(url):
    return openai.OpenAI(base_url=url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def alone():
    with serve("-m", talker(), "-np", "1", "--no-cache-prompt", "--spec-type", "none") as server:
        return [answer(connect(server.url), index) for index in range(32)]


def test_32_clients_on_4_slots_get_what_each_would_alone(alone):
    with serve("-m", talker(), "-np", "4") as server, ThreadPoolExecutor(32) as pool:
        assert (
            list(pool.map(lambda index: answer(connect(server.url), index, index % 3 == 0), range(32)))
            == alone
        )
        assert server.metric("shohin:requests_total") == server.metric("shohin:request_seconds_count") == 40
        assert server.metric("shohin:cached_prompt_tokens_total") > 32 * 80


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def count_workers(router):
    try:
        with urllib.request.urlopen(router.url + "/workers") as response:
            return sum(worker["is_healthy"] for worker in json.load(response)["workers"])
    except OSError:
        return 0


@contextmanager
def route(*replicas):
    port, urls = free_port(), [replica.url for replica in replicas]
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        free_port(),
    ]
    command = [
        sys.executable,
        "-m",
        "sglang_router.launch_router",
        *flags,
        "--policy",
        "cache_aware",
        "--worker-urls",
        *urls,
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            router, deadline = Server(f"http://127.0.0.1:{port}", process), time.monotonic() + 120
            while count_workers(router) < len(replicas):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.3)
            yield router
        finally:
            process.kill()


def test_behind_the_router_a_replica_can_be_killed_and_no_answer_changes(alone):
    flags = ["-m", talker(), "-t", "1", "-np", "4"]
    with (
        serve(*flags) as first,
        serve(*flags) as second,
        route(first, second) as router,
        ThreadPoolExecutor(8) as pool,
    ):
        answers = pool.map(lambda index: answer(connect(router.url), index), range(32))
        early = [next(answers) for _ in range(8)]
        while not (
            busy := [replica for replica in [first, second] if replica.metric("llamacpp:requests_processing")]
        ):
            time.sleep(0.01)
        busy[0].process.kill()
        assert early + list(answers) == alone


def test_memory_stays_flat_over_thousands_of_prompts():
    model = stand_in("shaped", "tiny-hybrid", "--type", "q2_0", "--hadamard", "256")
    flags = ["--cache-ram", "32", "--chat-template-file", template("C"), "-t", "1"]
    with serve("-m", model, *flags) as server, ThreadPoolExecutor(4) as pool:

        def ask(index):
            schema = {"json_schema": {"enum": [index]}} if index % 5 == 0 else {}
            server.chat(("user", f"{index} " + " ".join(random.choices(TOPICS, k=4))), max_tokens=2, **schema)

        # The file declares a context of 262,144 tokens, which would take half a gibibyte.
        idle = server.resident_mebibytes()
        list(pool.map(ask, range(500)))
        warm = server.resident_mebibytes()
        list(pool.map(ask, range(500, 3000)))
        late = server.resident_mebibytes()
        print(f"resident: {idle:.0f} MiB idle, {warm:.0f} after 500 prompts, {late:.0f} after 3,000")
        assert warm < idle + 96 and late < warm + 16
