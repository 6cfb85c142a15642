import numpy as np
import pytest

from wsikit_cli.app import main


def test_info_alone_gives_what_a_bug_report_needs_and_no_secret(capsys, monkeypatch, tmp_path):
    (tmp_path / "features").mkdir()
    (tmp_path / "features" / "a.npz").write_bytes(bytes(3 << 20))
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with pytest.raises(SystemExit, match="0"):
        main(["info"])
    shown = capsys.readouterr().out
    for fact in f"numpy {np.__version__}", "CPU with", "OpenSlide 4", f"{tmp_path} (3 MiB)":
        assert fact in shown
    assert "openvino" in shown
    assert "secret" not in shown
