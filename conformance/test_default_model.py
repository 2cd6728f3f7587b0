"""Bare `shohin serve`, against a hub that has the real 1.7B repository's names and template."""

import jinja2
from huggingface_hub import hf_hub_download
from support import mock_hub, serve, stand_in, template

REPO = "prism-ml/Ternary-Bonsai-1.7B-gguf"
NAMES = ["README.md", *(f"Ternary-Bonsai-1.7B-{tag}.gguf" for tag in ["F16", "PQ2_0", "Q2_0", "Q2_0_g64"])]
TEMPLATE = template("A")


def bonsai_shaped():
    """The 1.7B's shape in PQ2_0, with template A in place of the stand-in's."""
    whole = stand_in("shaped", "1.7b", "--type", "pq2_0").read_bytes()
    key = b"tokenizer.chat_template"
    start = whole.index(key) + len(key) + 4
    old_length = int.from_bytes(whole[start : start + 8], "little")
    # Padded with a comment to a length that keeps the tensor data aligned.
    text = TEMPLATE.read_bytes()
    text += b"{#" + b" " * ((old_length - len(text) - 4) % 32) + b"#}"
    return whole[:start] + len(text).to_bytes(8, "little") + text + whole[start + 8 + old_length :]


def test_bare_serve_fetches_bonsai_and_chats_through_its_template(tmp_path):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHi."},
        {"role": "user", "content": "What is a shohin?"},
    ]
    prompt = jinja2.Template(TEMPLATE.read_text(), trim_blocks=True, lstrip_blocks=True).render(
        messages=messages, add_generation_prompt=True
    )
    assert prompt.endswith("<think>\n\n</think>\n\n") and "hm" not in prompt

    with (
        mock_hub(REPO, NAMES, NAMES[2], bonsai_shaped()) as hub,
        serve(HF_ENDPOINT=hub, HF_HUB_CACHE=str(tmp_path)) as server,
    ):
        chat = server.post("/v1/chat/completions", messages=messages, max_tokens=3, seed=1, logprobs=True)
        native = server.post("/completion", prompt=prompt, n_predict=3, seed=1, n_probs=1)

    assert chat["model"] == NAMES[2].removesuffix(".gguf")
    ours, jinjas = chat["choices"][0]["logprobs"]["content"], native["completion_probabilities"]
    assert [token["logprob"] for token in ours] == [token["logprob"] for token in jinjas]
    # huggingface_hub finds the file where we put it.
    assert hf_hub_download(REPO, NAMES[2], cache_dir=tmp_path, local_files_only=True).endswith(NAMES[2])
