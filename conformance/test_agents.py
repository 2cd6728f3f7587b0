"""The real Codex, Claude Code and opencode against the server, configured by what `shohin connect` prints.

`.ci/full agents` installs them. A model with random weights cannot choose a call, so a proxy steers its
answers with a schema. The server still renders, constrains, parses and streams every one of them.
"""

import http.client
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import BINARY, serve, stand_in, template

KEY = "dummy-key"
# Every format must quote it.
MODEL = 'tiny "hybrid" 1.5\'s'
NOTE = "The juniper is forty years old."
ANSWER = "All done."
# An agent that sends more in one turn is in a loop.
MOST_REQUESTS = 12


@dataclass
class Exchange:
    route: str
    body: dict
    status: int
    answer: str

    @property
    def overflowed(self):
        return "context_length_exceeded" in self.answer or "prompt is too long" in self.answer

    def tokens(self):
        """The length of the prompt, and how much of it came from the cache."""
        events = [json.loads(line[6:]) for line in self.answer.splitlines() if line.startswith("data: {")]
        usage = [found for event in events if (found := event.get("response", event).get("usage"))][-1]
        if self.route == "/v1/messages":
            return usage["input_tokens"] + usage["cache_read_input_tokens"], usage["cache_read_input_tokens"]
        name = "input_tokens" if self.route == "/v1/responses" else "prompt_tokens"
        return usage[name], usage[f"{name}_details"]["cached_tokens"]


class Proxy(ThreadingHTTPServer):
    """Passes requests on to the server alone, and records them."""

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), Handler)
        self.upstream = server.url.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.exchanges = []
        self.tool = None
        self.arguments = None
        self.wants_call = False

    def steer(self, route, body):
        """Makes the answer the one call that is wanted, or else ANSWER after a little reasoning."""
        body["thinking_budget_tokens"] = 4
        body.get("thinking", {}).pop("budget_tokens", None)
        tools = [tool.get("function", tool) for tool in body.get("tools", [])]
        tool = next((tool for tool in tools if tool.get("name") == self.tool), None)
        is_anthropic = route == "/v1/messages"
        # The schema is part of the prompt, so it is changed in every request, or the cache would miss.
        if tool:
            tool["strict"] = True
            tool["input_schema" if is_anthropic else "parameters"] = {
                "type": "object",
                "properties": {
                    key: {"type": "string", "const": value} for key, value in self.arguments.items()
                },
                "required": list(self.arguments),
            }
        if tool and self.wants_call:
            self.wants_call = False
            body["tool_choice"] = {
                "/v1/messages": {"type": "tool", "name": self.tool},
                "/v1/responses": {"type": "function", "name": self.tool},
                "/v1/chat/completions": {"type": "function", "function": {"name": self.tool}},
            }[route]
        else:
            body["tool_choice"] = {"type": "none"} if is_anthropic else "none"
            body["json_schema"] = {"const": ANSWER}


class Handler(BaseHTTPRequestHandler):
    def relay(self):
        # Agents are given this proxy for all other hosts too, so that they reach none.
        if not self.path.startswith("/") or len(self.server.exchanges) > MOST_REQUESTS:
            return self.send_error(403)
        route = self.path.split("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if route in ["/v1/messages", "/v1/responses", "/v1/chat/completions"]:
            self.server.steer(route, body)
        headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, json.dumps(body) if body else None, headers)
        response = upstream.getresponse()
        exchange = Exchange(route, body, response.status, "")
        self.server.exchanges.append(exchange)
        self.send_response(response.status)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.end_headers()
        # Codex hangs up at the first error event.
        with closing(upstream), suppress(ConnectionError):
            for line in response:
                exchange.answer += line.decode()
                self.wfile.write(line)

    do_GET = do_HEAD = do_POST = do_CONNECT = relay

    def log_message(self, *_):
        pass


@dataclass
class Turn:
    code: int
    output: str
    exchanges: list[Exchange]

    @property
    def steps(self):
        """The requests of the agent's own loop. Those for a title, or for a summary, may have no tools."""
        return [exchange for exchange in self.exchanges if exchange.body.get("tools")]


class Agent:
    """One chat, in an empty home. A subclass says how its program is configured and started."""

    name: str
    window: int
    # A share of the room beside the agent's first prompt, past which it should compact.
    compacts_at: float
    # Whether it compacts when the server says that a prompt is too long.
    recovers: bool

    def __init__(self, proxy, folder):
        self.proxy = proxy
        self.home = folder / "home"
        self.project = folder / "project"
        self.home.mkdir()
        self.project.mkdir()
        (self.project / "note.txt").write_text(NOTE)
        self.variables = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "TMPDIR": str(self.project),
            "NO_PROXY": "127.0.0.1",
            **dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], proxy.url),
        }
        self.has_begun = False
        command = [BINARY, "connect", self.name, "--url", proxy.url, "--api-key", KEY]
        self.configure(subprocess.check_output(command, text=True))
        proxy.tool, proxy.arguments = self.reading_call()

    def say(self, text):
        self.proxy.exchanges = []
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(
            self.command(), cwd=self.project, env=self.variables, text=True, start_new_session=True, **pipes
        ) as process:
            try:
                output, _ = process.communicate(text, timeout=180)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                pytest.fail(f"{self.name} hung: {process.communicate()[0][-2000:]}")
        self.has_begun = True
        turn = Turn(process.returncode, output.replace(text, "")[-2000:], self.proxy.exchanges)
        assert len(turn.exchanges) <= MOST_REQUESTS, f"{self.name} looped: {turn.output}"
        for exchange in turn.exchanges:
            is_refused = exchange.body and exchange.status != 200 and not exchange.overflowed
            assert not is_refused, f"{exchange.route}: {exchange.answer}"
        return turn


class Codex(Agent):
    name = "codex"
    window = 16384
    compacts_at = 0.5
    recovers = False

    def configure(self, printed):
        (self.home / ".codex").mkdir()
        (self.home / ".codex/config.toml").write_text(printed)

    def reading_call(self):
        return "exec_command", {"cmd": "cat note.txt"}

    def command(self):
        offline = ["analytics.enabled", "check_for_update_on_startup", "features.plugins", "features.apps"]
        flags = ["--strict-config", "--skip-git-repo-check", *(f"--config={key}=false" for key in offline)]
        return ["codex", "exec", *flags, *(["resume", "--last"] if self.has_begun else []), "-"]


class Claude(Agent):
    name = "claude"
    window = 40960
    compacts_at = 0.4
    recovers = True

    def configure(self, printed):
        self.variables |= dict(word.split("=", 1) for word in shlex.split(printed) if word != "export")

    def reading_call(self):
        return "Read", {"file_path": str(self.project / "note.txt")}

    def command(self):
        return ["claude", "--print", *(["--continue"] if self.has_begun else [])]


class Opencode(Agent):
    name = "opencode"
    window = 16384
    compacts_at = 0.8
    recovers = True

    def configure(self, printed):
        (self.project / "opencode.json").write_text(printed)
        offline = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
        self.variables |= {f"OPENCODE_DISABLE_{name}": "1" for name in offline}

    def reading_call(self):
        return "read", {"filePath": str(self.project / "note.txt")}

    def command(self):
        return ["opencode", "run", "--pure", *(["--continue"] if self.has_begun else [])]


@pytest.fixture(scope="module", params=[Codex, Claude, Opencode], ids=lambda kind: kind.name)
def served(request):
    """A kind of agent, and a server with the smallest window that `connect` recommends for it."""
    kind = request.param
    assert shutil.which(kind.name), f"{kind.name} is not installed; run .ci/full agents"
    model = stand_in("shaped", "tiny-hybrid", "--type", "q2_0", "--hadamard", "256")
    flags = ["-a", MODEL, "-c", str(kind.window), "--api-key", KEY, "--seed", "1"]
    with serve("-m", model, "--chat-template-file", template("D"), *flags) as server:
        yield kind, server


@pytest.fixture
def agent(served, tmp_path):
    kind, server = served
    with Proxy(server) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield kind(proxy, tmp_path)
        proxy.shutdown()


def filler(tokens):
    """A rune takes three tokens. Agents guess far fewer, so it is the server that finds an overflow."""
    return "ᚠ" * (tokens // 3)


def assert_answered(turn):
    assert turn.code == 0 and ANSWER in turn.output, turn.output


def assert_reported(turn):
    words = ["context window", "too long", "too large", "context size"]
    assert turn.code != 0 and any(word in turn.output for word in words), turn.output


def assert_cached(earlier, later):
    """A hybrid resumes at the earlier prompt's last header, a few tokens before its end."""
    length, cached = later.tokens()
    print(f"{later.route}: {cached} of {length} tokens were cached")
    assert cached >= earlier.tokens()[0] - 16


def test_a_call_is_run_and_later_requests_come_from_the_cache(agent):
    agent.proxy.wants_call = True
    first = agent.say("Read note.txt.")
    assert_answered(first)
    call, result = first.steps
    assert call.body["model"] == MODEL
    assert NOTE not in json.dumps(call.body) and NOTE in json.dumps(result.body)
    assert_cached(call, result)

    second = agent.say("Thank you.")
    assert_answered(second)
    assert NOTE in json.dumps(second.steps[0].body)
    assert_cached(result, second.steps[0])


@pytest.mark.parametrize("served", [Claude], ids=["claude"], indirect=True)
def test_a_tool_that_is_loaded_later_keeps_the_cache(agent):
    agent.proxy.tool, agent.proxy.arguments = "ToolSearch", {"query": "select:NotebookEdit"}
    agent.proxy.wants_call = True
    search, loaded = agent.say("Find a tool for notebooks.").steps
    assert "NotebookEdit" in [tool["name"] for tool in loaded.body["tools"]]
    assert_cached(search, loaded)


def room_after_greeting(agent):
    length, _ = agent.say("Hello.").steps[0].tokens()
    return agent.window - length


def test_an_agent_knows_the_window_and_compacts_before_it_is_full(agent):
    turns = [agent.say(filler(int(room_after_greeting(agent) * agent.compacts_at))), agent.say("Go on.")]
    exchanges = [exchange for turn in turns for exchange in turn.exchanges]
    assert not any(exchange.overflowed for exchange in exchanges)
    last_messages = [(one.body.get("messages") or one.body["input"])[-1] for one in exchanges]
    assert "summary" in json.dumps(last_messages)
    assert_answered(turns[-1])


def test_an_overflow_is_compacted_away_or_reported(agent):
    room = room_after_greeting(agent)
    # Most of it comes at once, so that no agent sees the end of its window coming.
    assert_answered(agent.say(filler(room * 8 // 100)))
    full = agent.say(filler(room * 94 // 100))
    assert any(exchange.overflowed for exchange in full.exchanges)
    if agent.recovers:
        assert ANSWER in full.output and not full.exchanges[-1].overflowed, full.output
    else:
        assert_reported(full)


def test_a_message_that_can_never_fit_ends_the_turn(agent):
    turn = agent.say(filler(agent.window))
    assert any(exchange.overflowed for exchange in turn.exchanges)
    assert_reported(turn)
