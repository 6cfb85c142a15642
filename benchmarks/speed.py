"""wsikit against TIAToolbox on the CPU: the same network and tiles, with Macenko, in one run.

Each contender is a process. It classifies a small slide cold, the small slide again, and a large
one. Its rate is the extra tiles over the extra time, and its start-up is the cold run.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

SMALL_ACROSS = 2
PRECISION = os.environ.get("BENCHMARK_PRECISION", "auto")


def wsikit_runner(name, workers):
    import wsikit

    def run(slide, out):
        (row,) = wsikit.classify(slide, name, out, device="cpu", **options)
        return len(row.open().grid)

    options = {"workers": workers, "precision": PRECISION}
    return run


def tiatoolbox_runner(name, workers):
    import numpy as np
    import torch
    import zarr
    from tiatoolbox.data import stain_norm_target
    from tiatoolbox.models.architecture.vanilla import CNNModel
    from tiatoolbox.models.engine.io_config import IOPatchPredictorConfig
    from tiatoolbox.models.engine.patch_predictor import PatchPredictor
    from tiatoolbox.tools.stainnorm import MacenkoNormalizer

    import wsikit
    from wsikit.models.preprocess import Preprocessor

    model = wsikit.load_model(name)

    class SameNetwork(CNNModel):
        def __init__(self):
            super(CNNModel, self).__init__()
            self.network = model.network()
            self.preprocess = Preprocessor(model.preprocessing)

        def forward(self, images):
            return self.network(self.preprocess.to_input(images / 255)).softmax(1)

    normalizer = MacenkoNormalizer()
    normalizer.fit(stain_norm_target())
    network = SameNetwork()
    network.preproc_func = lambda tile: torch.from_numpy(normalizer.transform(tile.copy()))
    predictor = PatchPredictor(network, batch_size=16, num_workers=workers, verbose=False)
    window = list(model.preprocessing.window_px)
    config = IOPatchPredictorConfig(
        input_resolutions=[{"units": "mpp", "resolution": model.preprocessing.mpp}],
        patch_input_shape=window,
        stride_shape=window,
    )

    def run(slide, out):
        (path,) = predictor.run(
            [slide],
            masks=[np.ones((64, 64), np.uint8)],
            patch_mode=False,
            ioconfig=config,
            save_dir=out,
            output_type="zarr",
            return_probabilities=True,
        ).values()
        return zarr.open(path, mode="r")["probabilities"].shape[0]

    return run


def contend(tool, name, workers, small, large):
    if tool == "bare":
        from bare import bare_rate

        import wsikit
        from wsikit.inference.compute import Compute
        from wsikit.inference.engine import Engine

        model = wsikit.load_model(name)
        engine = Engine(model, Compute("cpu", PRECISION))
        rate = bare_rate(engine, model.preprocessing.input_px, int(workers))
        return {"rate": rate, "how": f"{engine.backend}, {engine.precision}"}
    run = {"wsikit": wsikit_runner, "tiatoolbox": tiatoolbox_runner}[tool](name, int(workers))
    tiles, ends = [], []
    with tempfile.TemporaryDirectory() as out:
        for index, slide in enumerate((small, small, large)):
            tiles.append(run(Path(slide), Path(out, str(index))))
            ends.append(time.time())
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return {
        "rate": (tiles[2] - tiles[1]) / (ends[2] - 2 * ends[1] + ends[0]),
        "tiles": tiles[2],
        "start_s": ends[0] - psutil.Process().create_time(),
        "gib": max(resource.getrusage(who).ru_maxrss for who in whose) / 2**20,
    }


def compare(name, across, pixels, folder):
    import tissue_slide

    import wsikit

    preprocessing = wsikit.load_model(name).preprocessing
    tile_um = preprocessing.window_px[0] * preprocessing.mpp
    slides = [tissue_slide.build(folder, pixels, n, tile_um) for n in (SMALL_ACROSS, across)]

    def measure(tool, workers, **environment):
        command = [sys.executable, __file__, "--contend", tool, name, str(workers), *slides]
        done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return json.loads(done.stdout.splitlines()[-1])

    cores = len(psutil.Process().cpu_affinity())
    peers = {n: measure("tiatoolbox", n) for n in sorted({0, 1, cores // 2, cores})}
    rows = {f"TIAToolbox, {n} workers": each for n, each in peers.items()}
    for environment in ({}, {"WSIKIT_BACKEND": "torch"}):
        bare = measure("bare", across**2, **environment)
        for workers in (0,) if environment else (0, 1):
            title = f"wsikit ({bare['how']})" + ", on a cluster" * workers
            rows[title] = measure("wsikit", workers, **environment) | {"bare": bare["rate"]}
    assert {row["tiles"] for row in rows.values()} == {across**2}, rows
    best = max(each["rate"] for each in peers.values())
    print(f"\n| {name}, {across**2} tiles | Tiles/s | × TIAToolbox | Of bare | Start-up | Memory |")
    print("|" + " --- |" * 6)
    for title, row in rows.items():
        share = f"{row['rate'] / row['bare']:.0%} of {row['bare']:.1f}" if "bare" in row else ""
        print(
            f"| {title} | {row['rate']:.1f} | {row['rate'] / best:.2f} | {share} | "
            f"{row['start_s']:.0f} s | {row['gib']:.2f} GiB |",
            flush=True,
        )


def main():
    if sys.argv[1:2] == ["--contend"]:
        return print(json.dumps(contend(*sys.argv[2:])))
    import tissue_slide

    from wsikit.inference.compute import cpu_has_bf16

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tissue", type=Path, help=tissue_slide.TISSUE_HELP)
    parser.add_argument(
        "sizes", nargs="*", default=["resnet18=32", "vit_b16=16"], metavar="MODEL=TILES_ACROSS"
    )
    arguments = parser.parse_args()
    print(f"Cores: {len(psutil.Process().cpu_affinity())}. The CPU has bf16: {cpu_has_bf16()}.")
    pixels = tissue_slide.texture(arguments.tissue)
    for name, across in (size.rsplit("=", 1) for size in arguments.sizes):
        with tempfile.TemporaryDirectory() as folder:
            compare(name, int(across), pixels, Path(folder))


if __name__ == "__main__":
    main()
