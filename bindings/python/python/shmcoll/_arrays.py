"""NumPy helpers for the native module's slow paths."""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shmcoll._errors import InvalidArgumentError, LayoutError

Metadata = tuple[tuple[int, ...], np.dtype[Any]]


def as_ndarray(source: Any, writes: bool = False, retains_arguments: bool = False) -> NDArray[Any]:
    """An ndarray over the memory of `source`, for a call that `writes` it or `retains_arguments`.

    Neither may get a copy, which would lose what is received or miss what is assigned before a start.
    """
    if isinstance(source, np.ndarray):
        _check_unmasked(source, retains_arguments)
        return source
    try:
        return np.asarray(memoryview(source))
    except TypeError:
        if not hasattr(source, "__dlpack__"):
            raise InvalidArgumentError(
                f"a {type(source).__name__} is not an array: it has neither the buffer protocol nor DLPack"
            ) from None
    if hasattr(source, "is_neg") and (source.is_neg() or source.is_conj()):
        raise LayoutError(
            "the tensor has a lazy negation or conjugation; set buffer = tensor.clone(), pass buffer, "
            "and after a call that writes it, copy back with tensor.copy_(buffer)"
        )
    return _import_without_copy(source) if writes or retains_arguments else np.from_dlpack(source)


def _check_unmasked(array: NDArray[Any], retains_arguments: bool) -> None:
    # The attribute is tested first, since importing `numpy.ma` is slow.
    if not hasattr(array, "_mask") or not isinstance(array, np.ma.MaskedArray):
        return
    # `any` is not defined for the mask of records.
    if retains_arguments or b"\x01" in np.ma.getmask(array).tobytes():
        problem = "a request cannot take a masked array" if retains_arguments else "the array has masked elements"
        raise InvalidArgumentError(f"{problem}: no call reads or writes a mask; pass array.data to ignore it")


def _import_without_copy(source: Any) -> NDArray[Any]:
    problem = f"a {type(source).__name__} does not export its own memory through DLPack"
    try:
        first, second = (np.from_dlpack(source, copy=False) for _ in range(2))
    except TypeError:
        # A producer from before the `copy` keyword.
        first, second = (np.from_dlpack(source) for _ in range(2))
    except (BufferError, RuntimeError, ValueError) as error:
        raise InvalidArgumentError(f"{problem}: {error}") from error
    # A producer may ignore `copy`. Two live copies cannot have one address.
    if first.size and first.ctypes.data != second.ctypes.data:
        raise InvalidArgumentError(f"{problem}, but a copy, which only a blocking call that reads it can use")
    return first


def validate_dtype(dtype: DTypeLike | None) -> np.dtype[Any]:
    """Returns `dtype`. Raises if it contains pointers or has non-native byte order."""
    resolved = np.dtype(dtype)
    if resolved.hasobject:
        raise InvalidArgumentError(f"an array of {resolved} holds pointers; use the methods that end in _object")
    # `isnative` overlooks fields that are arrays.
    if not resolved.isnative or (resolved.names is not None and resolved != resolved.newbyteorder("=")):
        raise InvalidArgumentError(
            f"{resolved} has the other byte order; set buffer = array.astype(array.dtype.newbyteorder('=')), "
            "pass buffer, and after a call that writes it, copy back with array[...] = buffer"
        )
    return resolved


def get_element_name(dtype: np.dtype[Any]) -> str:
    """The library's name for `dtype`. For any other dtype, a description that ranks compare."""
    dtype = validate_dtype(dtype)
    bits = 8 * dtype.itemsize
    if dtype.name == "bfloat16":
        return "bf16"
    if dtype.kind == "c":
        return f"complex f{bits // 2}"
    if dtype.names is not None and len(dtype.names) == 2 and dtype[0].kind in "if":
        value, index = dtype.names
        if dtype == np.dtype([(value, dtype[0]), (index, np.int32)], align=True):
            return f"{get_element_name(dtype[0])} with index"
    return f"{dtype.kind}{bits}" if dtype.kind in "iuf" and dtype.isbuiltin != 2 else _describe_dtype(dtype)


def _describe_dtype(dtype: np.dtype[Any]) -> str:
    """A description that is the same for equal dtypes, however they were written."""
    if dtype.subdtype is not None:
        return f"{_describe_dtype(dtype.base)}{dtype.shape}"
    if dtype.names is None or dtype.fields is None:
        return dtype.name
    fields = (f"{name!r}: {_describe_dtype(dtype[name])} at {dtype.fields[name][1]}" for name in dtype.names)
    return f"{{{', '.join(fields)}}} of {dtype.itemsize}"


def wrap_memory(memory: Any, metadata: Metadata) -> NDArray[Any]:
    return np.ndarray(*metadata, buffer=memory)


def zeros(comm: Any, shape: Any, dtype: DTypeLike | None) -> NDArray[Any]:
    metadata = tuple(map(operator.index, shape if np.iterable(shape) else [shape])), validate_dtype(dtype)
    size = math.prod(metadata[0]) * metadata[1].itemsize
    if min(metadata[0], default=0) < 0 or size >= 2**63:
        raise InvalidArgumentError(f"an array cannot have the shape {metadata[0]}")
    return wrap_memory(comm._allocate(size), metadata)


def to_read_only_shared(comm: Any, source: Any) -> tuple[Any, Metadata]:
    """Shared memory with the contents of `source`, which is copied unless it is a whole heap allocation."""
    array = as_ndarray(source)
    base_chain: list[Any] = [array]
    while isinstance(base_chain[-1], np.ndarray):
        base_chain.append(base_chain[-1].base)
    memory = base_chain.pop()
    if not (comm._owns_memory(memory) and array.flags.c_contiguous and array.nbytes == memory.nbytes):
        copy = zeros(comm, array.shape, array.dtype)
        copy[...] = array
        base_chain, memory = [copy], copy.base
    for base_array in base_chain:
        base_array.flags.writeable = False
    return memory, (array.shape, array.dtype)
