"""What the training loop asks of each kind of drafter."""

from abc import ABC, abstractmethod
from pathlib import Path

import torch
from torch import Tensor, nn

from .data import Text


class Drafter(nn.Module, ABC):
    """Its parameters that need gradients are what is trained, and kept in a checkpoint."""

    # For the optimiser.
    longest_turned_side = 0

    @abstractmethod
    def assess(self, text: Text) -> tuple[Tensor, Tensor]:
        """The loss, summed over the text's anchors; and the guesses, as [anchors, depth].

        Guess `d` is for the token `d + 1` past its anchor, given that those before it were right.
        """

    @abstractmethod
    def export(self, path: Path, weight_type: str) -> None:
        """Writes a GGUF file."""


def cross_entropy(logits: Tensor, top_rows: Tensor, top_probabilities: Tensor) -> Tensor:
    """Against the target's likeliest tokens, which say more than the one that was drawn.

    `top_rows` are their places among the logits, and -1 for those that have none.
    """
    found = logits.float().log_softmax(-1).gather(-1, top_rows.clamp(min=0))
    return -(found * top_probabilities * (top_rows >= 0)).sum(-1)


def ahead_of(anchors: Tensor, depth: int, length: int) -> tuple[Tensor, Tensor]:
    """The `depth` positions after each anchor, held within a text of `length`; and which were within it."""
    positions = anchors[:, None] + torch.arange(1, depth + 1, device=anchors.device)
    return positions.clamp(max=length - 1), positions < length
