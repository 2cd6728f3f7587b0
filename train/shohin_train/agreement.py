"""How a drafter does on the held-out answers, which are the target's likeliest."""

from dataclasses import dataclass

import torch

from .data import Data, Place
from .drafter import Drafter, ahead_of


@dataclass
class Agreement:
    loss: float
    # The share of guesses at each depth that were right, when those before them were.
    by_depth: list[float]
    # When each draft starts where the last went wrong, as it does in the engine.
    tokens_a_round: float

    def __str__(self) -> str:
        shares = " / ".join(f"{share:.3f}" for share in self.by_depth)
        return f"held out: loss {self.loss:.3f}, agreement {shares}, {self.tokens_a_round:.2f} tokens a round"


@torch.no_grad()
def measure(drafter: Drafter, data: Data, places: list[Place]) -> Agreement:
    loss, rounds, reached, right = 0.0, 0, [], []
    for place in places:
        text = data.read(place)
        text_loss, guesses = drafter.assess(text)
        guessed, exists = ahead_of(text.anchors(), guesses.shape[1], len(text.tokens))
        streaks = ((guesses == text.tokens[guessed]) & exists).cumprod(1)
        right.append(streaks.sum(0))
        reached.append((torch.cat([torch.ones_like(streaks[:, :1]), streaks[:, :-1]], 1) * exists).sum(0))
        loss, rounds = loss + float(text_loss), rounds + count_rounds(streaks.sum(1).tolist())
    guess_count = sum(place.guesses() for place in places)
    by_depth = torch.stack(right).sum(0) / torch.stack(reached).sum(0).clamp(min=1)
    return Agreement(loss / guess_count, by_depth.tolist(), guess_count / rounds)


def count_rounds(accepted: list[int]) -> int:
    """Given how many guesses would be accepted from each anchor."""
    rounds = anchor = 0
    while anchor < len(accepted):
        rounds, anchor = rounds + 1, anchor + accepted[anchor] + 1
    return rounds
