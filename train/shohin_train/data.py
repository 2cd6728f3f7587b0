"""Reading a folder that `shohin draft data` wrote. crates/cli/src/draft/folder.rs describes it."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from . import UserError

VERSION = 1
# What each kind of drafter is trained on, besides the tokens and their probabilities.
STATES = {"lora": [], "mtp": ["hidden"], "dflash": ["hidden", "taps"]}


@dataclass
class Text:
    """A prompt and its answer. Every tensor has a row for each token."""

    tokens: Tensor
    prompt_length: int
    # What each token of the answer was drawn from, the likeliest first.
    top_tokens: Tensor
    top_probabilities: Tensor
    # The target's states after each token. The last token was never run, and has zeros.
    states: dict[str, Tensor]

    def anchors(self) -> Tensor:
        """The positions from which a draft can start: those of the answer, but for its last."""
        return torch.arange(self.prompt_length, len(self.tokens) - 1, device=self.tokens.device)


@dataclass
class Place:
    """Where a text lies."""

    shard: Any
    rows: slice
    prompt_length: int

    def guesses(self) -> int:
        return int(self.rows.stop - self.rows.start) - self.prompt_length - 1


def open_tensors(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot read {path} ({error}); delete it and run `shohin draft data` again"
        ) from error


class Data:
    """Texts are read as they are wanted, so it may be far larger than the memory."""

    def __init__(self, folder: Path, kind: str, device: torch.device, shard_names: list[str] | None) -> None:
        """With no `shard_names`, it is all the files of texts that are there."""
        self.folder, self.states, self.device = folder, STATES[kind], device
        try:
            self.manifest: dict[str, Any] = json.loads((folder / "manifest.json").read_text("utf-8"))
        except (OSError, ValueError) as error:
            raise UserError(f"{folder} is not from `shohin draft data`: {error}") from error
        if self.manifest.get("version") != VERSION:
            raise UserError(f"{folder} is of version {self.manifest.get('version')}; update shohin-train")
        if not set(self.states) <= {state for kept in self.manifest["kinds"] for state in STATES[kept]}:
            raise UserError(
                f"{folder} lacks what {kind} needs; make it with `shohin draft data --for {kind}`"
            )

        self.training: list[Place] = []
        self.held_out: list[Place] = []
        self.counts = torch.zeros(self.manifest["vocabulary"], dtype=torch.long)
        self.shard_names = shard_names or sorted(path.name for path in folder.glob("texts-*.safetensors"))
        for name in self.shard_names:
            self._index(open_tensors(folder / name))
        if len(self.shard_names) < self.manifest["shards"]:
            print(
                f"this run has only {len(self.shard_names)} of the {self.manifest['shards']} files of texts"
            )
        if not (self.training and self.held_out):
            counts = f"{len(self.training)} answers to train on and {len(self.held_out)} held out"
            raise UserError(f"{folder} has {counts}, and both are needed; give it more prompts")

    def _index(self, shard: Any) -> None:
        tokens = shard.get_tensor("tokens")
        for start, end, prompt_length, is_held_out in shard.get_tensor("texts").tolist():
            place = Place(shard, slice(start, end), prompt_length)
            if place.guesses() > 0:
                (self.held_out if is_held_out else self.training).append(place)
            if not is_held_out:
                answer = tokens[start + prompt_length : end].long()
                self.counts.index_add_(0, answer, torch.ones_like(answer))

    def read(self, place: Place) -> Text:
        def rows(name: str) -> Tensor:
            tensor: Tensor = place.shard.get_slice(name)[place.rows].to(self.device)
            return tensor.float() if tensor.is_floating_point() else tensor.long()

        states = {name: rows(name) for name in self.states}
        return Text(
            rows("tokens"), place.prompt_length, rows("top_tokens"), rows("top_logprobs").exp(), states
        )

    def batches(self, guesses: int, seed: int) -> Iterator[list[Place]]:
        """Without end, each with at least so many guesses. The order depends on the seed alone."""
        order, batch = random.Random(seed), []
        while True:
            for place in order.sample(self.training, len(self.training)):
                batch.append(place)
                if sum(place.guesses() for place in batch) >= guesses:
                    yield batch
                    batch = []

    def spread(self, state: str) -> Tensor:
        """The root mean square of each channel of a state, in answers. A few channels dwarf the rest."""
        texts = [self.read(place) for place in self.training[:32]]
        rows = torch.cat([text.states[state][text.anchors()] for text in texts])
        return rows.square().mean(0).sqrt().clamp(min=1e-4)

    def commonest(self, count: int) -> Tensor:
        """So many token ids, in order. Among those never seen, BPE learnt the lower ids first."""
        return self.counts.argsort(descending=True, stable=True)[:count].sort().values

    def end(self, name: str) -> Tensor:
        """The target's `embedding`, `head` or `output_norm`."""
        ends = open_tensors(self.folder / "ends.safetensors")
        is_tied = name == "head" and "head" not in list(ends.keys())
        tensor: Tensor = ends.get_tensor("embedding" if is_tied else name)
        return tensor

    @cached_property
    def target_fields(self) -> dict[str, gguf.ReaderField]:
        """The target's metadata."""
        path = self.folder / "metadata.gguf"
        try:
            return dict(gguf.GGUFReader(path).fields)
        except (OSError, ValueError, IndexError) as error:
            raise UserError(
                f"cannot read {path} ({error}); delete it and run `shohin draft data` again"
            ) from error

    @property
    def architecture(self) -> str:
        return str(self.target_fields["general.architecture"].contents())

    def key(self, name: str, default: Any = None) -> Any:
        """One of the keys of the target's architecture."""
        field = self.target_fields.get(f"{self.architecture}.{name}")
        return field.contents() if field else default
