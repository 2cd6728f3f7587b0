#!/usr/bin/env python3
"""Times the 27B's vision projector and MiniLM's embeddings, in turn with llama.cpp on the same files.

shohin is timed over HTTP, and llama.cpp through its library. Run it with tools/ on PYTHONPATH.
"""

import argparse
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import checkpoints
import llama_cpp
import numpy as np
from peer_context import Context
from peer_images import MARKER, Projector
from support import BINARY, MINILM, TEXT, serve
from test_images import encoded, message, noise

from make_model import CACHE

TOWER_27B = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
}
# A token covers 32 by 32 pixels, so this makes 1,024.
IMAGE_SIDE = 1024


def take_turns(
    name: str, ours: Callable[[int], object], theirs: Callable[[int], object], rounds: int
) -> None:
    """Prints a row of median seconds. Each side is given the number of the round."""
    seconds: list[list[float]] = [[], []]
    for turn in range(rounds):
        for side, times in zip([ours, theirs], seconds, strict=True):
            start = time.perf_counter()
            side(turn)
            times.append(time.perf_counter() - start)
    shohin, peer = map(statistics.median, seconds)
    print(f"| {name} | {shohin:.2f} | {peer:.2f} | {peer / shohin:.2f}x |", flush=True)


def wide_model() -> Path:
    """The 27B's projector, beside a model that is as wide as the 27B and otherwise tiny."""
    path = CACHE / "wide/model.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        model = checkpoints.random_multimodal(TOWER_27B, hidden_size=5120, max_position_embeddings=4096)
        with tempfile.TemporaryDirectory() as folder:
            checkpoints.save_multimodal(model.half(), Path(folder))
            subprocess.run([BINARY, "convert", folder, "--type", "q8_0", "-o", path], check=True)
    return path


def images(threads: int, rounds: int) -> None:
    model = wide_model()
    projector_path = model.with_name("mmproj-model.gguf")
    peer = Projector(projector_path, Context(model), threads)
    # A picture that came again would be found in the cache.
    pictures = [noise(IMAGE_SIDE, IMAGE_SIDE, seed) for seed in range(rounds)]
    messages = [message([encoded(picture)]) for picture in pictures]
    with serve("-m", model, "-t", str(threads), "--device", "cpu") as server:
        server.chat(("user", "Hello"))
        before = server.resident_mebibytes()
        take_turns(
            "An image of 1,024 tokens",
            lambda turn: server.post("/v1/chat/completions", messages=[messages[turn]], max_tokens=1),
            lambda turn: peer.encode(peer.chunks(MARKER, [np.array(pictures[turn])])),
            rounds,
        )
        beyond = server.resident_mebibytes(peak=True) - before - projector_path.stat().st_size / 2**20
        print(f"| Its peak MiB, beyond the projector's weights | {beyond:.0f} | | |")


def embeddings(kind: str, threads: int, rounds: int) -> None:
    words = TEXT.read_text().split()
    texts = [" ".join((2 * words)[start : start + 100]) for start in range(64)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "minilm.gguf"
        subprocess.run([BINARY, "convert", "-q", MINILM, "--type", kind, "-o", path], check=True)
        peer = llama_cpp.Llama(
            str(path), embedding=True, n_threads=threads, n_threads_batch=threads, verbose=False
        )
        with serve("-m", path, "-t", str(threads), "--device", "cpu") as server:
            take_turns(
                f"MiniLM in {kind.upper()}, 64 texts of 100 words",
                lambda _: server.post("/v1/embeddings", input=texts),
                lambda _: peer.embed(texts),
                rounds,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Seconds for | shohin | llama.cpp | Ratio |\n|---|---|---|---|")
    for kind in ["f16", "q8_0"]:
        embeddings(kind, args.threads, args.rounds)
    images(args.threads, args.rounds)


if __name__ == "__main__":
    main()
