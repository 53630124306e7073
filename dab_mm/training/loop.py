"""Training for a number of steps, each of which depends only on the seed and its number."""

import random
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from mmengine.runner import IterBasedTrainLoop, Runner
from torch import nn
from torch.utils.data import DataLoader, Dataset

from dab_mm.layers.frozen import REMEMBERED_IMAGES

_DATA, _MODEL = range(2)  # the two streams of random numbers in a step
_LOADER_SETTINGS = (
    *("num_workers", "prefetch_factor", "pin_memory", "timeout"),
    *("multiprocessing_context", "worker_init_fn"),
)


class ResumableLoop(IterBasedTrainLoop):
    """mmengine's loop, which a resumed run enters at its step without reading the batches before.

    It gets the batches of an uninterrupted run, with any number of workers. With
    `val_begin=0`, it scores the weights that it starts from too.

    Args:
        echoes: Train so many times on each batch, some dozens of steps apart (Choi et al., arXiv
            1907.05550). `FrozenBackbones` computes only the first.
    """

    def __init__(
        self, runner: Runner, dataloader: DataLoader | dict, echoes: int = 1, **settings: Any
    ) -> None:
        self.echoes = echoes
        diff_rank_seed = runner._randomness_cfg.get("diff_rank_seed", False)
        loader = runner.build_dataloader(dataloader, runner.seed, diff_rank_seed)
        # mmengine would start its workers on the first batches.
        super().__init__(runner, DataLoader(loader.dataset), **settings)
        self.dataloader = loader

    def run(self) -> nn.Module:
        self.runner.call_hook("before_train")
        self.runner.call_hook("before_train_epoch")
        if self.iter == 0 and is_due_for_validation(self.runner):
            self.runner.val_loop.run()
        for batch in self._remaining_batches():
            self.runner.model.train()
            seed_all(self.runner.seed, self.runner.rank, self.iter, _MODEL)
            self.run_iter(batch)
            if is_due_for_validation(self.runner):
                self.runner.val_loop.run()
            if self.stop_training:
                break
        self.runner.call_hook("after_train_epoch")
        self.runner.call_hook("after_train")
        return self.runner.model

    def _remaining_batches(self) -> DataLoader:
        steps = islice(self._echoed_batches(), self.iter, self.max_iters)
        batches = _SeededBatches(self.dataloader, self.runner.seed, self.runner.rank)
        settings = {name: getattr(self.dataloader, name) for name in _LOADER_SETTINGS}
        return DataLoader(batches, batch_size=None, sampler=steps, collate_fn=_same, **settings)

    def _echoed_batches(self) -> Iterator[tuple[int, list[int]]]:
        """Each step's batch: its number, which seeds the augmentation, and its images."""
        indices = self._batch_indices()
        first = next(indices)
        batches = enumerate(chain([first], indices))
        while True:
            yield from list(islice(batches, echo_window(len(first)))) * self.echoes

    def _batch_indices(self) -> Iterator[list[int]]:
        batch_sampler = self.dataloader.batch_sampler
        sampler: Any = getattr(batch_sampler, "sampler", None)
        for epoch in count():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            yield from batch_sampler


class _SeededBatches(Dataset):
    def __init__(self, loader: DataLoader, seed: int, rank: int) -> None:
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        self.seed, self.rank = seed, rank

    def __getitem__(self, number_and_indices: tuple[int, list[int]]) -> Any:
        number, indices = number_and_indices
        seed_all(self.seed, self.rank, number, _DATA)
        return self.collate([self.dataset[index] for index in indices])


def echo_window(batch_size: int) -> int:
    """The number of batches after which each comes again."""
    return max(1, REMEMBERED_IMAGES // batch_size)


def _same(batch: Any) -> Any:
    return batch


def seed_all(*numbers: int) -> None:
    """Seed Python, NumPy and PyTorch from these numbers together."""
    seed = int(np.random.SeedSequence(numbers).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def progress(runner: Runner) -> tuple[int, int]:
    """How far the run is, and how long it is, in what its loop counts: steps or epochs."""
    if isinstance(runner.train_loop, IterBasedTrainLoop):
        return runner.iter, runner.max_iters
    return runner.epoch, runner.max_epochs


def is_due_for_validation(runner: Runner) -> bool:
    loop, (done, length) = runner.train_loop, progress(runner)
    loop._decide_current_val_interval()
    is_due = done % loop.val_interval == 0 or done == length
    return runner.val_loop is not None and done >= loop.val_begin and is_due
