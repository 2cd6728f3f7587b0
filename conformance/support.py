"""What the conformance tests share: the binary, the stand-in models, and llama.cpp."""

import hashlib
import json
import os
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target/release/shohin"
SHARED = Path(os.environ.get("SHOHIN_SHARED", ROOT.parent / "shared"))
CACHE = Path(os.environ.get("SHOHIN_CI_CACHE", Path.home() / ".cache/shohin-ci"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = ROOT / "conformance/text.txt"


def stand_in(*arguments: str) -> Path:
    """A model from make_model.py, made once for each version of that script."""
    maker = SHARED / "tools/make_model.py"
    folder = CACHE / f"models-{hashlib.sha256(maker.read_bytes()).hexdigest()[:12]}"
    path = folder / ("-".join(argument.lstrip("-") for argument in arguments) + ".gguf")
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        subprocess.run([sys.executable, maker, *arguments[:2], partial, *arguments[2:]], check=True)
        partial.rename(path)
    return path


def twin(packing: str) -> Path:
    """SmolLM2-135M rebuilt from low-bit weights. Binary digits need more copies for like quality."""
    return stand_in("twin", "135M", "--type", packing, "--copies", "6" if packing == "q1_0" else "4")


def copy_keys(fields: dict[str, Any], writer: Any, *prefixes: str) -> None:
    """From a gguf.GGUFReader's fields to a gguf.GGUFWriter."""
    for key, field in fields.items():
        if key.startswith(prefixes):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])


def save(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp_logprobs(model: Path, count: int) -> Any:
    """The first tokens of the text, and llama.cpp's ten likeliest after each."""
    command = [
        sys.executable,
        str(SHARED / "tools/peer.py"),
        "logprobs",
        str(model),
        str(TEXT),
        "-n",
        str(count),
    ]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@dataclass
class Server:
    url: str

    def post(self, route: str, **body: Any) -> Any:
        with urllib.request.urlopen(self.url + route, json.dumps(body).encode()) as response:
            return json.load(response)

    def logprobs(self, tokens: list[int], top: int) -> list[dict[int, float]]:
        """The likeliest tokens after each of `tokens`."""
        rows = []
        for end in range(1, len(tokens) + 1):
            answer = self.post("/completion", prompt=tokens[:end], n_predict=1, n_probs=top)
            entries = answer["completion_probabilities"][0]["top_logprobs"]
            rows.append({entry["id"]: entry["logprob"] for entry in entries})
        return rows


@contextmanager
def serve(*flags: str | Path, **variables: str) -> Iterator[Server]:
    command = [BINARY, "serve", "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | variables) as process:
        assert process.stderr
        try:
            log = ""
            while not (line := process.stderr.readline()).startswith("listening on "):
                assert line, f"the server did not start: {log}"
                log += line
            # Nobody reads the rest of the log, and a full pipe would stall the server.
            process.stderr.close()
            yield Server(line.split()[-1])
        finally:
            process.kill()
