"""The models that this user has saved, kept in their data folder since a card may name no slide."""

from contextlib import suppress
from pathlib import Path

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import home_dir
from wsikit.files.documents import Record, read_json
from wsikit.models.folder import model_folder
from wsikit.results.corrections.records import now
from wsikit.teaching.fitting import Score


class Round(Record):
    """One saved model. `slides` are the fingerprints of those that it was taught on."""

    folder: str
    slides: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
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


def last_score(slides: list[str], classes: list[str]) -> Score | None:
    """Return the score of the newest scored round that shares a slide and a class with these."""
    for saved in _read_rounds():
        shared_slides = set(saved.slides) & set(slides)
        shared_classes = set(saved.classes) & set(classes)
        if saved.score and shared_slides and shared_classes:
            return saved.score
    return None


def _read_rounds() -> list[Round]:
    """Return the rounds, the newest first. A damaged one is passed over."""
    rounds = []
    for path in sorted(home_dir("rounds").glob("[!.]*.json"), reverse=True):
        with suppress(WsikitError):
            rounds.append(Round.checked(read_json(path), path))
    return rounds
