#!/usr/bin/env python3
"""Measures shohin against llama.cpp on stand-ins, and makes the table and chart of docs/performance.md.

It needs `cargo build --release`, the packages in conformance/requirements.txt, and 8 GB for the models.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

from bench_serving import GREEDY, PROMPTS, chat, total
from compare import Results, measure, take_turns
from make_model import stand_in

TOOLS = Path(__file__).resolve().parent
BINARY = TOOLS.parent / "target/release/shohin"
SHAPES = [
    ("8B ternary", "8b", "q2_0"),
    ("8B 1-bit", "8b", "q1_0"),
    ("1.7B ternary", "1.7b", "q2_0"),
    ("2B hybrid, ternary", "2b", "q2_0"),
]


@dataclass
class Row:
    name: str
    ours: float
    theirs: float
    share: float | None


def summarise(name: str, results: Results, test: str) -> Row:
    ours, theirs = ([rate for rate, _ in results[side, test]] for side in ["shohin", "llama.cpp"])
    shares = [share for _, share in results["shohin", test] if share]
    return Row(
        name,
        statistics.median(ours),
        statistics.median(theirs),
        statistics.median(shares) if shares else None,
    )


def llama_cpp(model: Path, prompt: int, threads: int) -> str:
    """It is given fewer tokens than shohin, since it is slow."""
    script = TOOLS / "bench_llama_cpp.py"
    return shlex.join(map(str, [sys.executable, script, "-m", model, "-p", prompt, "-n", 8, "-t", threads]))


def shaped(threads: int, rounds: int) -> Iterator[Row]:
    for name, shape, packing in SHAPES:
        model = stand_in("shaped", shape, "--type", packing)
        flags = f"--device cpu -p 128 -n 32 -t {threads} -r 1 -o json"
        ours = f"{shlex.join(map(str, [BINARY, 'bench', '-m', model]))} {flags}"
        results = take_turns({"shohin": ours, "llama.cpp": llama_cpp(model, 32, threads)}, rounds)
        yield summarise(f"{name}, prefill", results, "prefill")
        yield summarise(f"{name}, decoding", results, "decode")


def speculative(threads: int, rounds: int) -> Row:
    """Whole answers to code prompts, two a round, against llama.cpp's plain decoding."""
    model = stand_in("twin", "360M", "--type", "q2_0")
    flags = [
        "-m",
        model,
        "-md",
        stand_in("plain", "135M", "--type", "q8_0"),
        "-t",
        threads,
        "--device",
        "cpu",
    ]
    results: Results = {("shohin", "decode"): [], ("llama.cpp", "decode"): []}
    command = list(map(str, [BINARY, "serve", "--port", 0, *flags]))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            url = next((line.split()[-1] for line in server.stderr if line.startswith("listening on")), None)
            if not url:
                sys.exit(f"the server did not start: {shlex.join(command)}")
            # A full pipe would stall the server.
            server.stderr.close()
            for turn in range(rounds):
                prompts = [PROMPTS["code"][(2 * turn + index) % len(PROMPTS["code"])] for index in range(2)]
                answers = [chat(url, prompt, GREEDY | {"max_tokens": 128}) for prompt in prompts]
                # The first token of an answer comes with its prompt.
                tokens = total(answers, "predicted_n") - len(answers)
                results["shohin", "decode"].append((1000 * tokens / total(answers, "predicted_ms"), None))
                results["llama.cpp", "decode"] += [
                    (rate, None) for _, rate, _ in measure(llama_cpp(model, 0, threads))
                ]
        finally:
            server.kill()
    return summarise("360M twin, code; only shohin drafts", results, "decode")


def draw(rows: list[Row], threads: int, path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([row.name for row in rows], [row.ours / row.theirs for row in rows], color="#3f7d58")
    labels = [
        f"{row.ours / row.theirs:.1f}x  ({row.ours:.1f} against {row.theirs:.1f} tokens/s)" for row in rows
    ]
    axes.bar_label(bars, labels, padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=1)
    axes.margins(x=0.85)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"Speed over llama.cpp's, on {threads} threads, with stand-in weights", fontsize=11)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=TOOLS.parent / "docs/speed.png")
    args = parser.parse_args()
    if not BINARY.exists():
        parser.error(f"there is no {BINARY}; run `cargo build --release`")

    rows = [*shaped(args.threads, args.rounds), speculative(args.threads, args.rounds)]
    print("| Test | shohin | llama.cpp | Ratio |\n|---|---|---|---|")
    for row in rows:
        share = f" ({row.share:.0%})" if row.share else ""
        print(f"| {row.name} | {row.ours:.1f}{share} | {row.theirs:.1f} | {row.ours / row.theirs:.1f}x |")
    draw(rows, args.threads, args.chart)


if __name__ == "__main__":
    main()
