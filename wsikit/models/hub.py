"""Fetch files from the Hugging Face hub, and explain a failure."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from wsikit.errors import WsikitError

PREFIX = "hf-hub:"


def parse(name: str) -> tuple[str, str | None]:
    """`hf-hub:OWNER/NAME[@REVISION]` gives the repository and the revision."""
    repository, _, revision = name.removeprefix(PREFIX).partition("@")
    return repository, revision or None


def download(repository: str, filename: str, revision: str | None = None) -> Path:
    """A cached file at a pinned revision is returned with no use of the network."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # Even for a cached file, the client would first ask the hub how to describe itself.
        if revision and re.fullmatch("[0-9a-f]{40}", revision):
            cached = try_to_load_from_cache(repository, filename, revision=revision)
            if isinstance(cached, str):
                return Path(cached)
        return Path(hf_hub_download(repository, filename, revision=revision))
    except (OSError, ValueError, errors.HfHubHTTPError) as error:
        responses = (getattr(each, "response", None) for each in (error, error.__cause__))
        status = next((each.status_code for each in responses if each is not None), None)
        if status in (401, 403):
            advice = (
                "It is gated or private, or the name is wrong. Ask for access at "
                f"https://huggingface.co/{repository}, then run `hf auth login`."
            )
        elif status == 404 or isinstance(error, errors.HFValidationError):
            advice = "The hub has no such file. Check the name."
        else:
            advice = (
                "With no internet here, run `wsikit models fetch NAME --to DIR` on another "
                "machine, copy DIR here and pass it as --model."
            )
        raise WsikitError(f"Cannot fetch {filename} of {repository}. {advice}") from error


def download_any(repository: str, filenames: Sequence[str], revision: str | None = None) -> Path:
    """The first of the files that the repository has."""
    for filename in filenames[:-1]:
        with suppress(WsikitError):
            return download(repository, filename, revision)
    return download(repository, filenames[-1], revision)


def revision_of(downloaded: Path) -> str:
    """The commit of a file that `download` returned."""
    return next(folder.name for folder in downloaded.parents if folder.parent.name == "snapshots")
