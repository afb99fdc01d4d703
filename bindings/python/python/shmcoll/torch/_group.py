"""PyTorch's process group interface, on a communicator."""

# PyTorch's stubs list overloads for direct callers, where its own calls use one form of each method.
# mypy: disable-error-code="override, assignment"

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

import shmcoll
from shmcoll.torch._shutdown import deliver_sends
from shmcoll.torch._staging import copy_back, copy_contiguous, flatten
from shmcoll.torch._work import CompletedWork, CompletionThread, Work

# Takes the send buffer, the receive buffer and the operation's other arguments.
Operation = Callable[..., Any]

_COMPLETED_WORK = CompletedWork()
# For the work in flight of all groups together, in a process that exits without destroying them.
_EXIT_TIMEOUT_SECONDS = 3.0
_SUM = dist.ReduceOp.SUM
_OP_TYPES = (dist.ReduceOp, dist.ReduceOp.RedOpType)
_OP_NAMES = {op.value: name.lower().replace("product", "prod") for name, op in _OP_TYPES[1].__members__.items()}


class _DefaultOptions:
    """The default options, for direct callers that omit `opts`."""

    asyncOp = True
    reduceOp = dist.AllreduceOptions().reduceOp
    rootRank = 0
    timeout = timedelta(0)


def _get_op_name(opts: Any) -> str:
    op = opts.reduceOp
    # A comparison costs a third of an attribute lookup.
    return "sum" if op == _SUM else _OP_NAMES[op.op.value]


def _bind_operations(comm: Any) -> dict[str, Operation]:
    """The operations of a communicator, or of its `start`, with a uniform signature."""
    names = [
        "allreduce",
        "reduce",
        "allgather",
        "allgatherv",
        "gatherv",
        "scatterv",
        "reduce_scatter",
        "alltoall",
        "alltoallv",
    ]
    broadcast = comm.broadcast
    return {name: getattr(comm, name) for name in names} | {
        "broadcast": lambda _, out, root: broadcast(out, root),
        "reduce_scatterv": lambda send, out, op, counts: comm.reduce_scatterv(send, out, op, counts=counts),
        "alltoall_split": lambda send, out, sent, received: comm.alltoallv(
            send, out, send_counts=sent, out_counts=received
        ),
        "send": lambda send, _, to, tag: comm.send(send, to, tag),
        "receive": lambda _, out, source, tag: comm.receive(out, source, tag),
    }


class ProcessGroupShmcoll(dist.ProcessGroup):
    """A group whose ranks share memory. `communicator` is the `shmcoll.Communicator` that it wraps."""

    def __init__(self, communicator: shmcoll.Communicator, name: str, timeout: timedelta = default_pg_timeout) -> None:
        super().__init__(communicator.rank, communicator.size)
        self.communicator = communicator
        self._name, self._description = name, "undefined"
        self._rank, self._size = communicator.rank, communicator.size
        self._blocking = _bind_operations(communicator._torch_compatible)
        self._nonblocking = _bind_operations(communicator._torch_compatible.start)
        self._collectives, self._messages = CompletionThread(), CompletionThread(poll_timeout=0.1)
        self._timeout = timeout
        _OPEN_GROUPS[id(self)] = self

    def _submit(self, name: str, opts: Any, send: Any, out: Any, *args: Any) -> dist.Work:
        if opts.asyncOp:
            return self._start(self._collectives, name, [(send, out)], *args)
        try:
            self._blocking[name](send, out, *args)
        except shmcoll.LayoutError:
            copies = self._copy_buffers(send, out)
            self._blocking[name](*copies, *args)
            copy_back(out, copies[1])
        return _COMPLETED_WORK

    def _start(
        self, completion_thread: CompletionThread, name: str, pairs: Iterable[tuple[Any, Any]], *args: Any
    ) -> Work:
        """Starts an operation for each (send, receive) pair in `pairs`, and returns one `Work` for all."""
        requests, outputs, staged = [], [], []
        for send, out in pairs:
            try:
                requests.append(self._nonblocking[name](send, out, *args))
            except shmcoll.LayoutError:
                copies = self._copy_buffers(send, out)
                requests.append(self._nonblocking[name](*copies, *args))
                staged.append((out, copies[1]))
            outputs += flatten(out)
        return Work(requests, outputs, completion_thread, staged)

    def _submit_coalesced(self, name: str, sends: Sequence[Any], outs: Sequence[Any], *args: Any) -> Work:
        if len(sends) != len(outs):
            raise self._reject_argument(f"{name}: got {len(sends)} inputs for {len(outs)} outputs")
        return self._start(self._collectives, name, zip(sends, outs, strict=True), *args)

    def _copy_buffers(self, send: Any, out: Any) -> tuple[Any, Any]:
        try:
            return copy_contiguous(send), copy_contiguous(out)
        except Exception as error:
            raise self._reject_argument(f"cannot copy a tensor: {error}") from error

    def _reject_argument(self, reason: str) -> Exception:
        """Aborts the communicator, since peers would otherwise wait for this rank, and returns the exception."""
        self.communicator.abort(reason)
        return shmcoll.InvalidArgumentError(reason)

    def _unwrap_single(self, tensors: Any) -> Any:
        """PyTorch wraps each argument in a list, for backends that drive several devices."""
        if type(tensors) is list and len(tensors) == 1:
            return tensors[0]
        if isinstance(tensors, Tensor):
            return tensors
        raise self._reject_argument(f"expected one tensor or list of tensors, but got {len(tensors)}")

    def allreduce(self, tensors: Any, opts: Any = _DefaultOptions) -> dist.Work:
        if type(opts) in _OP_TYPES:
            op, opts = opts, dist.AllreduceOptions()
            opts.reduceOp = op
        return self._submit("allreduce", opts, None, self._unwrap_single(tensors), _get_op_name(opts))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit_coalesced("allreduce", [None] * len(tensors), tensors, _get_op_name(opts))

    def broadcast(self, tensors: Any, opts: Any = _DefaultOptions) -> dist.Work:
        if isinstance(opts, int):
            return self._submit("broadcast", _DefaultOptions, None, self._unwrap_single(tensors), opts)
        return self._submit("broadcast", opts, None, self._unwrap_single(tensors), opts.rootRank)

    def reduce(self, tensors: Any, opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit("reduce", opts, None, self._unwrap_single(tensors), _get_op_name(opts), opts.rootRank)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = _DefaultOptions) -> dist.Work:
        outputs = outputs if isinstance(inputs, Tensor) else self._unwrap_single(outputs)
        return self._submit("allgatherv", opts, self._unwrap_single(inputs), outputs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit("allgather", opts, input, output)

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = _DefaultOptions
    ) -> dist.Work:
        return self._submit_coalesced("allgatherv", inputs, list(zip(*outputs, strict=True)))

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DefaultOptions
    ) -> dist.Work:
        return self._submit_coalesced("allgather", inputs, outputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit(
            "gatherv",
            opts,
            self._unwrap_single(inputs),
            self._unwrap_single(outputs) if outputs else None,
            opts.rootRank,
        )

    def scatter(self, outputs: Any, inputs: Any, opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit(
            "scatterv",
            opts,
            self._unwrap_single(inputs) if inputs else None,
            self._unwrap_single(outputs),
            opts.rootRank,
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = _DefaultOptions) -> dist.Work:
        parts = [part.detach().reshape(-1) for part in self._unwrap_single(inputs)]
        if len(parts) != self._size:
            raise self._reject_argument(f"reduce_scatter: expected {self._size} tensors, but got {len(parts)}")
        op, counts = _get_op_name(opts), [part.numel() for part in parts]
        return self._submit("reduce_scatterv", opts, torch.cat(parts), self._unwrap_single(outputs), op, counts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit("reduce_scatter", opts, input, output, _get_op_name(opts))

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DefaultOptions
    ) -> dist.Work:
        return self._submit_coalesced("reduce_scatter", inputs, outputs, _get_op_name(opts))

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = _DefaultOptions) -> dist.Work:
        return self._submit("alltoallv", opts, inputs, outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], opts: Any = _DefaultOptions
    ) -> dist.Work:
        if not (len(output_rows) or len(input_rows)) and (input.shape or [1])[0] % self._size == 0:
            return self._submit("alltoall", opts, input, output)
        return self._submit(
            "alltoall_split",
            opts,
            input,
            output,
            self._compute_counts(input, input_rows),
            self._compute_counts(output, output_rows),
        )

    def _compute_counts(self, tensor: Tensor, rows: list[int]) -> list[int]:
        """The elements for each rank, from its rows of `tensor`. Without `rows`, the counts are equal."""
        shape = tensor.shape
        total = shape[0] if shape else 1
        if not len(rows) and total % self._size == 0:
            return [shape.numel() // self._size] * self._size
        if not len(rows) or sum(rows) != total:
            raise self._reject_argument(
                f"all_to_all_single: {total} rows do not split into {rows or f'{self._size} equal parts'}"
            )
        width = shape[1:].numel()
        return [count * width for count in rows]

    def barrier(self, opts: Any = _DefaultOptions) -> dist.Work:
        # The communicator completes their requests before the barrier, but only `Work` copies results back.
        predecessors = list(self._collectives.pending)
        if opts.asyncOp:
            return Work([self.communicator.start.barrier()], [], self._collectives, predecessors=predecessors)
        if (timeout := opts.timeout) <= _DefaultOptions.timeout:
            self.communicator.barrier()
        else:
            request = self.communicator.start.barrier()
            try:
                request.wait(timeout)
            except BaseException as error:
                self.communicator.abort(repr(error))
                raise
        for work in predecessors:
            work.advance(None)
        return _COMPLETED_WORK

    def send(self, tensors: Any, rank: int, tag: int) -> dist.Work:
        work = self._start(self._messages, "send", [(self._unwrap_single(tensors), None)], rank, tag)
        work.envelope = rank, tag
        return work

    def recv(self, tensors: Any, rank: int | None, tag: int) -> dist.Work:
        work = self._start(self._messages, "receive", [(None, self._unwrap_single(tensors))], rank, tag)
        work.envelope = rank, tag
        return work

    def recv_anysource(self, tensors: Any, tag: int) -> dist.Work:
        return self.recv(tensors, None, tag)

    # The names that older versions of PyTorch call.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.set_timeout(timeout)
        self._timeout = timeout

    def abort(self) -> None:
        self.communicator.abort("the process group was aborted")

    def shutdown(self) -> None:
        self._close(time.monotonic() + self._timeout.total_seconds())

    def _close(self, deadline: float) -> None:
        """Delivers the collectives and sends in flight until `deadline`, and leaves the group."""
        _OPEN_GROUPS.pop(id(self), None)
        try:
            stopped = self._collectives.stop(min(max(deadline - time.monotonic(), 0), threading.TIMEOUT_MAX))
            if not stopped and not all(work.is_completed() for work in list(self._collectives.pending)):
                self.communicator.abort("the process group was destroyed with a collective in flight")
            self._collectives.stop(None)
            self._messages.stop(None)
            deliver_sends(self.communicator, list(self._messages.pending), deadline)
        except BaseException as error:
            # After Ctrl-C, for example. Dropping the requests would otherwise wait for them.
            self.communicator.abort(repr(error))
            raise
        self._messages.discard_pending()
        self.communicator._leave()

    # PyTorch 2.16 asks the group's backend for these capabilities, in `batch_isend_irecv` for example.
    supports_coalescing = supports_splitting = False

    def _get_backend(self, device: torch.device) -> Any:
        return self if device.type == "cpu" else super()._get_backend(device)

    # The base class keeps these in its backends, and this group has none.
    def getBackendName(self) -> str:
        return "shmcoll"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


# By id, in order of creation.
_OPEN_GROUPS: dict[int, ProcessGroupShmcoll] = {}


@atexit.register
def _close_groups_at_exit() -> None:
    """The launcher and the peers learn of a failure only when this process exits, so the wait is short."""
    has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    deadline = time.monotonic() + (0 if has_crashed else _EXIT_TIMEOUT_SECONDS)
    with contextlib.ExitStack() as stack:
        for group in list(_OPEN_GROUPS.values()):
            stack.callback(group._close, deadline)
