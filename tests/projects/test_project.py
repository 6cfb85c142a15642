import pytest

import wsikit
from wsikit.errors import WsikitError
from wsikit.projects.actions import AddClass
from wsikit.projects.project import Step, open_project, project_for


def add_class(project, name):
    project.do(Step(f"add {name}", [AddClass(name=name, colour=(1, 2, 3))]))


def classes_of(name):
    return list(open_project(name).contents.colours)


def test_a_project_is_found_by_its_name_in_any_case_and_only_once_it_holds_something():
    project = open_project("  Nephron  study ")
    assert wsikit.list_projects() == []
    add_class(project, "tubule")
    assert wsikit.list_projects() == ["Nephron study"]
    assert classes_of("NEPHRON STUDY") == ["tubule"]


def test_any_name_is_a_project_of_its_own_inside_the_data_folder():
    names = ["../a", "a", "a/", "腎臓", "肝臓", "CON"]
    for name in names:
        add_class(open_project(name), f"of {name}")
    assert [classes_of(name) for name in names] == [[f"of {name}"] for name in names]
    assert len({open_project(name).path.parent for name in names}) == 1
    with pytest.raises(WsikitError, match="Give the project a name"):
        open_project(" ")


def test_unnamed_projects_of_two_origins_stay_apart():
    add_class(project_for("one slide", "a.svs"), "first")
    add_class(project_for("another slide", "a.svs"), "second")
    assert (classes_of("a.svs"), classes_of("a.svs 2")) == (["first"], ["second"])
    assert project_for("another slide", "renamed.svs").name == "a.svs 2"


def test_two_windows_lose_none_of_each_others_steps():
    first, second = open_project("shared"), open_project("shared")
    add_class(first, "a")
    add_class(second, "b")
    add_class(first, "c")
    assert second.undo().description == "add c"
    assert classes_of("shared") == ["a", "b"]


def test_a_line_that_a_crash_cut_short_costs_only_its_own_step():
    project = open_project("crashed")
    add_class(project, "kept")
    add_class(project, "cut short")
    project.path.write_bytes(project.path.read_bytes()[:-20])
    add_class(open_project("crashed"), "later")
    assert classes_of("crashed") == ["kept", "later"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"[not json\n", "line 3 is damaged"),
        (b'{"undo": 7}\n', "line 3 names a step that is not there"),
        (b'{"colour": 7}\n', "line 3: unknown key"),
    ],
)
def test_a_damaged_project_is_refused_and_left_as_it_is(line, message):
    project = open_project("damaged")
    add_class(project, "a")
    stored = project.path.read_bytes() + line
    project.path.write_bytes(stored)
    with pytest.raises(WsikitError, match=message):
        open_project("damaged")
    assert project.path.read_bytes() == stored


def test_a_project_of_a_later_release_is_refused_by_name():
    project = open_project("later")
    add_class(project, "a")
    stored = project.path.read_text().replace('"format_version":1', '"format_version":2')
    project.path.write_text(stored)
    with pytest.raises(WsikitError, match="Upgrade wsikit"):
        open_project("later")
