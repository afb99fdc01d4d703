"""Importing this registers the backend for `torch.distributed.init_process_group("shmcoll")`."""

import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shmcoll import Communicator, JoinError
from shmcoll.torch._group import ProcessGroupShmcoll

__all__ = ["ProcessGroupShmcoll"]


def _create_process_group(options: Any, _backend_options: object) -> Any:
    """Creates a shmcoll group if the ranks can share memory, otherwise a Gloo group. All ranks choose the same."""
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    world = dist.group.WORLD
    if isinstance(world, ProcessGroupShmcoll):
        comm = world.communicator.subgroup(options.global_ranks_in_group)
        comm.set_timeout(timeout)
    else:
        try:
            comm = Communicator.embed(_make_store_allgather(options), rank, size, timeout=timeout)
        except JoinError as reason:
            logging.getLogger(__name__).info("group %s uses Gloo: %s", options.group_id, reason)
            return dist.ProcessGroupGloo(options.store, rank, size, timeout)
        # The store may be destroyed when rank 0 exits, so rank 0 waits until all have read from it.
        comm.barrier()
    return ProcessGroupShmcoll(comm, options.group_id, timeout)


def _make_store_allgather(options: Any) -> Callable[[bytes], list[bytes]]:
    store, rank = options.store, options.group_rank
    # A store can outlive a group, and the next one of that name must not read its keys.
    generation = store.add(f"shmcoll/joins/{rank}", 1)
    steps = itertools.count()

    def allgather(local_value: bytes) -> list[bytes]:
        step = next(steps)
        keys = [f"shmcoll/{generation}/{step}/{peer}" for peer in range(options.group_size)]
        store.set(keys[rank], local_value)
        store.wait(keys, options.timeout)
        return list(store.multi_get(keys))

    return allgather


dist.Backend.register_backend("shmcoll", _create_process_group, extended_api=True, devices=["cpu"])
