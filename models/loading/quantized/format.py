"""What a format is, and the checked readers of settings and tensors that all of them use."""

import dataclasses
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from pagejax.models.config import Fields
from pagejax.models.loading.quantized.stored_weight import StoredWeight
from pagejax.models.loading.stored_tensor import FLOAT_DTYPES, NUMPY_DTYPES, Index, StoredTensor, Tensors
from pagejax.pallas_kernels.matmul.quantized.weight import STORED_AS, Kind, QuantizedWeight, num_groups

Names = Sequence[str]  # the ways in which a config may spell one layer


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scheme:
    """How the config says that a layer is stored."""

    kind: Kind
    group_shape: tuple[int | None, int | None]  # (out, in); None is the whole axis
    scale_dtype: str | None = (
        None  # what its writers use, if not the model's dtype. A file has the last word.
    )
    has_zero_points: bool = False
    is_reordered: bool = False
    activations: Literal["fp8", "int8"] | None = None
    activation_group: int | None = None
    has_input_scale: bool = False

    def group_in(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """The group's shape in [..., out, in] elements."""
        return self.group_shape[0] or shape[-2], self.group_shape[1] or shape[-1]

    def grid(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales."""
        return num_groups(shape, self.group_in(shape))

    def weight(self, shape: tuple[int, ...], **arrays: Any) -> QuantizedWeight:
        return QuantizedWeight(
            kind=self.kind,
            group_shape=self.group_in(shape),
            activations=self.activations,
            activation_group=self.activation_group,
            **arrays,
        )

    def form(self, shape: tuple[int, ...], dtype: DTypeLike) -> QuantizedWeight:
        """The shapes that a file would give."""
        array: Any = jax.ShapeDtypeStruct
        per_byte = 2 if self.kind in ("int4", "fp4") else 1
        return self.weight(
            shape,
            values=array((*shape[:-1], shape[-1] // per_byte), STORED_AS[self.kind]),
            scales=array(self.grid(shape), NUMPY_DTYPES[self.scale_dtype] if self.scale_dtype else dtype),
            zero_points=array(self.grid(shape), np.int8) if self.has_zero_points else None,
            order=array((*shape[:-2], shape[-1]), np.int32) if self.is_reordered else None,
            input_scale=array(shape[:-2], np.float32) if self.has_input_scale else None,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    method: str  # as quant_method names it
    mark: str  # a pattern of the ends of the tensor names that show a layer to be quantised
    scheme: Callable[[Names], Scheme | None]
    decode: Callable[["Layer", Scheme], Tensors]  # gives what a float checkpoint would hold
    # Lists that peers match in different ways. They count only without files, which show what is packed.
    leaves_out: Callable[[Names], bool]


def is_embedding(names: Names) -> bool:
    return bool(re.search(r"\.(embed_tokens\w*|wte|wpe)$", names[0]))


class Settings(Fields):
    """A quantization_config, or a part of one."""

    def __init__(self, values: Mapping[str, Any], place: str) -> None:
        super().__init__({name: value for name, value in values.items() if value is not None})
        self.place = place

    def invalid(self, name: str, expected: str) -> ValueError:
        found = json.dumps(self.values[name])[:200] if name in self.values else "missing"
        return ValueError(f"In {self.place}, {name} is {found}, but pagejax needs {expected}.")

    def inner(self, name: str) -> "Settings":
        return Settings(self.section(name), f"{self.place}.{name}")

    def choice(self, name: str, choices: Sequence[Any], default: Any = None) -> Any:
        value = self.values.get(name, default)
        if (value := value.lower() if isinstance(value, str) else value) not in choices:
            raise self.invalid(name, " or ".join(map(json.dumps, choices)))
        return choices[choices.index(value)]

    def group_size(self, default: int) -> int | None:
        size = self.values.get("group_size", default)
        if type(size) not in (int, float) or (size != -1 and (size < 2 or size % 2)):
            raise self.invalid("group_size", "an even number, or -1 for a scale per channel")
        return None if size == -1 else int(size)

    def block(self, name: str) -> tuple[int, int]:
        sizes = self.get(name)
        if isinstance(sizes, str) and re.fullmatch(r"[0-9]+x[0-9]+", sizes):
            sizes = [int(size) for size in sizes.split("x")]
        is_pair = isinstance(sizes, list) and len(sizes) == 2
        if not is_pair or any(type(size) not in (int, float) or size % 1 or size < 1 for size in sizes):
            raise self.invalid(name, "two positive whole numbers")
        return int(sizes[0]), int(sizes[1])

    def names(self, name: str) -> list[str]:
        names = self.values.get(name, [])
        if not isinstance(names, list) or not all(isinstance(each, str) for each in names):
            raise self.invalid(name, "a list of names")
        return names

    def pattern(self, name: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise ValueError(
                f"In {self.place}, {name} has {text!r}, which is no regular expression: {error}."
            ) from None

    def unconverted(self, *fields: str) -> Callable[[Names], bool]:
        """The tables, and what these lists name: any run of a name's components, with * for any text."""
        entries = {"lm_head", *(entry for field in fields for entry in self.names(field))}
        entries = {entry.removeprefix("re:").replace("\\.", ".").strip(".^$") for entry in entries}
        texts = [".*".join(map(re.escape, re.split(r"\.?\*", entry))) for entry in entries]
        pattern = re.compile(rf"(^|\.)({'|'.join(texts)})(\.|$)")
        return lambda names: is_embedding(names) or any(map(pattern.search, names))


@dataclasses.dataclass(frozen=True)
class Layer:
    """Takes one layer's tensors out of the checkpoint's, and says what is wrong with any."""

    name: str
    tensors: Tensors

    def has(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def discard(self, *suffixes: str) -> None:
        for suffix in suffixes:
            self.tensors.pop(self.name + suffix, None)

    def fault(self, suffix: str, problem: str) -> ValueError:
        return ValueError(
            f"In the checkpoint, {self.name}{suffix} {problem}. Check that the weights and the "
            "quantization_config belong together, or download the model again."
        )

    def pop(self, suffix: str, dtypes: Sequence[str], shape: tuple[int | None, ...]) -> StoredTensor:
        """None in the shape is any size. Writers differ on axes of size 1, so those may come and go."""
        if (tensor := self.tensors.pop(self.name + suffix, None)) is None:
            raise self.fault(suffix, "is missing")
        if tensor.dtype not in dtypes:
            raise self.fault(suffix, f"is {tensor.dtype} instead of {' or '.join(dtypes)}")
        if len(shape) == len(tensor.shape) and all(
            found > 0 and size in (None, found) for size, found in zip(shape, tensor.shape, strict=True)
        ):
            return tensor
        if [size for size in shape if size != 1] == [size for size in tensor.shape if size != 1]:
            return tensor.reshaped(tuple(size or 0 for size in shape))
        wanted = f"{len(shape)} axes" if None in shape else shape
        raise self.fault(suffix, f"has the shape {tensor.shape} instead of {wanted}")

    def scales(self, suffix: str, shape: tuple[int, ...]) -> StoredTensor:
        """Bytes are exponents: E8M0."""
        stored = self.pop(suffix, (*FLOAT_DTYPES, "F8_E8M0", "U8"), shape)
        dtype = {"U8": "F8_E8M0", "F64": "F32"}.get(stored.dtype, stored.dtype)

        def read(index: Index) -> np.ndarray:
            scales = stored.read(index)
            scales = scales.view(NUMPY_DTYPES[dtype]) if stored.dtype == "U8" else scales
            if not np.isfinite(scales.astype(np.float32)).all():
                raise self.fault(suffix, "holds a scale that is NaN or infinite")
            return scales

        return StoredTensor(shape, dtype, read)

    def input_scale(self, suffix: str, shape: tuple[int, ...]) -> StoredTensor:
        stored = self.pop(suffix, FLOAT_DTYPES, shape)

        def read(index: Index) -> np.ndarray:
            scales = np.asarray(stored.read(index), np.float32)
            if not ((scales > 0) & (scales < math.inf)).all():
                raise self.fault(suffix, "is no positive number, so the layer was not calibrated")
            return scales

        return StoredTensor(shape, "F32", read)

    def weight(self, packed: QuantizedWeight) -> Tensors:
        """Of a linear layer."""
        return {f"{self.name}.weight": StoredWeight.of(self.name, packed)}
