"""wsikit against TIAToolbox on the CPU, in mm² of tissue a second, from one run.

TIAToolbox runs twice: with its own colorectal model, and with each of wsikit's networks. Each
contender is a process, which classifies a tiny slide cold, the tiny slide again, and a large one.
Its rate is the extra area over the extra time, and its start-up is the cold run.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

TINY_MM, SECTION_MM2 = 0.25, 15 * 15
OWN_MODEL = "resnet18-kather100k"
CORES = len(os.sched_getaffinity(0))


def tile_mm2(preprocessing):
    return preprocessing.window_px[0] * preprocessing.window_px[1] * preprocessing.mpp**2 / 1e6


def timed(run, tiny, large):
    """The rate of `run`, which returns the area that it classified, and when it first ended."""
    areas, ends = [], []
    with tempfile.TemporaryDirectory() as out:
        for index, slide in enumerate((tiny, tiny, large)):
            areas.append(run(Path(slide), Path(out, str(index))))
            ends.append(time.time())
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return {
        "rate": (areas[2] - areas[1]) / (ends[2] - 2 * ends[1] + ends[0]),
        "started": ends[0],
        "gib": max(resource.getrusage(who).ru_maxrss for who in whose) / 2**20,
    }


def run_wsikit(name, tiny, large):
    """With default settings, but for the device."""
    import wsikit

    model = wsikit.load_model(name)
    area = tile_mm2(model.preprocessing)

    def run(slide, out):
        (row,) = wsikit.classify(slide, model, out, device="cpu")
        return row.tiles * area

    row = timed(run, tiny, large)
    from bare import bare_rate

    from wsikit.inference.compute import Compute
    from wsikit.inference.engine import Engine

    with Engine(model, Compute("cpu")) as engine:
        bare = area * bare_rate(engine, model.preprocessing.input_px, 4 * row["rate"] / area)
    return row | {"bare": bare, "how": f"{engine.backend}, {engine.precision}"}


def own_network():
    """TIAToolbox's model as it builds it, but with random weights, which run as fast."""
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.models.dataset.classification import predefined_preproc_func

    network = CNNModel("resnet18", num_classes=9)
    network.preproc_func = predefined_preproc_func("kather100k")
    return network, 224, 0.5


def same_network(name):
    """wsikit's network, on windows read at the same size, and with Macenko if the card has it."""
    import torch
    from tiatoolbox.data import stain_norm_target
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    import wsikit
    from wsikit.models.preprocess import Preprocessor

    model = wsikit.load_model(name)
    seen = model.preprocessing

    class SameNetwork(CNNModel):
        def __init__(self):
            super(CNNModel, self).__init__()
            self.network = model.network()
            self.preprocess = Preprocessor(seen)

        def forward(self, images):
            return self.network(self.preprocess.to_input(images / 255)).softmax(1)

    normalizer = MacenkoNormalizer()
    network = SameNetwork()
    normalizer.fit(stain_norm_target())
    restain = normalizer.transform if seen.stain != "none" else lambda tile: tile
    network.preproc_func = lambda tile: torch.from_numpy(restain(tile.copy()))
    return network, seen.read_px[0], seen.mpp * seen.window_px[0] / seen.read_px[0]


def run_tiatoolbox(name, tiny, large):
    """The better of reading in the same process, which is its default, and a worker a core."""
    import numpy as np
    import zarr
    from tiatoolbox.models.engine.io_config import IOPatchPredictorConfig
    from tiatoolbox.models.engine.patch_predictor import PatchPredictor

    network, side, mpp = own_network() if name == OWN_MODEL else same_network(name)
    config = IOPatchPredictorConfig(
        input_resolutions=[{"units": "mpp", "resolution": mpp}],
        patch_input_shape=[side, side],
        stride_shape=[side, side],
    )

    def measure(workers):
        batch_size = 64 if side <= 96 else 16
        predictor = PatchPredictor(network, batch_size, workers, verbose=False)

        def run(slide, out):
            (path,) = predictor.run(
                [slide],
                # Its own mask, by Otsu's threshold, would drop half of a slide with no glass.
                masks=[np.ones((64, 64), np.uint8)],
                patch_mode=False,
                ioconfig=config,
                save_dir=out,
                output_type="zarr",
                return_probabilities=True,
            ).values()
            return zarr.open(path, mode="r")["probabilities"].shape[0] * (side * mpp) ** 2 / 1e6

        return timed(run, tiny, large) | {"how": f"{workers} workers"}

    rows = [measure(workers) for workers in (0, CORES)]
    return max(rows, key=lambda row: row["rate"]) | {"started": rows[0]["started"]}


def contend(tool, name, slides, **environment):
    command = [sys.executable, __file__, "--contend", tool, name, *slides]
    start = time.time()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    row = json.loads(done.stdout.splitlines()[-1])
    return row | {"tool": tool, "name": Path(name).name, "start_s": row["started"] - start}


def show(row, own_model, same_network):
    cells = (
        f"{row['tool']} ({row['how']})",
        f"`{row['name']}`",
        f"{row['rate']:.2f}",
        f"{(row['start_s'] + SECTION_MM2 / row['rate']) / 60:.1f}",
        f"{row['rate'] / own_model['rate']:.1f}",
        f"{row['rate'] / same_network['rate']:.1f}",
        f"{row['rate'] / row['bare']:.0%}" if "bare" in row else "",
        f"{row['start_s']:.0f} s",
        f"{row['gib']:.2f} GiB",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def watch_command(name, slide):
    """The real command, as a log sees it."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "wsikit_cli", "classify", slide, "--model", name]
        times = [time.monotonic()]
        with subprocess.Popen(
            [*command, "--out", out], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process:
            times += [time.monotonic() for _ in process.stdout]
    assert not process.returncode, command
    gaps = [later - earlier for earlier, later in pairwise(times)]
    print(
        f"\nwsikit classify {slide.name} --model {name}: {time.monotonic() - times[0]:.1f} s in "
        f"all, the first line after {gaps[0]:.1f} s, and at most {max(gaps):.1f} s between lines."
    )


def main():
    if sys.argv[1:2] == ["--contend"]:
        run = {"wsikit": run_wsikit, "TIAToolbox": run_tiatoolbox}[sys.argv[2]]
        return print(json.dumps(run(*sys.argv[3:])))
    import tissue_slide

    import wsikit
    from wsikit.inference.compute import Compute
    from wsikit.inference.engine import Engine

    parser = argparse.ArgumentParser(description=__doc__)
    tissue_slide.add_options(parser)
    usual = ["colorectal_fast=15", "resnet18=3", "vit_b16=1.25"]
    parser.add_argument("sizes", nargs="*", default=usual, metavar="MODEL=SIDE_MM")
    parser.add_argument("--peer-mm", type=float, default=2, help="TIAToolbox's largest side.")
    options = parser.parse_args()
    sizes = [(name, float(mm)) for name, mm in (size.rsplit("=", 1) for size in options.sizes)]

    def slides(side_mm):
        return [tissue_slide.build(options, mm) for mm in (TINY_MM, side_mm)]

    print(
        f"{CORES} cores\n\n| Tool | Model | mm²/s | Minutes a slide | × own model | "
        "× same network | Of bare | Start-up | Memory |\n|" + " --- |" * 9
    )
    own_model = contend("TIAToolbox", OWN_MODEL, slides(options.peer_mm))
    show(own_model, own_model, own_model)
    for name, side_mm in sizes:
        Engine(wsikit.load_model(name), Compute("cpu")).close()  # Downloads and compiles it.
        same_network = contend("TIAToolbox", name, slides(min(side_mm, options.peer_mm)))
        show(same_network, own_model, same_network)
        for backend in ("auto", "torch"):
            show(
                contend("wsikit", name, slides(side_mm), WSIKIT_BACKEND=backend),
                own_model,
                same_network,
            )
    watch_command(sizes[0][0], slides(sizes[0][1])[1])


if __name__ == "__main__":
    main()
