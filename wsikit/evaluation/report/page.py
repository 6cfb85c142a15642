"""Write metrics.json, predictions.csv and a self-contained report.html."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import wsikit
from wsikit.atomic import replacing
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.evaluation.baselines import against_colour
from wsikit.evaluation.leakage import HELD_OUT, Independence
from wsikit.evaluation.metrics import PER_CLASS, RESAMPLES, resamplable
from wsikit.evaluation.patients import by_patient
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report import charts
from wsikit.evaluation.report.figures import Metrics, assess
from wsikit.evaluation.report.wording import (
    MAIN_FIGURES,
    NAMES,
    figure_name,
    format_figure,
    format_interval,
    overall_figures,
    summarise,
)
from wsikit.pages import image_url, load_template
from wsikit.slides.opening import open_slide

REPORT_FILES = ("metrics.json", "predictions.csv", "predictions-by-patient.csv", "report.html")
FORMAT_VERSION = 1
_TEMPLATE = Path(__file__).with_name("report.html.jinja")
_MISTAKES = 12
_PICTURE_PX = 300


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns, which has an example. It prints as its main figures.

    Attributes
    ----------
    metrics : Metrics
        What metrics.json holds.
    predictions : Predictions
        What predictions.csv holds.
    """

    metrics: Metrics
    predictions: Predictions

    def __repr__(self) -> str:
        return summarise(self.metrics)

    @classmethod
    def read(cls, out: Path) -> "Evaluation":
        try:
            metrics = Metrics.model_validate(json.loads((out / "metrics.json").read_bytes()))
            kinds = metrics.classes, metrics.unit, metrics.sample
            return cls(metrics, Predictions.read_csv(out / "predictions.csv", *kinds))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise WsikitError(
                f"metrics.json or predictions.csv in {out} has been changed. Restore it, or pass "
                "--overwrite."
            ) from error


def write_report(
    out: Path,
    predictions: Predictions,
    *,
    title: str,
    about: Mapping[str, str] | None = None,
    findings: Sequence[Finding] = (),
    independence: Independence = HELD_OUT,
    positive: str | None = None,
    subgroups: Mapping[str, Sequence[str]] | None = None,
    curves: Sequence[charts.Curves] = (),
    colour: Predictions | None = None,
    by_site: Predictions | None = None,
) -> Evaluation:
    """Score the predictions, and write the files into `out`.

    `about` gives lines on the model, data and method. `subgroups` gives every sample's value under
    each heading. `curves` has an entry per fold. Slides with patients are also scored by patient.
    `colour` holds the colour baseline's answers, and `by_site` those with whole sites held out.
    """
    metrics = asdict(independence) | assess(predictions, positive, subgroups)
    figures, unbeaten = against_colour(predictions, colour, positive)
    metrics["baselines"] = {"colour": figures}
    findings = [*unbeaten, *findings, *resamplable(predictions)[1]]
    if by_site is not None:
        sites = [str(sample.site) for sample in by_site.samples]
        metrics["by_site"] = assess(by_site, positive, {"site": sites})
    patients = None
    if predictions.noun == "slide" and predictions.unit == "patient":
        patients, how = by_patient(predictions, positive)
        if patients is None:
            findings.append(how)
        else:
            metrics["by_patient"] = {**assess(patients, positive), "method": how.message}
    curves = [run for run in curves if run]
    metrics |= {
        "title": title,
        "about": dict(about or {}),
        "findings": [asdict(finding) | {"items": list(finding.items)} for finding in findings],
        "format_version": FORMAT_VERSION,
    }
    template = load_template(_TEMPLATE, figure=format_figure, interval=format_interval, of=count)
    page = template.render(
        metrics=metrics,
        figures=_figures(predictions, positive, curves),
        mistakes=_mistakes(predictions),
        version=wsikit.__version__,
        figure_name=figure_name,
        overall_figures=overall_figures,
        MAIN_FIGURES=MAIN_FIGURES,
        NAMES=NAMES,
        PER_CLASS=PER_CLASS,
        RESAMPLES=RESAMPLES,
    )

    # metrics.json goes first and comes back last, so that it never lies beside another run's files.
    for name in REPORT_FILES:
        (out / name).unlink(missing_ok=True)
    predictions.write_csv(out / "predictions.csv")
    if patients is not None:
        patients.write_csv(out / "predictions-by-patient.csv")
    text = json.dumps(metrics, indent=1, ensure_ascii=False, allow_nan=False)
    for name, content in (("report.html", page), ("metrics.json", text)):
        with replacing(out / name) as draft:
            draft.write_text(content + "\n", encoding="utf-8", errors="replace")
    return Evaluation(Metrics.model_validate(metrics), predictions)


def _figures(
    predictions: Predictions, positive: str | None, curves: Sequence[charts.Curves]
) -> dict[str, str]:
    drawings = {
        "confusion": partial(charts.confusion, predictions),
        "reliability": partial(charts.reliability, predictions),
    }
    if len(present := np.unique(predictions.labels).tolist()) > 1:
        if positive is not None and len(predictions.classes) == 2:
            present = [predictions.classes.index(positive)]
        drawings["ranking"] = partial(charts.ranking, predictions, present)
    if curves:
        drawings["training"] = partial(charts.training, curves)
    return {name: image_url(charts.render(draw), "svg+xml") for name, draw in drawings.items()}


def _mistakes(predictions: Predictions) -> list[dict[str, object]]:
    wrong = np.flatnonzero(~predictions.correct)
    confidence = predictions.confidence
    return [
        {
            "name": predictions.samples[index].title,
            "label": predictions.classes[predictions.labels[index]],
            "predicted": predictions.classes[predictions.predicted[index]],
            "confidence": confidence[index],
            "picture": _picture(predictions.samples[index]),
        }
        for index in wrong[np.argsort(-confidence[wrong], kind="stable")[:_MISTAKES]]
    ]


def _picture(sample: Sample) -> str | None:
    try:
        with open_slide(sample.path) as slide:
            box = sample.region or slide.bounds
            pixels = slide.overview(box, box.fitted(_PICTURE_PX))[0]
    except WsikitError:
        return None  # The file has gone since it was scored, which should not cost the report.
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=88)
    return image_url(jpeg.getvalue(), "jpeg")
