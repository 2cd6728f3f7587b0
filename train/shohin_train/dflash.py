"""A DFlash head: a small stack that guesses a block of tokens in one pass."""

from dataclasses import replace
from pathlib import Path

import gguf
import torch
from torch import Tensor, nn

from . import UserError
from .attached import Attached
from .data import Data, Text
from .export import Writer
from .layers import Block, Shape, linear


class Dflash(Attached):
    tap_spread: Tensor

    def __init__(self, data: Data, head_rows: int, depth: int, layers: int, kv_heads: int | None) -> None:
        target = Shape.of_target(data)
        shape = replace(
            target, architecture="dflash", rotary_size=target.head_size, kv_heads=kv_heads or target.kv_heads
        )
        if shape.heads % shape.kv_heads:
            raise UserError(f"--kv-heads must divide the {shape.heads} heads")
        super().__init__(data, shape, head_rows)
        self.depth, self.mask = depth, spare_token(data)
        self.register_buffer("tap_spread", data.spread("taps").flatten(), persistent=False)
        self.fc, self.context_norm = linear(len(self.tap_spread), shape.width), shape.norm()
        self.blocks = [Block(shape) for _ in range(layers)]
        self.stack = nn.ModuleList(self.blocks)
        self.to(data.device).look_back(data)

    @torch.no_grad()
    def look_back(self, data: Data) -> None:
        """Points the first block's heads at the anchor and the tokens just before it.

        A mask knows nothing else, and finding them by gradients takes much of a short run.
        """
        block, size, device = self.blocks[0], self.shape.head_size, data.device
        texts = [data.read(place) for place in data.training[:8]]
        rows = torch.cat(
            [self.fuse(text) for text in texts] + [block.attn_norm(self.embed(text.tokens)) for text in texts]
        ).cpu()
        # There are no biases, but along this direction every row is about 1.
        ridge = 0.1 * len(rows) * torch.eye(self.shape.width)
        constant = torch.linalg.solve(rows.T @ rows + ridge, rows.sum(0)).to(device)
        # The fastest rotary angles tell neighbours apart.
        key = 6.0 * (torch.arange(size, device=device) < size / 8)
        distances = torch.linspace(1.25, 2.75, self.shape.heads, device=device)
        queries = block.rotate(key.expand(len(distances), 1, size), -distances)
        mask = block.attn_norm(self.embedding[self.mask].float())
        block.attn_k.weight += key.repeat(self.shape.kv_heads).outer(constant)
        block.attn_q.weight += queries.flatten().outer(mask / mask.square().sum())
        for gain in block.attn_q_norm.parameters():
            gain.mul_(2.5)

    def fuse(self, text: Text) -> Tensor:
        fused: Tensor = self.context_norm(self.fc(text.states["taps"].flatten(1) / self.tap_spread))
        return fused

    def outputs(self, text: Text) -> Tensor:
        """A block is an anchor and some masks, and sees the taps before the anchor.

        It is causal, so a guess is the same however wide a block the engine runs.
        """
        anchors, fused, device = text.anchors(), self.fuse(text), text.tokens.device
        positions = anchors[:, None] + torch.arange(self.depth + 1, device=device)
        rows = self.embed(torch.where(positions == anchors[:, None], text.tokens[anchors, None], self.mask))
        for block in self.blocks:
            context, normed = (
                block.entries(fused, torch.arange(len(fused), device=device)),
                block.attn_norm(rows),
            )
            own = block.entries(normed, positions)
            if block is self.blocks[-1]:
                # Nothing reads the anchor's row again.
                rows, normed, positions = rows[:, 1:], normed[:, 1:], positions[:, 1:]
            rows = rows + block.attend(normed, positions, context, anchors, own)
            rows = rows + block.feed_forward(rows)
        outputs: Tensor = self.output_norm(rows)
        return outputs

    def export(self, path: Path, weight_type: str) -> None:
        writer = Writer(self.data, "dflash", weight_type)
        writer.add_keys(self.shape.metadata())
        writer.add_keys(
            {
                "block_count": len(self.blocks),
                "block_size": self.depth + 1,
                "context_length": self.data.key("context_length"),
                "vocab_size": len(self.embedding),
                "target_layers": self.data.manifest["taps"],
                "attention.causal": True,
                "rope.dimension_sections": [self.shape.head_size // 2, 0, 0, 0],
            }
        )
        writer.file.add_mask_token_id(self.mask)
        tensors = {
            "fc.weight": self.fc.weight / self.tap_spread,
            "enc.output_norm.weight": self.context_norm.weight,
            "output_norm.weight": self.output_norm.weight,
        }
        for index, block in enumerate(self.blocks):
            tensors |= block.tensors(index)
        if self.is_pruned:
            tensors |= {"output.weight": self.head, "d2t": self.head_tokens}
        # Some channels of a tap are thousands of times the rest, which 8 bits cannot hold beside them.
        writer.write(path, tensors, exact=("fc.weight",))


def spare_token(data: Data) -> int:
    """For the mask: the last control token that no answer has, or else the rarest token."""
    types = data.target_fields["tokenizer.ggml.token_type"].contents()
    spare = [
        token for token, kind in enumerate(types) if kind == gguf.TokenType.CONTROL and not data.counts[token]
    ]
    return spare[-1] if spare else int(data.counts[: len(types)].argmin())
