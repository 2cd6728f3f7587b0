"""Adam in the eigenbasis of each matrix's gradients, which is SOAP (Vyas and others, arXiv 2409.11321).

Embeddings and hidden states vary far more in a few directions than in the rest. Plain Adam, which scales
each weight by itself, learns the rest slowly.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM, MEMORY, WEIGHT_DECAY = 0.9, 0.98, 0.1
# In steps. The bases are found at every one of the first few.
STATISTICS_INTERVAL, BASIS_INTERVAL = 2, 40


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], longest_side: int) -> None:
        """A side of a matrix that is longer than `longest_side` keeps its basis. With 0, this is AdamW."""
        super().__init__(parameters, {})
        self.longest_side = longest_side

    @torch.no_grad()
    def advance(self, rate: float) -> None:
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], parameter.grad
            if not state:
                state.update(self.first_state(parameter))
            state["steps"] = steps = state["steps"] + 1
            refresh_bases(state, gradient, steps)
            state["mean"].lerp_(turned := turn(gradient, state["bases"]), 1 - MOMENTUM)
            state["square"].lerp_(turned.square(), 1 - MEMORY)
            update = state["mean"] / (state["square"] / (1 - MEMORY**steps)).sqrt_().add_(1e-9)
            parameter.mul_(1 - rate * WEIGHT_DECAY * (parameter.ndim == 2))
            parameter.sub_(turn(update, state["bases"], back=True), alpha=rate / (1 - MOMENTUM**steps))

    def first_state(self, parameter: Tensor) -> dict[str, Any]:
        sides = enumerate(parameter.shape if parameter.ndim == 2 else ())
        bases = {
            side: torch.eye(size, device=parameter.device)
            for side, size in sides
            if size <= self.longest_side
        }
        zeros = {name: torch.zeros_like(parameter) for name in ["mean", "square"]}
        return zeros | {
            "steps": 0,
            "bases": bases,
            "moments": {side: 0 * basis for side, basis in bases.items()},
        }


def turn(matrix: Tensor, bases: dict[int, Tensor], back: bool = False) -> Tensor:
    for side, basis in bases.items():
        basis = basis.T if back else basis
        matrix = matrix @ basis if side else basis.T @ matrix
    return matrix


def refresh_bases(state: dict[str, Any], gradient: Tensor, steps: int) -> None:
    is_early = steps.bit_count() == 1 and steps < BASIS_INTERVAL
    if is_early or steps % STATISTICS_INTERVAL == 0:
        for side, moment in state["moments"].items():
            rows = gradient.T if side else gradient
            moment.addmm_(rows, rows.T, beta=MEMORY**STATISTICS_INTERVAL)
    if is_early or steps % BASIS_INTERVAL == 0:
        for side, old in state["bases"].items():
            # Apple's GPUs cannot do this themselves.
            moment = state["moments"][side].to("cpu" if old.is_mps else old.device).double()
            state["bases"][side] = new = (
                torch.linalg.eigh(moment).eigenvectors.to("cpu", old.dtype).to(old.device)
            )
            change = old.T @ new
            state["mean"], state["square"] = (
                turn(state["mean"], {side: change}),
                turn(state["square"], {side: change.square()}),
            )
