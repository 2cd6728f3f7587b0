"""A small model with the target's tokens, tuned to write as the target does."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

from . import UserError
from .data import Data, Text
from .drafter import Drafter, cross_entropy


class Lora(Drafter):
    def __init__(
        self, data: Data, base: str, rank: int, depth: int, shohin: str, target: Path | None
    ) -> None:
        super().__init__()
        self.base, self.depth, self.shohin = base, depth, shohin
        self.target = target or Path(data.manifest["path"])
        if not shutil.which(shohin):
            raise UserError(f"there is no program {shohin}, which makes the GGUF file; name it with --shohin")
        if not self.target.exists():
            raise UserError(f"the target is no longer at {self.target}; name it with --target")
        # The last step should not fail after hours.
        with tempfile.TemporaryDirectory() as folder:
            if not self.convert(Path(folder, "untuned.gguf"), "q8_0", "--quiet"):
                raise UserError(f"{base} cannot be made a drafter for {self.target}")
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load {base}: {str(error).splitlines()[0]}") from error
        self.vocabulary = min(model.config.vocab_size, len(data.counts))
        self.model = peft.get_peft_model(
            model, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
        )

    def assess(self, text: Text) -> tuple[Tensor, Tensor]:
        anchors, tokens = text.anchors(), text.tokens.clamp(max=self.vocabulary - 1)
        logits = self.model(tokens[None, :-1], logits_to_keep=len(anchors), use_cache=False).logits[0]
        logits, top = logits[:, : self.vocabulary], text.top_tokens[anchors + 1]
        losses = cross_entropy(
            logits, top.where(top < self.vocabulary, -1), text.top_probabilities[anchors + 1]
        )
        # Once its guesses so far are right, it is just reading the text.
        later = torch.arange(len(anchors), device=top.device)[:, None] + torch.arange(
            self.depth, device=top.device
        )
        return losses.sum(), logits.argmax(-1)[later.clamp(max=len(anchors) - 1)]

    def export(self, path: Path, weight_type: str) -> None:
        adapter = path.with_name("adapter")
        self.model.save_pretrained(str(adapter), save_embedding_layers=False)
        if not self.convert(path, weight_type, "--lora", adapter, "--overwrite"):
            raise UserError(f"the adapter is in {adapter}, but it could not be converted")

    def convert(self, path: Path, weight_type: str, *flags: str | Path) -> bool:
        """Whether it worked. If not, shohin has said why."""
        fitting: list[str | Path] = ["--match-vocab", self.target, "--type", weight_type, "-o", path]
        return not subprocess.run([self.shohin, "convert", self.base, *fitting, *flags]).returncode
