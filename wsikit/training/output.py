"""The `--out` folder: claimed before any work, and filled only when all is ready."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wsikit.cache import cache_dir
from wsikit.errors import UsageError, WsikitError
from wsikit.evaluation.overlap import TRAINED_PATIENTS
from wsikit.evaluation.report import REPORT_FILES
from wsikit.models.card import read_card
from wsikit.models.loading import BACKBONE_FILE, CARD_FILE, TRAINED_ON, WEIGHTS_FILE

UNFINISHED = ".wsikit-unfinished"
# A folder is a model once it has a card, so the card is the first to go and the last to come.
_FILES = (*REPORT_FILES, TRAINED_ON, TRAINED_PATIENTS, BACKBONE_FILE, WEIGHTS_FILE, CARD_FILE)


def is_finished(out: Path, key: str) -> bool:
    """Whether `out` holds the whole output of the run with this key."""
    needed = (CARD_FILE, WEIGHTS_FILE, "metrics.json", "predictions.csv", "report.html")
    if not all((out / name).is_file() for name in needed):
        return False
    try:
        return read_card(out / CARD_FILE).training.get("run") == key
    except WsikitError:
        return False


def require_free(out: Path, key: str, overwrite: bool) -> None:
    """Refuse to replace what another run, or the user, put in `out`."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --out.")
    found = [name for name in reversed(_FILES) if (out / name).exists()]
    ours = is_finished(out, key) or (out / UNFINISHED / key / CARD_FILE).exists()
    if found and not (ours or overwrite):
        raise UsageError(
            f"{out} holds a {found[0]} made with other data or settings. Choose a new --out, "
            "or pass --overwrite."
        )


@contextmanager
def claim(out: Path, key: str, overwrite: bool) -> Iterator[Path]:
    """Yield a work folder that survives a kill. Its model and report move to `out` on success."""
    work = out / UNFINISHED / key
    name = hashlib.sha256(bytes(out.resolve())).hexdigest()
    try:
        held = FileLock(cache_dir("locks") / name).acquire(blocking=False)
    except Timeout:
        raise UsageError(f"Another run is training into {out}. Choose a new --out.") from None
    with held:
        require_free(out, key, overwrite)
        work.mkdir(parents=True, exist_ok=True)
        try:
            yield work
        except BaseException:
            if not any(work.iterdir()):
                work.rmdir()
                if not any(work.parent.iterdir()):
                    work.parent.rmdir()
            raise
        for name in reversed(_FILES):
            (out / name).unlink(missing_ok=True)
        for name in _FILES:
            if (work / name).exists():
                (work / name).replace(out / name)
        shutil.rmtree(out / UNFINISHED)
