"""A plan's tiles for a torch `DataLoader`."""

import os
from collections.abc import Sequence

import numpy as np
import torch
from torch.utils.data import Dataset

from wsikit.errors import UsageError
from wsikit.planning.blocks import OpenSlides
from wsikit.planning.plan import TilePlan
from wsikit.stain.batches import restain_bytes

Item = tuple[torch.Tensor, torch.Tensor]


class TileDataset(Dataset[Item]):
    """The pixels of a plan's tiles, normalised as the plan says, in the plan's order.

    An item is uint8 pixels (3, H, W) and the tile's float64 box (4,): x, y, width and height in
    level-0 pixels. At the image's edge the pixels come from a window that has moved inward. A tile
    that is larger than its model's window gives one item for each window, all with its box.

    Parameters
    ----------
    plan : TilePlan
        From `plan_tiles`.

    Raises
    ------
    WsikitError
        On reading a damaged tile, or a slide that has changed since it was planned.

    Examples
    --------
    >>> from torch.utils.data import DataLoader
    >>> dataset = wsikit.TileDataset(wsikit.plan_tiles("slide.svs", tile_px=224))
    >>> pixels, boxes = next(iter(DataLoader(dataset, batch_size=4)))
    >>> pixels.shape, boxes.shape
    (torch.Size([4, 3, 224, 224]), torch.Size([4, 4]))
    """

    def __init__(self, plan: TilePlan) -> None:
        if not isinstance(plan, TilePlan):
            raise UsageError(
                f"TileDataset takes a plan from plan_tiles, not {type(plan).__name__}."
            )
        self.plan = plan
        self._per_tile = plan.windows_per_tile
        self._slides = OpenSlides()
        self._process = os.getpid()

    def __len__(self) -> int:
        return len(self.plan) * self._per_tile

    def __getitem__(self, index: int) -> Item:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Item]:
        """Return a batch, as a `DataLoader` asks for it, decoding each stored tile once."""
        if self._process != os.getpid():  # A forked worker must not share its parent's handle.
            self._slides = OpenSlides()
            self._process = os.getpid()
        items = range(len(self))  # It takes a negative index, and refuses one that is too high.
        tiles, windows = np.divmod([items[index] for index in indices], self._per_tile)
        wanted, places = np.unique(tiles, return_inverse=True)
        block = self.plan.block(wanted)
        pixels = block.read_whole(self._slides)[places * self._per_tile + windows]
        images = torch.from_numpy(restain_bytes(pixels, block.stain.matrix)).permute(0, 3, 1, 2)
        boxes = torch.from_numpy(self.plan.select(tiles).boxes_level0)
        return list(zip(images.contiguous(), boxes, strict=True))
