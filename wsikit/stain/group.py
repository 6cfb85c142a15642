"""All that is known of the stain of one slide, or of loose tiles that share a fit."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from wsikit.stain.hues import Hues
from wsikit.stain.macenko import StainFit, Vector, stain_matrix
from wsikit.stain.reinhard import LabMoments, apply_reinhard
from wsikit.stain.specks import Specks
from wsikit.stain.tint import CLEAR_GLASS, remove_tint


class GroupStain(BaseModel):
    """A fit and its target, or why there is none and the group goes through unnormalised."""

    model_config = ConfigDict(frozen=True)

    fit: StainFit | None = None
    unfitted_because: str | None = None
    lab: LabMoments | None = None
    """Reinhard's method has this in place of `fit`."""
    hues: Hues | None = None
    glass: Vector = CLEAR_GLASS
    specks: Specks | None = None
    """`None` leaves them in the windows."""
    target: StainFit | None = None

    @property
    def matrix(self) -> np.ndarray:
        """The float32 (3, 3) matrix that takes optical densities from the fit to the target."""
        return stain_matrix(self.fit, self.target)

    def towards(self, target: StainFit | None) -> "GroupStain":
        """Return the same fit with another target."""
        return self.model_copy(update={"target": target})

    def correct(self, windows: np.ndarray) -> np.ndarray:
        """Remove the tint and the specks of uint8 (N, H, W, 3), which may be overwritten.

        That is all that comes before the matrix. Reinhard's method has none, so it is applied here.
        """
        windows = remove_tint(windows, self.glass)
        if self.specks:
            for index in np.flatnonzero(self.specks.suspects(windows)):
                self.specks.fill(windows[index])
        return apply_reinhard(windows, self.lab) if self.lab else windows
