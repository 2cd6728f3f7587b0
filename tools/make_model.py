#!/usr/bin/env python3
"""Writes stand-ins for Bonsai models with the reference `gguf` writer.

  plain 135M OUT --type q4_0    SmolLM2-Instruct as it is (f16, q8_0, q4_0): a drafter, a baseline.
  twin  135M OUT --type q2_0    The same trained model rebuilt from ternary or binary weights only.
  shaped 8b  OUT --type q2_0    Random weights in a Bonsai model's exact shape, for speed and memory.

A twin carries K copies of every activation, and writes each weight as a sum of K ternary (or
binary) digits, one per copy. It has K*K times the weights of its source and computes nearly the
same function, so it talks, has a meaningful perplexity, and accepts a real drafter's guesses at a
real rate, through the low-bit kernels alone. With the default K=4, the 135M twin is the size of
Bonsai 1.7B and the 360M twin (5.2 billion weights) lies between Bonsai 4B and 8B; q1_0 needs K=6
for like quality. Random weights are no use for measuring acceptance or quality.

As in Bonsai, 128 weights share one scale, so the same arguments give the same weights in q2_0,
q2_0_g128, pq2_0 and ptq1_0. tq2_0 has one scale per 256, and is here for speed comparisons.
`--hadamard B` stores the weights rotated, as Bonsai 2 does; a twin takes B=64.
"""

import argparse
import hashlib
import json
import os
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

from model_writer import GROUP, LOW_BIT, PLAIN, Array, Model, Q

CACHE = Path(os.environ.get("SHOHIN_CI_CACHE", Path.home() / ".cache/shohin-ci"))


def source(size: str, *more: str) -> Path:
    """The folder with SmolLM2's tokenizer and `more` of its files. By name, as a mirror may list none."""
    for name in ["tokenizer.json", "tokenizer_config.json", *more]:
        path = hf_hub_download(f"HuggingFaceTB/SmolLM2-{size}-Instruct", name)
    return Path(path).parent


def bf16_reader(path: Path) -> Callable[[str], Array]:
    raw = np.memmap(path, np.uint8, "r")
    start = 8 + struct.unpack("<Q", bytes(raw[:8]))[0]
    index = json.loads(bytes(raw[8:start]))

    def read(name: str) -> Array:
        begin, end = index[name]["data_offsets"]
        return (
            (raw[start + begin : start + end].view("<u2").astype("<u4") << 16)
            .view("<f4")
            .reshape(index[name]["shape"])
        )

    return read


def digits(weights: Array, copies: int, bits: int) -> tuple[Array, Array]:
    """Codes and scales over `copies` repeats of the columns: each repeat refines what is left."""
    left = np.ascontiguousarray(weights.T)
    groups: Array = (np.arange(len(left) * copies) % len(left)).reshape(-1, GROUP)
    codes, scales = [], []
    for columns in groups:
        part = left[columns]
        scale = (
            (np.abs(part).max(axis=0) * (2 / 3 if bits == 2 else 1 / 2)).astype(np.float16).astype(np.float32)
        )
        digit = (
            np.clip(np.rint(part / np.maximum(scale, 1e-20)), -1, 1)
            if bits == 2
            else np.where(part < 0, -1, 1)
        )
        left[columns] = part - digit * scale
        codes.append((digit + 1 if bits == 2 else digit > 0).astype(np.uint8))
        scales.append(scale)
    return np.concatenate(codes).T, np.stack(scales, axis=1)


def smollm(size: str, path: Path, kind: str, copies: int, hadamard: int) -> None:
    folder = source(size, "config.json", "model.safetensors")
    config, read = json.loads((folder / "config.json").read_text()), bf16_reader(folder / "model.safetensors")
    width, heads, kv_heads = (
        config["hidden_size"],
        config["num_attention_heads"],
        config["num_key_value_heads"],
    )
    if kind in LOW_BIT and width * copies % GROUP:
        raise SystemExit(f"{width} x {copies} copies is no multiple of {GROUP}: choose another --copies")
    model = Model(path, "llama", kind, hadamard)
    model.keys(
        {
            "block_count": config["num_hidden_layers"],
            "context_length": config["max_position_embeddings"],
            "embedding_length": width * copies,
            "feed_forward_length": config["intermediate_size"] * copies,
            "attention.head_count": heads * copies,
            "attention.head_count_kv": kv_heads * copies,
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": float(config["rope_theta"]),
            "rope.dimension_count": width // heads,
        }
    )
    model.tokenizer(folder)

    def matrix(name: str, weights: Array, row_copies: int = copies) -> None:
        if kind in PLAIN:
            return model.floats(name, weights, PLAIN[kind])
        codes, scales = digits(model.fold(name, weights, copies), copies, model.bits)
        model.low_bit(name, np.tile(codes, (row_copies, 1)), np.tile(scales, (row_copies, 1)))

    def pair_rope_rows(weights: Array, count: int) -> Array:
        return weights.reshape(count, 2, -1, width).swapaxes(1, 2).reshape(weights.shape)

    embedding = read("model.embed_tokens.weight")
    table = model.fold("token_embd.weight", embedding, copies)
    model.floats("token_embd.weight", np.tile(table, copies), Q.F16 if kind == "f16" else Q.Q8_0)
    model.floats("output_norm.weight", np.tile(read("model.norm.weight"), copies))
    if kind in LOW_BIT:
        matrix("output.weight", embedding, row_copies=1)
    for i in range(config["num_hidden_layers"]):

        def layer(name: str, i: int = i) -> Array:
            return read(f"model.layers.{i}.{name}.weight")

        model.floats(f"blk.{i}.attn_norm.weight", np.tile(layer("input_layernorm"), copies))
        model.floats(f"blk.{i}.ffn_norm.weight", np.tile(layer("post_attention_layernorm"), copies))
        matrix(f"blk.{i}.attn_q.weight", pair_rope_rows(layer("self_attn.q_proj"), heads))
        matrix(f"blk.{i}.attn_k.weight", pair_rope_rows(layer("self_attn.k_proj"), kv_heads))
        matrix(f"blk.{i}.attn_v.weight", layer("self_attn.v_proj"))
        matrix(f"blk.{i}.attn_output.weight", layer("self_attn.o_proj"))
        for part in ("gate", "up", "down"):
            matrix(f"blk.{i}.ffn_{part}.weight", layer(f"mlp.{part}_proj"))
    model.save()


# name: (layers, width, ffn, heads, kv heads, vocabulary, tied output, DeltaNet key and value heads)
SHAPES = {
    "tiny": (2, 256, 512, 4, 2, 49152, True, None),
    "1.7b": (28, 2048, 6144, 16, 8, 151669, True, None),
    "4b": (36, 2560, 9728, 32, 8, 151669, True, None),
    "8b": (36, 4096, 12288, 32, 8, 151669, False, None),
    "tiny-hybrid": (4, 256, 512, 4, 2, 49152, False, (2, 6)),
    "2b": (24, 2048, 6144, 8, 2, 248320, True, (16, 16)),
    "9b": (32, 4096, 12288, 16, 4, 248320, False, (16, 32)),
    "27b": (64, 5120, 17408, 24, 4, 248320, False, (16, 48)),
}


def shaped(name: str, path: Path, kind: str, seed: int, hadamard: int) -> None:
    layers, width, ffn, heads, kv_heads, vocabulary, tied, hybrid = SHAPES[name]
    rng, model = np.random.default_rng(seed), Model(path, "qwen35" if hybrid else "qwen3", kind, hadamard)
    (key_heads, value_heads), head, state = hybrid or (0, 0), 256 if hybrid else 128, 128
    model.keys(
        {
            "block_count": layers,
            "embedding_length": width,
            "feed_forward_length": ffn,
            "attention.head_count": heads,
            "attention.head_count_kv": kv_heads,
            "attention.key_length": head,
            "attention.value_length": head,
            "attention.layer_norm_rms_epsilon": 1e-6,
        }
    )
    model.keys(
        {
            "context_length": 262144,
            "rope.freq_base": 1e7,
            "rope.dimension_count": 64,
            "rope.dimension_sections": [11, 11, 10, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": state,
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * state,
        }
        if hybrid
        else {
            "context_length": 65536,
            "rope.freq_base": 1e6,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 4.0,
            "rope.scaling.original_context_length": 16384,
        }
    )
    model.tokenizer(source("135M"), vocabulary)

    def matrix(name: str, rows: int, cols: int) -> None:
        codes = rng.integers(0, model.bits + 1, (rows, cols), np.uint8)
        model.low_bit(f"{name}.weight", codes, rng.uniform(0.5, 1.5, (rows, cols // GROUP)) / np.sqrt(cols))
        if hadamard:
            model.declare_folded(f"{name}.weight", cols)

    def norm(name: str, size: int) -> None:
        model.floats(f"{name}.weight", rng.uniform(0.7, 1.3, size))

    matrix("token_embd", vocabulary, width)
    norm("output_norm", width)
    if not tied:
        matrix("output", vocabulary, width)
    for i in range(layers):
        blk = f"blk.{i}"
        norm(f"{blk}.attn_norm", width)
        if hybrid and i % 4 != 3:
            channels = (2 * key_heads + value_heads) * state
            matrix(f"{blk}.attn_qkv", channels, width)
            matrix(f"{blk}.attn_gate", value_heads * state, width)
            for gate in ("alpha", "beta"):
                if hadamard:
                    model.floats(
                        f"{blk}.ssm_{gate}.weight", rng.normal(0, width**-0.5, (value_heads, width)), Q.BF16
                    )
                else:
                    matrix(f"{blk}.ssm_{gate}", value_heads, width)
            model.floats(f"{blk}.ssm_conv1d.weight", rng.normal(0, 0.5, (channels, 4)))
            model.floats(f"{blk}.ssm_dt.bias", rng.normal(-2, 0.5, value_heads))
            model.floats(f"{blk}.ssm_a", -rng.uniform(0.1, 2, value_heads))
            norm(f"{blk}.ssm_norm", state)
            matrix(f"{blk}.ssm_out", width, value_heads * state)
        else:
            matrix(f"{blk}.attn_q", heads * head * (2 if hybrid else 1), width)
            matrix(f"{blk}.attn_k", kv_heads * head, width)
            matrix(f"{blk}.attn_v", kv_heads * head, width)
            norm(f"{blk}.attn_q_norm", head)
            norm(f"{blk}.attn_k_norm", head)
            matrix(f"{blk}.attn_output", width, heads * head)
        norm(f"{blk}.post_attention_norm" if hybrid else f"{blk}.ffn_norm", width)
        matrix(f"{blk}.ffn_gate", ffn, width)
        matrix(f"{blk}.ffn_up", ffn, width)
        matrix(f"{blk}.ffn_down", width, ffn)
    model.save()


def stand_in(*arguments: str) -> Path:
    """The model for such a command line without its OUT, made once for each version of this script."""
    script = Path(__file__)
    version = hashlib.sha256(script.read_bytes() + script.with_name("model_writer.py").read_bytes())
    name = "-".join(argument.lstrip("-") for argument in arguments)
    path = CACHE / f"models-{version.hexdigest()[:12]}" / f"{name}.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        subprocess.run([sys.executable, script, *arguments[:2], partial, *arguments[2:]], check=True)
        partial.rename(path)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["plain", "twin", "shaped"])
    parser.add_argument("size", help=f"135M, 360M or 1.7B; for shaped: {', '.join(SHAPES)}")
    parser.add_argument("out", type=Path)
    parser.add_argument("--type", required=True, choices=[*LOW_BIT, *PLAIN])
    parser.add_argument("--copies", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hadamard", type=int, default=0, metavar="B")
    args = parser.parse_args()
    if (args.what == "plain") != (args.type in PLAIN):
        parser.error(f"plain takes {', '.join(PLAIN)}; twin and shaped take {', '.join(LOW_BIT)}")
    if (args.what == "plain" and args.hadamard) or (args.what == "twin" and args.type == "tq2_0"):
        parser.error("plain takes no --hadamard, and a twin cannot be tq2_0")
    if args.what == "shaped":
        shaped(args.size, args.out, args.type, args.seed, args.hadamard)
    else:
        smollm(args.size, args.out, args.type, args.copies if args.what == "twin" else 1, args.hadamard)


if __name__ == "__main__":
    main()
