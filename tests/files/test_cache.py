import os

import pytest

from wsikit.files.cache import prune


@pytest.mark.parametrize(("keep_bytes", "kept"), [(30, "abc"), (25, "ac"), (0, "a")])
def test_pruning_keeps_what_was_used_last(tmp_path, keep_bytes, kept):
    for name, used_at in {"a.npz": 3, "b.npz": 1, "c.npz": 2, "lock": 0}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (used_at, used_at))
    prune(tmp_path, "*.npz", keep_bytes)
    assert {file.stem for file in tmp_path.iterdir()} == {*kept, "lock"}
