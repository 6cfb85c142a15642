"""Feature files as TRIDENT, CLAM and STAMP lay them out, and cohorts of them with known signals."""

import h5py
import numpy as np
import torch

SIDE_LEVEL0, MPP = 512, 0.25


def corners(tiles):
    return np.column_stack(np.divmod(np.arange(tiles), 6))[:, ::-1] * SIDE_LEVEL0 + [1024, 2048]


def write_features(folder, name, values, tool="trident", encoder="uni_v1", xy=None):
    """`pt` is a bare tensor with nothing beside it."""
    values, xy = np.float32(values), corners(len(values)) if xy is None else xy
    path = folder / ("h5_files" if tool == "clam" else "") / f"{name}.h5"
    path.parent.mkdir(parents=True, exist_ok=True)
    if tool in ("clam", "pt"):
        tensor = folder / ("pt_files" if tool == "clam" else "") / f"{name}.pt"
        tensor.parent.mkdir(exist_ok=True)
        torch.save(torch.from_numpy(values), tensor)
        if tool == "pt":
            return tensor
    with h5py.File(path, "w") as file:
        if tool == "stamp":
            file["feats"], file["coords"] = values.astype("f2"), xy * MPP
            file.attrs.update(extractor=encoder, unit="um", feat_type="tile")
            file.attrs.update(tile_size_um=SIDE_LEVEL0 * MPP, tile_size_px=256)
        else:
            file["features"], file["coords"] = values, xy
        if tool == "trident":
            file["features"].attrs["encoder"] = encoder
            file["coords"].attrs.update(patch_size=256, patch_size_level0=SIDE_LEVEL0, overlap=0)
            file["coords"].attrs.update(level0_magnification=40, target_magnification=20)
            file["coords"].attrs.update(level0_width=20_000, level0_height=10_000)
    return path


def bag(rng, focus=0.0, diffuse=0.0, tiles=30, width=16):
    """A focus is the first three tiles. Each slide has a tint of its own, as real ones do."""
    values = rng.normal(size=(tiles, width)) + 0.4 * rng.normal(size=width)
    values[:3, :4] += focus
    values[:, 4:8] += diffuse
    return values


def write_cohort(folder, tool="trident", patients=24, slides=1, seed=0, **signal):
    """Every second patient is `tumor`, and only their first slide shows it."""
    rng, lines = np.random.default_rng(seed), ["slide_id,patient,label"]
    for patient, slide in np.ndindex(patients, slides):
        shown = (signal or {"focus": 4}) if patient % 2 and not slide else {}
        write_features(folder / "features", f"s{patient}-{slide}", bag(rng, **shown), tool)
        lines.append(f"s{patient}-{slide},p{seed}-{patient},{'tumor' if patient % 2 else 'normal'}")
    (folder / "slides.csv").write_text("\n".join(lines))
    return folder / "slides.csv", folder / "features"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
