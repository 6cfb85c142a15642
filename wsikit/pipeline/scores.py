"""A plan with one row of values for each of its tiles, in memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from wsikit.errors import UsageError, WsikitError
from wsikit.interface.keywords import public
from wsikit.models.card import ModelCard
from wsikit.planning.plan import TilePlan
from wsikit.results.aggregation import check_tissue, class_areas
from wsikit.results.header import NOT_VALIDATED, UNFAMILIAR, Header, Kind, Provenance
from wsikit.results.store import Result, open_result
from wsikit.results.table import BOX_COLUMNS, Explanation, Placed
from wsikit.results.viewing import ViewableTable
from wsikit.results.writer import ResultWriter


@dataclass(eq=False, repr=False)
class TileScores(ViewableTable):
    """What a model made of a slide's tiles, or any other values for them. `predict` returns one.

    Attributes
    ----------
    plan : TilePlan
        The tiles that the rows belong to.
    values : numpy.ndarray
        float32 (tiles, columns): probabilities in the order of `classes`, attention, evidence or
        features. The row of a tile that could not be read is NaN.
    boxes_level0 : numpy.ndarray
        float64 (tiles, 4): x, y, width and height in level-0 pixels.
    label, status, areas
        As in a stored `Result`.

    Examples
    --------
    >>> scores = wsikit.predict("slide.svs", "tiny-model")
    >>> scores.values.shape == (len(scores.boxes_level0), len(scores.classes))
    True
    """

    plan: TilePlan
    values: np.ndarray
    readable: np.ndarray
    kind: Kind
    provenance: Provenance
    model_card: ModelCard | None = None
    rule: str | None = None
    names: Sequence[str] = field(default=())
    """Of the columns of other values than a model's."""
    slide_probabilities: np.ndarray | None = None
    explanation: Explanation | None = None
    unfamiliarity: np.ndarray | None = None
    """(tiles,): the tissue check's probability that each is of another organ than the model's."""
    bag: list[list[float]] | None = None
    """As in the header."""

    def __post_init__(self) -> None:
        plan, tissue = self.plan, self.plan.tissue
        self.grid = plan.grid
        self.tissue = Placed(tissue.mask, tissue.box) if tissue else None
        if plan.thumbnail is not None:
            self.thumbnail = Placed(plan.thumbnail, tissue.box if tissue else plan.source.region)
        if self.model_card is not None:
            self.card = self.model_card

    @cached_property
    def header(self) -> Header:  # type: ignore[override]
        plan, source, unreadable = self.plan, self.plan.source, int(np.sum(~self.readable))
        classes, areas = list(self.model_card.classes if self.model_card else self.names), {}
        if self.kind == "probabilities":
            values, grid = self.values[self.readable], self.grid.select(self.readable)
            sizes = class_areas(values, grid, source.region, source.mpp).tolist()
            areas = dict(zip(classes, sizes, strict=True))
        flags = [*plan.flags, *["unreadable tiles"] * bool(unreadable)]
        flags += [NOT_VALIDATED] * bool(self.model_card and not self.model_card.figures.validated)
        quality = plan.quality
        if self.unfamiliarity is not None:
            checked = self.unfamiliarity[self.readable]
            mean, is_unfamiliar = check_tissue(self.card, checked, values, plan.windows_per_tile)
            quality, flags = quality | {"unfamiliarity": mean}, [UNFAMILIAR] * is_unfamiliar + flags
        header = Header(
            kind=self.kind,
            status="partial" if unreadable else "ok" if len(plan) else "no_tissue",
            source=source,
            provenance=self.provenance,
            tiles=len(plan),
            unreadable_tiles=unreadable,
            classes=classes,
            areas=areas,
            stain=plan.stain if plan.feeds else None,
            bag=self.bag,
            quality=quality,
            flags=flags,
            notes=list(plan.notes),
        )
        return self.labelled(header, self.rule) if self.model_card else header

    @property
    def title(self) -> str:
        return f"The scores of {self.plan.source.name}"

    @public
    def with_values(
        self, values: "ArrayLike", names: str | Sequence[str | int] | None = None
    ) -> "TileScores":
        """The same tiles with values of your own, to plot, save or export.

        Parameters
        ----------
        values : array_like
            (tiles,) or (tiles, columns), in the order of `boxes_level0`. A DataFrame brings its
            own names.
        names : sequence of str, optional
            One for each column. By default `value`, or `value_0`, `value_1` and so on.

        Returns
        -------
        TileScores
            It has no label and no areas, since the values need not be probabilities.

        Examples
        --------
        >>> scores = wsikit.predict("slide.svs", "tiny-model")
        >>> doubt = scores.with_values(1 - scores.values.max(1), names=["doubt"])
        >>> doubt.save("doubt.zarr").channels
        ['doubt']
        """
        names = getattr(values, "columns", None) if names is None else names
        try:
            table = np.array(values.detach().cpu() if hasattr(values, "detach") else values, "f4")
        except (TypeError, ValueError) as error:
            raise UsageError(f"values must be numbers: {error}") from None
        if table.ndim not in (1, 2) or len(table) != len(self.plan) or 0 in table.shape[1:]:
            raise UsageError(
                f"values has the shape {table.shape}. Give one row for each of the "
                f"{len(self.plan):,} tiles."
            )
        table = table[:, None] if table.ndim == 1 else table
        width = table.shape[1]
        if names is None:
            names = ["value"] if width == 1 else [f"value_{index}" for index in range(width)]
        names = [names] if isinstance(names, str) else list(map(str, names))
        if not len(set(names) - set(BOX_COLUMNS)) == len(names) == width:
            raise UsageError(
                f"names must be {width} different names, one for each column of values, and none "
                f"of {', '.join(BOX_COLUMNS)}."
            )
        table[~self.readable] = np.nan
        provenance = Provenance(model="your own values")
        return TileScores(self.plan, table, self.readable, "values", provenance, names=names)

    @public
    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Result:
        """Write a store, and for a classified slide its picture beside it.

        Parameters
        ----------
        path : path-like
            Ends in `.zarr`.
        overwrite : bool
            Whether an earlier result there may be replaced. Nothing else ever is.

        Returns
        -------
        Result

        Examples
        --------
        >>> wsikit.predict("slide.svs", "tiny-model").save("slide.zarr").status
        'ok'
        """
        store = Path(path)
        if store.suffix != ".zarr":
            raise UsageError(f"A result's path ends in .zarr, and {store} does not.")
        if store.exists() and not overwrite:
            raise WsikitError(f"{store} exists. Choose another path, or pass overwrite=True.")
        # These may be any of the slide's tiles, so no run may take the store for its own.
        recorded = self.provenance.recorded | {"saved": True}
        provenance = self.provenance.model_copy(update={"recorded": recorded})
        with ResultWriter(store, self.kind, len(self.plan)) as writer:
            writer.finish(replace(self, provenance=provenance))
        return open_result(store)
