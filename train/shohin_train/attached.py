"""What the heads that read the target's hidden states have in common: its two ends, and the loss."""

from abc import abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from .data import Data, Text
from .drafter import Drafter, ahead_of, cross_entropy
from .layers import Shape

# A deeper guess counts only if those before it were right.
DEPTH_DECAY = 0.7
# Matching the target's hidden state gives a whole vector to learn from at each token.
STATE_WEIGHT = 4.0


class Attached(Drafter):
    embedding: Tensor
    head: Tensor
    # The token of each of the head's rows, and the row of each token or -1.
    head_tokens: Tensor
    token_rows: Tensor
    hidden_spread: Tensor

    def __init__(self, data: Data, shape: Shape, head_rows: int) -> None:
        """The head is the target's, cut down to the commonest tokens. With no `head_rows` it is whole."""
        super().__init__()
        self.data, self.shape, vocabulary = data, shape, len(data.counts)
        tokens = data.commonest(head_rows or vocabulary)
        self.is_pruned, self.longest_turned_side = len(tokens) < vocabulary, 2 * shape.width
        frozen = {
            "embedding": data.end("embedding"),
            "head": data.end("head")[tokens].float(),
            "head_tokens": tokens,
            "token_rows": torch.full([vocabulary], -1).index_copy(0, tokens, torch.arange(len(tokens))),
            "hidden_spread": data.spread("hidden"),
        }
        for name, tensor in frozen.items():
            self.register_buffer(name, tensor, persistent=False)
        self.output_norm = shape.norm()
        self.output_norm.weight.data.copy_(self.hidden_spread)

    @abstractmethod
    def outputs(self, text: Text) -> Tensor:
        """What the head multiplies, as [anchors, depth, width]."""

    def embed(self, tokens: Tensor) -> Tensor:
        return self.embedding[tokens].float()

    def logits(self, outputs: Tensor) -> Tensor:
        return functional.linear(outputs, self.head)

    def assess(self, text: Text) -> tuple[Tensor, Tensor]:
        outputs = self.outputs(text)
        depth, logits = outputs.shape[1], self.logits(outputs)
        guessed, exists = ahead_of(text.anchors(), depth, len(text.tokens))
        losses = cross_entropy(
            logits, self.token_rows[text.top_tokens[guessed]], text.top_probabilities[guessed]
        )
        misses = (outputs - text.states["hidden"][guessed - 1]) / self.hidden_spread
        losses = losses + STATE_WEIGHT * misses.square().mean(-1)
        weights = DEPTH_DECAY ** torch.arange(depth, device=losses.device)
        return (losses * exists * weights).sum() / weights.sum(), self.head_tokens[logits.argmax(-1)]
