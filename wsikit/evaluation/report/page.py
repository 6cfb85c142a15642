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
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.outcomes import OutcomeColumns
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.evaluation.baselines import against_colour
from wsikit.evaluation.handfuls import handfuls
from wsikit.evaluation.leakage import HELD_OUT, Independence
from wsikit.evaluation.metrics import PER_CLASS, RESAMPLES, Answers, resamplable
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.patients import by_patient
from wsikit.evaluation.predictions import Predictions
from wsikit.evaluation.report import charts, outcome_charts
from wsikit.evaluation.report.figures import Metrics, assess
from wsikit.evaluation.report.outcomes import cautions, clinical_gain
from wsikit.evaluation.report.wording import (
    MAIN_FIGURES,
    NAMES,
    figure_name,
    format_figure,
    format_interval,
    format_p,
    format_ratio,
    overall_figures,
    summarise,
)
from wsikit.files.atomic import replacing
from wsikit.files.pages import image_url, load_template
from wsikit.interface.messages import Option, with_flags
from wsikit.slides.opening import open_slide

REPORT_FILES = ("metrics.json", "predictions.csv", "predictions-by-patient.csv", "report.html")
FORMAT_VERSION = 1
_MISTAKES = 12
_PICTURE_PX = 300


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns, which has an example. It prints as its main figures.

    Attributes
    ----------
    metrics : Metrics
        What metrics.json holds.
    predictions : Predictions or Values
        What predictions.csv holds.
    """

    metrics: Metrics
    predictions: Answers

    def __repr__(self) -> str:
        return summarise(self.metrics)

    @classmethod
    def read(cls, out: Path) -> "Evaluation":
        try:
            metrics = Metrics.model_validate(json.loads((out / "metrics.json").read_bytes()))
            table, nouns = out / "predictions.csv", (metrics.unit, metrics.sample)
            if metrics.task == "classification":
                return cls(metrics, Predictions.read_csv(table, metrics.classes, *nouns))
            outcome = OutcomeColumns(metrics["task"], tuple(metrics["outcome"]))
            return cls(metrics, Values.read_csv(table, outcome, *nouns))
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise WsikitError(
                f"metrics.json or predictions.csv in {out} has been changed. Restore it, or pass "
                f"{Option('overwrite', True)}."
            ) from error


def write_report(
    out: Path,
    predictions: Answers,
    *,
    title: str,
    about: Mapping[str, str] | None = None,
    findings: Sequence[Finding] = (),
    independence: Independence = HELD_OUT,
    positive: str | None = None,
    subgroups: Mapping[str, Sequence[str]] | None = None,
    curves: Sequence[charts.Curves] = (),
    colour: Answers | None = None,
    by_site: Answers | None = None,
) -> Evaluation:
    """Score the predictions, and write the files into `out`.

    `about` gives lines on the model, data and method. `subgroups` gives every sample's value under
    each heading. `curves` has an entry per fold. Slides with patients are also scored by patient.
    `colour` holds the colour baseline's answers, and `by_site` those with whole sites held out.
    """
    metrics = asdict(independence) | assess(predictions, positive, subgroups)
    figures, unbeaten = against_colour(predictions, colour, positive)
    metrics["baselines"] = {"colour": figures}
    resampled, of_one_unit = resamplable(predictions)
    findings = [*unbeaten, *handfuls(resampled, positive), *findings, *of_one_unit]
    is_of_values = isinstance(predictions, Values)
    if isinstance(predictions, Values):
        metrics["clinical"] = clinical_gain(predictions)
        findings = [*cautions(metrics), *findings]
    if by_site is not None:
        sites = [str(sample.site) for sample in by_site.samples]
        metrics["by_site"] = assess(by_site, positive, {"site": sites})
    patients = None
    if predictions.unit == "patient" and (predictions.noun == "slide" or is_of_values):
        patients, how = by_patient(predictions, positive)
        if patients is None:
            findings.append(how)
        elif not is_of_values or len(patients) < len(predictions.counted()):  # type: ignore[union-attr]
            metrics["by_patient"] = {
                **assess(patients, positive),
                "method": with_flags(how.message),
            }
    curves = [run for run in curves if run]
    metrics |= {
        "title": title,
        "about": dict(about or {}),
        "findings": [finding.as_json() for finding in findings],
        "format_version": FORMAT_VERSION,
    }
    file = Path(__file__).with_name(f"{'values' if is_of_values else 'classes'}.html.jinja")
    template = load_template(
        file,
        of=count,
        p=format_p,
        figure=format_figure,
        interval=format_interval,
        ratio=format_ratio,
    )
    page = template.render(
        metrics=metrics,
        figures=_figures(predictions, positive, curves),
        mistakes=_mistakes(predictions),
        version=wsikit.__version__,
        figure_name=figure_name,
        overall_figures=overall_figures,
        MAIN_FIGURES=MAIN_FIGURES[predictions.task],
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
    predictions: Answers, positive: str | None, curves: Sequence[charts.Curves]
) -> dict[str, str]:
    drawings = {"training": partial(charts.training, curves)} if curves else {}
    if isinstance(predictions, Predictions):
        drawings["confusion"] = partial(charts.confusion, predictions)
        drawings["reliability"] = partial(charts.reliability, predictions)
        if len(present := np.unique(predictions.labels).tolist()) > 1:
            if positive is not None and len(predictions.classes) == 2:
                present = [predictions.classes.index(positive)]
            drawings["ranking"] = partial(charts.ranking, predictions, present)
    elif predictions.task == "survival":
        drawings["kaplan-meier"] = partial(outcome_charts.survival_curves, predictions.by_case())
    else:
        drawings["scatter"] = partial(outcome_charts.scatter, predictions)
    return {name: image_url(charts.render(draw), "svg+xml") for name, draw in drawings.items()}


def _mistakes(predictions: Answers) -> list[dict[str, object]]:
    """The worst first. A risk alone is neither right nor wrong."""
    if isinstance(predictions, Predictions):
        sizes = np.where(predictions.correct, 0, predictions.confidence + 1e-12)
        true, said = np.array(predictions.classes)[[predictions.labels, predictions.predicted]]
    else:
        true, said = predictions.outcomes[0], predictions.values
        sizes = np.abs(said - true) * (predictions.task == "regression")
    return [
        {
            "name": predictions.samples[index].title,
            "label": true[index].item(),
            "predicted": said[index].item(),
            "confidence": sizes[index],
            "picture": _picture(predictions.samples[index]),
        }
        for index in np.argsort(-sizes, kind="stable")[:_MISTAKES]
        if sizes[index]
    ]


def _picture(sample: Sample) -> str | None:
    try:
        with open_slide(sample.path) as slide:
            box = sample.region or slide.bounds
            pixels = slide.to_srgb(slide.overview(box, box.fitted(_PICTURE_PX))[0])
    except WsikitError:
        return None  # The file has gone since it was scored, which should not cost the report.
    jpeg = io.BytesIO()
    Image.fromarray(pixels).save(jpeg, "JPEG", quality=88)
    return image_url(jpeg.getvalue(), "jpeg")
