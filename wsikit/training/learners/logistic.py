"""Many logistic regressions on one table of features, fitted side by side on a device.

Each is the usual one: its own rows are standardised, and the loss is their weighted mean log loss
plus `penalty / 2` times the squared weights. Rows of weight 0 have no bearing on its optimum.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MAX_ITERATIONS = 300
_TOLERANCES = {"fine": 3e-7, "rough": 5e-5}
_VARIANCE_FLOOR = 1e-3
_CELLS_AT_ONCE = {"cuda": 2**25, "cpu": 2**24, "mps": 2**25}
_ROWS_AT_ONCE = 2**14


class Regressions:
    """Conjugate gradients, preconditioned by one eigendecomposition that all the fits share."""

    _curvature = 0.05
    """Of a typical row's loss."""

    def __init__(
        self, features: Tensor, labels: Tensor, classes: int, offsets: Tensor | None = None
    ) -> None:
        """`features` (N, D) is standardised in place. `labels` may be probabilities (N, classes).

        If they are bool, a row is scored on the sum of the probabilities of the classes it allows.
        With `offsets`, another head's logits (N, classes), the fits are what to add to that head.
        """
        variance, self._centre = torch.var_mean(features, dim=0, correction=0)
        self._scale = floored(variance).sqrt()
        self._table = features.sub_(self._centre).div_(self._scale)
        truth = labels if labels.ndim == 2 else functional.one_hot(labels, classes)
        self._truth, self._offsets = truth.T.float().contiguous(), offsets
        self._is_partial = labels.dtype == torch.bool and bool(labels.sum(1).max() > 1)
        values, self._vectors = _principal_axes(features)
        self._curvatures = self._curvature * values

    def __len__(self) -> int:
        return len(self._table)

    @property
    def fits_at_once(self) -> int:
        """How many sets of rows to pass to `fit` together."""
        return max(_CELLS_AT_ONCE[self._table.device.type] // self._truth.numel(), 1)

    def fit(self, shares: Tensor, penalties: Sequence[float], rough: bool = False) -> Tensor:
        """Row weights (P, N), each summing to 1, give heads (P, penalties, classes, D + 1).

        A head's last column is its bias, and it takes the features as they were given. Each
        penalty starts from the last one's answer, so give the strongest first. `rough` fits
        take half the time, and are good enough to choose between.
        """
        table, scale = self._table, self._scale.square()
        shares = shares.to(table.device)
        parts = zip(shares.split(_ROWS_AT_ONCE, 1), table.split(_ROWS_AT_ONCE), strict=True)
        variance = sum(part @ rows.square() for part, rows in parts) - (shares @ table).square()
        ridge = functional.pad(floored(variance.clamp(0) * scale) / scale, (0, 1))[:, None]
        path = [table.new_zeros(len(shares), len(self._truth), ridge.shape[2])]
        if self._offsets is None:
            path[0][..., -1] = (shares @ self._truth.T).clamp(1e-9).log()
        tolerance = _TOLERANCES["rough" if rough else "fine"]
        for penalty in penalties:
            path.append(
                self._descend(path[-1], shares[:, None], ridge * penalty, penalty, tolerance)
            )
        heads = torch.stack(path[1:], dim=1)
        weights = heads[..., :-1] / self._scale
        return torch.cat([weights, heads[..., -1:] - weights @ self._centre[:, None]], dim=3)

    def _descend(
        self, heads: Tensor, shares: Tensor, ridge: Tensor, penalty: float, tolerance: float
    ) -> Tensor:
        # Along the other eigenvectors, the penalty is most of the curvature.
        steep = self._curvatures > penalty / 2
        vectors, curvatures = self._vectors[:, steep], self._curvatures[steep]
        damped = (vectors * curvatures / (curvatures + penalty)).T
        logits, direction = self._logits(heads), torch.zeros_like(heads)
        if self._offsets is not None:
            logits += self._offsets.T
        last_gradient, last_gain = direction, torch.ones_like(heads[:, :1, :1])
        for _ in range(_MAX_ITERATIONS):
            residuals, probabilities = self._errors(logits)
            residuals *= shares
            weights = torch.addcmul(residuals @ self._table, ridge[..., :-1], heads[..., :-1])
            bias = residuals.sum(2, keepdim=True)
            gradient = torch.cat([weights, bias], dim=2)
            flattened = (weights - weights @ vectors @ damped) / penalty
            scaled = torch.cat([flattened, bias / self._curvature], dim=2)
            gain = _dot(gradient, scaled)
            if gain.max() < tolerance:
                break
            momentum = (_dot(gradient - last_gradient, scaled) / last_gain).clamp(0)
            direction = momentum * direction - scaled
            last_gradient, last_gain = gradient, gain.clamp(1e-20)
            change = self._logits(direction)
            centred = self._centred(change, probabilities)
            step = _step(probabilities, centred, shares, gradient, direction, ridge)
            heads = heads + step * direction
            logits.addcmul_(step, change)
        return heads

    def _errors(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The slope of each row's loss, and the weights of its curvature."""
        probabilities = logits.softmax(1).clamp_(1e-12)  # Denormal numbers stall a CPU.
        truth = self._truth
        if self._is_partial:
            truth = functional.normalize(probabilities * truth, p=1, dim=1, eps=0)
        return probabilities - truth, probabilities

    def _centred(self, change: Tensor, probabilities: Tensor) -> Tensor:
        """The part of a change of the logits that the loss feels."""
        return change - (probabilities * change).sum(1, keepdim=True)

    def _logits(self, heads: Tensor) -> Tensor:
        return (heads[..., :-1].contiguous() @ self._table.T).add_(heads[..., -1:])


def floored(variance: Tensor) -> Tensor:
    """Without a floor, a feature that is all but constant in training gets a huge weight."""
    return variance + _VARIANCE_FLOOR * variance.mean(-1, keepdim=True) + 1e-12


def _principal_axes(table: Tensor) -> tuple[Tensor, Tensor]:
    """The covariance's eigenvalues and vectors, from the smaller of the table's two products."""
    is_wide = table.shape[1] > len(table)
    product = (table @ table.T if is_wide else table.T @ table) / len(table)
    values, vectors = torch.linalg.eigh(product.cpu() if table.is_mps else product)
    values, vectors = values.to(table.device), vectors.to(table.device)
    return values, functional.normalize(table.T @ vectors, dim=0) if is_wide else vectors


def _step(
    probabilities: Tensor,
    centred: Tensor,
    shares: Tensor,
    gradient: Tensor,
    direction: Tensor,
    ridge: Tensor,
) -> Tensor:
    """Newton's step along each direction, damped because the curvature may grow on the way.

    It grows at most exponentially in the change of the logits, hence the logarithm. A typical
    change stands in for the largest, which would crawl.
    """
    spread = (probabilities * shares).mul_(centred).mul_(centred)
    curvature = spread.sum((1, 2), keepdim=True) + _dot(direction, ridge * direction) + 1e-20
    newton = -_dot(gradient, direction) / curvature
    reach = (_dot(spread, centred.abs_()) / curvature * newton.abs()).clamp(1e-6)
    return newton * reach.log1p() / reach


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((1, 2), keepdim=True)
