#!/usr/bin/env python3
"""Measures what speculation, the prefix cache and batching gain on a running `shohin serve`.

    bench_serving.py speculation [--sampled] [--kinds edit]
    bench_serving.py cache
    bench_serving.py batch
    bench_serving.py switching     # on a server that offers two models

Each prompt is answered both ways in turn, so that a noisy machine treats the two alike. It is an error
if the two answers differ.
"""

import argparse
import json
import random
import statistics
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# Those of `shohin draft eval`, twelve of each kind.
PROMPT_FILE = Path(__file__).parent.parent / "crates/cli/src/draft/prompts.jsonl"
PROMPTS: dict[str, list[str]] = {}
for entry in map(json.loads, PROMPT_FILE.read_text("utf-8").splitlines()):
    PROMPTS.setdefault(entry["kind"], []).append(entry["prompt"])
GREEDY: Json = {"temperature": 0}
# The settings under which common-flash-v0.1, the drafter for Ternary Bonsai 8B, was published.
SAMPLED: Json = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5, "seed": 1}
PLAIN: Json = {"speculative.n_max": 0}


def post(url: str, route: str, body: Json) -> Json:
    with urllib.request.urlopen(url + route, json.dumps(body).encode()) as response:
        answer: Json = json.load(response)
        return answer


def chat(url: str, prompt: str, settings: Json, system: str | None = None) -> Json:
    opening = [{"role": "system", "content": system}] if system else []
    messages = [*opening, {"role": "user", "content": prompt}]
    return post(url, "/v1/chat/completions", {"messages": messages} | settings)


def check_same(one: Json, other: Json) -> None:
    if one["choices"] != other["choices"]:
        sys.exit(f"the answers differ:\n{one['choices']}\n{other['choices']}")


def total(answers: list[Json], timing: str) -> float:
    return float(sum(answer["timings"][timing] for answer in answers))


def speculation_row(kind: str, pairs: list[tuple[Json, Json]]) -> str:
    plain, drafted = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    # The first token of an answer comes with its prompt.
    tokens = total(plain, "predicted_n") - len(plain)
    before, after = (1000 * tokens / total(side, "predicted_ms") for side in (plain, drafted))
    checked, accepted = total(drafted, "draft_n"), total(drafted, "draft_n_accepted")
    return (
        f"| {kind} | {before:.1f} | {after:.1f} | {after / before:.2f}x "
        f"| {tokens / (tokens - accepted):.2f} | {accepted:.0f} of {checked:.0f} |"
    )


def speculation(args: argparse.Namespace) -> None:
    settings = (SAMPLED if args.sampled else GREEDY) | {"max_tokens": args.tokens}
    results: dict[str, list[tuple[Json, Json]]] = {kind: [] for kind in args.kinds}
    for index in range(args.prompts):
        for kind, pairs in results.items():
            order = -1 if index % 2 else 1
            answers = [chat(args.url, PROMPTS[kind][index], settings | side) for side in [PLAIN, {}][::order]]
            plain, drafted = answers[::order]
            check_same(plain, drafted)
            pairs.append((plain, drafted))
            print(speculation_row(f"{kind} {index}", pairs[-1:]), file=sys.stderr, flush=True)
    print("| prompts | plain tokens/s | speculative | gain | tokens a step | drafts accepted |")
    print("|---|---|---|---|---|---|")
    for kind, pairs in (results | {"all": sum(results.values(), [])}).items():
        print(speculation_row(kind, pairs))


def cache(args: argparse.Namespace) -> None:
    lines, system = [line for prompts in PROMPTS.values() for line in prompts], ""
    while len(post(args.url, "/tokenize", {"content": system})["tokens"]) < 2000:
        system += random.choice(lines)[:200] + "\n"

    def first_token(question: str, cached: bool) -> tuple[float, Json]:
        start = time.perf_counter()
        answer = chat(
            args.url, question, GREEDY | {"max_tokens": 1, "logprobs": True, "cache_prompt": cached}, system
        )
        return time.perf_counter() - start, answer

    questions = PROMPTS["chat"][:4]
    cold, answer = first_token(questions[0], cached=False)
    warm = statistics.median(first_token(question, cached=True)[0] for question in questions[1:])
    check_same(answer, first_token(questions[0], cached=True)[1])
    print(
        f"{answer['usage']['prompt_tokens']} tokens: first token after {cold:.2f} s cold, "
        f"and {warm:.2f} s with a new question under the same system prompt: {cold / warm:.0f}x sooner"
    )


def batch(args: argparse.Namespace) -> None:
    prompts = PROMPTS["chat"][:8]
    settings = GREEDY | {"max_tokens": args.tokens, "ignore_eos": True, "cache_prompt": False}

    def run(at_once: int, part: list[str], side: Json) -> tuple[float, list[Json]]:
        start = time.perf_counter()
        with ThreadPoolExecutor(at_once) as pool:
            answers = list(pool.map(lambda prompt: chat(args.url, prompt, settings | side), part))
        return time.perf_counter() - start, answers

    # Half of the lone runs come before the batch, and half after.
    before, first_half = run(1, prompts[:4], PLAIN)
    together, batched = run(8, prompts, {})
    after, second_half = run(1, prompts[4:], PLAIN)
    for alone, in_batch in zip(first_half + second_half, batched, strict=True):
        check_same(alone, in_batch)
    tokens = total(batched, "predicted_n")
    print(
        f"{tokens / (before + after):.1f} tokens/s one at a time without speculation, "
        f"and {tokens / together:.1f} eight at once: {(before + after) / together:.2f}x, prompts included"
    )


def switching(args: argparse.Namespace) -> None:
    with urllib.request.urlopen(args.url + "/v1/models") as response:
        first, second = (model["id"] for model in json.load(response)["data"][:2])

    def first_token(model: str) -> float:
        start = time.perf_counter()
        chat(args.url, " ".join(PROMPTS["chat"]), GREEDY | {"max_tokens": 1, "model": model})
        return 1000 * (time.perf_counter() - start)

    first_token(first)
    same, switched, reloaded = [], [], []
    for _ in range(20):
        first_token(second)
        switched.append(first_token(first))
        same.append(first_token(first))
    for _ in range(5):
        post(args.url, "/models/unload", {"model": first})
        first_token(second)
        reloaded.append(first_token(first))
    print(
        f"The first token of a cached chat takes {statistics.median(same):.1f} ms, "
        f"{statistics.median(switched):.1f} after another model has answered, "
        f"and {statistics.median(reloaded):.0f} after an unload"
    )


def main() -> None:
    benchmarks = {"speculation": speculation, "cache": cache, "batch": batch, "switching": switching}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    parser.add_argument("--tokens", type=int, default=128, help="the most in an answer")
    parser.add_argument("--kinds", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    parser.add_argument("--prompts", type=int, choices=range(1, 13), default=12, help="of each kind")
    parser.add_argument("--sampled", action="store_true", help="sample, rather than take the likeliest token")
    args = parser.parse_args()
    benchmarks[args.benchmark](args)


if __name__ == "__main__":
    main()
