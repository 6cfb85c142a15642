"""Train the network for nuclei by gradient descent, and resume after a kill.

An epoch's randomness comes from the seed and the epoch alone, so a resumed run ends as one that
was never stopped.
"""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.inference.compute import Compute
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.models.card import Preprocessing
from wsikit.models.nuclei.maps import CELL_PX, MARGIN_PX, STRIDE_PX, separate_nuclei
from wsikit.models.nuclei.network import NucleiNetwork
from wsikit.training.nuclei.crops import Stock, draw_crops
from wsikit.training.nuclei.layers import Field
from wsikit.training.nuclei.loss import loss_of, targets_of
from wsikit.training.nuclei.stock import gather_stock, with_own_answers

STEPS_PER_EPOCH = 100
_WARM_UP_SHARE = 0.05
_WEIGHT_DECAY = 0.03
# The network labels the unlabelled pictures after these shares of the epochs.
_LABELLING_SHARES = 0.12, 0.55


@dataclass(frozen=True)
class Schedule:
    """How long and how fast a network learns."""

    epochs: int
    learning_rate: float
    batch_size: int
    seed: int

    def rate_at(self, step: int) -> float:
        """Return the learning rate, which rises from 0 and then falls along a cosine."""
        share = (step + 0.5) / (self.epochs * STEPS_PER_EPOCH)
        warm_up = min(share / _WARM_UP_SHARE, 1)
        return self.learning_rate * warm_up * (1 + math.cos(math.pi * share)) / 2


class Learner:
    """A network for nuclei on a device, which can be trained and asked."""

    def __init__(
        self, network: NucleiNetwork, preprocessing: Preprocessing, compute: Compute
    ) -> None:
        self.network = network.to(compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._compute = compute
        self._mean = torch.tensor(preprocessing.mean, device=compute.device)[:, None, None]
        self._std = torch.tensor(preprocessing.std, device=compute.device)[:, None, None]

    @torch.no_grad()
    def maps(self, pixels: np.ndarray) -> np.ndarray:
        """Return the maps of uint8 (H, W, 3) pixels of any size, whose edges are mirrored."""
        height, width = pixels.shape[:2]
        margins = [(MARGIN_PX, MARGIN_PX + -side % STRIDE_PX) for side in (height, width)]
        padded = torch.from_numpy(np.pad(pixels, [*margins, (0, 0)], mode="symmetric"))
        self.network.eval()
        maps = self._forward(padded[None].permute(0, 3, 1, 2) / 255)[0].cpu().numpy()
        inner = maps[MARGIN_PX // CELL_PX :, MARGIN_PX // CELL_PX :]
        return inner[: math.ceil(height / CELL_PX), : math.ceil(width / CELL_PX)]

    def find(self, pixels: np.ndarray) -> np.ndarray:
        """Return the nuclei in uint8 (H, W, 3) pixels as a label image."""
        height, width = pixels.shape[:2]
        return separate_nuclei(self.maps(pixels))[:height, :width]

    def train(
        self,
        fields: Sequence[Field],
        unlabelled: Sequence[np.ndarray],
        schedule: Schedule,
        checkpoint: Path,
        title: str,
        progress: Progress,
    ) -> None:
        """Learn from outlined fields and from unlabelled pictures, going on from `checkpoint`."""
        optimiser = _Optimiser(self.network)
        teacher = None
        epochs_done = 0
        if checkpoint.exists():
            state = torch.load(checkpoint, map_location="cpu", weights_only=True)
            self.network.load_state_dict(state["network"])
            optimiser.restore(state["optimiser"])
            teacher = state["teacher"]
            epochs_done = state["epochs"]
            progress.note(f"{title}: resuming after epoch {epochs_done}.")
        if epochs_done == schedule.epochs:
            return
        outlined = gather_stock(fields, np.random.default_rng(schedule.seed))
        stock = self._taught(outlined, unlabelled, teacher)
        labelling_epochs = {math.ceil(share * schedule.epochs) for share in _LABELLING_SHARES}
        for epoch in range(epochs_done, schedule.epochs):
            if unlabelled and epoch in labelling_epochs:
                teacher = copy.deepcopy(self.network.state_dict())
                stock = self._taught(outlined, unlabelled, teacher)
            self._train_epoch(stock, optimiser, schedule, epoch)
            state = {
                "network": self.network.state_dict(),
                "optimiser": optimiser.state(),
                "teacher": teacher,
                "epochs": epoch + 1,
            }
            with replacing(checkpoint) as draft, draft.open("wb") as file:
                torch.save(state, file)
            progress.advance(title, epoch + 1, schedule.epochs)

    def _taught(
        self, stock: Stock, unlabelled: Sequence[np.ndarray], weights: dict[str, Tensor] | None
    ) -> Stock:
        """Return the stock with the pictures as a network of these weights labels them."""
        if weights is None:
            return stock
        teacher = copy.deepcopy(self)
        teacher.network.load_state_dict(weights)
        return with_own_answers(stock, unlabelled, teacher.maps)

    def _train_epoch(
        self, stock: Stock, optimiser: "_Optimiser", schedule: Schedule, epoch: int
    ) -> None:
        rng = np.random.default_rng([schedule.seed, epoch + 1])
        self.network.train()
        for step in range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH):
            colours, labels = draw_crops(stock, schedule.batch_size, rng)
            loss = loss_of(self._forward(colours), targets_of(labels)).mean()
            self.network.zero_grad()
            loss.backward()
            optimiser.step(schedule.rate_at(step))
        if not loss.isfinite():
            raise WsikitError(
                f"Training diverged: the loss is not finite. Lower {Option('learning_rate')}."
            )

    def _forward(self, colours: Tensor) -> Tensor:
        device = self._compute.device
        images = (colours.to(device) - self._mean) / self._std
        with torch.autocast(device, torch.bfloat16, enabled=self._compute.precision == "bf16"):
            return self.network(images.contiguous(memory_format=torch.channels_last))


class _Optimiser:
    """Muon (Jordan et al., 2024) for the 3 × 3 kernels, and AdamW for the other weights.

    In a run of minutes it gets further than AdamW alone.
    """

    def __init__(self, network: NucleiNetwork) -> None:
        parameters = list(network.parameters())
        self._kernels = [weights for weights in parameters if weights.shape[2:] == (3, 3)]
        others = [weights for weights in parameters if weights.shape[2:] != (3, 3)]
        # Muon takes only matrices. These share the kernels' memory.
        self._matrices = [_as_matrix(kernel.detach()) for kernel in self._kernels]
        self._parts = (
            torch.optim.AdamW(others, weight_decay=_WEIGHT_DECAY, foreach=True),
            torch.optim.Muon(
                self._matrices, weight_decay=_WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"
            ),
        )

    def step(self, learning_rate: float) -> None:
        for matrix, kernel in zip(self._matrices, self._kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad = _as_matrix(kernel.grad)
        for part in self._parts:
            part.param_groups[0]["lr"] = learning_rate
            part.step()

    def state(self) -> list[dict]:
        return [part.state_dict() for part in self._parts]

    def restore(self, states: list[dict]) -> None:
        for part, state in zip(self._parts, states, strict=True):
            part.load_state_dict(state)


def _as_matrix(kernel: Tensor) -> Tensor:
    """Return a view, with a row for each output, of a kernel whose channels lie last in memory."""
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)
