"""The training loop. A run that is stopped and started again ends as it would have."""

import itertools
import math
import time
from dataclasses import dataclass

import torch

from . import UserError
from .agreement import measure
from .data import Data, Place
from .drafter import Drafter
from .optimizer import Soap
from .run import Run

# Shares of the run. In between, the learning rate is at its peak.
WARM_UP, COOL_DOWN = 0.03, 0.5
# Checks on the way use only so many of the held-out answers.
QUICK_CHECK_TEXTS = 24
REPORT_SECONDS = 30


@dataclass(frozen=True)
class Schedule:
    epochs: float
    steps: int | None
    batch_tokens: int
    learning_rate: float
    seed: int

    def batches(self, data: Data) -> list[list[Place]]:
        endless = data.batches(self.batch_tokens, self.seed)
        if self.steps:
            return list(itertools.islice(endless, self.steps))
        batches, texts = [], 0
        while texts < self.epochs * len(data.training):
            batches.append(next(endless))
            texts += len(batches[-1])
        return batches

    def rate_at(self, step: int, steps: int) -> float:
        return self.learning_rate * min(
            (step + 1) / (WARM_UP * steps), (steps - step) / (COOL_DOWN * steps), 1
        )


def train(drafter: Drafter, data: Data, schedule: Schedule, run: Run, checkpoint_steps: int) -> None:
    parameters = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    optimizer = Soap(parameters, drafter.longest_turned_side)
    run.resume(drafter, optimizer)
    batches, first = schedule.batches(data), len(run.losses)
    print(
        f"{sum(map(torch.numel, parameters)):,} parameters on {data.device}; "
        f"{sum(place.guesses() for place in data.training):,} tokens to train on; "
        f"{first} of {len(batches)} steps are done"
    )

    def check(places: list[Place]) -> None:
        run.note(agreement := measure(drafter, data, places))
        print(f"step {len(run.losses)}, {agreement}")

    if not run.held_out:
        check(data.held_out[:QUICK_CHECK_TEXTS])
    start = reported = time.monotonic()
    for step, batch in enumerate(batches[first:], first + 1):
        loss = learn(drafter, data, batch)
        if not math.isfinite(loss + float(torch.nn.utils.clip_grad_norm_(parameters, 1.0))):
            raise UserError(f"the loss overflowed at step {step}; start again with a lower --learning-rate")
        optimizer.advance(schedule.rate_at(step - 1, len(batches)))
        optimizer.zero_grad()
        run.losses.append(loss)
        if (now := time.monotonic()) > reported + REPORT_SECONDS:
            reported, minutes = now, (now - start) / (step - first) * (len(batches) - step) / 60
            print(f"step {step} of {len(batches)}: loss {loss:.3f}, {minutes:.0f} min left")
        if step % checkpoint_steps == 0 or step == len(batches):
            check(data.held_out if step == len(batches) else data.held_out[:QUICK_CHECK_TEXTS])
            run.save(drafter, optimizer)


def learn(drafter: Drafter, data: Data, batch: list[Place]) -> float:
    """Adds up the gradients, and gives the mean loss. Texts go one at a time, so nothing is padded."""
    guesses, total = sum(place.guesses() for place in batch), torch.zeros((), device=data.device)
    is_halved = data.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    for place in batch:
        with torch.autocast("cuda", torch.bfloat16, enabled=is_halved):
            loss = drafter.assess(data.read(place))[0] / guesses
        torch.autograd.backward(loss)
        total += loss.detach()
    return float(total)
