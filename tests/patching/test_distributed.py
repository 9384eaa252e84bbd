"""Patched models under DistributedDataParallel, in two real processes."""

import importlib.util
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.patching.subjects import Subject, assert_same, diffusers_latte, kan, latte, shallow_svd


def train_on_one_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(minutes=2))
    for family in [kan, latte] + [diffusers_latte, shallow_svd] * bool(importlib.util.find_spec("diffusers")):
        subject = family()
        subject = Subject(subject.model, (subject.args[0] + rank, *subject.args[1:]), subject.kwargs)
        plain, patched = (side.using(DistributedDataParallel(side.model)) for side in (subject, subject.patched()))
        for _ in range(2):  # DDP complains at the second step about a parameter that the first left without a gradient
            assert_same(patched, plain)
    dist.destroy_process_group()


def test_two_processes_get_the_plain_models_averaged_gradients(tmp_path):
    torch.multiprocessing.spawn(train_on_one_rank, args=((tmp_path / "store").as_uri(),), nprocs=2)
