"""From a job of slide labels to a fitted slide-level head."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from wsikit.cohorts.findings import count
from wsikit.inference.compute import Compute
from wsikit.interface.progress import Progress
from wsikit.training.job import Job
from wsikit.training.learners.probe import describe_features
from wsikit.training.learners.rows import Rows
from wsikit.training.mil.bags import Bags, Tiles
from wsikit.training.mil.choice import Choice, Pooled
from wsikit.training.output import Fitted
from wsikit.training.scoring import Fit, Scorer


def fit_slide_head(
    job: Job, slides: Sequence[Tiles], compute: Compute, work: Path, progress: Progress
) -> Fitted:
    """`slides` are the features of `job.cohort.slides`. The weights are the head's alone."""
    compute, left = replace(compute, precision="fp32").resolved(), iter(slides)
    members = [list(islice(left, len(bag))) for bag in job.cohort.bags]
    bags = Bags(members, compute.device, job.settings.seed, progress)
    choice = Choice(job, bags, compute, work, progress)
    rounds, scorer = choice.rounds(), Scorer(job, Rows(np.ones(len(bags), np.intp)))
    card = job.card.model_copy(update={"slide_head": choice.shape(rounds[-1].pooling)})
    weights = {f"head.{key}": value for key, value in rounds[-1].weights.items()}
    tiles = f"{count(bags.sizes.sum(), 'tile')} of {count(len(slides), 'slide')}"
    about = {"Features": f"{tiles}; {card.reads or describe_features(card.backbone)}"}
    baseline = None
    if not job.settings.unscored and _differs_from_mean(rounds, len(job.folds)):
        baseline = scorer.score(choice.baseline)[0]

    def refit(other: Job) -> list[Fit]:
        return [each.fit for each in replace(choice, job=other, work=work / "by-site").rounds()]

    return Fitted(card, weights, [each.fit for each in rounds], scorer, [], about, refit, baseline)


def _differs_from_mean(rounds: Sequence[Pooled], folds: int) -> bool:
    """Whether the model, and a fold that scores it, have another pooling to set against mean."""
    is_scored_otherwise = any(fold.pooling != "mean" for fold in rounds[:folds])
    return is_scored_otherwise and rounds[-1].pooling != "mean"
