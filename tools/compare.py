#!/usr/bin/env python3
"""Runs benchmark commands in turn, several times over, and prints the median speeds as a table.

    compare.py --rounds 3 'shohin=shohin bench -m M.gguf -t 2 -r 1 -o json' \\
                          'llama.cpp=llama-bench -m M.gguf -t 2 -r 1 -o json'

Taking turns spreads a noisy machine's slow minutes over every side. A command prints llama-bench's
JSON, or one object with the keys "prefill" and "decode".
"""

import argparse
import json
import shlex
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator

# By side and test: tokens a second and the share of the limit, from each round.
Results = dict[tuple[str, str], list[tuple[float, float | None]]]


def measure(command: str) -> Iterator[tuple[str, float, float | None]]:
    """Each test's name, its tokens a second and, from shohin, its share of the machine's limit."""
    output = json.loads(subprocess.run(shlex.split(command), check=True, stdout=subprocess.PIPE).stdout)
    if isinstance(output, dict):
        yield from ((test, output[test], None) for test in ["prefill", "decode"] if output[test])
        return
    for row in output:
        if row["n_prompt"]:
            yield "prefill", row["avg_ts"], row.get("int8_share")
        else:
            rows = row.get("n_rows", 1)
            yield "decode" if rows == 1 else f"{rows} rows", row["avg_ts"], row.get("bandwidth_share")


def take_turns(sides: dict[str, str], rounds: int) -> Results:
    """Runs each side's command in every round."""
    results: Results = defaultdict(list)
    for _ in range(rounds):
        for name, command in sides.items():
            for test, rate, share in measure(command):
                print(f"{name}, {test}: {rate:.2f}", file=sys.stderr, flush=True)
                results[name, test].append((rate, share))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("sides", nargs="+", metavar="NAME=COMMAND")
    args = parser.parse_args()

    results = take_turns(dict(side.split("=", 1) for side in args.sides), args.rounds)
    print("| side | test | tokens/s | range | share of the limit |\n|---|---|---|---|---|")
    for (name, test), samples in results.items():
        rates, shares = [rate for rate, _ in samples], [share for _, share in samples if share]
        spread = f"{min(rates):.2f}-{max(rates):.2f}"
        limit = f"{statistics.median(shares):.0%}" if shares else ""
        print(f"| {name} | {test} | {statistics.median(rates):.2f} | {spread} | {limit} |")


if __name__ == "__main__":
    main()
