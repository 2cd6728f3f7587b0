"""Embeddings: the real MiniLM against sentence-transformers, and a tiny `qwen3` against transformers."""

import subprocess

import checkpoints
import llama_cpp
import numpy as np
import ollama
import openai
import pytest
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from support import BINARY, MINILM, TEXT, serve
from test_tokenizers import SAMPLES

TEXTS = ["A bonsai is a small tree.", "x", TEXT.read_text()[:900], *(sample[:200] for sample in SAMPLES)]


@pytest.fixture(scope="module")
def server():
    with serve("-hf", MINILM) as server:
        yield server


@pytest.fixture(scope="module")
def reference():
    # By name, as a mirror may list no files.
    for name in ["modules.json", "1_Pooling/config.json", "sentence_bert_config.json"]:
        hf_hub_download(MINILM, name)
    return SentenceTransformer(MINILM, device="cpu")


def embed(server, texts, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
    return np.array(
        [one.embedding for one in client.embeddings.create(model="", input=texts, **options).data]
    )


def least_cosine(found, expected):
    found, expected = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in [found, expected])
    return (found * expected).sum(1).min()


def test_minilm_matches_sentence_transformers_in_any_batch_and_api(server, reference):
    vectors = embed(server, TEXTS)
    print(f"least cosine {(cosine := least_cosine(vectors, reference.encode(TEXTS))):.6f}")
    assert cosine >= 0.999
    assert np.array_equal(vectors, [embed(server, text)[0] for text in TEXTS])
    assert np.array_equal(vectors, np.float32(embed(server, TEXTS, encoding_format="float")))
    assert np.array_equal(vectors, np.float32(ollama.Client(server.url).embed("minilm", TEXTS).embeddings))
    assert least_cosine(embed(server, TEXTS, dimensions=64), vectors[:, :64]) > 0.99999


def test_a_long_text_is_refused_unless_the_request_asks_for_a_cut(server, reference):
    text = TEXT.read_text() * 3
    with pytest.raises(openai.BadRequestError, match="256"):
        embed(server, text)
    cut = ollama.Client(server.url).embed("minilm", text, truncate=True).embeddings
    assert least_cosine(np.array(cut), reference.encode([text])) >= 0.999


def test_llama_cpp_reads_the_converted_minilm_alike(server, tmp_path):
    subprocess.run([BINARY, "convert", MINILM, "-o", path := tmp_path / "minilm.gguf"], check=True)
    theirs = np.array(llama_cpp.Llama(str(path), embedding=True, verbose=False).embed(TEXTS[:3]))
    with serve("-m", path) as converted:
        assert least_cosine(embed(converted, TEXTS[:3]), theirs) >= 0.9999
    assert least_cosine(embed(server, TEXTS[:3]), theirs) >= 0.999


@pytest.mark.parametrize("pooling", ["last", "mean"])
def test_a_qwen3_model_pools_its_final_hidden_states(pooling, tmp_path):
    model, tokens = checkpoints.random_model("qwen3"), list(range(300, 0, -1))
    model.save_pretrained(tmp_path)
    states = model.model(torch.tensor([tokens])).last_hidden_state[0].numpy()
    with serve("-m", tmp_path, "--weight-type", "f32", "--embeddings", "--pooling", pooling) as server:
        vectors = embed(server, [tokens])
    assert (
        least_cosine(vectors, states[-1:] if pooling == "last" else states.mean(0, keepdims=True)) >= 0.99999
    )
