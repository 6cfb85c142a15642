from typing import TYPE_CHECKING, Annotated

import typer

from wsikit_cli import options
from wsikit_cli.columns import Data, with_data_options
from wsikit_cli.display import progress_display

if TYPE_CHECKING:
    from wsikit.cohorts.audit import DataOptions


@with_data_options
def check(
    data: Data,
    mpp: options.Mpp = None,
    everything: Annotated[
        bool, typer.Option("--all", help="List every file of every warning and note.")
    ] = False,
    *,
    data_options: "DataOptions",
) -> None:
    """Audit labelled data: counts, unreadable files, copies and leaks.

    The exit status is 1 if train and evaluate would refuse the data.
    """
    from wsikit.cohorts.audit import audit
    from wsikit.cohorts.check import describe, list_findings, readiness
    from wsikit.cohorts.outlined import outline_findings

    with progress_display() as progress:
        cohort = audit(data, data_options, progress)
        outlines = list(outline_findings(cohort, data_options.class_map, progress))
    findings = [*cohort.findings, *outlines, *readiness(cohort, mpp)]
    parts = describe(cohort, mpp), list_findings(findings, everything)
    typer.echo("\n\n".join(filter(None, parts)))
    if any(finding.level == "error" for finding in findings):
        raise typer.Exit(1)
