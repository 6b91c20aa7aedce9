"""The samples of one stage of U-Net training, and the stream that batches them on the training device."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, Protocol

import ignite.distributed as idist
import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch.utils.data import DataLoader, Dataset

from renalkit.cascade.config import StageConfig
from renalkit.transforms.base import Item, apply_transforms
from renalkit.workflow.config_conversion import select_deterministic_steps

SIMULATED_VALIDATION_COUNT = 24  # validation samples of a stage that has no labelled scans
PREFETCHED_SAMPLES_PER_WORKER = 4
REPLAY_POOL_BATCHES = 32  # enough that the repeats of a sample are seldom in adjacent steps

SampleReaders = dict[str, Callable[[], Item]]  # keyed by a name that changes with the sample's content
Batch = dict[str, torch.Tensor]


class SampleSource(Protocol):
    def list_samples(self, stage: str, held_out: bool) -> SampleReaders:
        """Return the validation samples of `stage` if `held_out`, and otherwise its training samples.

        The deterministic transforms that precede the stage's view have already been applied.
        """


@dataclass(frozen=True, eq=False)
class StageDataset(Dataset):
    """The samples of one stage. In training, index n is the n-th sample of an infinite, reproducible stream.

    Attributes:
        source: The labelled samples, or None if every sample is simulated.
        stage: The stage's name.
        steps: The stage's transforms.
        seed: The random seed.
        simulated: The `SimulatedExamples`, if any.
        is_held_out: Whether this is the validation set.
    """

    source: SampleSource | None
    stage: str
    steps: list[Any]
    seed: int = 0
    simulated: Any = None
    is_held_out: bool = False

    @cached_property
    def data(self) -> list[tuple[str, Callable[[], Item]]]:
        return list(self.source.list_samples(self.stage, self.is_held_out).items()) if self.source else []

    @cached_property
    def recipe(self) -> StageConfig:
        return StageConfig.from_transforms(select_deterministic_steps(self.steps))

    @property
    def is_fine_tuning(self) -> bool:
        """Whether labelled scans adapt a trained network, whose predictions then complete their labels."""
        return getattr(self.source, "earlier", None) is not None

    @property
    def simulated_share(self) -> float:
        return self.simulated.share if self.simulated else 0

    @property
    def has_partial_labels(self) -> bool:
        """Whether a sample's label may omit parts that the starting model, simulation or other labels teach."""
        return self.is_fine_tuning or bool(
            self.source and (self.simulated_share or getattr(self.source, "labelled_parts", ()))
        )

    def to_held_out(self) -> "StageDataset":
        return replace(self, is_held_out=True)

    def __len__(self) -> int:
        return len(self.data) if self.source else SIMULATED_VALIDATION_COUNT

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        random, config = np.random.default_rng([self.seed, 1 + self.is_held_out, index]), self.recipe
        # Simulated samples are evenly spaced in the stream, so that a short run also has its share of them.
        share = self.simulated_share
        is_simulated = not self.source or (int((index + 1) * share) > int(index * share) and not self.is_held_out)
        if is_simulated:
            item = self.simulated(self.stage, config, random)
        elif self.is_held_out:
            item = self.data[index][1]()
        else:
            pass_index, offset = divmod(index - int(index * share), len(self))
            item = self.data[np.random.default_rng([self.seed, 0, pass_index]).permutation(len(self))[offset]][1]()
        # A sample with its own grid was simulated in a random pose and box, and needs no spatial augmentation.
        steps = self.steps[self.steps.index(config.view) if "grid" in item else len(config.before) :]
        steps = [config.view, *config.after] if self.is_held_out else steps
        sample = to_network_sample(apply_transforms(steps, item | {"random": random}))
        groups = np.arange(len(sample["label"]))
        if is_simulated and self.is_fine_tuning:
            groups[:] = 0  # The starting network's prediction is the target, which prevents forgetting.
        elif "class_groups" in item:
            # A class that nothing teaches stays in its own group, so that the network learns never to predict it.
            groups = np.where(
                item["is_class_labelled"] | self.is_fine_tuning | bool(share), item["class_groups"], groups
            )
        return sample | {"class_groups": groups}


def to_network_sample(item: Item) -> dict[str, np.ndarray]:
    """Return the float32 `image`, (channels, x, y, z), and `label`, (classes, x, y, z), of `item`.

    The label holds the fraction of each voxel in each class, with the background first.
    """
    channels, fractions = (item[key].voxels.astype(np.float32, copy=False) for key in ("image", "label"))
    label = np.empty((1 + len(fractions), *fractions.shape[1:]), np.float32)
    label[1:] = fractions
    np.maximum(np.subtract(1, reduce(np.add, label[1:]), out=label[0]), 0, out=label[0])
    return {"image": channels, "label": label}


@dataclass(frozen=True, eq=False)
class _SlotWriter(Dataset):
    """Writes each sample to a ring buffer in shared memory, which is much faster than sending new tensors."""

    dataset: StageDataset
    slots: Batch

    def __getitem__(self, position: int) -> int:
        slot = position % len(self.slots["image"])
        for key, array in self.dataset[position * idist.get_world_size() + idist.get_rank()].items():
            self.slots[key][slot] = torch.from_numpy(array)
        return slot


@dataclass(eq=False)
class BatchStream:
    """An infinite stream of batches, drawn from a pool of the latest samples. A batch depends only on its step.

    Attributes:
        dataset: The training samples.
        batch_size: The number of samples per step on this rank.
        workers: The number of processes that prepare samples.
        reuse: The average number of batches that each sample is in.
        device: The device of the pool and the batches.
        dtype: The type in which images and labels are stored.
        start_step: The zero-based step of the first batch.
    """

    dataset: StageDataset
    batch_size: int
    workers: int
    reuse: int
    device: torch.device
    dtype: torch.dtype
    start_step: int = 0

    def __iter__(self) -> Iterator[Batch]:
        pool_size = self.batch_size * (REPLAY_POOL_BATCHES if self.reuse > 1 else 1)
        slots = self._allocate(self.workers * PREFETCHED_SAMPLES_PER_WORKER + 1, torch.device("cpu"))
        pool = self._allocate(pool_size, self.device)
        position = max(self._count_samples(self.start_step) - pool_size, 0)
        options: dict[str, Any] = {"prefetch_factor": PREFETCHED_SAMPLES_PER_WORKER} if self.workers else {}
        slots = {key: tensor.share_memory_() if self.workers else tensor for key, tensor in slots.items()}
        options |= {"sampler": itertools.count(position), "num_workers": self.workers, "worker_init_fn": _limit_threads}
        loader = iter(DataLoader(_SlotWriter(self.dataset, slots), None, **options))
        for step in itertools.count(self.start_step):
            while position < self._count_samples(step):
                slot = next(loader)
                for key, tensor in pool.items():
                    tensor[position % pool_size] = slots[key][slot]
                position += 1
            random = np.random.default_rng([self.dataset.seed, 3, step])
            indices = random.choice(min(position, pool_size), self.batch_size, replace=False).tolist()
            yield {key: torch.stack([tensor[index] for index in indices]) for key, tensor in pool.items()}

    def _count_samples(self, step: int) -> int:
        return self.batch_size + step * self.batch_size // self.reuse

    def _allocate(self, count: int, device: torch.device) -> Batch:
        return {key: torch.empty(count, *shape, dtype=self.dtype, device=device) for key, shape in self.shapes.items()}

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {key: array.shape for key, array in self.dataset[0].items()}


def _limit_threads(worker_index: int) -> None:
    threadpool_limits(1)
