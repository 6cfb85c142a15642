"""The runner on this process's threads. test_processes.py tries it on workers."""

import threading

import numpy as np
import pytest

import wsikit
from tests.builders import corrupt_tile
from tests.pipeline.running import small_slide
from tests.planning.making import windows_of
from wsikit import Sample
from wsikit.errors import WsikitError
from wsikit.pipeline.execution.runner import Runner, reading_job
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings


@pytest.fixture
def runner(tiny_model):
    with Runner(RunOptions("cpu", "fp32", workers=0), RunSettings(tiny_model)) as opened:
        yield opened


@pytest.fixture
def plans(runner, tmp_path):
    paths = [small_slide(tmp_path / f"{seed}.svs", seed) for seed in range(2)]
    return runner.plan_cohort([Sample(path, path.name) for path in paths])


def test_a_runner_loads_its_model_once_and_scores_as_predict_does(
    runner, plans, tiny_model, monkeypatch
):
    expected = [wsikit.predict(plan.sample.path, tiny_model, device="cpu") for plan in plans]
    loads = []
    load = Runtime._load
    monkeypatch.setattr(Runtime, "_load", lambda runtime: loads.append(load(runtime)))
    for plan, predicted in zip(plans, expected, strict=True):
        [scores] = runner.score([plan])
        np.testing.assert_allclose(scores.values, predicted.values, atol=1e-5)
    assert len(loads) == 1


def test_windows_are_read_in_the_order_of_their_plans(runner, plans):
    expected = np.concatenate([windows_of(plan) for plan in plans])
    pixels = np.zeros_like(expected)
    runner.read(plans, pixels)
    assert np.array_equal(pixels, expected)


def test_an_unreadable_window_is_an_error_unless_it_is_allowed(runner, tiny_model, tmp_path):
    slide = small_slide(tmp_path / "hurt.svs")
    corrupt_tile(slide, (300, 0))
    plan = wsikit.plan_tiles(slide, tiny_model)
    pixels = np.zeros((len(plan), 128, 128, 3), np.uint8)
    runner.read([plan], pixels, allow_unreadable=True)
    assert pixels[0].any()
    with pytest.raises(WsikitError, match=r"hurt\.svs has damaged tiles"):
        runner.read([plan], pixels)


def test_a_fault_in_using_windows_is_not_the_slides(runner, plans):
    def use(*_):
        raise OSError("No space left")

    with pytest.raises(OSError, match="No space left"):
        list(runner.run([reading_job(plans, use)]))


def test_windows_are_used_on_the_callers_thread_so_none_is_in_use_after_a_cancel(runner, plans):
    threads = set()
    list(runner.run([reading_job(plans, lambda *_: threads.add(threading.current_thread()))]))
    assert threads == {threading.current_thread()}
