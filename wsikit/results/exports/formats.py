"""Write a result in another tool's format."""

from os import PathLike
from pathlib import Path

from wsikit.errors import UsageError
from wsikit.keywords import public
from wsikit.results.corrections.table import write_correction_table
from wsikit.results.exports.writers import choose_format, write_file
from wsikit.results.store import open_result


@public
def export(
    result: str | PathLike[str],
    out: str | PathLike[str],
    format: str | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write the result in a format, or else in the one that `out`'s suffix names.

    Parameters
    ----------
    result : path-like
        A `.zarr` result. For the format `corrections`, it may also be a folder of results.
    out, format, overwrite
        As in `Result.export`.

    Examples
    --------
    >>> wsikit.export("results/slide.zarr", "scores.csv")
    """
    path, out = Path(result), Path(out)
    if choose_format(out, format) == "corrections":
        write_file(out, lambda draft: write_correction_table(path, draft), overwrite)
    elif path.suffix != ".zarr" and (store := min(path.glob("[!.]*.zarr"), default=None)):
        raise UsageError(f"{path} is a folder of results. Name one of them, such as {store}.")
    else:
        open_result(path).export(out, format, overwrite=overwrite)
