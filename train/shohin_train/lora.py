"""A small model with the target's tokens, tuned to write as the target does."""

import shutil
import subprocess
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
        # The last step needs both, and should not fail after hours.
        if not shutil.which(shohin):
            raise UserError(f"there is no program {shohin}, which makes the GGUF file; name it with --shohin")
        if not self.target.exists():
            raise UserError(f"the target is no longer at {self.target}; name it with --target")
        try:
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(base)
        except (OSError, ValueError) as error:
            raise UserError(f"cannot load {base}: {str(error).splitlines()[0]}") from error
        check_tokens(data, tokenizer.get_vocab(), base)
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
        flags = {"--lora": adapter, "--match-vocab": self.target, "--type": weight_type, "-o": path}
        words = [str(word) for flag in flags.items() for word in flag]
        if subprocess.run([self.shohin, "convert", self.base, "--overwrite", *words], check=False).returncode:
            raise UserError(f"the adapter is in {adapter}, but it could not be converted")


def check_tokens(data: Data, ids: dict[str, int], base: str) -> None:
    """Every token that the answers have must mean the same to both."""
    spellings = data.target_fields["tokenizer.ggml.tokens"].contents()
    for token in data.counts[: len(spellings)].nonzero().flatten().tolist():
        if ids.get(spellings[token], token if token >= len(ids) else None) != token:
            raise UserError(
                f"token {token} is {spellings[token]!r} to the target and not to {base}; use another base"
            )
