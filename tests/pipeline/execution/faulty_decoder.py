"""A Dask worker preload under which a slide misbehaves as its name says."""

import ctypes
import os
import resource
import signal
import time

import wsikit
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.planning.blocks import Block
from wsikit.slides import opening

_open, _read = opening._open_reader, Block.read
_predict, _load = tasks._infer, Runtime._load


def open_reader(path):
    if path.stem == "hang":
        ctypes.PyDLL(None).sleep(3600)  # Keeps the GIL.
    while path.with_suffix(".shut").exists():
        path.with_suffix(".reached").touch()
        time.sleep(0.05)
    return _open(path)


def read(block, slides):
    path = block.path
    path.with_suffix(f".read-by-{os.getpid()}").touch()
    if path.stem == "crash":
        ctypes.string_at(0)
    if path.stem == "unlucky" and len(list(path.parent.glob("unlucky.read-by-*"))) == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    while path.with_suffix(".stalled").exists():
        path.with_suffix(".reached").touch()
        time.sleep(0.05)
    return _read(block, slides)


def pretend(busy=False, version=wsikit.__version__, precision=None):
    """Be a worker with a full GPU, another wsikit, or other hardware."""

    def predict(runtime, engine, blocks):
        answers = _predict(runtime, engine, blocks)
        engine.precision = precision or engine.precision
        return answers

    def load(runtime):
        if busy:
            raise RuntimeError("CUDA out of memory")
        _load(runtime)

    wsikit.__version__, tasks._infer, Runtime._load = version, predict, load


def dask_setup(_worker):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    opening._open_reader, Block.read = open_reader, read
