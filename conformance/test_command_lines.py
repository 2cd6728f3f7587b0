"""The command lines that model cards publish, with stand-ins for the files that they name."""

import shlex

import pytest
from support import serve, stand_in, talker
from test_drafters import (
    CONTEXT,
    DFLASH_KEYS,
    HYBRID_KEYS,
    TABLES,
    dflash_shapes,
    hybrid_shapes,
    mtp_block,
    write,
)

# For a small drafter, an MTP head, BeeLlama and OxiBonsai.
LINES = [
    "-hf prism-ml/Ternary-Bonsai-8B-gguf:Q2_0_g64 -hfd TheCommonAI/common-flash-v0.1 -ngl 99 -ngld 99"
    " -fa on -np 1 -c 4096 --spec-type draft-simple --spec-draft-n-max 3",
    "-m TARGET.gguf -md DRAFTER.gguf -ngl 99 -ngld 99 -fa on -t 6 -np 1 -c 4096 --spec-type "
    "draft-simple --spec-draft-n-max 3 --host 127.0.0.1 --port 8080",
    "-m Ternary-Bonsai-2-27B-PQ2_0.gguf -ngl 99 -c 32768 -fa on -np 1 --spec-type draft-mtp -md "
    "mtp-bonsai2-native-v5b-dv64k.gguf -ngld 99 --spec-draft-n-max 3 --spec-draft-p-min 0.4 "
    "--backend-sampling --jinja",
    "-m Ternary-Bonsai-27B-Q2_g64.gguf -ngl 99 -fa on -c 65536 -ctk f16 -ctv f16 --port 8109",
    "-m Ternary-Bonsai-27B-Q2_g64.gguf -ngl 99 -fa on -c 262144 -ctk kvarn3 -ctv kvarn3",
    "-m Ternary-Bonsai-27B-Q2_g64.gguf -ngl 99 -fa on -c 8192 -ctk f16 -ctv f16 --spec-type "
    "draft-dflash -md DRAFTER.gguf -ngld 99 --spec-draft-n-max 3",
    "--model models/Ternary-Bonsai-1.7B.gguf --host 127.0.0.1 --port 8080",
]


def cache_entry(cache, repo, name):
    folder = cache / f"models--{repo.replace('/', '--')}" / "snapshots" / ("0" * 40)
    folder.mkdir(parents=True)
    (folder / name).symlink_to(talker())


@pytest.mark.parametrize("line", LINES)
def test_a_published_command_line_serves_and_drafts_if_it_says_so(line, tmp_path):
    cache_entry(tmp_path, "prism-ml/Ternary-Bonsai-8B-gguf", "Ternary-Bonsai-8B-Q2_0_g64.gguf")
    cache_entry(tmp_path, "TheCommonAI/common-flash-v0.1", "Qwen3-0.6B-bonsai-lora-Q4_0.gguf")
    model = drafter = talker()
    if "kvarn" in line:
        # The drafters' model has heads that are too small for it.
        model = stand_in("shaped", "tiny-hybrid", "--type", "q2_0", "--hadamard", "256")
    elif "27B" in line:
        model = write(tmp_path / "model.gguf", "qwen35", HYBRID_KEYS, hybrid_shapes())
        kind = (
            ("qwen35", HYBRID_KEYS, TABLES | mtp_block())
            if "mtp" in line
            else ("dflash", DFLASH_KEYS, dflash_shapes({}))
        )
        drafter = write(tmp_path / "drafter.gguf", *kind)
    words = shlex.split(line)
    files = {"-m": model, "--model": model, "-md": drafter, "--port": "0"}
    flags = [files.get(before, word) for before, word in zip(["", *words], words, strict=False)]
    with serve(*flags, HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1") as server:
        settings = {"speculative.n_min": 1, "speculative.p_min": 0}
        timings = server.post("/completion", prompt=CONTEXT[:9], n_predict=20, ignore_eos=True, **settings)[
            "timings"
        ]
    # The fewest drafts come if each is of one token, and is right.
    assert timings["predicted_n"] == 20 and (timings["draft_n"] >= 9 or "--spec-type" not in line)
