"""Hold a large array: in memory, on disk if it would crowd the machine, or on the GPU."""

import math
import shutil
import tempfile

import numpy as np
import torch
from distributed.system import MEMORY_LIMIT
from numpy.typing import DTypeLike

from wsikit.cache import cache_dir
from wsikit.errors import WsikitError

MAX_IN_MEMORY = MEMORY_LIMIT // 4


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


def near(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """On a GPU if it leaves most of the free memory to the network, and otherwise where it is."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and array.nbytes < torch.cuda.mem_get_info()[0] / 4:
        return tensor.to(device)
    return tensor
