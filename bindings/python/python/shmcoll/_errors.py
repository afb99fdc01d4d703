"""The exceptions."""

import builtins
from collections.abc import Iterable


class Error(RuntimeError):
    """Any failure of the library."""

    ranks: tuple[int, ...] = ()
    """The ranks at fault: the one that died, the two that disagree, those that have not arrived."""


class InvalidArgumentError(Error, ValueError):
    """A rank rejected an argument."""


class LayoutError(InvalidArgumentError):
    """An array's memory layout is unsupported. A contiguous copy would be accepted."""


class SignatureError(InvalidArgumentError, TypeError):
    """A collective got an unknown keyword, or a missing, surplus or duplicated argument."""


class MismatchError(Error):
    """Two ranks made different calls with the same sequence number, or a message has another type."""


class PeerDiedError(Error):
    """A rank exited, left the group or aborted before completing the operation."""


class TimeoutError(Error, builtins.TimeoutError):
    """A timeout expired."""


class InterruptedError(Error):
    """A rank's wait was interrupted by an exception, such as `KeyboardInterrupt`."""


class TruncatedError(Error):
    """A message is longer than the receive array."""


class JoinError(Error):
    """The ranks could not find or accept each other."""


class OutOfResourcesError(Error, MemoryError):
    """Memory, address space or file descriptors ran out."""


class CorruptError(Error):
    """The shared memory holds a value that no rank could have written."""


class ForkedError(Error):
    """The communicator was inherited through `fork`, or `spawn` cannot fork this process."""


def create_error(kind: str, message: str, ranks: Iterable[int]) -> Error:
    """The exception for a Rust `ErrorKind`."""
    error: Error = globals().get(f"{kind}Error", Error)(message)
    error.ranks = tuple(ranks)
    return error
