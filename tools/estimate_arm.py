#!/usr/bin/env python3
"""Estimates the speed of the Arm product kernels from their machine code, and prints a table.

It needs Rust's aarch64-unknown-linux-gnu target, and llvm-cxxfilt and llvm-mca 18 or later.
The loop over one tile is written out and given to llvm-mca, which takes every load to hit the cache.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

# The number of each in `Layout`, and the columns of its tile.
LAYOUTS = {"Q1_0": (0, 128), "Q2_0": (1, 128), "Q4_0": (3, 32), "Q8_0": (5, 32)}
# The parameters of `Neon`, and cores that would run it.
TIERS = {
    "neon": ("false, false", ["apple-m1", "neoverse-n1"]),
    "dotprod": ("true, false", ["apple-m1", "neoverse-n1"]),
    "i8mm": ("true, true", ["apple-m2", "neoverse-v2"]),
}
MULTIPLY_ADDS = {"smlal": 8, "smlal2": 8, "smull": 8, "smull2": 8, "sdot": 16, "smmla": 32}
ITERATIONS = 20


def run(*command: str, given: str = "") -> str:
    return subprocess.run(command, input=given, check=True, stdout=subprocess.PIPE, text=True).stdout


def assembly() -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cpu.s"
        target = ["--release", "--package=shohin-cpu", "--target=aarch64-unknown-linux-gnu"]
        flags = ["-Csymbol-mangling-version=v0", "-Ccodegen-units=1", f"--emit=asm={path}"]
        run("cargo", "rustc", "--quiet", *target, "--", *flags)
        return run("llvm-cxxfilt", given=path.read_text())


def kernel(text: str, tier: str, layout: int, tokens: int) -> tuple[list[str], int] | None:
    """The instructions and labels of one `Pass`, and the strips that it takes at a time, if there is one."""
    name = rf"^\S*enter_with.*Neon<{TIERS[tier][0]}>.*Pass<.*, {layout}, (\d), {tokens}>.*:$"
    start = re.search(name, text, re.MULTILINE)
    if not start:
        return None
    lines = [line.strip() for line in text[start.end() : text.index(".Lfunc_end", start.end())].splitlines()]
    return [line for line in lines if re.match(r"[a-z]|\.LBB", line)], int(start[1])


def products(lines: list[str]) -> int:
    return sum(MULTIPLY_ADDS.get(line.split()[0], 0) for line in lines)


def one_tile(lines: list[str], expected: int) -> list[str]:
    """The smallest loop that multiplies and scales, with inner loops written out to `expected` products."""
    labels = {line[:-1]: index for index, line in enumerate(lines) if line.endswith(":")}
    jumps = [(labels.get(line.split()[-1], index), index + 1) for index, line in enumerate(lines)]
    loops = [(start, end) for start, end in jumps if start < end - 1 and products(lines[start:end])]
    scaling = [(start, end) for start, end in loops if any("scvtf" in line for line in lines[start:end])]
    first, last = min(scaling, key=lambda loop: loop[1] - loop[0])
    inner = [line for start, end in loops if first < start and end < last for line in lines[start:end]]
    more_turns = (expected - products(lines[first:last])) // products(inner) if inner else 0
    tile = lines[first:last]
    for start, end in sorted(loops, reverse=True):
        if first < start and end < last:
            tile[start - first : start - first] = lines[start:end] * more_turns
    assert products(tile) == expected
    return [re.sub(r"\.LBB\w+", "0", line) for line in tile if not line.endswith(":")]


def cycles(lines: list[str], core: str) -> float:
    flags = [
        "-mtriple=aarch64",
        f"-mcpu={core}",
        f"-iterations={ITERATIONS}",
        "-all-views=false",
        "-summary-view",
    ]
    report = run("llvm-mca", *flags, given="\n".join(lines))
    return int(report.split("Total Cycles:")[1].split()[0]) / ITERATIONS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--rows", nargs="+", type=int, choices=[1, 2, 4, 8], default=[1, 4, 8])
    args = parser.parse_args()
    if int(run("llvm-mca", "--version").split("version")[1].split(".")[0]) < 18:
        parser.error("this llvm-mca is older than 18, and has no models of these cores")
    text = assembly()

    print("| Type | Kernels | Rows | Instructions a weight | Products, of vector work | Apple | Neoverse |")
    print("|---|---|---|---|---|---|---|")
    for packing in args.types:
        layout, columns = LAYOUTS[packing]
        for tier, (_, cores) in TIERS.items():
            for tokens in args.rows:
                if not (found := kernel(text, tier, layout, tokens)):
                    continue
                lines, strips = found
                weights = 16 * strips * columns
                tile = one_tile(lines, weights * tokens)
                dots = [line for line in tile if products([line])]
                vector = [line for line in tile if re.match(r"(?!ld|st)\S+\s+v\d", line)]
                rates = [f"{weights * tokens / cycles(tile, core):.1f}" for core in cores]
                counts = [f"{len(tile) / weights:.2f}", f"{len(dots) / len(vector):.0%}"]
                print("|", " | ".join([packing, f"`{tier}`", str(tokens), *counts, *rates]), "|")


if __name__ == "__main__":
    main()
