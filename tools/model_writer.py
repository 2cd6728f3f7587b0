"""Writes a model's GGUF file in any of Bonsai's packings. It shares no code with the engine that reads it."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import gguf
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Q = gguf.GGMLQuantizationType
GROUP = 128
# name: (ggml type id, weights a block, bytes a block)
LOW_BIT = {
    "q1_0": (41, 128, 18),
    "q2_0": (42, 64, 18),
    "q2_0_g128": (42, 128, 34),
    "pq2_0": (142, 128, 34),
    "ptq1_0": (143, 128, 28),
    "tq2_0": (35, 256, 66),
}
PLAIN = {"f16": Q.F16, "q8_0": Q.Q8_0, "q4_0": Q.Q4_0}


def pack_bits(codes: Array, bits: int) -> Array:
    """Joins the last axis of `codes` into one byte, lowest bits first."""
    packed = codes[..., 0].copy()
    for i in range(1, codes.shape[-1]):
        packed |= codes[..., i] << (i * bits)
    return packed


def pack_base3(codes: Array, digits: int) -> Array:
    """Packs blocks of `digits` x n codes into n bytes each; a byte's digits lie n apart."""
    planes = codes.reshape(len(codes), digits, -1)
    value: Any = sum(planes[:, i].astype(np.uint16) * 3 ** (4 - i) for i in range(digits))
    return ((value * 256 + 242) // 243).astype(np.uint8)


def pack_blocks(kind: str, codes: Array, scales: Array) -> Array:
    """`codes`: [blocks, weights a block]; `scales`: [blocks]. Returns [blocks, bytes a block]."""
    count, scale = len(codes), scales.astype("<f2")[:, None].view(np.uint8)
    if kind == "q1_0":
        parts = [scale, pack_bits(codes.reshape(count, -1, 8), 1)]
    elif kind == "ptq1_0":
        parts = [
            pack_base3(codes[:, :80], 5),
            pack_base3(codes[:, 80:120], 5),
            pack_base3(codes[:, 120:], 4),
            scale,
        ]
    elif kind == "tq2_0":
        parts = [pack_bits(codes.reshape(count, 2, 4, 32).swapaxes(2, 3), 2).reshape(count, -1), scale]
    else:
        parts = [scale, pack_bits(codes.reshape(count, -1, 4), 2)]
    return np.concatenate(parts, axis=1)


class Model:
    """Collects one file's metadata and tensors."""

    def __init__(self, path: Path, arch: str, kind: str, hadamard: int) -> None:
        self.out, self.arch, self.kind = gguf.GGUFWriter(path, arch, use_temp_file=True), arch, kind
        self.hadamard = hadamard
        self.signs: dict[int, Array] = {}
        self.folded: list[str] = []
        if kind in LOW_BIT:
            self.type_id, self.block, size = LOW_BIT[kind]
            self.bits = 1 if kind == "q1_0" else 2
            gguf.GGML_QUANT_SIZES[self.type_id] = (self.block, size)

    def declare_folded(self, name: str, width: int, copies: int = 1) -> Array:
        """Lists `name` as stored rotated, and returns the signs of one copy of its input."""
        signs = np.random.default_rng(width).choice([-1, 1], width)
        self.signs[width * copies] = np.tile(signs, copies)
        self.folded.append(name)
        return signs

    def fold(self, name: str, weights: Array, copies: int) -> Array:
        if not self.hadamard:
            return weights
        size, signs = self.hadamard, self.declare_folded(name, weights.shape[1], copies)
        rotation = np.array(
            [[(-1) ** (r & c).bit_count() for c in range(size)] for r in range(size)]
        ) / np.sqrt(size)
        return ((weights * signs).reshape(-1, size) @ rotation).reshape(weights.shape).astype(np.float32)

    def hadamard_keys(self) -> None:
        out, prefix, tied = self.out, "prism.hadamard.", "output.weight" not in self.folded
        out.add_uint32(prefix + "version", 2 if tied else 1)
        out.add_uint32(prefix + "block_size", self.hadamard)
        out.add_string(prefix + "transform", "normalized-sylvester-walsh-hadamard")
        out.add_string(prefix + "axis", "input-last-dimension")
        out.add_string(prefix + "sign_mode", "explicit")
        out.add_array(prefix + "sign_widths", list(self.signs))
        out.add_array(prefix + "sign_values", np.concatenate(list(self.signs.values())).tolist())
        out.add_array(prefix + "weight_names", [name for name in self.folded if name != "token_embd.weight"])
        out.add_array(prefix + "inverse_weight_names", ["token_embd.weight"])
        if tied:
            out.add_bool(prefix + "tied_output", True)
        if self.arch == "qwen35":
            out.add_bool(prefix + "gdn_v_grouped", True)

    def keys(self, values: dict[str, Any]) -> None:
        add = {
            int: self.out.add_uint32,
            float: self.out.add_float32,
            str: self.out.add_string,
            list: self.out.add_array,
        }
        for key, value in values.items():
            add[type(value)](f"{self.arch}.{key}", value)

    def floats(self, name: str, values: Array, kind: int = Q.F32) -> None:
        self.out.add_tensor(name, gguf.quantize(np.asarray(values, np.float32), kind), raw_dtype=kind)

    def low_bit(self, name: str, codes: Array, scales: Array) -> None:
        """`codes`: [rows, cols] of 0/1 (binary) or 0/1/2 (ternary); `scales`: [rows, cols / 128]."""
        scales = scales[:, np.arange(0, codes.shape[1], self.block) // GROUP]
        blocks = pack_blocks(self.kind, codes.reshape(-1, self.block), scales.ravel())
        self.out.add_tensor(name, blocks.reshape(len(codes), -1), raw_dtype=self.type_id)

    def tokenizer(self, folder: Path, size: int = 0) -> None:
        spec = json.loads((folder / "tokenizer.json").read_text())
        special = {token["id"] for token in spec["added_tokens"]}
        tokens = sorted(spec["model"]["vocab"], key=spec["model"]["vocab"].get)
        tokens += [f"tok{i}" for i in range(len(tokens), size)]
        self.out.add_tokenizer_model("gpt2")
        self.out.add_tokenizer_pre("smollm")
        self.out.add_token_list(tokens)
        self.out.add_token_types([3 if i in special else 1 for i in range(len(tokens))])
        self.out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]])
        self.out.add_bos_token_id(1)
        self.out.add_eos_token_id(2)
        self.out.add_add_bos_token(False)
        self.out.add_chat_template(
            json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
        )

    def save(self) -> None:
        if self.hadamard:
            self.hadamard_keys()
        self.out.write_header_to_file()
        self.out.write_kv_data_to_file()
        self.out.write_tensors_to_file()
        self.out.close()
