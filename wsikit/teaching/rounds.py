"""The models that this user has saved, kept in their data folder since a card may name no slide."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import home_dir
from wsikit.files.documents import Record, read_json
from wsikit.models.folder import model_folder
from wsikit.results.marks.records import now
from wsikit.teaching.validation import Score


class Round(Record):
    """One saved model."""

    folder: str
    score: Score | None = None

    def record(self) -> None:
        """Write the round to the user's data folder, under a name that sorts by time."""
        with replacing(home_dir("rounds") / f"{now():%Y%m%d-%H%M%S-%f}.json") as draft:
            draft.write_text(self.model_dump_json(), encoding="utf-8")


def saved_models() -> list[Path]:
    """Return the folders of the user's own models that are still there, the newest first."""
    folders = dict.fromkeys(Path(saved.folder) for saved in _read_rounds())
    return [folder for folder in folders if model_folder(folder)]


def remember_model(folder: Path) -> None:
    """Count a model that was made elsewhere among the user's own."""
    if folder.absolute() not in saved_models():
        Round(folder=str(folder.absolute())).record()


def last_score(folders: Collection[Path]) -> Score | None:
    """Return the score of the newest scored model that was saved in one of these folders."""
    for saved in _read_rounds():
        if saved.score and Path(saved.folder) in folders:
            return saved.score
    return None


def _read_rounds() -> list[Round]:
    """Return the rounds, the newest first. A damaged one is passed over."""
    rounds = []
    for path in sorted(home_dir("rounds").glob("[!.]*.json"), reverse=True):
        with suppress(WsikitError):
            rounds.append(Round.checked(read_json(path), path))
    return rounds
