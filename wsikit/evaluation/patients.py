"""Pool the answers on a patient's slides into one answer per patient."""

from dataclasses import replace

import numpy as np

from wsikit.cohorts.findings import Finding
from wsikit.cohorts.grouping import connect, patient_keys
from wsikit.cohorts.samples import Sample
from wsikit.evaluation.predictions import Predictions, members_by_key


def by_patient(slides: Predictions, positive: str | None) -> tuple[Predictions | None, Finding]:
    """The pooled predictions, if they can be had, and a sentence on how they were pooled.

    Where a label belongs to the patient, the slides vote. Where a patient's slides have different
    labels, one positive slide makes a positive patient, in the truth and in the prediction.
    """
    members = members_by_key(connect(patient_keys(slides.samples)))
    target = -1 if positive is None else slides.classes.index(positive)
    mixed = [own for own in members if len(set(slides.labels[own])) > 1]
    if unclear := [own for own in mixed if target not in slides.labels[own]]:
        message = (
            "There are no figures by patient, because some patients' slides have different "
            "labels and none is the class that --positive names."
        )
        names = tuple(str(slides.samples[own[0]].patient) for own in unclear)
        return None, Finding("note", message, names)

    labels, probabilities, predicted = [], [], []
    for own in members:
        labels.append(target if target in slides.labels[own] else slides.labels[own[0]])
        if mixed:
            is_called, score = slides.predicted[own] == target, slides.probabilities[own, target]
            own = own[np.lexsort((score, is_called))[-1:]]
        probabilities.append(slides.probabilities[own].mean(axis=0))
        votes = np.bincount(slides.predicted[own], minlength=len(slides.classes))
        predicted.append(np.lexsort((probabilities[-1], votes))[-1])
    firsts = slides.select(np.array([own[0] for own in members]))
    pooled = replace(
        firsts,
        samples=[Sample(each.path, each.patient or each.name) for each in firsts.samples],
        labels=np.array(labels),
        probabilities=np.array(probabilities),
        predicted=np.array(predicted),
        noun="patient",
        uncertain=None,
    )
    how = (
        f"A patient is {positive} if any slide is, and scores as the slide that is most so."
        if mixed
        else "A patient's slides vote on the class, and their probabilities are averaged."
    )
    return pooled, Finding("note", how)
