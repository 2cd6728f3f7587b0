"""An MTP head: one more block of the target's own kind."""

from pathlib import Path

import torch
from torch import Tensor

from .attached import Attached
from .data import Data, Text
from .export import Writer
from .layers import Block, Entries, Shape, linear


class Mtp(Attached):
    def __init__(self, data: Data, head_rows: int, depth: int) -> None:
        super().__init__(data, shape := Shape.of_target(data), head_rows)
        self.depth, self.block = depth, Block(shape)
        self.enorm, self.hnorm = shape.norm(), shape.norm()
        self.eh_proj = linear(2 * shape.width, shape.width, gain=0.5)
        # Every channel of the hidden state starts with the same say.
        self.hnorm.weight.data.copy_(self.hidden_spread.square().mean().sqrt() / self.hidden_spread)

    def join(self, tokens: Tensor, hidden: Tensor) -> Tensor:
        joined: Tensor = self.eh_proj(torch.cat([self.enorm(self.embed(tokens)), self.hnorm(hidden)], -1))
        return joined

    def outputs(self, text: Text) -> Tensor:
        """As the engine runs it. Up to an anchor, rows are made from the target's hidden states. Past it they
        are made from the head's own outputs, and only that anchor's draft sees them."""
        block, anchors, length = self.block, text.anchors(), len(text.tokens)
        # Rolling puts the last token's zeros before the first.
        known = self.join(text.tokens, text.states["hidden"].roll(1, 0))
        context = block.entries(block.attn_norm(known), torch.arange(length, device=anchors.device))

        rows, positions = known[anchors, None], anchors[:, None]
        own = Entries(context.keys[positions], context.values[positions])
        outputs: list[Tensor] = []
        while True:
            rows = rows + block.attend(block.attn_norm(rows), positions, context, anchors, own)
            outputs.append(self.output_norm(rows + block.feed_forward(rows)))
            if len(outputs) == self.depth:
                return torch.cat(outputs, 1)
            positions = positions + 1
            rows = self.join(text.tokens[positions.clamp(max=length - 1)], outputs[-1])
            new = block.entries(block.attn_norm(rows), positions)
            own = Entries(torch.cat([own.keys, new.keys], 1), torch.cat([own.values, new.values], 1))

    def export(self, path: Path, weight_type: str) -> None:
        data, blocks = self.data, self.data.manifest["blocks"]
        writer = Writer(data, data.architecture, weight_type)
        writer.add_keys(self.shape.metadata() | {"block_count": blocks + 1, "nextn_predict_layers": 1})
        if recurrent := data.key("attention.recurrent_layers"):
            writer.add_keys({"attention.recurrent_layers": [*recurrent[:blocks], False]})
        writer.copy_keys(f"{data.architecture}.", but=("rope.scaling.", "nextn."))

        own = {
            "eh_proj": self.eh_proj,
            "enorm": self.enorm,
            "hnorm": self.hnorm,
            "shared_head_norm": self.output_norm,
        }
        tensors = self.block.tensors(blocks)
        tensors |= {
            f"blk.{blocks}.nextn.{name}.weight": layer.state_dict()["weight"] for name, layer in own.items()
        }
        if self.is_pruned:
            tensors |= {f"blk.{blocks}.nextn.shared_head_head.weight": self.head, "d2t": self.head_tokens}
        elif data.architecture == "qwen35":
            # llama.cpp can run this, and it borrows nothing from the target.
            ends = {"token_embd": self.embedding, "output": self.head, "output_norm": data.end("output_norm")}
            tensors |= {f"{name}.weight": tensor for name, tensor in ends.items()}
        writer.write(path, tensors)
