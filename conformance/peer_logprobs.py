"""Prints, as JSON, a text's first tokens and llama.cpp's ten likeliest after each.

The arguments are MODEL TEXT COUNT. It is a program of its own, so that a crash in llama.cpp fails one test.
"""

import json
import sys
from pathlib import Path

import llama_cpp
import numpy as np


def main(model_path: str, text_path: str, count: int) -> None:
    # llama.cpp's AMX kernels for Q4_0 and Q8_0 can die of an illegal instruction, so nothing is repacked.
    defaults = llama_cpp.llama_cpp.llama_model_default_params()
    defaults.use_extra_bufts = False
    llama_cpp.llama_cpp.llama_model_default_params = lambda: defaults

    model = llama_cpp.Llama(
        model_path,
        n_ctx=count + 8,
        n_threads=2,
        n_threads_batch=2,
        flash_attn=True,
        logits_all=True,
        verbose=False,
    )
    tokens = model.tokenize(Path(text_path).read_bytes(), add_bos=False)[:count]
    model.eval(tokens)
    rows = model.scores[: len(tokens)].astype(np.float64)
    rows -= np.logaddexp.reduce(rows, axis=1, keepdims=True)
    perplexity = float(np.exp(-rows[np.arange(len(tokens) - 1), tokens[1:]].mean()))
    top = [{int(token): row[token] for token in np.argsort(-row)[:10]} for row in rows]
    print(json.dumps({"tokens": tokens, "perplexity": perplexity, "top": top}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
