"""shohin reads files as llama.cpp does, and every packing of one model gives the same bits."""

import ctypes
import subprocess

import gguf
import llama_cpp
import numpy as np
import pytest
from support import (
    BINARY,
    FLOAT,
    RANDOM,
    SMOLLM,
    TRAINED,
    capital_of_france,
    copy_keys,
    float_copy,
    gap,
    sampled_probabilities,
    save,
    serve,
    stand_in,
    twin,
)


@pytest.mark.parametrize("packing", ["q1_0", "q2_0", "q2_0_g128", "pq2_0", "ptq1_0"])
def test_the_twin_answers_in_english(packing):
    assert "capital of France is Paris" in capital_of_france(twin(packing))


def test_the_ternary_packings_give_equal_bits():
    expected = sampled_probabilities(twin("q2_0"))
    for packing in ["q2_0_g128", "pq2_0", "ptq1_0"]:
        assert sampled_probabilities(twin(packing)) == expected, packing


@pytest.mark.parametrize("packing", ["q1_0", "q2_0"])
def test_the_twin_agrees(packing):
    assert gap(twin(packing)) < TRAINED


@pytest.mark.parametrize(("kind", "limit"), [("f16", FLOAT), ("q8_0", TRAINED), ("q4_0", TRAINED)])
def test_smollm_agrees(kind, limit):
    assert gap(stand_in("plain", "135M", "--type", kind)) < limit


@pytest.mark.parametrize("kind", ["f16", "q8_0", "q4_0"])
def test_smollms_safetensors_give_the_bits_of_its_gguf(kind):
    def logprobs(*flags):
        with serve(*flags) as server:
            messages = [{"role": "user", "content": "Name three trees."}]
            body = {"messages": messages, "max_tokens": 8, "seed": 1, "logprobs": True, "top_logprobs": 20}
            return server.post("/v1/chat/completions", **body)["choices"]

    assert logprobs("-hf", SMOLLM, "--weight-type", kind) == logprobs(
        "-m", stand_in("plain", "135M", "--type", kind)
    )


@pytest.mark.parametrize("packing", ["q1_0", "q2_0", "tq2_0"])
def test_low_bit_qwen3_with_yarn_agrees(packing):
    assert gap(stand_in("shaped", "tiny", "--type", packing), count=200) < RANDOM


@pytest.fixture(scope="module")
def float_qwen3(tmp_path_factory):
    path = tmp_path_factory.mktemp("qwen3") / "tiny-f32.gguf"
    return float_copy(stand_in("shaped", "tiny", "--type", "tq2_0"), path)


def test_float_qwen3_with_yarn_agrees(float_qwen3):
    assert gap(float_qwen3, count=200) < FLOAT


@pytest.mark.parametrize(
    ("kind", "file_type"),
    [("BF16", 32), ("Q4_1", 3), ("Q4_K", 15), ("Q5_K", 17), ("Q6_K", 18), ("TQ1_0", 36), ("TQ2_0", 37)]
    + [("Q5_0", 8), ("Q5_1", 9), ("Q2_K", 10), ("Q3_K", 12), ("IQ4_NL", 25), ("IQ4_XS", 30)],
)
def test_what_llama_cpp_quantises_agrees(float_qwen3, kind, file_type):
    path, settings = (
        float_qwen3.with_name(f"tiny-{kind}.gguf"),
        llama_cpp.llama_model_quantize_default_params(),
    )
    settings.ftype = file_type
    assert llama_cpp.llama_model_quantize(bytes(float_qwen3), bytes(path), ctypes.byref(settings)) == 0
    assert f"  {kind} (type" in subprocess.check_output([BINARY, "inspect", path], text=True)
    assert gap(path) < RANDOM


def test_llama_3s_frequency_factors_agree(tmp_path):
    """These factors slow all but the fastest pairs, so ignoring them would show within a few tokens."""
    reader = gguf.GGUFReader(stand_in("plain", "135M", "--type", "f16"))
    out = gguf.GGUFWriter(tmp_path / "scaled.gguf", "llama")
    copy_keys(reader.fields, out, "llama.", "tokenizer.")
    out.add_tensor("rope_freqs.weight", np.linspace(1, 32, 32, dtype=np.float32))
    for tensor in reader.tensors:
        out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    save(out)
    assert gap(tmp_path / "scaled.gguf") < FLOAT
