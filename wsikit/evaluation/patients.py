"""Pool the answers on a patient's slides into one answer per patient."""

from dataclasses import replace

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.groups import connect, patient_keys
from wsikit.cohorts.samples import Sample
from wsikit.evaluation.metrics import Answers
from wsikit.evaluation.outcomes.values import Values
from wsikit.evaluation.predictions import members_by_key
from wsikit.interface.messages import Option
from wsikit.models.card import UNCERTAIN
from wsikit.results.header import Verdict
from wsikit.results.patients import Pooling


def by_patient(slides: Answers, positive: str | None) -> tuple[Answers | None, Finding]:
    """The pooled predictions, if they can be had, and a sentence on how they were pooled.

    The answers are pooled as `classify` pools them. In the truth, one positive slide makes a
    positive patient.
    """
    if isinstance(slides, Values):
        return _by_mean(slides)
    members = members_by_key(connect(patient_keys(slides.samples)))
    target = -1 if positive is None else slides.classes.index(positive)
    mixed = [own for own in members if len(set(slides.labels[own])) > 1]
    if unclear := [own for own in mixed if target not in slides.labels[own]]:
        message = (
            "There are no figures by patient, because some patients' slides have different labels "
            f"and none is the class that {Option('positive')} names."
        )
        names = tuple(str(slides.samples[own[0]].patient) for own in unclear)
        return None, Finding("note", message, names)

    pooling = slides.pooling or Pooling((positive,) if positive else ())
    unsure = np.zeros(len(slides), bool) if slides.uncertain is None else slides.uncertain
    verdicts = [
        Verdict(
            label=UNCERTAIN if abstains else slides.classes[top],
            top=slides.classes[top],
            scores=scores.tolist(),
            confidence=scores[top],
        )
        for top, scores, abstains in zip(
            slides.predicted, slides.probabilities, unsure, strict=True
        )
    ]
    patients = [
        pooling.pool(
            slides.classes,
            [verdicts[index] for index in own],
            None if slides.areas is None else slides.areas[own],
        )
        for own in members
    ]
    labels = [target if target in slides.labels[own] else slides.labels[own[0]] for own in members]
    uncertain = np.array([each.label == UNCERTAIN for each in patients])
    firsts = slides.select(np.array([own[0] for own in members]))
    pooled = replace(
        firsts,
        samples=[Sample(each.path, each.patient or each.name) for each in firsts.samples],
        labels=np.array(labels),
        probabilities=np.array([each.scores for each in patients]),
        predicted=np.array([slides.classes.index(each.top) for each in patients]),
        noun="patient",
        uncertain=uncertain if uncertain.any() or slides.uncertain is not None else None,
    )
    return pooled, Finding("note", pooling.describe())


def _by_mean(samples: Values) -> tuple[Values | None, Finding]:
    pooled = samples.by_case()
    if len(pooled) > len(np.unique(connect(patient_keys(samples.samples)))):
        message = f"There are no figures by patient, because a patient's {samples.noun}s differ"
        return None, Finding("note", f"{message} in their '{samples.outcome.headings[0]}'.")
    return pooled, Finding("note", f"A patient's value is the mean over their {samples.noun}s.")
