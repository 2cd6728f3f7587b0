"""A run's folder: its checkpoint, its history and the plot of that."""

import json
import pickle
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from . import UserError
from .agreement import Agreement
from .drafter import Drafter

CHECKPOINT = "checkpoint.pt"


def load_checkpoint(folder: Path) -> dict[str, Any]:
    """It is empty if there is none."""
    if not (path := folder / CHECKPOINT).exists():
        return {}
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise UserError(f"{path} is damaged; delete it to start again") from error


@dataclass
class Run:
    folder: Path
    # All that the result depends on.
    settings: dict[str, Any]
    # One for each step that has been taken.
    losses: list[float] = field(default_factory=list)
    # Each with its `step`.
    held_out: list[dict[str, Any]] = field(default_factory=list)

    def resume(self, drafter: Drafter, optimizer: torch.optim.Optimizer | None = None) -> None:
        """Takes up the checkpoint, if there is one."""
        if not (saved := load_checkpoint(self.folder)):
            return
        for name, value in self.settings.items():
            if (before := saved["settings"].get(name)) != value:
                raise UserError(
                    f"{self.folder} has a run whose {name} is {before}, not {value}; use another folder"
                )
        drafter.load_state_dict(saved["parameters"], strict=False)
        if optimizer:
            optimizer.load_state_dict(saved["optimizer"])
        self.losses, self.held_out = saved["losses"], saved["held_out"]

    def note(self, agreement: Agreement) -> None:
        self.held_out.append({"step": len(self.losses)} | asdict(agreement))

    def save(self, drafter: Drafter, optimizer: torch.optim.Optimizer) -> None:
        history = {"settings": self.settings, "losses": self.losses, "held_out": self.held_out}
        trained = {name: value.data for name, value in drafter.named_parameters() if value.requires_grad}
        unfinished = self.folder / f"{CHECKPOINT}.unfinished"
        torch.save(history | {"parameters": trained, "optimizer": optimizer.state_dict()}, unfinished)
        unfinished.replace(self.folder / CHECKPOINT)
        (self.folder / "history.json").write_text(json.dumps(history), "utf-8")
        self.plot()

    def plot(self) -> None:
        figure, steps = Figure((10, 4), layout="constrained"), [entry["step"] for entry in self.held_out]
        loss, agreement = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
        loss.plot(range(1, len(self.losses) + 1), self.losses, linewidth=0.6, label="training")
        loss.plot(steps, [entry["loss"] for entry in self.held_out], "o-", label="held out")
        for depth, shares in enumerate(zip(*(entry["by_depth"] for entry in self.held_out), strict=True), 1):
            agreement.plot(steps, shares, "o-", label=f"depth {depth}")
        for axes, name in [(loss, "loss"), (agreement, "held-out agreement")]:
            axes.set(xlabel="step", ylabel=name)
            axes.legend()
        figure.savefig(self.folder / "loss.png")
