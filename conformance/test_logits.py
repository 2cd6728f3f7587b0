"""shohin reads files as llama.cpp does, and every packing of one model gives the same bits."""

import ctypes
import subprocess

import gguf
import llama_cpp
import numpy as np
import pytest
from support import BINARY, SMOLLM, TEXT, copy_keys, llama_cpp_logprobs, save, serve, stand_in, twin

# Mean gaps in the top three log-probabilities, in nats. Two builds of llama.cpp differ by 0.02 on
# quantised random weights and by 0.07 on trained ones; leaving out YaRN gives 0.35.
FLOAT, RANDOM, TRAINED = 0.005, 0.1, 0.2


def gap(model, *flags, count=64):
    """Between llama.cpp on `model`, and shohin with these flags or else on the same file."""
    peer = llama_cpp_logprobs(model, count)
    with serve(*(flags or ("-m", model))) as server:
        ours = server.logprobs(peer["tokens"], 100)
    rows = zip(ours, peer["top"], strict=True)
    mean = np.mean(
        [abs(row[int(token)] - value) for row, top in rows for token, value in list(top.items())[:3]]
    )
    print(f"{model.name} {' '.join(flags)}: mean gap {mean:.5f}")
    return mean


@pytest.mark.parametrize("packing", ["q1_0", "q2_0", "q2_0_g128", "pq2_0", "ptq1_0"])
def test_the_twin_answers_in_english(packing):
    command = [
        BINARY,
        "run",
        "-m",
        twin(packing),
        "-p",
        "What is the capital of France?",
        "--temp",
        "0",
        "-n",
        "20",
    ]
    assert "capital of France is Paris" in subprocess.check_output(command, text=True)


def test_the_ternary_packings_give_equal_bits():
    def logprobs(packing):
        with serve("-m", twin(packing)) as server:
            answer = server.post(
                "/completion", prompt=TEXT.read_text()[:300], n_predict=12, n_probs=1000, seed=1
            )
        return answer["completion_probabilities"]

    expected = logprobs("q2_0")
    assert len(expected) == 12
    for packing in ["q2_0_g128", "pq2_0", "ptq1_0"]:
        assert logprobs(packing) == expected, packing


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
    """The tiny qwen3's metadata and norms, with F32 matrices."""
    source = gguf.GGUFReader(stand_in("shaped", "tiny", "--type", "tq2_0"))
    path = tmp_path_factory.mktemp("qwen3") / "tiny-f32.gguf"
    out, random = gguf.GGUFWriter(path, "qwen3"), np.random.default_rng(0)
    copy_keys(source.fields, out, "qwen3.", "tokenizer.")
    for tensor in source.tensors:
        shape = [int(size) for size in reversed(tensor.shape)]
        values = tensor.data if len(shape) == 1 else random.normal(0, shape[1] ** -0.5, shape)
        out.add_tensor(tensor.name, np.array(values, np.float32))
    save(out)
    return path


def test_float_qwen3_with_yarn_agrees(float_qwen3):
    assert gap(float_qwen3, count=200) < FLOAT


@pytest.mark.parametrize(
    ("kind", "file_type"),
    [("BF16", 32), ("Q4_1", 3), ("Q4_K", 15), ("Q5_K", 17), ("Q6_K", 18), ("TQ1_0", 36), ("TQ2_0", 37)],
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
