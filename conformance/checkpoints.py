"""Small random checkpoints, as transformers saves them and in the other forms that Bonsai is published in."""

import json
import shutil

import numpy as np
import onnx
import tokenizers
import torch
import transformers
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

VOCABULARY, WIDTH = 320, 256
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128, "rope_theta": 1e4}
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


def random_model(architecture, tied=False, levels=None, **sizes):
    """With every weight random, also those that start as 0 or 1. Matrices may have only some `levels`."""
    torch.manual_seed(0)
    settings = COMMON | {"tie_word_embeddings": tied} | sizes
    config = {
        "llama": lambda: transformers.LlamaConfig(num_hidden_layers=2, **settings),
        "qwen3": lambda: transformers.Qwen3Config(num_hidden_layers=2, rope_parameters=YARN, **settings),
        "qwen35": lambda: transformers.Qwen3_5TextConfig(**HYBRID, **settings),
    }[architecture]()
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        if weight.dim() != 2:
            # Eighths survive any float type, and the adding of 1.
            weight.copy_(torch.randint(2, 8, weight.shape) / 8)
        elif levels and not name.endswith(("in_proj_a.weight", "in_proj_b.weight")):
            codes = torch.tensor(levels)[torch.randint(len(levels), weight.shape)]
            scales = torch.randint(64, 256, (len(weight), weight.shape[1] // 128)) / 2048
            weight.copy_(codes * scales.repeat_interleave(128, dim=1))
            weight[1, :64] *= 0 not in levels
        else:
            weight.copy_(torch.randn(weight.shape).mul(weight.shape[1] ** -0.5).bfloat16().half())
    return model


CONTROL_TOKENS = [f"<|{name}|>" for name in ["im_start", "im_end", "vision_start", "vision_end", "image_pad"]]
IMAGE_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{% if part.type == "text" %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}\
{% endfor %}{% endif %}<|im_end|>
{% endfor %}<|im_start|>assistant{{ "\\n" }}"""


def byte_tokenizer():
    """A token for each byte and one for a pair, then the control tokens."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    ids = {token: index for index, token in enumerate([*letters, "th"])}
    tokenizer = transformers.Qwen2Tokenizer(ids, [("t", "h")], unk_token=None, pad_token=None, eos_token=None)
    tokenizer.add_tokens(CONTROL_TOKENS, special_tokens=True)
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", IMAGE_TEMPLATE
    return tokenizer


def image_processor():
    halves, size = [0.5] * 3, {"shortest_edge": 8 * 1024, "longest_edge": 1024 * 1024}
    return transformers.Qwen2VLImageProcessorPil(
        patch_size=16, image_mean=halves, image_std=halves, size=size
    )


# As in the 27B's, its heads and feed-forward have odd sizes.
TOWER = {
    "depth": 2,
    "hidden_size": 288,
    "intermediate_size": 208,
    "num_heads": 4,
    "num_position_embeddings": 49,
}


def random_multimodal(tower=TOWER, **sizes):
    """The hybrid with a vision tower."""
    text = random_model("qwen35", **sizes)
    text.config.rope_parameters |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    start, end, pad = byte_tokenizer().convert_tokens_to_ids(CONTROL_TOKENS[2:])
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(),
        vision_config=tower | {"out_hidden_size": text.config.hidden_size},
        vision_start_token_id=start,
        vision_end_token_id=end,
        image_token_id=pad,
        tie_word_embeddings=False,
    )
    whole = transformers.Qwen3_5ForConditionalGeneration(config).eval().requires_grad_(False)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head = text.lm_head
    for name, weight in whole.model.visual.named_parameters():
        spread = 0.3 if weight.dim() == 1 or "pos_embed" in name else weight[0].numel() ** -0.5
        weight.normal_(float("norm" in name and "weight" in name), spread)
    return whole


def save_multimodal(model, folder):
    for part in [model, byte_tokenizer(), image_processor()]:
        part.save_pretrained(folder)


def arrays(model):
    return {name: weight.numpy().copy() for name, weight in model.named_parameters()}


def save(folder, config, tensors):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: np.ascontiguousarray(array) for name, array in tensors.items()}, folder / "model.safetensors"
    )
    return folder


def pack(codes, bits):
    """Along the last axis, the lowest bits first."""
    each = 8 // bits
    padded = np.pad(codes.astype(np.uint8), [(0, 0), (0, -codes.shape[1] % each)])
    return (padded.reshape(len(codes), -1, each) << np.arange(0, 8, bits, dtype=np.uint8)).sum(-1, np.uint8)


def is_low_bit(name, weight):
    return weight.ndim == 2 and "in_proj_a" not in name and "in_proj_b" not in name


def scales_of(weight):
    return np.abs(weight).reshape(len(weight), -1, 128).max(-1)


def mlx_tensors(tensors, bits, is_hybrid):
    out = {}
    for name, weight in tensors.items():
        module = ("language_model." * is_hybrid + name).removesuffix(".weight")
        if is_low_bit(name, weight):
            out[f"{module}.weight"] = pack(weight > 0 if bits == 1 else np.sign(weight) + 1, bits).view(
                np.uint32
            )
            out[f"{module}.scales"] = (scales_of(weight) * (2 // bits)).astype(np.float16)
            out[f"{module}.biases"] = -scales_of(weight).astype(np.float16)
            continue
        if "conv1d" in name:
            weight = weight.transpose(0, 2, 1)
        is_offset = is_hybrid and name.endswith("norm.weight") and "linear_attn" not in name
        out["language_model." * is_hybrid + name] = (weight + is_offset).astype(np.float16)
    return out


def product_node(name, weight, codes, zero_point, initialisers):
    """A MatMulNBits node for `weight`, whose codes come from the value named `codes`."""
    stem, scales = name.strip("/").replace("/", "_"), scales_of(weight)
    initialisers[f"{stem}_scales"] = scales.astype(np.float32).ravel()
    inputs = [f"{name}/in", codes, f"{stem}_scales"]
    if zero_point is not None:
        initialisers[f"{stem}_zp"] = pack(np.broadcast_to(zero_point, scales.shape), 2).ravel()
        inputs.append(f"{stem}_zp")
    rows, columns = weight.shape
    sizes = {"K": columns, "N": rows, "bits": 2, "block_size": 128}
    return helper.make_node("MatMulNBits", inputs, [f"{name}/out"], name, domain="com.microsoft", **sizes)


def onnx_export(folder, source, tensors, bits):
    """The nodes that hold weights, each with an input and an output of its own. Returns the graph's
    path, its products alone for onnxruntime, and each product's tensor by its node."""
    random, nodes, initialisers, products = np.random.default_rng(0), [], {}, {}
    initialisers["unpack_lut_src1_tgt2"] = pack(1 + 2 * (np.arange(256)[:, None] >> np.arange(8) & 1), 2)

    def step(kind, inputs, output, **attributes):
        nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def add_codes(stem, weight, zero_point):
        blocks = (len(weight), weight.shape[1] // 128, 32)
        initialisers[f"{stem}_shape"] = np.array(blocks)
        if bits == 1:
            initialisers[stem] = pack(weight > 0, 1)
            indices = step("Cast", [stem], f"{stem}/indices", to=onnx.TensorProto.INT32)
            wide = step("Gather", ["unpack_lut_src1_tgt2", indices], f"{stem}/wide")
        else:
            offsets = np.broadcast_to(2 if zero_point is None else zero_point, blocks[:2]).repeat(128, 1)
            initialisers[wide := stem] = pack(np.sign(weight) + offsets, 2)
        return step("Reshape", [wide, f"{stem}_shape"], f"{stem}/blocks")

    table = tensors["model.embed_tokens.weight"]
    table_zero = 2 if bits == 1 else random.integers(1, 3, scales_of(table).shape)
    table_codes = add_codes("model_embed_tokens_weight_quant", table, table_zero)
    for index, (name, weight) in enumerate(({"lm_head.weight": table} | tensors).items()):
        if name == "model.norm.weight":
            initialisers["model.layers.2.final_norm_layernorm.weight"] = weight
        elif weight.ndim == 1:
            initialisers[name.replace("self_attn", "attn").replace("_norm.", "_norm.layernorm.")] = weight
        elif "embed_tokens" not in name:
            path = name.removesuffix(".weight").replace("self_attn", "attn").replace(".", "/")
            node = f"/{path.replace('layers/', 'layers.')}/MatMul_Quant"
            choices = [None, 1, random.integers(1, 3, scales_of(weight).shape)]
            zero_point = table_zero if weight is table or bits == 1 else choices[index % 3]
            codes = table_codes if weight is table else add_codes(f"{path}_quant", weight, zero_point)
            nodes.append(product_node(node, weight, codes, zero_point, initialisers))
            products[node] = name

    initialisers["embed_scales"] = scales_of(table).astype(np.float16)
    initialisers["embed_zp_4b"] = pack(np.broadcast_to(table_zero, scales_of(table).shape), 4)
    lookup = ["model_embed_tokens_weight_quant", "ids", "embed_scales", "embed_zp_4b"]
    inputs = [
        helper.make_tensor_value_info(f"{node}/in", onnx.TensorProto.FLOAT, [None, None]) for node in products
    ]
    outputs = [
        helper.make_tensor_value_info(f"{node}/out", onnx.TensorProto.FLOAT, None) for node in products
    ]
    stored = [numpy_helper.from_array(array, name) for name, array in initialisers.items()]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "g", inputs, outputs, stored), opset_imports=versions, ir_version=10
    )
    runnable = model.SerializeToString()

    model.graph.node.append(
        helper.make_node("GatherBlockQuantized", lookup, ["rows"], domain="com.microsoft", bits=4)
    )
    (folder / "onnx").mkdir(parents=True)
    shutil.copy(source / "config.json", folder)
    path = folder / f"onnx/model_q{bits}.onnx"
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}_data", size_threshold=600)
    return path, runnable, products


def hadamard(values, signs, block):
    matrix = np.array(
        [[(-1) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    )
    return ((values * signs).reshape(-1, block) @ matrix / np.sqrt(block)).reshape(values.shape)
