"""Take other tools' feature files to their stores. Only a head runs, so no worker is started."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from wsikit.cohorts.feature_files import FeatureFile, open_features
from wsikit.cohorts.mixed_features import is_signature, resembles
from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.models.card import TileFeatures
from wsikit.models.encoder_names import ENCODERS
from wsikit.models.outputs import ANSWER
from wsikit.models.registry import BACKBONES
from wsikit.pipeline.execution.stores import Outcome, Stores
from wsikit.pipeline.folder.resume import Input
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.scores import TileScores
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.feature_plans import plan_features
from wsikit.results.flags import Flag
from wsikit.results.header import Provenance
from wsikit.results.writer import ResultWriter
from wsikit.slides.fingerprint import stamp


def _likely_stain(trained_on: TileFeatures, given: TileFeatures) -> str | None:
    """Return the stain to compare with, for a model whose card does not record one."""
    if given.stain is None or _is_of_wsikit(trained_on, given):
        return given.stain
    return "none"


def _is_of_wsikit(trained_on: TileFeatures, given: TileFeatures) -> bool:
    """Return whether both kinds may be wsikit's exports, which alone can be normalised."""
    is_export = given.stain is None or given.made_by is not None
    their_names = {name for row in ENCODERS for name in row.spellings} - BACKBONES.keys()
    return is_export and trained_on.encoder not in their_names


class FeatureStores(Stores):
    def __init__(self, settings: RunSettings, folder: Folder, progress: Progress) -> None:
        super().__init__(settings, (), folder, progress)
        self._card, self._head = settings.model.card, settings.model.network().head

    def run_here(self, inputs: Sequence[Input]) -> None:
        for done, each in enumerate(inputs, 1):
            try:
                outcome = self._store(each)
            except WsikitError as error:
                outcome = error
            self._end(each, outcome)
            if isinstance(outcome, WsikitError):
                self._progress.note(f"Failed: {outcome}")
            self._progress.advance("Slides", done, len(inputs))

    def rehearse(self, each: Input) -> int | str:
        """The input's tiles, or why it would fail."""
        try:
            return self._open(each).tiles
        except WsikitError as error:
            return str(error)

    def _open(self, each: Input) -> FeatureFile:
        file, wanted = open_features(each.sample.path), self._card.reads
        assert wanted is not None
        if wanted.stain is None:
            wanted = wanted.model_copy(update={"stain": _likely_stain(wanted, file.kind)})
        difference = file.kind.difference(wanted)
        if difference:
            raise WsikitError(
                f"{file.path} holds {file.kind}, and {self._card.name} takes {wanted}: "
                f"{difference}. Extract them as for its training."
            )
        if each.sample.region:
            raise WsikitError(f"{file.path} is a feature file, which takes no region.")
        return file

    def _store(self, each: Input) -> Outcome:
        before, file, card = stamp(each.sample.path), self._open(each), self._card
        plan = plan_features(each.sample, file, self._settings.options.mpp)
        if card.reads and card.reads.has_other_tiles(file.kind):
            plan = replace(plan, flags=(Flag.OTHER_TILE_SIZE,))
        if card.reads and card.reads.stain is None and _is_of_wsikit(card.reads, file.kind):
            plan = plan.with_notes(
                "The model does not record how the stain of its training features was normalised, "
                "so that could not be compared. Export them again, and train it again."
            )
        provenance = Provenance(model=card.name, recorded={"features": str(file.kind)})
        outputs = {ANSWER: self._outputs(file)} if len(plan) else {}
        readable = np.ones(len(plan), bool)
        scores = TileScores.from_outputs(
            plan, outputs, readable, card, self._settings.rule, provenance
        )
        with ResultWriter(each.entry.store(self._folder.path), scores.kind, len(plan)) as writer:
            return self._publish(each, scores, before, writer)

    @torch.no_grad()
    def _outputs(self, file: FeatureFile) -> np.ndarray:
        outputs, total = [], np.zeros(file.kind.width)
        for block in file.blocks():
            outputs.append(self._head(torch.from_numpy(block)).numpy())
            total += block.sum(axis=0)
        # A name can be wrong, or stand for other weights. Only a hash vouches for the features.
        if not (file.kind.made_by and self._card.reads and self._card.reads.made_by):
            self._require_familiar(file, total / file.tiles)
        return np.concatenate(outputs)

    def _require_familiar(self, file: FeatureFile, means: np.ndarray) -> None:
        """Two encoders may have one width, but not the same pattern of high and low features."""
        centre, spread = (self._head.get_buffer(name).numpy() for name in ("centre", "spread"))
        if is_signature(centre, spread) and not resembles(means, centre):
            raise WsikitError(
                f"{file.path} has as many features as {self._card.name} takes, but their means "
                "bear no likeness to those of its training: another encoder made them. Extract "
                "them as for its training."
            )
