#!/usr/bin/env python3
"""Prints llama.cpp's speed on a model, through its Python package, in the form that compare.py reads."""

import argparse
import json
import random
import time

import llama_cpp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", required=True, help="the model")
    parser.add_argument("-p", type=int, default=512, help="tokens to read")
    parser.add_argument("-n", type=int, default=128, help="tokens to decode")
    parser.add_argument("-t", type=int, default=2, help="threads")
    args = parser.parse_args()

    model = llama_cpp.Llama(
        args.m,
        n_ctx=args.p + args.n + 8,
        n_threads=args.t,
        n_threads_batch=args.t,
        flash_attn=True,
        verbose=False,
    )

    def rate(steps: int, rows: int) -> float:
        model.reset()
        start = time.perf_counter()
        for _ in range(steps):
            model.eval(random.sample(range(model.n_vocab()), rows))
        return steps * rows / (time.perf_counter() - start)

    # The file is mapped, so the first step pays for reading it.
    rate(1, 1)
    print(json.dumps({"prefill": args.p and rate(1, args.p), "decode": args.n and rate(args.n, 1)}))


if __name__ == "__main__":
    main()
