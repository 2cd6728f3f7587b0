"""Writing a head as a GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from torch import Tensor

from .data import Data

TYPES = {name.lower(): gguf.GGMLQuantizationType[name] for name in ["Q8_0", "Q4_0", "F16", "F32"]}


class Writer:
    """Of two keys with one name, the first stays."""

    def __init__(self, data: Data, architecture: str, weight_type: str) -> None:
        self.data, self.architecture, self.weight_type = data, architecture, TYPES[weight_type]
        self.file = gguf.GGUFWriter(None, architecture)

    def add_keys(self, keys: Mapping[str, Any]) -> None:
        for key, value in keys.items():
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            self.file.add_key_value(f"{self.architecture}.{key}", value, kind)

    def copy_keys(self, prefix: str, but: tuple[str, ...] = ()) -> None:
        """From the target."""
        for key, field in self.data.target_fields.items():
            is_wanted = key.startswith(prefix) and not key.removeprefix(prefix).startswith(but)
            if is_wanted and key not in self.file.kv_data[0] and (value := field.contents()) != []:
                self.file.add_key_value(key, value, field.types[0], field.types[-1])

    def write(self, path: Path, tensors: Mapping[str, Tensor], exact: tuple[str, ...] = ()) -> None:
        """It appears whole or not at all. The `exact` matrices keep the range of a float."""
        self.copy_keys("tokenizer.")
        for name, tensor in tensors.items():
            values = tensor.detach().cpu().numpy()
            if not tensor.is_floating_point():
                self.file.add_tensor(name, values)
                continue
            kind = self.type_of(name, values.shape, name in exact)
            self.file.add_tensor(name, gguf.quantize(values.astype(np.float32), kind), raw_dtype=kind)
        unfinished = path.with_name(f"{path.name}.unfinished")
        self.file.write_header_to_file(unfinished)
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()
        unfinished.replace(path)

    def type_of(self, name: str, shape: tuple[int, ...], is_exact: bool) -> gguf.GGMLQuantizationType:
        if len(shape) == 1 or self.weight_type == TYPES["f32"]:
            return TYPES["f32"]
        if is_exact:
            return gguf.GGMLQuantizationType.BF16
        if shape[-1] % gguf.GGML_QUANT_SIZES[self.weight_type][0]:
            print(f"the rows of {name} do not divide into blocks, so it is written as f16")
            return TYPES["f16"]
        return self.weight_type
