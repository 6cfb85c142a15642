import pytest

from wsikit.models.loading import bundled_names, describe_models
from wsikit.models.sources import tiatoolbox, wsinfer
from wsikit.models.vocabulary import organ_of


def test_every_classifier_is_listed_by_name_with_its_licence_and_whether_it_was_run():
    rows = {line.split()[0]: line for line in describe_models().splitlines()[::-1] if line}
    assert all("bundled, run" in rows[name] for name in bundled_names())
    for source in (tiatoolbox, wsinfer):
        for name, listed in source.ZOO.items():
            assert rows[source.PREFIX + name].split(None, 3)[1:] == ["not", "run", listed.licence]


@pytest.mark.parametrize("organ", ["colon", "Colorectal", "rectum", "large bowel"])
def test_an_organ_is_found_by_any_of_its_names(cli, organ):
    shown = cli("models", "--organ", organ).out
    assert "  resnet18 " in shown
    assert "tiatoolbox:resnet18-kather100k" in shown
    assert not any(other in shown for other in ("pcam", "tcga-brca", "vit_b16_oral", "Backbones"))


def test_an_organ_with_no_model_says_how_to_make_one():
    assert describe_models("kidney").startswith("No model is listed for 'kidney'")
    assert "teach" in describe_models("kidney")


def test_the_first_organ_that_is_named_counts():
    assert organ_of("lymph nodes in breast cancer") == "lymph node"
    assert organ_of("temporal lobe") == "temporal lobe"
