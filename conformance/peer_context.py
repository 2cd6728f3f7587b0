"""llama.cpp's low-level interface, as far as its drafters need it."""

import ctypes
from pathlib import Path
from typing import Any, TypeAlias

import llama_cpp as llama
import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float32]


def copied(pointer: Any, *shape: int) -> Floats:
    return np.array(np.ctypeslib.as_array(pointer, shape), np.float32)


def as_embedding(row: Floats) -> Any:
    return llama.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, row.size)


class Context:
    """One model with an F32 cache of one sequence, which `feed` extends."""

    def __init__(self, path: Path, mtp: bool = False, target: "Context | None" = None) -> None:
        llama.llama_backend_init()
        options = llama.llama_model_default_params()
        options.load_mtp = mtp
        model = llama.llama_model_load_from_file(bytes(path), options)
        assert model, f"llama.cpp cannot load {path}"
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_threads, settings.n_threads_batch = 256, 1, 1
        settings.type_k = settings.type_v = llama.GGML_TYPE_F32
        settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        settings.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP if mtp else settings.ctx_type
        if target:
            settings.ctx_other = target.handle
        self.handle: Any = llama.llama_init_from_model(model, settings)
        assert self.handle
        self.position = 0

    def feed(self, inputs: list[int] | Floats, hidden: Floats | None = None) -> None:
        """Tokens, each perhaps with a hidden state; or rows that go straight into a DFlash cache."""
        batch = llama.llama_batch_ext_init(self.handle)
        for offset in range(len(inputs)):
            if isinstance(inputs, list):
                index = llama.llama_batch_ext_add_token(batch, 0, inputs[offset])
            else:
                index = llama.llama_batch_ext_add_embd(batch, 0, as_embedding(inputs[offset]))
            llama.llama_batch_ext_set_pos(
                batch, index, (ctypes.c_int32 * 4)(*[self.position + offset] * 3, 0)
            )
            llama.llama_batch_ext_set_output_logits(batch, index, isinstance(inputs, list))
            if hidden is not None:
                llama.llama_batch_ext_set_embd_state(batch, index, as_embedding(hidden[offset]))
        assert llama.llama_process(self.handle, llama.LLAMA_PROCESS_TYPE_DECODE, batch) == 0
        self.position += len(inputs)

    def logits(self, row: int, vocabulary: int) -> Floats:
        return copied(llama.llama_get_logits_ith(self.handle, row), vocabulary)

    def side_output(self, rows: int, width: int) -> Floats:
        """Hidden states, or what DFlash 2 and DSpark put in their place."""
        return copied(llama.llama_get_embeddings_nextn(self.handle), rows, width)
