"""Token ids equal those of the sentencepiece package."""

import json
import subprocess
from functools import partial

import llama_cpp
import pytest
import sentencepiece
from checkpoints import random_model
from huggingface_hub import hf_hub_download
from support import BINARY, ROOT, serve, stand_in
from test_tokenizers import texts

PROSE = "".join(path.read_text() for path in sorted((ROOT / "docs").glob("*.md")))
TEXTS = [
    *texts(),
    PROSE,
    "",
    " ",
    "ｆｕｌｌ　ｗｉｄｔｈ ﬁ ① ㌔",
    " a<think>b <think> ▁c▁",
    "a" * 999,
    "." * 33 + " " * 9,
]
LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


def assert_same_ids(path, reference, *flags):
    with serve("-m", path, *flags) as server:
        for text in TEXTS:
            ids = server.post("/tokenize", content=text, parse_special=False)["tokens"]
            assert ids == reference.encode(text), repr(text[:200])


def train(folder, **settings):
    lines = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "tokenizer", minloglevel=2, **settings
    )
    return sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
@pytest.mark.parametrize(
    "settings", [{}, LLAMA, {"add_dummy_prefix": False, "user_defined_symbols": ["<think>", "he"]}]
)
def test_a_model_that_is_trained_here(kind, settings, tmp_path):
    reference = train(tmp_path, model_type=kind, vocab_size=900, **settings)
    assert_same_ids(stand_in("shaped", "tiny", "--type", "q2_0"), reference, "--tokenizer", tmp_path)


@pytest.mark.parametrize("name", ["spiece.model", "tokenizer.json"])
def test_t5_small_from_either_file_and_from_a_gguf(name, tmp_path):
    reference = sentencepiece.SentencePieceProcessor(hf_hub_download("google-t5/t5-small", "spiece.model"))
    flags = ["--tokenizer", hf_hub_download("google-t5/t5-small", name)]
    subprocess.run(
        [BINARY, "convert", stand_in("shaped", "tiny", "--type", "q2_0"), "-o", tmp_path / "t5.gguf", *flags],
        check=True,
    )
    assert_same_ids(tmp_path / "t5.gguf", reference)
    text = "Bonsai stay small."
    ids = subprocess.check_output([BINARY, "tokenizer", "encode", text, *flags], text=True)
    assert json.loads(ids) == reference.encode(text)
    assert subprocess.check_output([BINARY, "tokenizer", "decode", ids, *flags], text=True) == text + "\n"


def test_added_tokens_and_ends_come_from_the_files_beside_a_model(tmp_path):
    reference = train(tmp_path, model_type="bpe", vocab_size=900)
    added = [{"id": 900, "content": "<|im_end|>", "special": True}]
    (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    (tmp_path / "added_tokens.json").write_text('{"<end>": 901}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 901]}')
    tokenizer = partial(subprocess.check_output, cwd=tmp_path, text=True)
    ids = tokenizer([BINARY, "tokenizer", "encode", "model<|im_end|><end>", "--tokenizer", "."])
    assert json.loads(ids) == [*reference.encode("model"), 900, 901]
    assert "901 <end>" in tokenizer([BINARY, "tokenizer", "info", "--tokenizer", "."])


def test_a_checkpoint_takes_the_model_beside_it_and_llama_cpp_reads_that(tmp_path):
    random_model("llama").save_pretrained(tmp_path)
    reference = train(tmp_path, model_type="bpe", vocab_size=320, character_coverage=0.98, **LLAMA)
    subprocess.run([BINARY, "convert", tmp_path, "-o", tmp_path / "out.gguf"], check=True)
    assert_same_ids(tmp_path / "out.gguf", reference)
    peer = llama_cpp.Llama(str(tmp_path / "out.gguf"), vocab_only=True, verbose=False)
    assert peer.tokenize(PROSE[:2000].encode(), add_bos=False) == reference.encode(PROSE[:2000])
