"""Train a network by gradient descent for each round of a job, and resume after a kill.

An epoch's randomness comes from the seed, the round and the epoch alone, and the learning rate
from the step alone. So a checkpoint needs only the weights and the optimiser.
"""

import copy
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from wsikit.cohorts.splits import Fold, Indices
from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.inference.compute import Compute
from wsikit.inference.gpus import wording_gpu_errors
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.training.job import Job
from wsikit.training.learners.rows import Rows, loss_weights, resample
from wsikit.training.scoring import Fit, Logits
from wsikit.training.settings import Settings

LOWER_BATCH_SIZE = f"Lower {Option('batch_size')}."
_WARM_UP = 0.05
_STEP_FACTOR = 0.1
_MOMENTUM = 0.9
_LOSS_EVERY_S = 1
# Training done per byte of checkpoint, which keeps saving to about a twentieth of the time.
SECONDS_PER_BYTE = 20 / 400e6

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Defaults:
    """What a kind of network is trained with, where the settings do not say."""

    epochs: int
    learning_rate: float
    weight_decay: float = 0.01


@dataclass(frozen=True)
class TrainedNetwork:
    """What is left of one network's training, on the CPU."""

    val: np.ndarray
    """The logits for the rows of its fold's validation part."""
    test: np.ndarray
    """The logits for the rows of its fold's test part."""
    weights: Weights
    curves: dict[str, list[float]]
    kept_epoch: int
    """The epoch, from 1, whose weights were kept."""

    def describe_choice(self) -> str:
        return f"epoch {self.kept_epoch} of {len(self.curves['train_loss'])}"


class _Task(str):
    """A task's name for `Progress`. A display may show its `detail` in place of the count."""

    detail = ""


class Dataset(Protocol):
    """What is trained on: a row is a window, or a whole slide's features."""

    rows: Rows
    noun: str
    """What a row is called, in the plural."""
    batch_size: int
    defaults: Defaults

    def network(self, train: Indices) -> nn.Module:
        """A new one on the device, to be trained on these rows."""

    def logits(
        self, network: nn.Module, rows: Indices, rng: np.random.Generator | None = None
    ) -> Iterator[Tensor]:
        """float32, a batch at a time. With `rng`, the rows are augmented."""


@runtime_checkable
class OwnLoss(Protocol):
    """A dataset whose loss is not the cross-entropy of its labels."""

    def loss(self, logits: Tensor, rows: Indices) -> Tensor:
        """(rows,), on the device of `logits`: of the last training batch, or of all validation."""


def train_rounds(
    job: Job, dataset: Dataset, compute: Compute, work: Path, progress: Progress
) -> tuple[list[Fit], Weights]:
    """Return a fit for each round, and the last one's weights. Checkpoints go in `work`."""
    labels = dataset.rows.spread(job.cohort.labels)
    fits = []
    for index, fold in enumerate(job.rounds):
        is_last = index == len(job.rounds) - 1
        title = "Model" if is_last else f"Fold {index + 1} of {len(job.folds)}"
        with wording_gpu_errors(LOWER_BATCH_SIZE):
            trained = train_network(
                dataset,
                labels,
                fold,
                job.settings,
                compute,
                work / f"round-{index}.pt",
                title,
                progress,
                index=index,
                keep_weights=is_last,
            )
        test = Logits(fold.test, trained.test)
        validation = Logits(fold.val, trained.val) if len(fold.val) else None
        fits.append(Fit(test, validation, trained.curves, trained.describe_choice()))
    return fits, trained.weights


def train_network(
    dataset: Dataset,
    labels: Indices,
    fold: Fold,
    settings: Settings,
    compute: Compute,
    path: Path,
    title: str,
    progress: Progress,
    *,
    index: int = 0,
    keep_weights: bool = True,
) -> TrainedNetwork:
    """Train one network on a fold, in a way that survives a kill.

    The finished network is kept at `path`, and until then its last epoch is kept beside that.
    `labels` has one for each row of the dataset. `index` varies the random draws between rounds.
    """
    if not path.exists():
        train, val, test = map(dataset.rows.of, (fold.train, fold.val, fold.test))
        last_epoch = path.with_suffix(".epoch")
        run = Run(dataset, labels, train, settings, compute, index)
        run.train(val, last_epoch, title, progress)
        finished = {
            "val": run.predict(val),
            "test": run.predict(test),
            "weights": run.network.state_dict() if keep_weights else {},
            "curves": run.curves,
            "kept": run.kept,
        }
        _save(path, finished)
        last_epoch.unlink(missing_ok=True)
        del run, finished  # So that the weights are not in memory twice.
    stored = _load(path)
    val_logits = stored.get("val", torch.empty(0, 0))  # Release 0.2.0 kept none for attention.
    return TrainedNetwork(
        val_logits.numpy(),
        stored["test"].numpy(),
        stored["weights"],
        stored["curves"],
        stored["kept"],
    )


class Run:
    """One network's training on the rows `train`."""

    def __init__(
        self,
        dataset: Dataset,
        labels: Indices,
        train: Indices,
        settings: Settings,
        compute: Compute,
        index: int = 0,
    ) -> None:
        self._dataset, self._labels, self._train, self._settings = dataset, labels, train, settings
        self._seed, self._device = [settings.seed, index], torch.device(compute.device)
        self._epochs = settings.epochs or dataset.defaults.epochs
        self._rate = settings.learning_rate or dataset.defaults.learning_rate
        torch.manual_seed(settings.seed)
        self.network = dataset.network(train)
        self._optimiser = _optimiser(self.network, settings, dataset.defaults, self._device)
        self._scaler = torch.amp.GradScaler(compute.device, enabled=compute.precision == "fp16")
        self._best: Weights = {}
        self.curves: dict[str, list[float]] = {"train_loss": []}
        self.kept = 0
        """The epoch, from 1, whose weights are kept."""

    def train(self, val: Indices, checkpoint: Path, title: str, progress: Progress) -> None:
        """Go on from `checkpoint` if it exists, and end with the best epoch's weights."""
        if checkpoint.exists():
            self._restore(_load(checkpoint))
            progress.note(f"{title}: resuming after epoch {len(self.curves['train_loss'])}.")
        size = 4 * sum(each.nbytes for each in self.network.parameters())
        saved_at, first = time.monotonic(), len(self.curves["train_loss"])
        for epoch in range(first, self._epochs):
            if epoch - self.kept >= (self._settings.patience or math.inf):
                break
            read_at, loss = -math.inf, math.nan
            for done, total, summed_loss in self.epoch(epoch):
                # Reading the loss waits for a GPU, so it is not done at every step.
                if time.monotonic() - read_at > _LOSS_EVERY_S or done == total:
                    read_at, loss = time.monotonic(), summed_loss.item() / done
                task = _Task(title)
                task.detail = (
                    f"Epoch {epoch + 1} of {self._epochs}, {done:,} of {total:,} "
                    f"{self._dataset.noun}, loss {loss:.2f}"
                )
                progress.advance(task, epoch * total + done, self._epochs * total)
            self._validate(val)
            if time.monotonic() - saved_at > size * SECONDS_PER_BYTE:
                _save(checkpoint, self._state())
                saved_at = time.monotonic()
        progress.advance(title, 1, 1)
        if self._best:
            self.network.load_state_dict(self._best)

    def epoch(self, epoch: int) -> Iterator[tuple[int, int, Tensor]]:
        """Yields the rows done and due, and their summed loss. No step waits for a GPU."""
        rng = np.random.default_rng([*self._seed, epoch])
        torch.manual_seed(rng.integers(2**32))
        labels, size = self._labels[self._train], self._dataset.batch_size
        balance = self._settings.balance
        drawn = resample(labels, balance, rng)
        if len(drawn) % size == 1:
            drawn = drawn[:-1]  # Batch normalisation cannot train on one row.
        targets = torch.tensor(labels[drawn], device=self._device).split(size)
        weights = torch.tensor(loss_weights(labels, balance)[drawn].astype(np.float32))
        rows = self._train[drawn]
        batches = zip(targets, weights.to(self._device).split(size), strict=True)
        summed_loss, hits = torch.zeros((), device=self._device), []
        self.network.train()
        for step, logits in enumerate(self._dataset.logits(self.network, rows, rng)):
            target, weight = next(batches)
            loss = (self._loss(logits, rows[step * size :][:size], target) * weight).sum()
            for group in self._optimiser.param_groups:
                group["lr"] = self._learning_rate(epoch + (step + 0.5) / len(targets))
            self._scaler.scale(loss / size).backward()
            self._scaler.step(self._optimiser)
            self._scaler.update()
            self._optimiser.zero_grad()
            summed_loss += loss.detach()
            hits.append(_hits(logits, target))
            yield min((step + 1) * size, len(drawn)), len(drawn), summed_loss
        self._record("train", summed_loss / len(drawn), torch.cat(hits))

    @torch.no_grad()
    def predict(self, rows: Indices) -> Tensor:
        if not len(rows):
            return torch.empty(0, 0)
        return torch.cat(list(self._dataset.logits(self.network.eval(), rows))).cpu()

    def _loss(self, logits: Tensor, rows: Indices, labels: Tensor) -> Tensor:
        if isinstance(self._dataset, OwnLoss):
            return self._dataset.loss(logits, rows)
        return functional.cross_entropy(logits, labels, reduction="none")

    def _learning_rate(self, epochs_done: float) -> float:
        share = epochs_done / self._epochs
        if self._settings.schedule == "cosine":
            return self._rate * min(share / _WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2
        if self._settings.schedule == "step":
            return self._rate * _STEP_FACTOR ** (epochs_done // self._settings.step_epochs)
        return self._rate

    def _validate(self, val: Indices) -> None:
        if len(val):
            logits, labels = self.predict(val), torch.from_numpy(self._labels[val])
            # With balancing the network learns equal classes, and is judged on them.
            balance = "none" if self._settings.balance == "none" else "weights"
            weights = torch.from_numpy(loss_weights(self._labels[val], balance))
            losses = self._loss(logits, val, labels)
            self._record("val", (losses * weights).mean(), _hits(logits, labels))
        done = len(self.curves["train_loss"])
        if not len(val) or self._settings.keep == "last":
            self.kept = done
            return
        keys = [np.array(self.curves["val_loss"])]
        if self._settings.keep == "accuracy":
            keys.append(-np.array(self.curves["val_accuracy"]))  # The loss then breaks ties.
        if np.lexsort(keys)[0] == done - 1:
            self.kept, self._best = done, copy.deepcopy(self.network.state_dict())

    def _record(self, part: str, loss: Tensor, hits: Tensor) -> None:
        if not loss.isfinite():
            raise WsikitError(
                f"Training diverged: the loss is not finite. Lower {Option('learning_rate')}, or "
                f"use {Option('precision', 'fp32')}."
            )
        self.curves.setdefault(f"{part}_loss", []).append(loss.item())
        if len(hits):
            self.curves.setdefault(f"{part}_accuracy", []).append(hits.float().mean().item())

    def _state(self) -> dict[str, Any]:
        return {
            "network": self.network.state_dict(),
            "optimiser": self._optimiser.state_dict(),
            "scaler": self._scaler.state_dict(),
            "progress": (self._best, self.curves, self.kept),
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self.network.load_state_dict(state["network"])
        # Only the moments: whether a step is fused depends on the device that resumes.
        moments = {"state": state["optimiser"]["state"]}
        self._optimiser.load_state_dict(self._optimiser.state_dict() | moments)
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])
        self._best, self.curves, self.kept = state["progress"]


def _hits(logits: Tensor, labels: Tensor) -> Tensor:
    """Empty if the network gives a single value, which has no accuracy."""
    return logits.argmax(1) == labels if logits.shape[1] > 1 else labels[:0].bool()


def _optimiser(
    network: nn.Module, settings: Settings, defaults: Defaults, device: torch.device
) -> torch.optim.Optimizer:
    decay = settings.weight_decay
    if decay is None:
        decay = defaults.weight_decay if settings.optimiser == "adamw" else 0
    trained = [each for each in network.parameters() if each.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": decay},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0},
    ]
    if settings.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=_MOMENTUM)
    kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.Adam
    return kind(groups, fused=device.type != "mps")


def _save(path: Path, state: dict[str, Any]) -> None:
    with replacing(path) as draft, draft.open("wb") as file:
        torch.save(state, file)


def _load(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True)
