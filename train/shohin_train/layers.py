"""What MTP and DFlash heads are made of. Parameters have the names that they get in a GGUF file."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from .data import Data


@dataclass(frozen=True)
class Shape:
    """That of a block. Its rotary angles are never scaled, whatever the target's are."""

    architecture: str
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_size: int
    rotary_size: int
    rotary_base: float
    epsilon: float

    @staticmethod
    def of_target(data: Data) -> "Shape":
        width, heads = data.key("embedding_length"), data.key("attention.head_count")
        head_size = data.key("attention.key_length", width // heads)
        return Shape(
            architecture=data.architecture,
            width=width,
            ffn_width=data.key("feed_forward_length"),
            heads=heads,
            kv_heads=data.key("attention.head_count_kv", heads),
            head_size=head_size,
            rotary_size=data.key("rope.dimension_count", head_size),
            rotary_base=data.key("rope.freq_base", 1e4),
            epsilon=data.key("attention.layer_norm_rms_epsilon"),
        )

    def metadata(self) -> dict[str, int | float]:
        return {
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.dimension_count": self.rotary_size,
            "rope.freq_base": self.rotary_base,
        }

    def norm(self, width: int | None = None) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.width, self.epsilon)


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=gain * inputs**-0.5)
    return layer


@dataclass
class Entries:
    """Keys and values, each [..., KV heads, head size]."""

    keys: Tensor
    values: Tensor


class Block(nn.Module):
    """Attention and a feed-forward. Its rows are [drafts, rows of a draft, width]."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, self.is_gated = shape, shape.architecture == "qwen35"
        query_width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        norms_heads = shape.architecture != "llama"
        self.attn_norm, self.ffn_norm = shape.norm(), shape.norm()
        self.attn_q = linear(shape.width, query_width * (1 + self.is_gated))
        self.attn_k, self.attn_v = linear(shape.width, kv_width), linear(shape.width, kv_width)
        self.attn_q_norm = shape.norm(shape.head_size) if norms_heads else nn.Identity()
        self.attn_k_norm = shape.norm(shape.head_size) if norms_heads else nn.Identity()
        self.ffn_gate, self.ffn_up = (linear(shape.width, shape.ffn_width) for _ in range(2))
        # It starts out by changing nothing.
        self.attn_output = linear(query_width, shape.width, gain=0)
        self.ffn_down = linear(shape.ffn_width, shape.width, gain=0)

    def rotate(self, heads: Tensor, positions: Tensor) -> Tensor:
        size = self.shape.rotary_size
        frequencies = self.shape.rotary_base ** -(torch.arange(0, size, 2, device=heads.device) / size)
        angles = positions[..., None, None] * frequencies
        are_adjacent = self.shape.architecture == "llama"
        pairs = torch.unflatten(heads[..., :size], -1, (-1, 2) if are_adjacent else (2, -1))
        axis = -1 if are_adjacent else -2
        first, second = pairs.unbind(axis)
        turned = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
        return torch.cat([torch.stack(turned, axis).flatten(-2), heads[..., size:]], -1)

    def entries(self, normed: Tensor, positions: Tensor) -> Entries:
        keys, values = (
            layer(normed).unflatten(-1, (self.shape.kv_heads, -1)) for layer in [self.attn_k, self.attn_v]
        )
        return Entries(self.rotate(self.attn_k_norm(keys), positions), values)

    def attend(
        self, normed: Tensor, positions: Tensor, context: Entries, seen: Tensor, own: Entries
    ) -> Tensor:
        """Each draft sees the first `seen` tokens of the `context`, and its `own` entries up to each row's.

        The rows are those of the last entries.
        """
        queries = self.attn_q(normed).unflatten(-1, (self.shape.heads, -1))
        queries, gates = queries[..., : self.shape.head_size], queries[..., self.shape.head_size :]
        queries = self.rotate(self.attn_q_norm(queries), positions) * self.shape.head_size**-0.5
        queries = queries.unflatten(2, (self.shape.kv_heads, -1))

        # Draft, row, KV head, head of its group, channel; and token.
        length = len(context.keys)
        is_hidden = torch.arange(length, device=seen.device) >= seen[:, None, None, None, None]
        far = torch.einsum("drhgc,thc->drhgt", queries, context.keys).masked_fill(is_hidden, -torch.inf)
        places = torch.arange(own.keys.shape[1], device=seen.device)
        is_ahead = places > places[-normed.shape[1] :, None, None, None]
        near = torch.einsum("drhgc,dthc->drhgt", queries, own.keys).masked_fill(is_ahead, -torch.inf)
        shares = torch.cat([far, near], -1).softmax(-1)
        mixed = torch.einsum("drhgt,thc->drhgc", shares[..., :length], context.values)
        mixed = (mixed + torch.einsum("drhgt,dthc->drhgc", shares[..., length:], own.values)).flatten(2, 3)
        output: Tensor = self.attn_output((mixed * gates.sigmoid() if self.is_gated else mixed).flatten(2))
        return output

    def feed_forward(self, rows: Tensor) -> Tensor:
        normed = self.ffn_norm(rows)
        output: Tensor = self.ffn_down(functional.silu(self.ffn_gate(normed)) * self.ffn_up(normed))
        return output

    def tensors(self, index: int) -> dict[str, Tensor]:
        norm = "post_attention_norm" if self.is_gated else "ffn_norm"
        return {
            f"blk.{index}.{name.replace('ffn_norm', norm)}": value
            for name, value in self.state_dict().items()
        }
