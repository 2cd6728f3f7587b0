"""Each kind of drafter is trained for a few steps on a tiny model, and the engine must agree with it."""

import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
import transformers
from peer_context import Context
from safetensors.torch import load_file
from support import BINARY, ROOT, SMOLLM, float_copy, stand_in

from shohin_train import UserError, cli, loop
from shohin_train.agreement import measure

DRAFT_LOGITS = ROOT / "target/debug/examples/draft_logits"
# In nats, on any of the ten likeliest tokens.
LIMIT = 0.1


def shohin(*words):
    return subprocess.check_output([BINARY, "-q", *words], text=True)


def record(model, folder, *flags):
    prompts = folder / "prompts.txt"
    prompts.write_text("\n".join(f"Count up from {number}." for number in range(12)))
    shohin("draft", "data", "-m", model, "--prompts", prompts, "-o", folder / "data", "-n", "24", *flags)
    return folder / "data"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny llama with SmolLM2's tokens."""
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=49152, num_key_value_heads=2, initializer_range=0.1, **sizes)
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOLLM).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def targets(tmp_path_factory, checkpoint):
    """By architecture, each with its data. The hybrid is rotated, and qwen3 has YaRN."""
    folder = tmp_path_factory.mktemp("targets")
    shohin("convert", checkpoint, "--type", "f32", "-o", folder / "llama.gguf")
    hybrid = stand_in("shaped", "tiny-hybrid", "--type", "tq2_0", "--hadamard", "128")
    float_copy(hybrid, folder / "qwen35.gguf")
    float_copy(stand_in("shaped", "tiny", "--type", "tq2_0"), folder / "qwen3.gguf")
    return {
        path.stem: (path, record(path, tmp_path_factory.mktemp(path.stem))) for path in folder.glob("*.gguf")
    }


def arguments(kind, data, run, *flags):
    common = ["--steps", "6", "--batch-tokens", "40", "--learning-rate", "0.003", "--device", "cpu"]
    return cli.parser().parse_args([kind, str(data), "-o", str(run), *common, *map(str, flags)])


def restore(args):
    drafter, data, run = cli.prepare(args)
    run.resume(drafter)
    return drafter, data, run


def trainer_guesses(drafter, text, anchor):
    """Its logits at each depth, by token id."""
    with torch.no_grad():
        by_row = drafter.logits(drafter.outputs(text)[anchor - text.prompt_length])
    return torch.full([len(by_row), len(drafter.embedding)], -torch.inf).index_copy(
        1, drafter.head_tokens, by_row
    )


def largest_gap(found, expected):
    best = expected.log_softmax(-1).topk(10)
    return float((found.log_softmax(-1).gather(1, best.indices) - best.values).abs().max())


def gap_from_engine(model, run, drafter, text, anchor):
    context, draft = text.tokens[:anchor].tolist(), text.tokens[anchor : anchor + drafter.depth].tolist()
    command = [DRAFT_LOGITS, json.dumps(context), json.dumps(draft), model, run.folder / "drafter.gguf"]
    logits = np.array(
        [answer["logits"] for answer in json.loads(subprocess.check_output(command))], np.float32
    )
    return largest_gap(torch.tensor(logits).nan_to_num(-torch.inf), trainer_guesses(drafter, text, anchor))


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
@pytest.mark.parametrize(
    ("architecture", "vocabulary", "weights"),
    [("llama", 0, "f16"), ("qwen3", 4096, "f16"), ("qwen35", 4096, "f16"), ("qwen3", 4096, "q8_0")],
)
def test_the_engine_runs_a_head_as_it_was_trained(targets, tmp_path, kind, architecture, vocabulary, weights):
    model, data = targets[architecture]
    cli.carry_out(args := arguments(kind, data, tmp_path, "--vocabulary", vocabulary, "--type", weights))
    drafter, data, run = restore(args)
    assert len(run.losses) == 6 and (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    text = data.read(data.held_out[0])
    gap = max(gap_from_engine(model, run, drafter, text, text.prompt_length + offset) for offset in [0, 15])
    print(f"{kind} for {architecture}: largest gap {gap:.4f}")
    assert gap < (LIMIT if weights == "q8_0" else LIMIT / 3)


@pytest.mark.parametrize("kind", ["mtp", "dflash"])
def test_a_head_learns_what_it_is_shown(targets, tmp_path, kind):
    args = arguments(kind, targets["qwen3"][1], tmp_path, "--vocabulary", 4096, "--steps", 40)
    untrained, data, _ = cli.prepare(args)
    cli.carry_out(args)
    before, after = (measure(head, data, data.training) for head in [untrained, restore(args)[0]])
    assert after.loss < 0.8 * before.loss, (before, after)


def test_a_head_that_knew_the_target_states_would_be_always_right(targets, tmp_path):
    oracle, data, _ = cli.prepare(arguments("mtp", targets["llama"][1], tmp_path, "--vocabulary", 0))
    text = data.read(data.held_out[0])
    # The state after a token gives the next.
    rows = (text.anchors()[:, None] + torch.arange(3)).clamp(max=len(text.tokens) - 2)
    oracle.outputs = lambda text: text.states["hidden"][rows]
    found = measure(oracle, data, data.held_out[:1])
    assert found.by_depth == [1, 1, 1] and found.tokens_a_round > 3.5
    oracle.outputs = lambda text: text.states["hidden"][rows - 1]
    assert measure(oracle, data, data.held_out[:1]).loss > found.loss + 1


def test_the_recorded_head_and_states_give_the_recorded_probabilities(targets):
    _, folder = targets["qwen35"]
    ends, texts = (load_file(folder / f"{name}.safetensors") for name in ["ends", "texts-00000"])
    _, end, prompt_length, _ = texts["texts"][0].tolist()
    logprobs = (texts["hidden"][prompt_length - 1 : end - 1].float() @ ends["head"].float().T).log_softmax(-1)
    found = logprobs.gather(1, texts["top_tokens"][prompt_length:end].long())
    assert (found - texts["top_logprobs"][prompt_length:end]).abs().max() < 0.03


def test_llama_cpp_runs_both_heads(tmp_path):
    model = float_copy(stand_in("shaped", "tiny-hybrid", "--type", "tq2_0"), tmp_path / "model.gguf")
    folder, target = record(model, tmp_path), Context(model)
    for kind in ["mtp", "dflash"]:
        cli.carry_out(args := arguments(kind, folder, tmp_path / kind, "--vocabulary", 0, "--type", "f32"))
        drafter, data, run = restore(args)
        text = data.read(data.held_out[0])
        tokens, anchor = text.tokens.tolist(), text.prompt_length
        if kind == "mtp":
            peer = Context(run.folder / "drafter.gguf", mtp=True)
            hidden = text.states["hidden"].roll(1, 0).numpy()
            peer.feed(tokens[:anchor], hidden[:anchor])
            peer.feed([tokens[anchor]], hidden[anchor : anchor + 1])
        else:
            peer = Context(run.folder / "drafter.gguf", target=target)
            peer.feed(text.states["taps"][:anchor].flatten(1).numpy())
            peer.feed([tokens[anchor]] + [drafter.mask] * 3)
        found = torch.tensor(peer.logits(int(kind == "dflash"), len(data.counts)))
        assert largest_gap(found[None], trainer_guesses(drafter, text, anchor)[:1]) < LIMIT / 3


def test_lora_learns_and_drafts(targets, checkpoint, tmp_path):
    model, data = targets["qwen3"]
    cli.carry_out(
        args := arguments("lora", data, tmp_path, "--base", checkpoint, "--shohin", BINARY, "--steps", 14)
    )
    drafter, _, run = restore(args)
    assert np.mean(run.losses[-3:]) < np.mean(run.losses[:3])
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "drafter.gguf").tensors}
    drafter.export(tmp_path / "exact.gguf", "f32")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(tmp_path / "exact.gguf").tensors}
    layer = drafter.model.base_model.model.model.layers[0].mlp.down_proj
    change = layer.get_delta_weight("default").detach().numpy()
    found = tensors["blk.0.ffn_down.weight"] - layer.base_layer.weight.numpy()
    assert np.abs(found - change).max() < 0.01 * np.abs(change).max()
    report = shohin(
        "draft", "eval", "-m", model, "-md", tmp_path / "drafter.gguf", "--prompts", data, "-o", "json"
    )
    assert "Q4_0" in types and json.loads(report)[-1]["rounds"] > 0


def test_a_run_that_was_stopped_ends_the_same(targets, tmp_path, monkeypatch):
    whole, stopped = (
        arguments("mtp", targets["llama"][1], tmp_path / name, "--checkpoint-steps", 2) for name in "ab"
    )
    cli.carry_out(whole)
    learn, steps = loop.learn, iter(range(3))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(loop, "learn", lambda *given: learn(*given) + 0 * next(steps))
        cli.carry_out(stopped)
    assert len(restore(stopped)[2].losses) == 2
    cli.carry_out(stopped)
    assert (tmp_path / "a/drafter.gguf").read_bytes() == (tmp_path / "b/drafter.gguf").read_bytes()
    with pytest.raises(UserError, match="whose depth is 3, not 2"):
        cli.carry_out(arguments("mtp", targets["llama"][1], tmp_path / "a", "--depth", 2))


def test_a_run_keeps_to_its_files_and_spares_other_drafters(targets, tmp_path):
    data = shutil.copytree(targets["llama"][1], tmp_path / "data")
    cli.carry_out(args := arguments("mtp", data, tmp_path / "run", "--steps", 1, "--vocabulary", 256))
    shutil.copy(data / "texts-00000.safetensors", data / "texts-00001.safetensors")
    assert restore(args)[1].shard_names == ["texts-00000.safetensors"]
    (tmp_path / "run/checkpoint.pt").unlink()
    with pytest.raises(UserError, match="is not from a run in that folder"):
        cli.carry_out(args)
