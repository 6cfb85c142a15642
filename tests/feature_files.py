"""Feature files as TRIDENT, CLAM and STAMP lay them out, and cohorts of them with known signals."""

import h5py
import numpy as np
import torch

SIDE_LEVEL0, MPP = 512, 0.25


def corners(tiles):
    return np.column_stack(np.divmod(np.arange(tiles), 6))[:, ::-1] * SIDE_LEVEL0 + [1024, 2048]


def write_features(folder, name, values, tool="trident", encoder="uni_v1", xy=None):
    """Write one slide's files, and return the one that wsikit reads.

    `pt` is CLAM's tensor with nothing beside it, and `trident-pt` is TRIDENT's other format.
    """
    values = np.float32(values)
    if xy is None:
        xy = corners(len(values))
    if tool == "pt":
        return save(torch.from_numpy(values), folder / f"{name}.pt")
    if tool == "trident-pt":
        with new_hdf5(folder / "patches" / f"{name}_patches.h5") as file:
            add_trident_coordinates(file, name, xy)
        return save(values, folder / f"features_{encoder}" / f"{name}.pt")
    path = folder / ("h5_files" if tool == "clam" else "") / f"{name}.h5"
    with new_hdf5(path) as file:
        if tool == "stamp":
            file["feats"] = values.astype("f2")
            file["coords"] = np.float32(xy * MPP)
            file.attrs.update(extractor=encoder, unit="um", feat_type="tile")
            file.attrs.update(tile_size_um=SIDE_LEVEL0 * MPP, tile_size_px=256)
            file.attrs.update(stamp_version="2.5.0", code_hash="0123abcd")
        elif tool == "clam":
            add_growing(file, "features", values, chunk_rows=32)
            add_growing(file, "coords", np.int32(xy), chunk_rows=32)
            save(torch.from_numpy(values), folder / "pt_files" / f"{name}.pt")
        else:
            table = add_growing(file, "features", values, chunk_rows=1)
            table.attrs.update(encoder=encoder, name=name, savetodir=f"job/features_{encoder}")
            add_trident_coordinates(file, name, xy)
    return path


def save(values, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(values, path)
    return path


def new_hdf5(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return h5py.File(path, "w")


def add_growing(file, name, values, chunk_rows):
    row = values.shape[1:]
    return file.create_dataset(name, data=values, maxshape=(None, *row), chunks=(chunk_rows, *row))


def add_trident_coordinates(file, name, xy):
    stated = add_growing(file, "coords", np.int64(xy), chunk_rows=1).attrs
    stated.update(patch_size=256, patch_size_level0=SIDE_LEVEL0, overlap=0)
    stated.update(level0_magnification=40, target_magnification=20)
    stated.update(level0_width=20_000, level0_height=10_000, name=name, savetodir="job")


def bag(rng, focus=0.0, diffuse=0.0, tiles=30, width=16):
    """A focus is the first three tiles. Each slide has a tint of its own, as real ones do."""
    values = rng.normal(size=(tiles, width)) + 0.4 * rng.normal(size=width)
    values[:3, :4] += focus
    values[:, 4:8] += diffuse
    return values


def write_cohort(folder, tool="trident", patients=24, slides=1, seed=0, **signal):
    """Every second patient is `tumor`, and only their first slide shows it."""
    rng = np.random.default_rng(seed)
    lines = ["slide_id,patient,label"]
    for patient, slide in np.ndindex(patients, slides):
        shown = (signal or {"focus": 4}) if patient % 2 and not slide else {}
        write_features(folder / "features", f"s{patient}-{slide}", bag(rng, **shown), tool)
        lines.append(f"s{patient}-{slide},p{seed}-{patient},{'tumor' if patient % 2 else 'normal'}")
    (folder / "slides.csv").write_text("\n".join(lines))
    return folder / "slides.csv", folder / "features"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
