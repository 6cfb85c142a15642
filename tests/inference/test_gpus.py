"""GPUs that are simulated, by answering for torch's queries."""

import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests import feature_files
from tests.builders import tissue_on_glass, write_svs
from tests.training.cohorts import write_cohort
from wsikit.errors import UsageError
from wsikit.inference import compute, gpus
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.inference.explaining import explain_windows
from wsikit.inference.forward import _without_tf32
from wsikit.pipeline.summary import read_rows
from wsikit.slides.synthetic import tissue_pixels

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120", "compute_120"]
V100, L4 = ("Tesla V100", (7, 0)), ("NVIDIA L4", (8, 9))


@pytest.fixture
def machine(monkeypatch):
    def install(*cards, built=CUDA_13, cuda="13.0", complaint=None):
        def is_available():
            if complaint:
                warnings.warn(complaint, stacklevel=1)
            return bool(cards)

        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: cards[index][0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index=0: cards[index][1])

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(gpus.shutil, "which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    compute._warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("cards", "options", "words"),
    [
        ([V100], {}, r"no kernels for the Tesla V100 \(compute capability 7.0\).*CUDA 12.6"),
        ([("RTX 5090", (12, 0))], {"built": ["sm_70", "sm_90"]}, "no kernels for the RTX 5090"),
        ([V100, L4], {}, "CUDA_VISIBLE_DEVICES=1"),
        ([], {"complaint": "The driver is too old (found 11040). Please"}, "too old.*Update the"),
        ([], {"cuda": None}, "has no CUDA"),
    ],
)
def test_a_gpu_that_torch_cannot_use_is_explained(machine, caplog, cards, options, words):
    machine(*cards, **options)
    with pytest.raises(UsageError, match=words) as refusal:
        Compute("cuda").resolved()
    assert [Compute().resolved().device for _ in range(2)] == ["cpu", "cpu"]
    [told] = caplog.messages
    assert told.removeprefix("Running on the CPU. ") in str(refusal.value)


@pytest.mark.parametrize(
    ("card", "built"),
    [(L4, CUDA_13), (("Next", (13, 0)), CUDA_13), (V100, ["sm_70"]), (("AMD", (9, 4)), ["gfx942"])],
)
def test_a_gpu_that_the_build_covers_is_taken_in_silence(machine, caplog, card, built):
    machine(card, built=built)
    assert Compute().resolved().device == "cuda"
    assert not caplog.messages


def test_gpus_that_were_hidden_on_purpose_get_no_note(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.survey_gpus() == ([], None)


def test_a_cluster_gets_the_usable_gpus_by_the_users_own_names(machine, monkeypatch):
    machine(V100, L4)
    monkeypatch.setattr(gpus, "_survey_elsewhere", gpus.survey_gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    found, note = gpus.usable_gpus("auto")
    assert found == ["3"]
    assert "V100" in note
    machine(V100)
    with pytest.raises(UsageError, match="V100"):
        gpus.usable_gpus("cuda")


def test_the_process_that_asks_for_gpus_never_imports_torch():
    script = (
        "import sys; from wsikit.inference import gpus; gpus._expects_nvidia = lambda: True\n"
        "_, note = gpus.usable_gpus('auto')\n"
        "assert 'could not look' not in str(note), note\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_exact_convolutions_leave_the_callers_setting_as_it_was():
    before = torch.backends.cudnn.allow_tf32
    with _without_tf32("cuda"):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.allow_tf32 == before


def test_one_thread_uses_mps_for_every_model_and_explanation(tiny_model, monkeypatch):
    threads = set()

    def on_cpu(function):
        def mapped(value):
            if isinstance(value, str | torch.device) and str(value) == "mps":
                threads.add(threading.get_ident())
                return "cpu"
            return value

        return lambda *values, **named: function(
            *map(mapped, values), **{key: mapped(value) for key, value in named.items()}
        )

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "to", on_cpu(torch.Tensor.to))
    monkeypatch.setattr(torch, "tensor", on_cpu(torch.tensor))
    batch = np.stack([tissue_pixels((128, 128), "tumor")]), np.eye(3, dtype=np.float32)
    mps = Compute("mps")
    with Engine(tiny_model, mps) as first, Engine(tiny_model, mps) as other:
        jobs = (
            first.run,
            other.run,
            first.explain,
            lambda *batch: explain_windows(tiny_model, *batch, mps),
        )
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda job: job(*batch), jobs))
    assert len(threads) == 1
    assert threading.get_ident() not in threads


@pytest.mark.parametrize(
    ("visible", "processes"),
    [("0", 7), ("0,1", 1), ("2", 1), ("3", 0), ("", 0), ("MIG-1f", 1), ("4", 1), ("5", 1)],
)
def test_a_gpu_takes_as_many_processes_as_it_has_room_for(monkeypatch, visible, processes):
    table = (
        "index, memory.free [MiB], compute_mode, mig.mode.current\n"
        "0, 80995, Default, Disabled\n"
        "1, 14930, Default, [N/A]\n"
        "2, 80995, Exclusive_Process, Disabled\n"
        "3, 900, Default, [N/A]\n"
        "4, [Insufficient Permissions], Default, Enabled\n"
        "5, 80995, Default, Enabled\n"
    )
    answer = subprocess.CompletedProcess([], 0, table)
    monkeypatch.setattr(gpus.subprocess, "run", lambda *_, **__: answer)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.processes_per_gpu() == processes


@pytest.mark.parametrize(
    "said", ["0, [N/A], Default, [N/A]\n", "Failed to initialize NVML: Insufficient Permissions\n"]
)
def test_a_gpu_whose_memory_cannot_be_read_takes_one_process(monkeypatch, said):
    answer = subprocess.CompletedProcess([], 0, said)
    monkeypatch.setattr(gpus.subprocess, "run", lambda *_, **__: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpus.processes_per_gpu() == 1


@pytest.mark.parametrize(
    ("mode", "message", "advice"),
    [
        ("finetune", "MPS backend out of memory (MPS allocated: 9 GB)", "Lower --batch-size"),
        ("finetune", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "Lower --batch-size"),
        ("finetune", "CUDA error: unspecified launch failure", "again to resume"),
        ("mil", "MPS backend out of memory (MPS allocated: 9 GB)", "--device cpu"),
    ],
)
def test_training_on_a_full_or_failed_gpu_gives_the_mend(
    cli, tiny_model, tmp_path, monkeypatch, mode, message, advice
):
    def fail(*_, **__):
        raise RuntimeError(message)

    if mode == "mil":
        table, features = feature_files.write_cohort(tmp_path, patients=12)
        data = [table, "--features", features, "--slide-pooling", "attention"]
    else:
        data = [write_cohort(tmp_path), "--model", tiny_model.folder]
    monkeypatch.setattr(torch.Tensor, "backward", fail)
    call = cli("train", *data, "--mode", mode, "--folds", 2, "--out", tmp_path / "out")
    assert call.status == 1
    assert advice in call.err


def test_a_launch_failure_in_this_process_stops_the_run_which_then_resumes(
    cli, tiny_model, tmp_path, monkeypatch
):
    for seed in range(3):
        write_svs(tmp_path / f"{seed}.svs", tissue_on_glass(seed=seed))
    out = tmp_path / "out"
    options = ["--model", tiny_model.folder, "--workers", 0, "--out", out]
    assert cli("classify", tmp_path / "0.svs", *options).status == 0
    working = Engine.outputs

    def fail_on_tissue(engine, windows, stains):
        if windows.std():  # The model is first tried on a grey window.
            raise RuntimeError("CUDA error: unspecified launch failure\nSearch for it in the docs.")
        return working(engine, windows, stains)

    slides = sorted(tmp_path.glob("*.svs"))
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "outputs", fail_on_tissue)
        call = cli("classify", *slides, *options)
    assert call.status == 1
    assert "The GPU failed (CUDA error: unspecified launch failure)" in call.err
    statuses = [row.status for row in read_rows(out)]
    assert statuses[0] == "ok"
    assert "failed" not in statuses

    assert cli("classify", *slides, *options).status == 0
    assert [row.status for row in read_rows(out)] == ["ok"] * 3
