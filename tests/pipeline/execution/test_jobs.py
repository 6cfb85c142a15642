import math
from contextlib import nullcontext

import numpy as np
import pytest

import wsikit
from tests.builders import write_image
from tests.pipeline.running import run
from wsikit import Sample
from wsikit.inference.compute import Compute
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.pipeline.execution.scoring_jobs import batches
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.blocks import OpenSlides
from wsikit.slides.formats.tiff.reader import TiffReader
from wsikit.slides.synthetic import tissue_pixels, write_slide


def test_a_patients_loose_tiles_are_fitted_once(tiny_model, tmp_path, monkeypatch):
    def fit_group(samples, *rest):
        fitted.append(len(samples))
        return real(samples, *rest)

    fitted, real = [], tasks.fit_group
    monkeypatch.setattr(tasks, "fit_group", fit_group)
    paths = [
        write_image(tmp_path / f"{n}.png", tissue_pixels((128, 128), seed=n)) for n in range(4)
    ]
    samples = [Sample(path, path.name, patient="one") for path in paths]
    rows = run(samples, tiny_model, tmp_path / "out", mpp=0.5)
    assert ([row.status for row in rows], fitted) == (["ok"] * 4, [4])


@pytest.fixture(scope="module")
def plan(tiny_model, tmp_path_factory):
    path = write_slide(tmp_path_factory.mktemp("slide") / "a.svs", (3072, 3072), mpp=0.2527)
    return wsikit.plan_tiles(path, tiny_model, overlap_px=96)


def test_overlapping_tiles_decode_each_stored_tile_once(tiny_model, plan, monkeypatch):
    def record(reader, *chunk):
        chunks.append(chunk)
        return read(reader, *chunk)

    chunks, read = [], TiffReader.read_samples
    monkeypatch.setattr(TiffReader, "read_samples", record)
    runtime = Runtime(RunSettings(tiny_model), Compute(), lambda _: nullcontext())
    runtime.slides.get(*plan.block([0]).file)
    chunks.clear()
    parts = [parts[0][1] for parts in batches([plan], 64)]
    cached = [next(runtime.read(plan.block(tiles)))[0] for tiles in parts]
    assert len(parts) > 15
    assert len(chunks) == len(set(chunks)) > 80
    assert np.array_equal(cached[9], plan.block(parts[9]).read_whole(OpenSlides()))


def test_a_gpus_task_is_several_blocks(plan):
    found = list(batches([plan], 1024))
    assert [len(tiles) for _, tiles in found[0]] == [256] * 4
    assert len(found) == math.ceil(len(plan) / 1024)
    every = np.concatenate([tiles for parts in found for _, tiles in parts])
    assert sorted(every) == list(range(len(plan)))
