"""Hybrid and rotated models, against llama.cpp and the published tensor tables."""

import os
import subprocess

import gguf
import numpy as np
import pytest
from support import (
    BINARY,
    FLOAT,
    RANDOM,
    TRAINED,
    capital_of_france,
    float_copy,
    gap,
    reference_data,
    sampled_probabilities,
    stand_in,
)

DATA = reference_data()


def tiny_hybrid(packing, block):
    """Six value heads on two key heads."""
    return stand_in("shaped", "tiny-hybrid", "--type", packing, "--hadamard", str(block))


@pytest.mark.parametrize(("packing", "block"), [("q1_0", 0), ("q2_0", 0), ("q2_0", 256)])
def test_low_bit_hybrids_agree(packing, block):
    assert gap(tiny_hybrid(packing, block), count=200) < RANDOM


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("block", [0, 128])
def test_float_hybrids_agree(block, tied, tmp_path):
    path = tmp_path / f"hybrid-f32-hadamard-{block}{'-tied' * tied}.gguf"
    assert gap(float_copy(tiny_hybrid("tq2_0", block), path, tied), count=200) < FLOAT


def test_the_rotated_twin_talks_and_agrees_with_equal_bits_in_every_packing():
    first, *others = (
        stand_in("twin", "135M", "--type", packing, "--hadamard", "64")
        for packing in ["q2_0", "pq2_0", "ptq1_0"]
    )
    assert gap(first) < TRAINED
    assert all("capital of France is Paris" in capital_of_france(model) for model in [first, *others])
    assert [sampled_probabilities(model) for model in others] == [sampled_probabilities(first)] * 2


SHAPE_27B = {
    "block_count": 64,
    "context_length": 262144,
    "embedding_length": 5120,
    "feed_forward_length": 17408,
    "attention.head_count": 24,
    "attention.head_count_kv": 4,
    "attention.key_length": 256,
    "attention.value_length": 256,
    "rope.dimension_count": 64,
    "full_attention_interval": 4,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.group_count": 16,
    "ssm.time_step_rank": 48,
    "ssm.inner_size": 6144,
}


def add_rotation(out, names):
    widths = [5120, 6144, 17408]
    assert len(names) == 401
    out.add_uint32("prism.hadamard.version", 1)
    out.add_uint32("prism.hadamard.block_size", 1024)
    out.add_string("prism.hadamard.transform", "normalized-sylvester-walsh-hadamard")
    out.add_string("prism.hadamard.axis", "input-last-dimension")
    out.add_string("prism.hadamard.sign_mode", "explicit")
    out.add_array("prism.hadamard.sign_widths", widths)
    out.add_array("prism.hadamard.sign_values", [1, -1] * (sum(widths) // 2))
    out.add_array("prism.hadamard.weight_names", names)
    out.add_array("prism.hadamard.inverse_weight_names", ["token_embd.weight"])
    out.add_bool("prism.hadamard.gdn_v_grouped", True)


def hollow_27b(path, rows, rotated):
    """A file with this tensor table, and a hole where the weights would be."""
    out = gguf.GGUFWriter(path, "qwen35")
    for key, value in SHAPE_27B.items():
        out.add_uint32(f"qwen35.{key}", value)
    out.add_float32("qwen35.attention.layer_norm_rms_epsilon", 1e-6)
    if rotated:
        add_rotation(out, rotated)
    for name, dims, kind, _, size in rows:
        shape = [int(dim) for dim in reversed(dims.split(","))]
        out.add_tensor_info(name, shape, np.dtype(np.float32), int(size), raw_dtype=int(kind))
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    os.truncate(path, -(-path.stat().st_size // 32) * 32 + int(rows[-1][3]) + int(rows[-1][4]))
    return subprocess.run([BINARY, "inspect", path], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("table", ["Bonsai-27B-Q1_0", "Ternary-Bonsai-2-27B-PTQ1_0"])
def test_the_real_tensor_tables_map_with_nothing_missing_or_left_over(table, tmp_path):
    rows = [line.split("\t") for line in (DATA / f"tensors-{table}.tsv").read_text().splitlines()[2:]]
    assert len(rows) == 851
    rotated = [name for name, _, kind, *_ in rows if kind == "143" and name != "token_embd.weight"]
    whole = hollow_27b(tmp_path / "whole.gguf", rows, rotated)
    assert whole.returncode == 0, whole.stderr
    assert "recurrent state: 149.62 MiB" in whole.stdout and "KV cache: 64.00 KiB a token" in whole.stdout

    short = hollow_27b(tmp_path / "short.gguf", rows[:-1], rotated)
    assert short.returncode == 1 and rows[-1][0] in short.stderr
