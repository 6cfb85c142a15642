"""The rows that a model learns from: whose they are, where they are held, and their weights."""

import math
import shutil
import tempfile
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from distributed.system import MEMORY_LIMIT
from numpy.typing import DTypeLike

from wsikit.cohorts.splits import Indices
from wsikit.errors import WsikitError
from wsikit.files.cache import cache_dir

MAX_IN_MEMORY = MEMORY_LIMIT // 4


@dataclass(frozen=True, eq=False)
class Rows:
    """Sample `i` has `counts[i]` rows, at least one, and they follow those of sample `i - 1`."""

    counts: Indices

    def __len__(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def starts(self) -> Indices:
        return np.cumsum(self.counts) - self.counts

    def of(self, samples: Indices) -> Indices:
        """The rows of these samples, in their order."""
        chosen = self.select(samples)
        return np.arange(len(chosen)) + chosen.spread(self.starts[samples] - chosen.starts)

    def select(self, samples: Indices) -> "Rows":
        return Rows(self.counts[samples])

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Each sample's value, once for each of its rows."""
        return np.repeat(values, self.counts, axis=0)

    def means(self, values: np.ndarray) -> np.ndarray:
        """Each sample's mean over its rows."""
        return (np.add.reduceat(values, self.starts).T / self.counts).T


def allocate(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An empty array. Its file, if it needs one, has no name and so outlives no run."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= MAX_IN_MEMORY:
        return np.empty(shape, dtype)
    folder = cache_dir("training")
    if size > (free := shutil.disk_usage(folder).free):
        raise WsikitError(
            f"Training needs {size / 1e9:,.1f} GB in {folder}, which has {free / 1e9:,.1f} GB "
            "free. Point WSIKIT_CACHE at a larger disk, or use fewer tiles."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """On a GPU if it leaves most of the free memory to the network, and otherwise where it is."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and array.nbytes < torch.cuda.mem_get_info()[0] / 4:
        return tensor.to(device)
    return tensor


def resample(labels: Indices, balance: str, rng: np.random.Generator) -> Indices:
    """Shuffled indices into `labels`, balanced as in Buda et al., Neural Networks 2018."""
    members = [rng.permutation(np.flatnonzero(labels == label)) for label in np.unique(labels)]
    if balance in ("oversample", "undersample"):
        size = (max if balance == "oversample" else min)(map(len, members))
        members = [np.resize(each, size) for each in members]
    return rng.permutation(np.concatenate(members))


def loss_weights(labels: Indices, balance: str) -> np.ndarray:
    """A weight for each of `labels`, with a mean of 1."""
    if balance != "weights":
        return np.ones(len(labels))
    weights = 1 / np.bincount(labels)[labels]
    return weights / weights.mean()
