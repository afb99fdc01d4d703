"""Operations in flight, and the thread that completes those without a waiter."""

import contextlib
import threading
from collections.abc import Sequence
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import shmcoll
from shmcoll.torch._staging import copy_back

# The delay before the completion thread polls an operation. Most callers wait immediately, and are fastest without
# contention from another thread.
_POLL_DELAY_SECONDS = 0.001


class Work(dist.Work):
    """Requests, with their output tensors and any staging copies of those.

    It completes only after its `predecessors`, which must be earlier collectives of its group.
    """

    # Of a message: the peer, or None for any source, and the tag.
    envelope: tuple[int | None, int] = (None, 0)

    def __init__(
        self,
        requests: Sequence[shmcoll.Request],
        outputs: list[Tensor],
        completion_thread: "CompletionThread",
        staged: Sequence[tuple[Any, Any]] = (),
        predecessors: Sequence["Work"] = (),
    ) -> None:
        super().__init__()
        self._requests = requests
        self._outputs = outputs
        self._completion_thread = completion_thread
        self._staged = staged
        self._predecessors = predecessors
        self._lock = threading.Lock()
        self._promise: torch.futures.Future[Any] | None = None
        self._future: torch.futures.Future[list[Tensor]] | None = None
        self._error: Exception | None = None
        self._source = -1
        self.completed = False
        self.has_waiter = False
        completion_thread.pending[self] = None
        completion_thread.add(self)

    def wait(self, timeout: timedelta | None = None) -> bool:
        self.has_waiter = not timeout
        self.advance(timeout or None)
        if self._error is not None:
            raise self._error
        return True

    def advance(self, timeout: timedelta | float | None) -> None:
        """Waits, and records a failure. Raises only if `timeout` expires, or for Ctrl-C."""
        if self.completed:
            return
        try:
            for request in self._requests:
                self._source = request.wait(timeout).source
        except shmcoll.Error as error:
            if timeout is None or not isinstance(error, shmcoll.TimeoutError):
                self._complete(error)
            elif not self.is_completed():
                raise
        except BaseException:
            self.has_waiter = False
            self._completion_thread.add(self)
            raise
        else:
            self._complete(None)

    def is_completed(self) -> bool:
        try:
            if not self.completed and all(request.test() for request in self._requests):
                self.advance(None)
        except shmcoll.Error as error:
            self._complete(error)
        return self.completed

    def _complete(self, error: Exception | None) -> None:
        for work in self._predecessors if error is None else ():
            work.advance(None)
        with self._lock:
            if self.completed:
                return
            try:
                for tensors, copies in self._staged if error is None else ():
                    copy_back(tensors, copies)
            except RuntimeError as failure:
                error = failure
            self._error, self._requests, self._staged, self.completed = error, (), (), True
            self._predecessors = ()
            self._completion_thread.pending.pop(self, None)
            promise = self._promise
        if promise is not None:
            self._resolve_promise(promise)

    def _resolve_promise(self, promise: torch.futures.Future[Any]) -> None:
        if self._error is None:
            promise.set_result(self._outputs)
        else:
            promise.set_exception(self._error)

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        self.is_completed()
        with self._lock:
            if self._future is None:
                self._promise = torch.futures.Future()
                # C++ takes the exception of `set_exception` for a value. One from a callback is an error.
                self._future = self._promise.then(lambda promise: promise.wait())
                if self.completed:
                    self._resolve_promise(self._promise)
        if not self.completed:
            self._completion_thread.wake(self)
        return self._future

    @property
    def has_future(self) -> bool:
        return self._future is not None

    @property
    def is_receive(self) -> bool:
        return bool(self._outputs)

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[Tensor]:
        self.wait()
        return self._outputs

    def _source_rank(self) -> int:
        return self._source

    source_rank = _source_rank


class CompletedWork(dist.Work):
    """The result of every synchronous call."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result([])
        return future


class CompletionThread:
    """A thread that moves data and completes futures while the caller computes.

    Collectives complete in order, so it waits for each in turn. A message may stay unmatched indefinitely,
    so with `poll_timeout` it polls the others after that many seconds.
    """

    def __init__(self, poll_timeout: float | None = None) -> None:
        self._poll_timeout = poll_timeout
        # The incomplete work, as an ordered set. Copy it to iterate, since other threads change it.
        self.pending: dict[Work, None] = {}
        self._queue: SimpleQueue[Work | None] = SimpleQueue()
        self._wake_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="shmcoll", daemon=True)
        self._start_once = threading.Lock()

    def add(self, work: Work) -> None:
        self._queue.put(work)
        if self._start_once.acquire(blocking=False):
            self._thread.start()

    def wake(self, work: Work) -> None:
        if threading.current_thread() is self._thread and self._poll_timeout is None:
            # A future's callback has started it and may wait for it, which would deadlock this thread.
            work.advance(None)
        self._wake_event.set()

    def stop(self, timeout: float | None) -> bool:
        """Returns whether the thread exited within `timeout`."""
        self._queue.put(None)
        self._wake_event.set()
        if self._thread.is_alive() and threading.current_thread() is not self._thread:
            self._thread.join(timeout)
            return not self._thread.is_alive()
        return True

    def discard_pending(self) -> None:
        """Drops the references to the work that was pending when the thread stopped, which cancels unmatched receives."""
        self.pending.clear()
        self._queue = SimpleQueue()

    def _run(self) -> None:
        while self._process_batch():
            pass

    def _process_batch(self) -> bool:
        batch = [self._queue.get()]
        batch += [self._queue.get() for _ in range(self._queue.qsize())]
        works = [work for work in batch if work is not None]
        self._wake_event.clear()
        if not any(work.has_future for work in works):
            self._wake_event.wait(_POLL_DELAY_SECONDS)
        poll_timeout = self._poll_timeout
        for work in works:
            with contextlib.suppress(shmcoll.TimeoutError):
                if not work.has_waiter:
                    work.advance(poll_timeout)
            if not (work.completed or work.has_waiter):
                poll_timeout = 0
                self._queue.put(work)
        return len(works) == len(batch)
