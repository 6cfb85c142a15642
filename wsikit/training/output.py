"""The `--out` folder: claimed before any work, and filled only when all is ready."""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from wsikit.cache import cache_dir
from wsikit.errors import UsageError, WsikitError
from wsikit.evaluation.report.page import REPORT_FILES
from wsikit.models.card import read_card
from wsikit.models.folder import (
    CARD_FILE,
    MODEL_FILES,
    MODEL_FOLDER,
    TRAINED_PATIENTS,
    WEIGHTS_FILE,
    model_folder,
)

UNFINISHED = ".wsikit-unfinished"
# The run's key hashes patient ids, so it is kept with the report and not in the card.
_RUN_FILE = ".wsikit-run"
_INNER = [f"{MODEL_FOLDER}/{name}" for name in MODEL_FILES]
# A folder is a model once it has a card, so the card is the first to go and the last to come.
_FILES = (*REPORT_FILES, TRAINED_PATIENTS, _RUN_FILE, *_INNER)
# Release 0.1.0 put the model beside its report. Left there, it would hide the new one.
_REPLACED = (*_FILES, *MODEL_FILES)


def is_finished(out: Path, key: str) -> bool:
    """Whether `out` holds the whole output of the run with this key."""
    folder = model_folder(out)
    needed = [out / name for name in ("metrics.json", "predictions.csv", "report.html")]
    if folder is None or not all(path.is_file() for path in (*needed, folder / WEIGHTS_FILE)):
        return False
    try:
        card = read_card(folder / CARD_FILE)
        if folder == out:
            return card.training.get("run") == key
        return (out / _RUN_FILE).read_bytes() == key.encode()
    except (WsikitError, FileNotFoundError):
        return False


def require_free(out: Path, key: str, overwrite: bool) -> None:
    """Refuse to replace what another run, or the user, put in `out`."""
    if out.exists() and not out.is_dir():
        raise UsageError(f"{out} is a file. Give a folder as --out.")
    if (out.parent / _RUN_FILE).exists() and out.name == MODEL_FOLDER:
        raise UsageError(f"{out} is the model of a run. Give {out.parent} or a new --out.")
    # Not even --overwrite replaces a folder that merely has this name.
    inner, marks = out / MODEL_FOLDER, (out / _RUN_FILE, out / TRAINED_PATIENTS)
    is_ours = any(map(Path.exists, marks)) and not (out / CARD_FILE).exists()
    if inner.is_file() or (not is_ours and any(inner.glob("[!.]*"))):
        raise UsageError(
            f"The model would go in {inner}, which holds something else. Move that, or choose a "
            "new --out."
        )
    found = [name for name in reversed(_REPLACED) if (out / name).exists()]
    ours = is_finished(out, key) or (out / UNFINISHED / key / _INNER[-1]).exists()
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
        (work / _RUN_FILE).write_bytes(key.encode())
        (out / MODEL_FOLDER).mkdir(exist_ok=True)
        for name in reversed(_REPLACED):
            (out / name).unlink(missing_ok=True)
        for name in _FILES:
            if (work / name).exists():
                (work / name).replace(out / name)
        shutil.rmtree(out / UNFINISHED)
