import pytest

from wsikit.interface.messages import with_flags
from wsikit.pipeline.folder import marker
from wsikit.pipeline.folder.marker import Marker
from wsikit.results.header import SharedSettings

BEFORE = Marker(format_version=1, model="tiny", kind="probabilities", rule="mean", classes=["a"])


@pytest.mark.parametrize("setting", SharedSettings.model_fields)
def test_a_change_in_any_shared_setting_is_a_difference(setting):
    assert BEFORE.differences(BEFORE) == ""
    assert BEFORE.differences(BEFORE.model_copy(update={setting: "other"}))


def test_a_setting_with_no_name_of_its_own_is_named_as_its_option(monkeypatch):
    monkeypatch.delitem(marker._SETTING_NAMES, "overlap_px")
    difference = BEFORE.differences(BEFORE.model_copy(update={"overlap_px": 8}))
    assert with_flags(difference) == "--overlap was 0, and is now 8"
