import pytest

from wsikit.evaluation.report import charts


@pytest.fixture
def no_charts(monkeypatch):
    """Drawing takes most of a small evaluation's time, and test_report.py covers it."""
    monkeypatch.setattr(charts, "render", lambda draw: b"")
