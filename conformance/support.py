"""What the conformance tests share: the binary, the stand-in models, and llama.cpp."""

import hashlib
import json
import os
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from make_model import CACHE
from make_model import stand_in as stand_in

ROOT = Path(__file__).resolve().parent.parent
BINARY = Path(os.environ.get("SHOHIN_BINARY", ROOT / "target/release/shohin"))
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXT = ROOT / "conformance/text.txt"

# Mean gaps in the top three log-probabilities, in nats. Two builds of llama.cpp differ by 0.02 on
# quantised random weights and by 0.07 on trained ones; leaving out YaRN gives 0.35.
FLOAT, RANDOM, TRAINED = 0.005, 0.1, 0.2


def reference_data() -> Path:
    """Other projects' templates and tensor tables. Only a folder that was asked for must exist."""
    folder = Path(os.environ.get("SHOHIN_SHARED", ROOT.parent / "shared"))
    if not folder.exists() and "SHOHIN_SHARED" not in os.environ:
        pytest.skip("it needs the reference files; set SHOHIN_SHARED", allow_module_level=True)
    return folder / "reference/data"


def twin(packing: str) -> Path:
    """SmolLM2-135M rebuilt from low-bit weights. Binary digits need more copies for like quality."""
    return stand_in("twin", "135M", "--type", packing, "--copies", "6" if packing == "q1_0" else "4")


def template(letter: str) -> Path:
    """One of Bonsai's four chat templates."""
    return next(reference_data().glob(f"chat-template-{letter}-*"))


def echo_model() -> Path:
    """A model whose next token is the one that stood 512 earlier, so that it says what a prompt scripts."""
    path = CACHE / "echo.gguf"
    if not path.exists():
        script = reference_data().parent.parent / "tools/echo_model.py"
        subprocess.run([sys.executable, script, path.with_suffix(".partial")], check=True)
        path.with_suffix(".partial").rename(path)
    return path


def talker() -> Path:
    """SmolLM2-135M with Bonsai's tags as single tokens, in the places of some that it never uses."""
    source = stand_in("plain", "135M", "--type", "q8_0")
    path = source.with_name("talker.gguf")
    if not path.exists():
        reader, out = gguf.GGUFReader(source), gguf.GGUFWriter(path.with_suffix(".partial"), "llama")
        tokens, kinds = (
            reader.fields.pop(f"tokenizer.ggml.{key}").contents() for key in ["tokens", "token_type"]
        )
        tokens[3:9] = [
            f"<{slash}{tag}>" for tag in ["think", "tool_call", "tool_response"] for slash in ["", "/"]
        ]
        kinds[3:9] = [gguf.TokenType.USER_DEFINED] * 6
        copy_keys(reader.fields, out, "llama.", "tokenizer.")
        out.add_token_list(tokens)
        out.add_token_types(kinds)
        for tensor in reader.tensors:
            out.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
        save(out)
        path.with_suffix(".partial").rename(path)
    return path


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


def float_copy(source: Path, path: Path, tied: bool = False, template: str | None = None) -> Path:
    """A shaped stand-in's metadata and small tensors, with new F32 matrices."""
    reader, random = gguf.GGUFReader(source), np.random.default_rng(0)
    architecture = reader.fields["general.architecture"].contents()
    out = gguf.GGUFWriter(path, architecture)
    changed: dict[str, Any] = {"tokenizer.chat_template": template} if template else {}
    if tied and (names := reader.fields.get("prism.hadamard.weight_names")):
        changed[names.name] = [name for name in names.contents() if name != "output.weight"]
        changed["prism.hadamard.version"] = 2
        out.add_bool("prism.hadamard.tied_output", True)
    for key, field in reader.fields.items():
        if key.startswith((architecture, "tokenizer.", "prism.")):
            out.add_key_value(key, changed.get(key, field.contents()), field.types[0], field.types[-1])
    for tensor in reader.tensors:
        shape = [int(size) for size in reversed(tensor.shape)]
        is_small = tensor.tensor_type == gguf.GGMLQuantizationType.F32
        values = tensor.data if is_small else random.normal(0, shape[1] ** -0.5, shape)
        if not (tied and tensor.name == "output.weight"):
            out.add_tensor(tensor.name, np.array(values, np.float32))
    save(out)
    return path


def llama_cpp_logprobs(model: Path, count: int) -> Any:
    """The first tokens of the text, and llama.cpp's ten likeliest after each."""
    command = [sys.executable, str(ROOT / "conformance/peer_logprobs.py"), str(model), str(TEXT), str(count)]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


@dataclass
class Server:
    url: str
    process: subprocess.Popen[str]

    def post(self, route: str, **body: Any) -> Any:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + route, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as response:
            return json.load(response)

    def chat(self, *turns: tuple[str, str], **body: Any) -> Any:
        messages = [{"role": role, "content": content} for role, content in turns]
        return self.post("/v1/chat/completions", **{"messages": messages, "max_tokens": 8} | body)

    def count(self, text: str) -> int:
        return len(self.post("/tokenize", content=text)["tokens"])

    def metric(self, name: str) -> float:
        with urllib.request.urlopen(self.url + "/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return float(next(one.value for family in families for one in family.samples if one.name == name))

    def resident_mebibytes(self, peak: bool = False) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) / 1024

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
            # Nobody reads the rest of the log.
            process.stderr.close()
            yield Server(line.split()[-1], process)
        finally:
            process.kill()


@contextmanager
def http_server(routes: dict[str, tuple[int, dict[str, str], bytes]]) -> Iterator[str]:
    """Serves {path: (status, headers, body)} on loopback, and gives its address."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            status, headers, body = routes.get(self.path, (404, {}, b""))
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def mock_hub(repository: str, names: list[str], chosen: str, model: bytes) -> Iterator[str]:
    """Its one repository lists `names`. It sends only `chosen`, from another host as the real hub does."""
    commit = "c" * 40
    entry = {"type": "file", "size": len(model), "lfs": {"oid": hashlib.sha256(model).hexdigest()}}
    listing = json.dumps([entry | {"path": name} for name in names]).encode()
    with http_server({"/blob": (200, {}, model)}) as storage:
        routes = {
            f"/api/models/{repository}/revision/main": (200, {}, json.dumps({"sha": commit}).encode()),
            f"/api/models/{repository}/tree/{commit}?recursive=true": (200, {}, listing),
            f"/{repository}/resolve/{commit}/{chosen}": (302, {"Location": f"{storage}/blob"}, b""),
        }
        with http_server(routes) as hub:
            yield hub


def gap(model: Path, count: int = 64) -> float:
    """Between llama.cpp and shohin, on the same file."""
    peer = llama_cpp_logprobs(model, count)
    with serve("-m", model) as server:
        ours = server.logprobs(peer["tokens"], 100)
    rows = zip(ours, peer["top"], strict=True)
    gaps = [abs(row[int(token)] - value) for row, top in rows for token, value in list(top.items())[:3]]
    print(f"{model.name}: mean gap {np.mean(gaps):.2g}")
    return float(np.mean(gaps))


def capital_of_france(model: Path) -> str:
    question = ["-p", "What is the capital of France?", "--temp", "0", "-n", "20"]
    return subprocess.check_output(
        [BINARY, "run", "-m", model, *question], stdin=subprocess.DEVNULL, text=True
    )


def sampled_probabilities(model: Path) -> Any:
    """Enough of a seeded answer's probabilities to show a single bit that differs."""
    with serve("-m", model) as server:
        answer = server.post("/completion", prompt=TEXT.read_text()[:300], n_predict=12, n_probs=1000, seed=1)
    assert len(answer["completion_probabilities"]) == 12
    return answer["completion_probabilities"]
