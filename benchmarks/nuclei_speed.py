"""`wsikit nuclei` against TIAToolbox's tile classifier and its HoVer-Net, from one run on the CPU.

The contenders and their rates are as in speed.py. HoVer-Net is too slow for that method, so it gets
a small region, already read and cut. That leaves out its reading and its joining of patches.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import time

import speed

HOVER_NET = "hovernet_fast-pannuke"
_PATCH_PX = 256
_STRIDE_PX = 164
_PATCHES_A_SIDE = 2
_HOVER_MPP = 0.25


def run_wsikit(tiny, large):
    """With default settings, but for the device."""
    import wsikit

    totals = {}

    def run(slide, out):
        (row,) = wsikit.find_nuclei(slide, out, device="cpu")
        totals.update(row.header.totals)
        return totals["area_mm2"]

    return speed.timed(run, tiny, large) | {"nuclei": totals["nuclei"]}


def run_hover_net(tiny, large):
    """Its architecture and its patches as TIAToolbox lists them, with random weights."""
    import numpy as np
    from tiatoolbox.models.architecture.hovernet import HoVerNet
    from tiatoolbox.models.engine.io_config import IOInstanceSegmentorConfig
    from tiatoolbox.models.engine.multi_task_segmentor import MultiTaskSegmentor

    import wsikit

    corners = np.array(list(np.ndindex(_PATCHES_A_SIDE, _PATCHES_A_SIDE))) * _STRIDE_PX
    with wsikit.open_slide(large) as slide:
        size = _PATCH_PX, _PATCH_PX
        patches = np.stack([slide.read_region(corner, size, _HOVER_MPP) for corner in corners])
    types = {number: str(number) for number in range(6)}
    network = HoVerNet(num_types=len(types), mode="fast", nuc_type_dict=types)
    segmentor = MultiTaskSegmentor(network, batch_size=len(patches), verbose=False)
    resolution = {"units": "mpp", "resolution": _HOVER_MPP}
    config = IOInstanceSegmentorConfig(
        input_resolutions=[resolution],
        output_resolutions=[resolution] * 3,
        patch_input_shape=size,
        patch_output_shape=(_STRIDE_PX, _STRIDE_PX),
        stride_shape=(_STRIDE_PX, _STRIDE_PX),
        save_resolution=resolution,
    )
    segmentor.run(patches[:1], ioconfig=config, patch_mode=True)
    started = time.time()
    segmentor.run(patches, ioconfig=config, patch_mode=True)
    area_mm2 = len(patches) * (_STRIDE_PX * _HOVER_MPP / 1000) ** 2
    gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"rate": area_mm2 / (time.time() - started), "mm2": area_mm2, "gib": gib}


def contend(name, slides):
    command = [sys.executable, __file__, "--contend", name, *slides]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    if sys.argv[1:2] == ["--contend"]:
        run = {"wsikit": run_wsikit, HOVER_NET: run_hover_net}[sys.argv[2]]
        return print(json.dumps(run(*sys.argv[3:])))
    import tissue_slide

    parser = argparse.ArgumentParser(description=__doc__)
    tissue_slide.add_options(parser)
    parser.add_argument("--side-mm", type=float, default=3)
    parser.add_argument("--peer-mm", type=float, default=2, help="For the tile classifier.")
    options = parser.parse_args()

    def slides(side_mm):
        return [tissue_slide.build(options, mm) for mm in (speed.TINY_MM, side_mm)]

    def show(tool, row):
        minutes = speed.SECTION_MM2 / row["rate"] / 60
        ratio = row["rate"] / classifier["rate"]
        figures = f"{row['mm2']:.2g} | {row['rate']:.2g} | {minutes:,.1f} | {ratio:.2g}"
        print(f"| {tool} | {figures} | {row['gib']:.2f} GiB |", flush=True)

    print(
        f"{len(os.sched_getaffinity(0))} cores\n\n| Tool | mm² timed | mm²/s | Minutes for "
        "15 × 15 mm | × tile classifier | Memory |\n|" + " --- |" * 6
    )
    classifier = speed.contend("TIAToolbox", speed.OWN_MODEL, slides(options.peer_mm))
    show(f"TIAToolbox's tile classifier, `{speed.OWN_MODEL}`", classifier)
    # This compiles the network, so that the timed process starts as a user's second one does.
    contend("wsikit", slides(speed.TINY_MM * 2))
    ours = contend("wsikit", slides(options.side_mm))
    show("`wsikit nuclei`", ours)
    show(f"TIAToolbox's HoVer-Net, `{HOVER_NET}`", contend(HOVER_NET, slides(options.peer_mm)))
    print(f"\nwsikit found {ours['nuclei']:,} nuclei.")


if __name__ == "__main__":
    main()
