"""Generates text with a GPT-2 model split across ranks, over shmcoll and over Gloo.

Each rank holds a share of every layer's attention heads and MLP, and of the vocabulary.

    pip install transformers
    python tensor_parallel_generation.py --ranks 2 --prompt "Shared memory is"
"""

import argparse
import copy
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoTokenizer, GPT2LMHeadModel

import shmcoll
import shmcoll.torch


class RowShare(nn.Module):
    """A layer of which each rank has some inputs. The sum of their products is its output."""

    def __init__(self, layer: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.weight, self.bias, self.group = layer.weight.chunk(group.size())[group.rank()].clone(), layer.bias, group

    def forward(self, inputs: Tensor) -> Tensor:
        partial: Tensor = inputs @ self.weight
        dist.all_reduce(partial, group=self.group)
        return partial.add_(self.bias)


class VocabularyShare(nn.Module):
    """The last layer: each rank scores some of the tokens, and all gather the scores."""

    def __init__(self, layer: Any, group: dist.ProcessGroup) -> None:
        super().__init__()
        self.shares, self.group = layer.weight.tensor_split(group.size()), group

    def forward(self, inputs: Tensor) -> Tensor:
        own = inputs @ self.shares[self.group.rank()].T
        # Gloo gathers only equal blocks.
        own = nn.functional.pad(own, (0, len(self.shares[0]) - own.shape[-1]))
        scores = [torch.empty_like(own) for _ in self.shares]
        dist.all_gather(scores, own, group=self.group)
        return torch.cat([part[..., : len(share)] for part, share in zip(scores, self.shares, strict=True)], -1)


def keep_columns(layer: Any, parts: int, group: dist.ProcessGroup) -> None:
    """Keeps this rank's outputs of each of the layer's `parts`."""
    for parameter in (layer.weight, layer.bias):
        shares = [part.chunk(group.size(), -1)[group.rank()] for part in parameter.chunk(parts, -1)]
        parameter.data = torch.cat(shares, -1)
    layer.nf //= group.size()


def split(whole: Any, group: dist.ProcessGroup) -> Any:
    if whole.config.n_head % group.size():
        raise ValueError(f"{whole.config.n_head} attention heads cannot be split among {group.size()} ranks")
    model = copy.deepcopy(whole)
    for block in model.transformer.h:
        keep_columns(block.attn.c_attn, 3, group)
        keep_columns(block.mlp.c_fc, 1, group)
        block.attn.split_size //= group.size()
        block.attn.num_heads //= group.size()
        block.attn.c_proj, block.mlp.c_proj = RowShare(block.attn.c_proj, group), RowShare(block.mlp.c_proj, group)
    model.lm_head = VocabularyShare(model.lm_head, group)
    return model


def generate(model: Any, prompt: Tensor, count: int) -> tuple[list[int], float]:
    """The `count` likeliest next tokens, and the tokens per second once the prompt has been read."""
    tokens, times, inputs, cache = [], [], prompt, None
    for _ in range(count):
        logits, cache = model(inputs, cache, use_cache=True, return_dict=False)
        inputs = logits[:, -1:].argmax(-1)
        tokens.append(int(inputs))
        times.append(time.perf_counter())
    return tokens, (count - 1) / (times[-1] - times[0])


@torch.no_grad()
def rank_main(comm: shmcoll.Communicator, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("shmcoll", store, rank=comm.rank, world_size=comm.size)
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    whole, prompt = (
        GPT2LMHeadModel.from_pretrained(options.model),
        tokenizer(options.prompt, return_tensors="pt").input_ids,
    )
    expected = None
    if comm.rank == 0:
        expected, speed = generate(whole, prompt, options.tokens)
        print(f"{options.prompt}{tokenizer.decode(expected).rstrip()}\n\n{'alone':8}{speed:7.1f} tokens/s")
    expected = comm.broadcast_object(expected)
    for group in (dist.new_group(), dist.new_group(backend="gloo")):
        assert isinstance(group, dist.ProcessGroup)
        tokens, speed = generate(split(whole, group), prompt, options.tokens)
        if tokens != expected:
            raise AssertionError(f"{dist.get_backend(group)} generated {tokenizer.decode(tokens)!r}")
        if comm.rank == 0:
            print(f"{dist.get_backend(group):8}{speed:7.1f} tokens/s, the same tokens as one process")
    comm.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 model's name or folder")
    parser.add_argument("--prompt", default="The fastest way for two programs to talk is")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    if options.tokens < 2 or not options.prompt:
        parser.error("give a prompt, and at least 2 tokens to generate")
    with tempfile.TemporaryDirectory() as directory:
        shmcoll.spawn(rank_main, options.ranks, options, f"file://{directory}/store")
