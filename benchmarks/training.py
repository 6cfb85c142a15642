"""Fine-tuning's rate beside that of the bare training step. It downloads nothing.

    python benchmarks/training.py --model resnet18 --device cpu

The bare step is forward, backward and AdamW on one batch that is already on the device, in the
same precision and memory layout. wsikit's epoch also gathers uint8 windows, normalises their
stain, augments and resizes them, and keeps its figures. The two take turns, and medians are shown.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.labels import LabelMap
from wsikit.inference.compute import Compute
from wsikit.interface.progress import SILENT
from wsikit.slides.synthetic import tissue_pixels
from wsikit.training.learners.finetune import WindowDataset, initial_network
from wsikit.training.learners.loop import Trainer
from wsikit.training.preparation import plan_job
from wsikit.training.settings import Settings
from wsikit.training.windows.data import plan_training_samples, read_windows


def write_images(folder, side_px):
    for kind in ("stroma", "tumor"):
        (folder / kind).mkdir()
        for seed in range(16):
            pixels = tissue_pixels((side_px, side_px), kind, seed=seed)
            Image.fromarray(pixels).save(folder / kind / f"{seed}.png")


def bare_steps(network, compute, batch_size, side_px):
    device = torch.device(compute.device)
    half = compute.precision != "fp32"
    images = torch.randn(batch_size, 3, side_px, side_px, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    labels = torch.randint(2, (batch_size,), device=device)
    optimiser = torch.optim.AdamW(network.parameters(), 1e-5, fused=device.type == "cuda")

    def run(steps):
        for _ in range(steps):
            with torch.autocast(device.type, compute.dtype if half else None, half):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        loss.item()

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--input-size", type=int, default=224)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, help="in a turn: 2 on a CPU and 40 on a GPU")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--augment", default="flip,turn,rotate,zoom,colour,stain")
    options = parser.parse_args()

    compute = Compute(options.device, options.precision).for_gradients()
    steps = options.steps or (2 if compute.device == "cpu" else 40)
    # From scratch, a step costs what it does in fine-tuning, and needs no weights.
    settings = Settings(
        model=options.model,
        mode="scratch",
        input_size=options.input_size,
        batch_size=options.batch_size,
        augment=options.augment,
        learning_rate=1e-5,
    )
    with tempfile.TemporaryDirectory() as folder:
        write_images(Path(folder), options.input_size)
        job = plan_job(load_cohort([folder]), settings, "benchmark", LabelMap(), SILENT)
        dataset = WindowDataset(
            job,
            initial_network(job),
            read_windows(*plan_training_samples(job, SILENT), SILENT),
            compute,
        )
    rows = np.arange(steps * options.batch_size) % len(job.cohort)
    ours = Trainer(dataset, job.cohort.labels, rows, settings, compute)
    bare = bare_steps(dataset.network(rows), compute, options.batch_size, options.input_size)

    rates = {"bare": [], "wsikit": []}
    for turn in range(options.turns + 1):
        for name, by_turn in rates.items():
            started = time.perf_counter()
            if name == "bare":
                bare(steps)
            else:
                list(ours.epoch(turn))
            by_turn.append(len(rows) / (time.perf_counter() - started))
    # The first turn warms up.
    bare_rate = median(rates["bare"][1:])
    our_rate = median(rates["wsikit"][1:])
    where = f"{torch.get_num_threads()} CPU threads" if compute.device == "cpu" else compute.device
    if compute.device == "cuda":
        where = torch.cuda.get_device_name()
    print(
        f"{options.model} at {options.input_size} px, batch {options.batch_size}, "
        f"{compute.precision}, {where}: bare step {bare_rate:,.1f} images/s, "
        f"wsikit {our_rate:,.1f} images/s ({our_rate / bare_rate:.0%})"
    )


if __name__ == "__main__":
    main()
