"""llama.cpp's image library, mtmd, as far as the tests and the benchmarks need it."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from numpy.typing import NDArray
from peer_context import Context

MARKER: str = mtmd.mtmd_default_marker().decode()


class Projector:
    def __init__(self, path: Path, context: Context, threads: int = 1) -> None:
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.warmup, settings.n_threads = False, False, threads
        self.context = context
        self.handle: Any = mtmd.mtmd_init_from_file(
            bytes(path), llama.llama_get_model(context.handle), settings
        )
        assert self.handle, f"mtmd cannot load {path}"

    def chunks(self, prompt: str, images: list[NDArray[np.uint8]]) -> Any:
        """`prompt` has a MARKER for each image, and an image is rows of RGB pixels."""
        pixels = [np.ascontiguousarray(image) for image in images]
        bitmaps = [
            mtmd.mtmd_bitmap_init(
                one.shape[1], one.shape[0], one.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
            )
            for one in pixels
        ]
        text = mtmd.mtmd_input_text(prompt.encode(), len(prompt.encode()), False, True)
        chunks, array = mtmd.mtmd_input_chunks_init(), (ctypes.c_void_p * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(self.handle, chunks, ctypes.byref(text), array, len(bitmaps)) == 0
        return chunks

    def read(self, chunks: Any) -> None:
        """Runs the whole prompt through the model, with logits for its last token."""
        end = llama.llama_pos()
        status = mtmd.mtmd_helper_eval_chunks(
            self.handle, self.context.handle, chunks, 0, 0, 256, True, ctypes.byref(end)
        )
        assert status == 0
        self.context.position = end.value

    def encode(self, chunks: Any) -> None:
        """Runs only the projector, on each image."""
        for index in range(mtmd.mtmd_input_chunks_size(chunks)):
            chunk = mtmd.mtmd_input_chunks_get(chunks, index)
            if mtmd.mtmd_input_chunk_get_type(chunk) == mtmd.MTMD_INPUT_CHUNK_TYPE_IMAGE:
                assert mtmd.mtmd_encode_chunk(self.handle, chunk) == 0
