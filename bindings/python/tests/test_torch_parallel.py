"""PyTorch's parallelism strategies, and the examples."""

import copy
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import run_on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

STRATEGIES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "ddp": lambda model: DistributedDataParallel(model, bucket_cap_mb=0.001),
    "ddp with views": lambda model: DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=True
    ),
    "fsdp": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    "tensor parallel": lambda model: parallelize_module(
        model, init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    ),
}


@pytest.mark.parametrize("split", STRATEGIES)
def test_training_matches_one_process(split: str) -> None:
    def check(rank: int) -> None:
        torch.manual_seed(0)
        reference_model, batch = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4)), torch.randn(8, 16)
        parallel_model = STRATEGIES[split](copy.deepcopy(reference_model))
        for model, inputs in [
            (reference_model, batch),
            (parallel_model, batch if split == "tensor parallel" else batch.chunk(2)[rank]),
        ]:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            for _ in range(4):
                optimizer.zero_grad()
                model(inputs).square().mean().backward()
                optimizer.step()
        torch.testing.assert_close(parallel_model(batch) + 0, reference_model(batch))

    run_on_ranks(2, check)


def test_ddp_raises_when_a_peer_leaves() -> None:
    def check(rank: int) -> None:
        group = dist.new_group()
        model = DistributedDataParallel(nn.Linear(2, 2), process_group=group)
        loss = model(torch.ones(2)).sum()
        dist.barrier()
        if rank == 1:
            threading.Timer(0.2, dist.destroy_process_group, [group]).start()
        else:
            with pytest.raises(RuntimeError, match="rank 1"):
                loss.backward()

    run_on_ranks(2, check)


def test_a_mesh_of_two_dimensions() -> None:
    def check(_: int) -> None:
        mesh, whole = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), torch.arange(30.0).reshape(5, 6)
        tensor = distribute_tensor(whole, mesh, [Shard(0), Shard(1)])
        assert torch.equal(tensor.redistribute(mesh, [Replicate(), Shard(0)]).full_tensor(), whole)
        assert torch.equal((tensor @ tensor.T).full_tensor(), whole @ whole.T)

    run_on_ranks(4, check)


@pytest.mark.parametrize(
    "example",
    [["ddp_training.py", "--steps=5"], ["tensor_parallel_generation.py", "--tokens=4"]],
    ids=lambda example: example[0],
)
def test_examples(example: list[str], run_and_capture: Callable[..., str]) -> None:
    output = run_and_capture(sys.executable, Path(__file__).parents[1] / "examples" / example[0], *example[1:])
    assert "gloo" in output and output.count("as one process") == 2
