"""A server that runs long, and one that is given ten times the usual. SHOHIN_SOAK_SECONDS says how long."""

import http.client
import json
import os
import random
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import serve, stand_in, template

SECONDS = float(os.environ.get("SHOHIN_SOAK_SECONDS", "20"))
WORDS = ["trees", "rivers", "bread", "clocks", "bees", "maps", "tea", "snow"]


def hybrid(packing="q2_0"):
    return stand_in("shaped", "tiny-hybrid", "--type", packing, "--hadamard", "256")


def flags():
    return ["-m", hybrid(), "--chat-template-file", template("C"), "-t", "1"]


def words(count, seed):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def chat(index):
    """Chats share their starts, and together are far larger than the cache."""
    messages = [{"role": "system", "content": words(40 + 60 * (index % 5), index % 5)}]
    for turn in range(index % 3):
        messages += [
            {"role": role, "content": words(20, index % 15 + turn)} for role in ["user", "assistant"]
        ]
    messages.append({"role": "user", "content": words(1 + index % 40, index)})
    more = [{}, {"temperature": 0}, {"n": 2}, {"response_format": {"type": "json_object"}}][index // 3 % 4]
    return {"messages": messages, "seed": index, "max_tokens": 24, "logprobs": True} | more


def answer(server, index):
    return server.post("/v1/chat/completions", **chat(index))["choices"]


def leave_early(server, index, events):
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        body = chat(index) | {"stream": True, "max_tokens": 300, "ignore_eos": True}
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        if events:
            with connection.getresponse() as response:
                for _ in range(2 * events):
                    response.readline()


def busy_slots(server):
    with urllib.request.urlopen(server.url + "/slots") as response:
        return sum(slot["is_processing"] for slot in json.load(response))


def test_a_soak_with_clients_that_leave_changes_no_answer_and_leaks_nothing():
    count = 120
    with serve(*flags(), "-np", "1", "--no-cache-prompt", "--spec-type", "none") as server:
        alone = [answer(server, index) for index in range(count)]

    # A drafter that is as slow as its model would be left idle, were it not for the least length.
    drafting = ["-md", hybrid("q1_0"), "--spec-draft-n-min", "2"]
    with serve(*flags(), *drafting, "-np", "4", "--cache-ram", "24") as server, ThreadPoolExecutor(8) as pool:

        def client(seed):
            chance, end, answered = random.Random(seed), time.monotonic() + SECONDS / 4, 0
            while time.monotonic() < end:
                index = chance.randrange(count)
                if chance.random() < 1 / 3:
                    leave_early(server, index, chance.randrange(12))
                else:
                    assert answer(server, index) == alone[index]
                    answered += 1
            return answered

        answered, resident = 0, []
        for quarter in range(4):
            answered += sum(pool.map(client, range(8 * quarter, 8 * quarter + 8)))
            resident.append(round(server.resident_mebibytes()))
        patience = time.monotonic() + 60
        while busy_slots(server):
            assert time.monotonic() < patience
            time.sleep(0.1)
        names = ["shohin:requests_cancelled", "shohin:cache_hits", "llamacpp:spec_decode_num_draft_tokens"]
        counts = {name: server.metric(f"{name}_total") for name in names}
        print(f"{SECONDS:.0f} s: {answered} answers, {counts}; MiB after each quarter: {resident}")
        assert answered and all(counts.values()) and not server.metric("shohin:requests_failed_total")
        assert resident[-1] < resident[1] + 16


def long_prompt(server, scale):
    usage = server.chat(("user", words(2000 * scale, scale)))["usage"]
    assert usage["prompt_tokens"] > 2000 * scale


def many_tools(server, scale):
    parameters = {"type": "object", "properties": {"place": {"enum": WORDS}}, "required": ["place"]}
    names = [f"tool_{index}" for index in range(20 * scale)]
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in names]
    settings = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    reply = server.chat(("user", "Go."), tools=tools, max_tokens=200, seed=1, **settings)
    assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] in names


def long_queue(server, scale):
    with ThreadPoolExecutor(128 * scale) as pool:
        replies = list(pool.map(lambda index: server.chat(("user", words(20, index))), range(128 * scale)))
    assert all(reply["usage"]["completion_tokens"] for reply in replies)


@pytest.mark.parametrize("load", [long_prompt, many_tools, long_queue])
def test_ten_times_the_usual_takes_little_more_memory_than_its_cache(load):
    peaks = []
    for scale in [1, 10]:
        with serve(*flags(), "--cache-ram", "64", "--max-queue", "1280") as server:
            start = time.monotonic()
            load(server, scale)
            peaks.append(server.resident_mebibytes(peak=True))
            print(f"{load.__name__} x{scale}: {time.monotonic() - start:.2f} s, at most {peaks[-1]:.0f} MiB")
    assert peaks[1] < peaks[0] + 64 + 96
