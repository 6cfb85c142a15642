"""What the tables of public cohorts hold that is easy to overlook."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.samples import Sample, split_name

# A barcode's fourth part is the sample's type: 01 to 09 for tumours, and 10 to 19 for normals.
_TCGA = re.compile(r"(TCGA-\w{2}-\w{4})-([01])\d(?!\d)", re.IGNORECASE)
_TEST = re.compile(r"test_\d", re.IGNORECASE)  # As in CAMELYON16.


def tcga_normals(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Normal tissue with a label that tumours have too, which is then its patient's."""
    typed = [(each, _TCGA.search(f"{each.path.name} {each.slide}")) for each in samples]
    of_tumours = {each.label for each, code in typed if code and code[2] == "0"}
    normals = (each for each, code in typed if code and code[2] == "1")
    if names := tuple(dict.fromkeys(each.name for each in normals if each.label in of_tumours)):
        message = (
            f"Found {count(len(names), 'TCGA normal sample')} (types 10 to 19) under a patient's "
            "label, which describes the tumour. Keep the tumour samples with "
            "--where 'path=*TCGA-??-????-0*', or only their diagnostic slides with "
            "--where 'path=*TCGA-??-????-0*-DX*'."
        )
        yield Finding("warning", message, names)


def unused_splits(samples: Sequence[Sample]) -> Iterator[Finding]:
    """Columns of train and test that no split follows, because of their headings, or such names."""
    if any(sample.split for sample in samples):
        return
    cells = defaultdict(set)
    for sample in samples:
        for heading, text in sample.extra.items():
            cells[heading].add(text)
    parts = {name: set(map(split_name, texts - {""})) for name, texts in cells.items()}
    if found := [name for name, own in parts.items() if len(own) > 1 and None not in own]:
        message = (
            f"The column '{found[0]}' looks like an official split, and is not used. For figures "
            f"that compare with published ones, pass --split-column '{found[0]}'."
        )
        yield Finding("warning", message, tuple(f"So does '{name}'" for name in found[1:]))
    elif 0 < len(named := [it.name for it in samples if _TEST.match(it.path.name)]) < len(samples):
        message = (
            "Some names start with 'test', as in an official test set, and no split follows them. "
            "For figures that compare with published ones, add a column 'split'."
        )
        yield Finding("note", message, tuple(named))
