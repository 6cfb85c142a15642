from wsikit.results.colours import VERMILION
from wsikit.teaching.classes import ClassList


def test_only_a_cancer_is_red_and_no_two_classes_look_the_same():
    classes = ClassList({})
    for name in ("non-tumour", "fat", "stroma", "duct", "Carcinoma", "tumour in situ", "glass"):
        classes.add(name)
    assert [name for name, rgb in classes.colours.items() if rgb == VERMILION] == ["Carcinoma"]
    assert len(set(classes.colours.values())) == 7
