"""What `convert` and `quantize` write, against transformers, PEFT, onnxruntime and llama.cpp."""

import copy
import enum
import json
import subprocess

import checkpoints
import gguf
import llama_cpp as llama
import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import test_drafters as drafters
import torch
from checkpoints import VOCABULARY, WIDTH, arrays, random_model
from peer_context import Context
from support import BINARY, FLOAT, RANDOM, SMOLLM, TRAINED, capital_of_france, gap, serve, twin

TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 24).tolist()
TERNARY, BINARY_LEVELS = [-1, 0, 1], [-1, 1]


@pytest.fixture(autouse=True)
def teach_gguf_q2_0(monkeypatch):
    """This release of the package does not know type 42."""
    types = enum.IntEnum(
        "Types", {kind.name: kind.value for kind in gguf.GGMLQuantizationType} | {"Q2_0": 42}
    )
    monkeypatch.setattr(gguf.gguf_reader, "GGMLQuantizationType", types)
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 42, (64, 18))


def convert(source, out, *flags):
    subprocess.run([BINARY, "convert", source, "-o", out, *flags], check=True)
    return out


def refusal(source, *flags):
    out = source.parent / "refused.gguf"
    result = subprocess.run([BINARY, "convert", source, "-o", out, *flags], capture_output=True, text=True)
    assert result.returncode == 1 and not list(out.parent.glob("refused*"))
    return result.stderr


def stored(path):
    return {
        tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(path).tensors
    }


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def assert_logits(path, model, limit=FLOAT):
    """Both shohin's and llama.cpp's, at every position."""
    expected = model(torch.tensor([TOKENS])).logits[0].log_softmax(-1).detach().numpy()
    with serve("-m", path) as server:
        ours = [[row[token] for token in range(VOCABULARY)] for row in server.logprobs(TOKENS, VOCABULARY)]
    peer = Context(path)
    peer.feed(TOKENS)
    theirs = torch.tensor(np.array([peer.logits(row, VOCABULARY) for row in range(len(TOKENS))])).log_softmax(
        -1
    )
    gaps = [np.abs(np.array(found) - expected).mean() for found in [ours, theirs.numpy()]]
    print(f"{path.name}: mean gap from transformers {gaps[0]:.2g}, and llama.cpp's {gaps[1]:.2g}")
    assert max(gaps) < limit


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen35"])
@pytest.mark.parametrize("tied", [False, True])
def test_a_checkpoint_gives_the_logits_of_transformers(architecture, tied, tmp_path):
    model = random_model(architecture, tied)
    folder = saved(model, tmp_path / "model", max_shard_size="1MB")
    assert_logits(convert(folder, tmp_path / f"{architecture}.gguf"), model)


def test_a_multimodal_hybrid_keeps_its_mtp_block(tmp_path):
    whole = checkpoints.random_multimodal()
    tensors, random = arrays(whole), np.random.default_rng(0)
    mtp = {
        f"mtp.layers.0.{name}": weight
        for name, weight in arrays(whole.model.language_model.layers[3]).items()
    }
    mtp["mtp.fc.weight"] = random.normal(0, 0.05, (WIDTH, 2 * WIDTH)).astype(np.float32)
    norms = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}
    mtp |= {f"mtp.{name}.weight": random.random(WIDTH, np.float32) for name in norms}
    path = convert(
        checkpoints.save(tmp_path / "model", whole.config.to_dict(), tensors | mtp),
        tmp_path / "mtp.gguf",
        "--no-mmproj",
    )
    assert_logits(path, whole)

    found = stored(path)
    assert all(found[name] == found[name.replace("blk.3", "blk.4")] for name in found if "blk.3" in name)
    for name, renamed in norms.items():
        assert found[f"blk.4.nextn.{renamed}.weight"][1] == (mtp[f"mtp.{name}.weight"] + 1).tobytes()
    Context(path, mtp=True)


@pytest.mark.parametrize("tied", [False, True])
def test_a_folded_checkpoint_gives_the_logits_of_its_plain_form(tied, tmp_path):
    model, random = random_model("qwen35", tied), np.random.default_rng(0)
    tensors, signs = arrays(model), {width: random.choice([-1, 1], width) for width in [256, 384, 768]}
    names = [name for name, weight in tensors.items() if checkpoints.is_low_bit(name, weight)]
    for name in names:
        tensors[name] = checkpoints.hadamard(tensors[name], signs[tensors[name].shape[1]], 128).astype(
            np.float32
        )
    folder = checkpoints.save(tmp_path / "model", model.config.to_dict(), tensors)
    (folder / "hadamard_packing.json").write_text(json.dumps(manifest(names, signs)))
    assert_logits(convert(folder, tmp_path / "folded.gguf"), model)


def manifest(names, signs):
    transform = {
        "name": "normalized-signed-sylvester-walsh-hadamard",
        "block_size": 128,
        "sign_mode": "explicit",
    }
    return {
        "kind": "hadamard-weight-fold",
        "schema_version": 2,
        "transform": transform,
        "signs": {width: vector.tolist() for width, vector in signs.items()},
        "tensors": [
            {"name": name, "axis": -1} | ({"role": "inverse-after-lookup"} if "embed" in name else {})
            for name in names
        ],
    }


@pytest.mark.parametrize(("architecture", "tied"), [("qwen3", True), ("qwen3", False), ("qwen35", False)])
@pytest.mark.parametrize("bits", [1, 2])
def test_every_form_of_one_model_gives_the_same_bytes(architecture, tied, bits, tmp_path):
    model, is_hybrid = (
        random_model(architecture, tied, TERNARY if bits == 2 else BINARY_LEVELS),
        architecture == "qwen35",
    )
    config = model.config.to_dict() | {"quantization": {"bits": bits, "group_size": 128}}
    forms = [
        saved(copy.deepcopy(model).to(kind), tmp_path / str(kind), max_shard_size="600KB")
        for kind in [torch.float32, torch.float16, torch.bfloat16]
    ]
    forms.append(
        checkpoints.save(tmp_path / "mlx", config, checkpoints.mlx_tensors(arrays(model), bits, is_hybrid))
    )
    if not is_hybrid:
        forms += [
            tmp_path / "export",
            checkpoints.onnx_export(tmp_path / "export", forms[0], arrays(model), bits)[0],
        ]
    paths = [convert(form, tmp_path / f"{index}.gguf") for index, form in enumerate(forms)]
    if bits == 2:
        paths += [
            convert(convert(forms[0], tmp_path / kind, "--type", kind), tmp_path / f"{kind}.gguf")
            for kind in ["pq2_0", "ptq1_0"]
        ]
    first, *others = map(raw_tensors, paths)
    assert all(other == first for other in others) and first["blk.0.ffn_up.weight"][0] == 40 + bits
    assert_logits(paths[0], model, RANDOM)


def raw_tensors(path):
    """A hybrid's gates keep their source's float type, so they are compared as values."""
    tensors = {}
    for tensor in gguf.GGUFReader(path).tensors:
        is_gate = tensor.name.endswith(("ssm_alpha.weight", "ssm_beta.weight"))
        data = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32) if is_gate else tensor.data
        tensors[tensor.name] = (None if is_gate else tensor.tensor_type, data.tobytes())
    return tensors


def test_a_rotated_mlx_pack_equals_its_folded_checkpoint(tmp_path):
    model, random = random_model("qwen35", levels=TERNARY), np.random.default_rng(0)
    tensors, signs = arrays(model), {width: random.choice([-1, 1], width) for width in [256, 384, 768]}
    names = [name for name, weight in tensors.items() if checkpoints.is_low_bit(name, weight)]
    folded = saved(model, tmp_path / "folded")
    (folded / "hadamard_packing.json").write_text(json.dumps(manifest(names, signs)))
    pack, modules = (
        checkpoints.mlx_tensors(tensors, 2, True),
        [name.removesuffix(".weight") for name in names],
    )
    for module in modules:
        pack[f"language_model.{module}.signs"] = signs[tensors[f"{module}.weight"].shape[1]].astype(
            np.float32
        )
    config = {
        "model_type": "prism_hadamard_qwen35",
        "text_config": model.config.to_dict(),
        "quantization": {"bits": 2, "group_size": 128},
        "modules": [{"path": module, "block": 128, "embedding": "embed" in module} for module in modules],
    }
    paths = [
        convert(source, source.with_suffix(".gguf"))
        for source in [folded, checkpoints.save(tmp_path / "mlx", config, pack)]
    ]
    keys = [{key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()} for path in paths]
    assert (
        raw_tensors(paths[0]) == raw_tensors(paths[1])
        and keys[0] == keys[1]
        and keys[0]["prism.hadamard.gdn_v_grouped"]
    )

    pack["language_model.model.layers.0.mlp.up_proj.biases"][3, 1] *= 0.5
    assert "not binary or ternary" in refusal(checkpoints.save(tmp_path / "biased", config, pack))


@pytest.mark.parametrize("bits", [1, 2])
def test_onnx_matrices_give_the_products_of_onnxruntime(bits, tmp_path):
    model = random_model("qwen3", True, TERNARY if bits == 2 else BINARY_LEVELS)
    path, runnable, products = checkpoints.onnx_export(
        tmp_path / "export", saved(model, tmp_path / "model"), arrays(model), bits
    )
    ours = {
        tensor.name: tensor.data
        for tensor in gguf.GGUFReader(convert(path, tmp_path / "f32.gguf", "--type", "f32")).tensors
    }
    names, random = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2), np.random.default_rng(0)
    matrices = {
        node: ours.get(names.get_name(name, [".weight"]), ours["token_embd.weight"])
        for node, name in products.items()
    }
    inputs = {
        f"{node}/in": random.normal(size=(3, matrix.shape[1])).astype(np.float32)
        for node, matrix in matrices.items()
    }
    outputs = onnxruntime.InferenceSession(runnable).run([f"{node}/out" for node in matrices], inputs)
    assert len(outputs) == 15
    for (node, matrix), expected in zip(matrices.items(), outputs, strict=True):
        np.testing.assert_allclose(inputs[f"{node}/in"] @ matrix.T, expected, atol=1e-4, err_msg=node)

    (path.parent / "link").symlink_to("../config.json")
    graph = onnx.load(path, load_external_data=False)
    entry = next(
        entry
        for tensor in graph.graph.initializer
        for entry in tensor.external_data
        if entry.key == "location"
    )
    for entry.value, words in [
        ("../config.json", "outside the folder"),
        (str(path), "outside the folder"),
        ("link", "outside the folder"),
        ("gone", "missing"),
    ]:
        path.write_bytes(graph.SerializeToString())
        assert words in refusal(tmp_path / "export")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("qwen3", {"target_modules": "all-linear"}),
        (
            "llama",
            {
                "target_modules": ["q_proj", "k_proj", "embed_tokens"],
                "use_rslora": True,
                "alpha_pattern": {"k_proj": 3},
            },
        ),
        ("qwen35", {"target_modules": "all-linear", "rank_pattern": {"up_proj": 2}}),
    ],
)
def test_an_adapter_gives_the_logits_of_peft(architecture, settings, tmp_path):
    model = random_model(architecture, tied=True)
    folder = saved(model, tmp_path / "base")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **settings)).requires_grad_(False)
    for name, weight in tuned.named_parameters():
        if "lora_" in name:
            weight.normal_(0, 0.05)
    assert_logits(
        convert(folder, tmp_path / "tuned.gguf", "--lora", saved(tuned, tmp_path / "adapter")), tuned
    )


@pytest.mark.filterwarnings("ignore")
def test_adapter_patterns_go_in_order_and_variants_are_refused(tmp_path):
    model, patterns = random_model("qwen3"), {"q_proj": 40, "layers.0.self_attn.q_proj": 1}
    folder = saved(model, tmp_path / "base")
    settings = peft.LoraConfig(
        r=4, target_modules=["q_proj"], alpha_pattern=patterns, init_lora_weights=False
    )
    tuned = peft.get_peft_model(model, settings)
    config = saved(tuned, tmp_path / "adapter") / "adapter_config.json"
    plain = json.loads(config.read_text()) | {"alpha_pattern": patterns}
    config.write_text(json.dumps(plain))
    assert_logits(convert(folder, tmp_path / "tuned.gguf", "--lora", config.parent), tuned)
    for key, value in [("layer_replication", [[0, 2]]), ("use_dora", True), ("init_lora_weights", "lora_ga")]:
        config.write_text(json.dumps(plain | {key: value}))
        assert key in refusal(folder, "--lora", config.parent)


def test_a_head_that_differs_is_kept_though_the_config_ties_it(tmp_path):
    model = random_model("qwen3", tied=False)
    folder = checkpoints.save(
        tmp_path / "model", model.config.to_dict() | {"tie_word_embeddings": True}, arrays(model)
    )
    # Nor does an index that was left from an earlier save get in the way.
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "old.safetensors"}}')
    assert_logits(convert(folder, tmp_path / "out.gguf"), model)


@pytest.mark.parametrize(
    ("name", "value", "types"),
    [
        ("embed_tokens", 0.123, (0, 41)),
        ("layers.1.mlp.up_proj", 0, (42, 42)),
        ("layers.1.mlp.up_proj", 0.123, (0, 0)),
    ],
)
def test_one_odd_weight_in_a_binary_model_gets_a_type_that_holds_it(name, value, types, tmp_path):
    model = random_model("qwen3", levels=BINARY_LEVELS)
    model.get_parameter(f"model.{name}.weight")[5, 3] = value
    found = stored(convert(saved(model, tmp_path / "model"), tmp_path / "out.gguf"))
    assert (found["token_embd.weight"][0], found["blk.1.ffn_up.weight"][0]) == types


@pytest.mark.parametrize("kind", ["f16", "bf16", "q8_0", "q4_0", "q4_1"])
def test_ordinary_types_have_the_bytes_of_the_gguf_package(kind, tmp_path):
    source = convert(saved(random_model("qwen3"), tmp_path / "model"), tmp_path / "f32.gguf")
    subprocess.run([BINARY, "quantize", source, out := tmp_path / "out.gguf", kind], check=True)
    found = stored(out)
    for tensor in gguf.GGUFReader(source).tensors:
        assert gguf.quantize(tensor.data, found[tensor.name][0]).tobytes() == found[tensor.name][1], (
            tensor.name
        )
    assert found["blk.0.ffn_up.weight"][0].name == kind.upper()


def test_llama_cpp_agrees_on_smollm_from_the_hub_and_on_a_repacked_twin(tmp_path):
    assert gap(convert(SMOLLM, tmp_path / "smollm.gguf", "--type", "q4_1"), 24) < TRAINED
    repacked = convert(twin("ptq1_0"), tmp_path / "twin.gguf")
    assert "Paris" in capital_of_france(repacked) and gap(repacked, 24) < TRAINED


@pytest.mark.parametrize("family", ["DFlash", "DFlash2", "DSpark"])
def test_a_dflash_checkpoint_drafts_as_its_gguf_does_and_llama_cpp_loads_it(family, tmp_path):
    keys, shapes, per_block = drafters.FAMILIES[family]
    expected = drafters.write(
        tmp_path / "expected.gguf",
        "dflash",
        drafters.DFLASH_KEYS | keys,
        shapes | drafters.dflash_shapes(per_block),
    )
    tensors = {checkpoint_name(tensor.name): tensor.data for tensor in gguf.GGUFReader(expected).tensors}
    config = {
        "architectures": [f"{family}DraftModel"],
        "model_type": "qwen3",
        "vocab_size": drafters.VOCABULARY,
        "hidden_size": drafters.WIDTH,
        "intermediate_size": 80,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": drafters.HEAD,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-6,
        "rope_parameters": checkpoints.YARN | {"original_max_position_embeddings": 64},
        "use_sliding_window": True,
        "sliding_window": 10,
        "layer_types": ["sliding_attention", "full_attention"],
        "is_causal": False,
        "block_size": drafters.BLOCK,
        "dflash_config": {
            "mask_token_id": drafters.MASK,
            "target_layer_ids": [tap - 1 for tap in drafters.TAPS],
        }
        | keys,
    }
    target = drafters.write(
        tmp_path / "target.gguf", "qwen35", drafters.HYBRID_KEYS, drafters.hybrid_shapes()
    )
    path = convert(checkpoints.save(tmp_path / "drafter", config, tensors), tmp_path / "out.gguf")
    question = [drafters.DRAFT_LOGITS, json.dumps(drafters.CONTEXT), "[7, 1, 2]", target]
    assert subprocess.check_output([*question, path]) == subprocess.check_output([*question, expected])
    assert llama.llama_n_ctx(Context(path, target=Context(target)).handle) > 0

    config["dflash_config"]["target_layer_ids"].append(1)
    assert "fc.weight" in refusal(checkpoints.save(tmp_path / "odd", config, tensors))


def checkpoint_name(name):
    renamings = {
        "blk.": "layers.",
        "enc.output_norm": "hidden_norm",
        "output_norm": "norm",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "attn_output": "self_attn.o_proj",
        "attn_conv": "attention_conv",
        "ffn_conv": "mlp_conv",
        "conv_base": "conv.base_kernel",
        "conv_proj": "conv.kernel_projection",
        "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
        "selector_successor.weight": "candidate_selector.successor_codebook",
        "selector_hidden": "candidate_selector.hidden_projection",
        "markov_w": "markov_head.markov_w",
        "conf_proj": "confidence_head.proj",
    }
    renamings |= {f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"}
    renamings |= {f"attn_{part}.": f"self_attn.{part}_proj." for part in "qkv"}
    renamings |= {f"ffn_{part}": f"mlp.{part}_proj" for part in ["gate", "up", "down"]}
    for old, new in renamings.items():
        name = name.replace(old, new)
    return name
