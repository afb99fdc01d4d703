"""Trains with DistributedDataParallel over shmcoll and over Gloo, and checks both against one process.

python ddp_training.py --ranks 2
"""

import argparse
import tempfile
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import shmcoll
import shmcoll.torch

WIDTH, ROWS_PER_RANK, WARM_UP = 512, 16, 3


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())))


def train(model: nn.Module, steps: int, ranks: int, rows: slice) -> tuple[Tensor, float]:
    """Learns from `rows` of each batch. Returns the weights, and the steps per second."""
    torch.manual_seed(1)
    batches = torch.randn(WARM_UP + steps, ranks * ROWS_PER_RANK, WIDTH)[:, rows]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    times = []
    for batch in batches:
        optimizer.zero_grad()
        (model(batch) - batch.sin()).square().sum(1).mean().backward()
        optimizer.step()
        times.append(time.perf_counter())
    return nn.utils.parameters_to_vector(model.parameters()).detach(), steps / (times[-1] - times[WARM_UP - 1])


def rank_main(comm: shmcoll.Communicator, steps: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("shmcoll", store, rank=comm.rank, world_size=comm.size)
    expected, _ = train(new_model(), steps, comm.size, slice(None))
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        assert isinstance(group, dist.ProcessGroup)
        model = DistributedDataParallel(new_model(), process_group=group)
        weights, speed = train(model, steps, comm.size, slice(comm.rank, None, comm.size))
        torch.testing.assert_close(weights, expected)
        if comm.rank == 0:
            error = (weights - expected).abs().max()
            print(
                f"{dist.get_backend(group):8}{speed:7.1f} steps/s, the same weights as one process (within {error:.0e})"
            )
    comm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    with tempfile.TemporaryDirectory() as directory:
        shmcoll.spawn(rank_main, options.ranks, options.steps, f"file://{directory}/store")
