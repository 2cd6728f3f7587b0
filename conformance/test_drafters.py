"""The logits of MTP, DFlash, DFlash 2 and DSpark drafters, against llama.cpp's on random F32 weights."""

import json
import subprocess

import gguf
import llama_cpp as llama
import numpy as np
import pytest
from peer_context import Context, copied
from support import ROOT, save

# `cargo test` builds it.
DRAFT_LOGITS = ROOT / "target/debug/examples/draft_logits"
VOCABULARY, WIDTH, HEAD, BLOCK, RANK, CANDIDATES = 96, 64, 32, 5, 8, 4
MASK, ANCHOR, TAPS = 95, 7, [1, 3]
CONTEXT = np.random.default_rng(0).integers(0, VOCABULARY, 140).tolist()
# On any one logit, of a size near 1. Keys and values are f16 here, and f32 in llama.cpp.
LIMIT = 0.005

COMMON_KEYS = {
    "vocab_size": VOCABULARY,
    "context_length": 256,
    "embedding_length": WIDTH,
    "feed_forward_length": 80,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": HEAD,
    "attention.value_length": HEAD,
    "rope.freq_base": 1e4,
}
HYBRID_KEYS = {
    "block_count": 5,
    "nextn_predict_layers": 1,
    "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 16,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 96,
}
DFLASH_KEYS = {
    "block_count": 2,
    "block_size": BLOCK,
    "target_layers": TAPS,
    "attention.causal": False,
    "attention.sliding_window": 10,
    "attention.sliding_window_pattern": [True, False],
    "rope.dimension_sections": [HEAD // 2, 0, 0, 0],
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}
TABLES = {
    "token_embd.weight": [VOCABULARY, WIDTH],
    "output.weight": [VOCABULARY, WIDTH],
    "output_norm.weight": [WIDTH],
}
# What each adds to DFlash: keys, tensors, and tensors in each block.
FAMILIES = {
    "DFlash": ({}, {}, {}),
    "DFlash2": (
        {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": CANDIDATES},
        {f"selector_{table}.weight": [VOCABULARY, RANK] for table in ["predecessor", "successor"]}
        | {"selector_hidden.weight": [RANK, WIDTH]},
        {
            f"{layer}_{part}": shape
            for layer in ["attn", "ffn"]
            for part, shape in [("conv_base", [2, 2, WIDTH]), ("conv_proj", [16, WIDTH])]
        },
    ),
    "DSpark": (
        {},
        {
            "markov_w1.weight": [VOCABULARY, RANK],
            "markov_w2.weight": [VOCABULARY, RANK],
            "conf_proj.weight": [1, WIDTH + RANK],
            "conf_proj.bias": [1],
        },
        {},
    ),
}


def write(path, architecture, keys, shapes):
    """A tensor's values depend only on its name, so two files can share one."""
    out = gguf.GGUFWriter(path, architecture)
    out.add_tokenizer_model("none")
    out.add_mask_token_id(MASK)
    add = {
        bool: out.add_bool,
        int: out.add_uint32,
        float: out.add_float32,
        str: out.add_string,
        list: out.add_array,
    }
    for key, value in (COMMON_KEYS | keys).items():
        add[type(value)](f"{architecture}.{key}", value)
    for name, shape in shapes.items():
        random = np.random.default_rng(list(f"{architecture} {name}".encode()))
        values = (
            random.normal(0, shape[-1] ** -0.5, shape) if len(shape) == 2 else random.uniform(0.5, 1.5, shape)
        )
        out.add_tensor(name, (-values if name.endswith("ssm_a") else values).astype(np.float32))
    save(out)
    return path


def block(index, ffn_norm, mixer):
    parts = {
        "attn_norm": [WIDTH],
        ffn_norm: [WIDTH],
        "ffn_gate": [80, WIDTH],
        "ffn_up": [80, WIDTH],
        "ffn_down": [WIDTH, 80],
    }
    bare = ("ssm_a", "_base", ".bias")
    return {
        f"blk.{index}.{part}{'' if part.endswith(bare) else '.weight'}": shape
        for part, shape in (parts | mixer).items()
    }


def attention(query_rows):
    matrices = {
        "attn_q": [query_rows, WIDTH],
        "attn_k": [64, WIDTH],
        "attn_v": [64, WIDTH],
        "attn_output": [WIDTH, 128],
    }
    return matrices | {"attn_q_norm": [HEAD], "attn_k_norm": [HEAD]}


def mtp_block():
    extras = {f"nextn.{norm}": [WIDTH] for norm in ["enorm", "hnorm", "shared_head_norm"]}
    return block(4, "post_attention_norm", attention(256) | extras | {"nextn.eh_proj": [WIDTH, 2 * WIDTH]})


def hybrid_shapes():
    delta_net = {
        "attn_qkv": [160, WIDTH],
        "attn_gate": [96, WIDTH],
        "ssm_alpha": [6, WIDTH],
        "ssm_beta": [6, WIDTH],
        "ssm_conv1d": [160, 4],
        "ssm_a": [6],
        "ssm_dt.bias": [6],
        "ssm_norm": [16],
        "ssm_out": [WIDTH, 96],
    }
    shapes = TABLES | mtp_block()
    for index in range(4):
        shapes |= block(index, "post_attention_norm", attention(256) if index == 3 else delta_net)
    return shapes


def dflash_shapes(per_block):
    shapes = {
        "fc.weight": [WIDTH, 2 * WIDTH],
        "enc.output_norm.weight": [WIDTH],
        "output_norm.weight": [WIDTH],
    }
    return (
        shapes
        | block(0, "ffn_norm", attention(128) | per_block)
        | block(1, "ffn_norm", attention(128) | per_block)
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("drafters") / "model.gguf", "qwen35", HYBRID_KEYS, hybrid_shapes())


def read_context(model):
    target = Context(model)
    llama.llama_set_embeddings_nextn(target.handle, True, False)
    for tap in TAPS:
        llama.llama_set_embeddings_layer_inp(target.handle, tap, True)
    target.feed(CONTEXT)
    return target


def check(name, expected, draft, *files):
    """Returns shohin's answers after each token of `draft`, whose logits must be the `expected` ones."""
    answers = json.loads(
        subprocess.check_output([DRAFT_LOGITS, json.dumps(CONTEXT), json.dumps(draft), *files])
    )
    found = np.array([answer["logits"] for answer in answers], np.float32)
    assert np.array_equal(np.isnan(found), np.isnan(expected))
    gap = np.nanmax(np.abs(found - expected))
    print(f"{name}: largest gap {gap:.5f} in logits of up to {np.nanmax(np.abs(expected)):.1f}")
    assert gap < LIMIT
    return answers


@pytest.mark.parametrize("beside", [False, True])
def test_mtp_agrees_three_tokens_deep(model, beside, tmp_path):
    side_file = [write(tmp_path / "mtp.gguf", "qwen35", HYBRID_KEYS, TABLES | mtp_block())] * beside
    hidden = read_context(model).side_output(len(CONTEXT), WIDTH)
    head = Context([model, *side_file][-1], mtp=True)
    llama.llama_set_embeddings_nextn(head.handle, True, True)
    head.feed(CONTEXT, np.vstack([np.zeros_like(hidden[:1]), hidden[:-1]]))
    draft, expected = [ANCHOR, 20, 30], []
    for token in draft:
        head.feed([token], hidden[-1:])
        expected.append(head.logits(0, VOCABULARY))
        hidden = head.side_output(1, WIDTH)
    check("MTP", expected, draft, model, *side_file)


def run_block(model, path, keys, shapes, per_block, whole_side_output=False):
    """llama.cpp's context for a new drafter, after one block."""
    target = read_context(model)
    taps = [
        copied(llama.llama_get_embeddings_layer_inp(target.handle, tap), len(CONTEXT), WIDTH) for tap in TAPS
    ]
    drafter = Context(
        write(path, "dflash", DFLASH_KEYS | keys, shapes | dflash_shapes(per_block)), target=target
    )
    llama.llama_set_causal_attn(drafter.handle, False)
    llama.llama_set_embeddings_nextn(drafter.handle, True, not whole_side_output)
    drafter.feed(np.hstack(taps))
    drafter.feed([ANCHOR] + [MASK] * (BLOCK - 1))
    return drafter


def test_dflash_agrees(model, tmp_path):
    drafter = run_block(model, path := tmp_path / "dflash.gguf", *FAMILIES["DFlash"])
    check(
        "DFlash", [drafter.logits(row, VOCABULARY) for row in range(1, BLOCK)], [ANCHOR, 1, 2, 3], model, path
    )


def test_dflash_2_agrees_along_the_selected_path(model, tmp_path):
    drafter = run_block(
        model, path := tmp_path / "dflash2.gguf", *FAMILIES["DFlash2"], whole_side_output=True
    )

    # A row holds its candidates, and then their scores after each candidate of the row before.
    draft, expected, choice = [ANCHOR], np.full((BLOCK - 1, VOCABULARY), np.nan), 0
    for row, scores in zip(drafter.side_output(BLOCK, WIDTH)[1:], expected, strict=True):
        candidates, *by_predecessor = row.reshape(-1, CANDIDATES)
        scores[candidates.astype(int)] = by_predecessor[choice]
        choice = by_predecessor[choice].argmax()
        draft.append(int(candidates[choice]))
    check("DFlash 2", expected, draft[:-1], model, path)


def test_dspark_agrees_with_its_confidence(model, tmp_path):
    drafter = run_block(model, path := tmp_path / "dspark.gguf", *FAMILIES["DSpark"])
    expected = [drafter.logits(row, VOCABULARY) for row in range(BLOCK)]
    answers = check("DSpark", expected, [ANCHOR, *(int(row.argmax()) for row in expected[:-1])], model, path)
    confidences = [answer["confidence"] for answer in answers]
    assert confidences == pytest.approx(drafter.side_output(BLOCK, WIDTH)[:, 0], abs=0.001)
