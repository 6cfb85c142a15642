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
        with replacing(home_dir("rounds") / f"{now():%Y%m%d-%H%M%S-%f}.json") as draft:
            draft.write_text(self.model_dump_json(), encoding="utf-8")


def saved_models() -> list[Path]:
    """The folders of the user's own models that are still there, the newest first."""
    folders = dict.fromkeys(Path(each.folder) for each in _rounds())
    return list(filter(model_folder, folders))


def remember_model(folder: Path) -> None:
    """Count a model that was made elsewhere among the user's own."""
    if folder.absolute() not in saved_models():
        Round(folder=str(folder.absolute())).record()


def last_score(slides: list[str], classes: list[str]) -> Score | None:
    """Of the newest round that shares a slide and a class with these."""
    alike = (it for it in _rounds() if {*it.slides} & {*slides} and {*it.classes} & {*classes})
    return next(filter(None, (each.score for each in alike)), None)


def _rounds() -> list[Round]:
    rounds = []
    for path in sorted(home_dir("rounds").glob("[!.]*.json"), reverse=True):
        with suppress(WsikitError):
            rounds.append(Round.checked(read_json(path), path))
    return rounds
