"""Compare the rate on a remote slide with the local rate, with 30 ms added to each request.

    python benchmarks/remote.py [--model resnet18] [--delay-ms 30] [--side-mm 2.4]

Each rate is of a whole `wsikit.predict`: opening, finding tissue, the stain fit and the network.
A server on loopback, in a process of its own, answers for HTTP and for S3.
"""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import tissue_slide

sys.path.insert(0, str(Path(__file__).parents[1]))

import wsikit
from tests.servers import NO_CLOUD, WebServer
from tests.slides.making import reduced, write_zarr_image


def serve(folder, delay_s, pipe):
    with WebServer(folder, delay_s) as server:
        pipe.send(server.url)
        while pipe.recv():
            pipe.send(len(server.sent))
            server.sent.clear()


def write_zarr(path, svs):
    with wsikit.open_slide(svs) as slide:
        pixels = slide.thumbnail(slide.size_level0[0] // 2)
    levels = [pixels, reduced(pixels, 4), reduced(pixels, 16)]
    write_zarr_image(path, levels, mpps=(0.5, 2, 8), chunks=(512, 512, 3))
    return path


def rate_of(slide, model, precision):
    start = time.perf_counter()
    values = wsikit.predict(slide, model, precision=precision).values
    return values, len(values) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--delay-ms", type=float, default=30)
    parser.add_argument("--side-mm", type=float, default=2.4, help="Of the square slide.")
    parser.add_argument("--precision", default="fp32")
    tissue_slide.add_options(parser)
    given = parser.parse_args()
    timed = partial(rate_of, model=wsikit.load_model(given.model), precision=given.precision)
    with tempfile.TemporaryDirectory() as folder:
        (bucket := Path(folder, "bucket")).mkdir()
        svs, small = (
            Path(shutil.copy(tissue_slide.build(given, side_mm), bucket))
            for side_mm in (given.side_mm, 0.3)
        )
        store = write_zarr(bucket / "slide.zarr", svs)
        ours, theirs = multiprocessing.Pipe()
        arguments = bucket.parent, given.delay_ms / 1000, theirs
        multiprocessing.Process(target=serve, args=arguments, daemon=True).start()
        url = ours.recv()
        os.environ.pop("AWS_PROFILE", None)
        os.environ.update(NO_CLOUD, AWS_ENDPOINT_URL=url, AWS_ENDPOINT_URL_S3=url)
        # What a run pays once, whatever its slides: loading the model and the clients.
        for root in (f"{url}/bucket", "s3://bucket"):
            timed(f"{root}/{small.name}")

        print("| Slide | From | Tiles/s | Local tiles/s | Share | Requests |\n|" + " --- |" * 6)
        for file, roots in ((svs, (f"{url}/bucket", "s3://bucket")), (store, (f"{url}/bucket",))):
            expected, local = timed(file)
            for root in roots:
                ours.send(True), ours.recv()
                values, rate = timed(f"{root}/{file.name}")
                ours.send(True)
                if not np.allclose(values, expected, atol=1e-3):
                    raise SystemExit(f"{root} gave other values than the local file.")
                cells = file.suffix, root.partition(":")[0], f"{rate:.0f}", f"{local:.0f}"
                print("|", " | ".join(cells), f"| {rate / local:.0%} | {ours.recv()} |", flush=True)


if __name__ == "__main__":
    main()
