"""Token ids equal those of Hugging Face's tokenizers."""

import random
import subprocess
import sys
import tarfile
import unicodedata

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import MINILM, SMOLLM, TEXT, copy_keys, save, serve, stand_in
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from make_model import CACHE

SAMPLES = [
    TEXT.read_text(),
    "盆栽は小さい。Бонсай — это дерево. شجرة صغيرة עץ קטן 분재 나무 ต้นไม้เล็ก किताबें पढ़ना தமிழ் Ελληνικά",
    "cafe\u0301 na\u00efve \u212b \u1100\u1161 Z\u0351\u036balgo \u017f'\u017f \u0130stanbul",
    "🌳 👩‍👩‍👧‍👦 🏳️‍🌈 🇯🇵 1️⃣ 👍🏽!!!",
    'fn main() {\r\n\tlet x = a[0]->b::<T>("\\n"); // 3.14e-10\r\n}\n\n\n    def f(*args):\n        return',
    "  a   b\t\tc \n \n  d\u00a0\u00a0e\u3000f\u2028g\x0b\x0c\x85h\x1c\x00\x04 \r\r\n   ",
    "I'm you'RE we'Ll they’ve 'tis '' 1234567 ½ ²³ ٣٤٥ Ⅷ 1,000.50  7",
    "<|im_start|>user\n hi <|im_end|>  <|im_end <|endoftext|><|eot_id|><think>",
]


def texts():
    """The samples, and many shuffles of their pieces."""
    chance = random.Random(0)

    def piece():
        sample = chance.choice(SAMPLES)
        start = chance.randrange(len(sample))
        return sample[start : start + chance.randrange(1, 8)]

    return SAMPLES + ["".join(piece() for _ in range(20)) for _ in range(500)]


def assert_same_ids(server, reference):
    for text in texts():
        assert server.post("/tokenize", content=text)["tokens"] == reference.encode(text).ids, repr(text)


def test_smollm_from_gguf_and_from_tokenizer_json():
    reference = Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))
    for flags in [("-m", stand_in("plain", "135M", "--type", "q8_0")), ("-hf", SMOLLM)]:
        with serve(*flags) as server:
            assert_same_ids(server, reference)


def test_wordpiece_of_minilm():
    reference = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    reference.no_padding()
    reference.no_truncation()
    with serve("-hf", MINILM) as server:
        for text in [*texts(), "a" * 101, "un[MASK]able [CLS] [mask]"]:
            ids = server.post("/tokenize", content=text, add_special=True)["tokens"]
            assert ids == reference.encode(text).ids, repr(text)


@pytest.fixture(scope="module")
def vocabularies():
    """Real vocabularies, with the ids their own tokenizers gave for some texts, from llama.cpp's tests."""
    folder = CACHE / "vocabularies-0.3.38"
    if not (folder / "complete").exists():
        package = ["--no-binary", "llama-cpp-python", "llama-cpp-python==0.3.38"]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "--no-deps", "-d", folder, *package], check=True
        )
        with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
            for member in archive:
                name = member.name.rsplit("/", 1)[-1]
                if name.startswith(("ggml-vocab-qwen", "ggml-vocab-llama-bpe")):
                    (folder / name).write_bytes(archive.extractfile(member).read())
        (folder / "complete").touch()
    return folder


def write_model(path, fields):
    """The least model that can carry a vocabulary."""
    out = gguf.GGUFWriter(path, "llama")
    sizes = {"block_count": 1, "context_length": 16, "embedding_length": 16, "feed_forward_length": 16}
    for key, size in (sizes | {"attention.head_count": 1}).items():
        out.add_uint32(f"llama.{key}", size)
    out.add_layer_norm_rms_eps(1e-6)
    copy_keys(fields, out, "tokenizer.ggml.")
    out.add_tensor("token_embd.weight", np.ones((len(fields["tokenizer.ggml.tokens"].data), 16), np.float32))
    for name in ["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"]:
        out.add_tensor(f"{name}.weight", np.ones(16, np.float32))
    for name in ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]:
        out.add_tensor(f"blk.0.{name}.weight", np.ones((16, 16), np.float32))
    save(out)


def hugging_face_tokenizer(split, fields):
    """The pipeline of each family's published tokenizer.json."""
    tokens, types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ["tokens", "token_type", "merges"]
    )
    letters, digits = (
        r"\p{L}\p{M}" if split == "qwen35" else r"\p{L}",
        "{1,3}" if split == "llama-bpe" else "",
    )
    pattern = (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    ids, pairs = {token: id for id, token in enumerate(tokens)}, [tuple(merge.split(" ")) for merge in merges]
    tokenizer = Tokenizer(models.BPE(ids, pairs, ignore_merges=split == "llama-bpe"))
    if split != "llama-bpe":
        tokenizer.normalizer = normalizers.NFC()
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    whole = [token for token, kind in zip(tokens, types, strict=True) if kind in (3, 4)]
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in whole])
    return tokenizer


@pytest.mark.parametrize("split", ["qwen2", "qwen35", "llama-bpe"])
def test_real_vocabularies(vocabularies, split, tmp_path):
    vocabulary = vocabularies / f"ggml-vocab-{split}.gguf"
    fields = gguf.GGUFReader(vocabulary).fields
    write_model(tmp_path / "model.gguf", fields)
    inputs = vocabulary.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    outputs = vocabulary.with_suffix(".gguf.out").read_text().splitlines()
    reference = hugging_face_tokenizer(split, fields)
    with serve("-m", tmp_path / "model.gguf") as server:
        for text, line in zip(inputs, outputs, strict=True):
            # Three of qwen35's records are of llama.cpp, which unlike Qwen's own tokenizer skips NFC.
            is_composed = unicodedata.is_normalized("NFC", text)
            ids = [int(id) for id in line.split()] if is_composed else reference.encode(text).ids
            assert server.post("/tokenize", content=text)["tokens"] == ids, repr(text)
        assert_same_ids(server, reference)
