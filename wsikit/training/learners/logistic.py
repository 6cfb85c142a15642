"""Many logistic regressions on one table of features, fitted side by side on a device.

Each is the usual one: its own rows are standardised, and the loss is their weighted mean log loss
plus `penalty / 2` times the squared weights. Rows of weight 0 have no bearing on its optimum.

The solver is nonlinear conjugate gradients (Polak and Ribière, 1969), preconditioned by one
eigendecomposition that all the fits share. In the shapes below, a table has N rows and D features,
and there are P fits. A *head* is a fit's weights (classes, D + 1), with the bias last.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

_MAX_ITERATIONS = 300
# A fit stops when a step along its preconditioned gradient promises less gain than this.
_FINE_TOLERANCE = 3e-7
_ROUGH_TOLERANCE = 5e-5
# The share of the features' mean variance that is added to each one's.
_VARIANCE_FLOOR = 1e-3
# These two bound the size of the working arrays.
_LOGITS_AT_ONCE = {"cuda": 2**25, "cpu": 2**24, "mps": 2**25}
_ROWS_AT_ONCE = 2**14
# Keeps the first bias finite for a class that a fit has no rows of.
_MIN_CLASS_SHARE = 1e-9
# Far smaller probabilities become denormal numbers, which stall a CPU.
_MIN_PROBABILITY = 1e-12
# These keep divisors above 0.
_MIN_VARIANCE = 1e-12
_MIN_DIVISOR = 1e-20
_MIN_REACH = 1e-6


class Regressions:
    """A table and its labels, ready to be fitted with any weights on its rows.

    Parameters
    ----------
    features : Tensor
        (N, D). It is standardised in place.
    labels : Tensor
        (N,) class numbers, or (N, classes) probabilities. If they are bool, a row is scored on the
        sum of the probabilities of the classes that it allows.
    classes : int
    offsets : Tensor, optional
        Another head's logits (N, classes). The fits are then what to add to that head.
    spreads : Tensor, optional
        (D,) what to divide the features by, in place of their own standard deviations.
    """

    _row_curvature = 0.05
    """The second derivative of a typical row's loss, as the preconditioner assumes it."""

    def __init__(
        self,
        features: Tensor,
        labels: Tensor,
        classes: int,
        offsets: Tensor | None = None,
        spreads: Tensor | None = None,
    ) -> None:
        variance, self._centre = torch.var_mean(features, dim=0, correction=0)
        self._has_given_spreads = spreads is not None
        self._scale = floored(variance).sqrt() if spreads is None else spreads
        self._table = features.sub_(self._centre).div_(self._scale)
        truth = labels if labels.ndim == 2 else functional.one_hot(labels, classes)
        self._truth = truth.T.float().contiguous()
        self._offsets = offsets
        self._has_partial_labels = labels.dtype == torch.bool and bool(labels.sum(1).max() > 1)
        axis_variances, self._axes = principal_axes(self._table)
        self._axis_curvatures = self._row_curvature * axis_variances

    def __len__(self) -> int:
        return len(self._table)

    @property
    def fits_at_once(self) -> int:
        """How many sets of rows to pass to `fit` together."""
        return max(_LOGITS_AT_ONCE[self._table.device.type] // self._truth.numel(), 1)

    def fit(self, shares: Tensor, penalties: Sequence[float], rough: bool = False) -> Tensor:
        """Return heads (P, penalties, classes, D + 1) for row weights (P, N) that each sum to 1.

        A head takes the features as they were given. Each penalty starts from the last one's
        answer, so give the strongest first. `rough` fits take half the time, and are good enough
        to choose between.
        """
        shares = shares.to(self._table.device)
        penalty_factors = self._penalty_factors(shares)
        tolerance = _ROUGH_TOLERANCE if rough else _FINE_TOLERANCE
        heads = self._starting_heads(shares)
        by_penalty = []
        for penalty in penalties:
            ridge = penalty_factors * penalty
            heads = self._descend(heads, shares[:, None], ridge, penalty, tolerance)
            by_penalty.append(heads)
        return self._unstandardised(torch.stack(by_penalty, dim=1))

    def _penalty_factors(self, shares: Tensor) -> Tensor:
        """Return (P, 1, D + 1) factors of the penalty, which are 0 for the bias.

        Scaling a feature's penalty by its variance among a fit's rows gives the same answer as
        standardising the table anew for that fit.
        """
        if self._has_given_spreads:
            factors = shares.new_ones(len(shares), self._table.shape[1])
            return functional.pad(factors, (0, 1))[:, None]
        share_chunks = shares.split(_ROWS_AT_ONCE, dim=1)
        row_chunks = self._table.split(_ROWS_AT_ONCE)
        mean_squares = sum(
            weights @ rows.square() for weights, rows in zip(share_chunks, row_chunks, strict=True)
        )
        variance = mean_squares - (shares @ self._table).square()
        # The floor applies to the features as they were given.
        table_variance = self._scale.square()
        factors = floored(variance.clamp(0) * table_variance) / table_variance
        return functional.pad(factors, (0, 1))[:, None]

    def _starting_heads(self, shares: Tensor) -> Tensor:
        """Return heads that answer with the classes' shares, or that add nothing to the offsets."""
        classes = len(self._truth)
        width = self._table.shape[1]
        heads = self._table.new_zeros(len(shares), classes, width + 1)
        if self._offsets is None:
            class_shares = shares @ self._truth.T
            heads[..., -1] = class_shares.clamp(_MIN_CLASS_SHARE).log()
        return heads

    def _unstandardised(self, heads: Tensor) -> Tensor:
        """Return heads that give the same logits from the features as they were given."""
        weights = heads[..., :-1] / self._scale
        bias = heads[..., -1:] - weights @ self._centre[:, None]
        return torch.cat([weights, bias], dim=3)

    def _descend(
        self, heads: Tensor, shares: Tensor, ridge: Tensor, penalty: float, tolerance: float
    ) -> Tensor:
        """Return the heads (P, classes, D + 1) moved to the optimum for one penalty."""
        # The preconditioner divides by the curvature along each steep axis. Along the others the
        # penalty is most of the curvature, so it divides by that.
        is_steep = self._axis_curvatures > penalty / 2
        axes = self._axes[:, is_steep]
        curvatures = self._axis_curvatures[is_steep]
        damped_axes = (axes * curvatures / (curvatures + penalty)).T

        logits = self._logits(heads)
        if self._offsets is not None:
            logits += self._offsets.T
        direction = torch.zeros_like(heads)
        last_gradient = torch.zeros_like(heads)
        last_gain = torch.ones_like(heads[:, :1, :1])
        for _ in range(_MAX_ITERATIONS):
            slopes, row_curvatures = self._loss_derivatives(logits)
            slopes *= shares
            weight_gradient = torch.addcmul(slopes @ self._table, ridge[..., :-1], heads[..., :-1])
            bias_gradient = slopes.sum(2, keepdim=True)
            gradient = torch.cat([weight_gradient, bias_gradient], dim=2)

            weight_move = (weight_gradient - weight_gradient @ axes @ damped_axes) / penalty
            bias_move = bias_gradient / self._row_curvature
            preconditioned = torch.cat([weight_move, bias_move], dim=2)
            gain = _dot(gradient, preconditioned)
            if gain.max() < tolerance:
                break

            momentum = (_dot(gradient - last_gradient, preconditioned) / last_gain).clamp(0)
            direction = momentum * direction - preconditioned
            last_gradient = gradient
            last_gain = gain.clamp(_MIN_DIVISOR)

            logit_change = self._logits(direction)
            felt_change = self._felt_change(logit_change, row_curvatures)
            step = _step_length(row_curvatures, felt_change, shares, gradient, direction, ridge)
            heads = heads + step * direction
            logits.addcmul_(step, logit_change)
        return heads

    def _loss_derivatives(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the slope of each row's loss and the weights of its curvature, (P, classes, N)."""
        probabilities = logits.softmax(1).clamp_(_MIN_PROBABILITY)
        truth = self._truth
        if self._has_partial_labels:
            # A row is shared among the classes that it allows, as the head now rates them.
            truth = functional.normalize(probabilities * truth, p=1, dim=1, eps=0)
        return probabilities - truth, probabilities

    def _felt_change(self, change: Tensor, row_curvatures: Tensor) -> Tensor:
        """Return a new tensor with the part of a change of the logits that the loss feels.

        A softmax ignores what is added to every class alike.
        """
        return change - (row_curvatures * change).sum(1, keepdim=True)

    def _logits(self, heads: Tensor) -> Tensor:
        """Return each head's logits for each row, (P, classes, N)."""
        return (heads[..., :-1].contiguous() @ self._table.T).add_(heads[..., -1:])


def floored(variance: Tensor) -> Tensor:
    """Return the features' variances, each raised by a small share of their mean.

    Otherwise a feature that is all but constant in training would get a huge weight.
    """
    return variance + _VARIANCE_FLOOR * variance.mean(-1, keepdim=True) + _MIN_VARIANCE


def principal_axes(table: Tensor) -> tuple[Tensor, Tensor]:
    """Return the covariance's eigenvalues and vectors, from the smaller of the two products."""
    is_wide = table.shape[1] > len(table)
    product = table @ table.T if is_wide else table.T @ table
    product = product / len(table)
    if table.is_mps:
        product = product.cpu()  # Apple's GPUs have no eigendecomposition.
    variances, axes = torch.linalg.eigh(product)
    variances = variances.to(table.device)
    axes = axes.to(table.device)
    if is_wide:
        axes = functional.normalize(table.T @ axes, dim=0)
    return variances, axes


def _step_length(
    row_curvatures: Tensor,
    felt_change: Tensor,
    shares: Tensor,
    gradient: Tensor,
    direction: Tensor,
    ridge: Tensor,
) -> Tensor:
    """Return Newton's step along each direction, damped because the curvature may grow on the way.

    It grows at most exponentially in the change of the logits, hence the logarithm. A typical
    change stands in for the largest, which would crawl. `felt_change` is overwritten.
    """
    by_row = (row_curvatures * shares).mul_(felt_change).mul_(felt_change)
    curvature = by_row.sum((1, 2), keepdim=True) + _dot(direction, ridge * direction) + _MIN_DIVISOR
    newton_step = -_dot(gradient, direction) / curvature
    typical_change = _dot(by_row, felt_change.abs_()) / curvature
    reach = (typical_change * newton_step.abs()).clamp(_MIN_REACH)
    return newton_step * reach.log1p() / reach


def _dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the inner product for each fit, (P, 1, 1)."""
    return (first * second).sum((1, 2), keepdim=True)
