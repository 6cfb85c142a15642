import unicodedata
import zipfile
from dataclasses import replace

import openpyxl
import pytest

from tests.cohorts.making import touch, write_table
from wsikit.cohorts.inputs import collect_inputs
from wsikit.cohorts.readers import tables
from wsikit.errors import UsageError, WsikitError
from wsikit.files.spreadsheet import write_csv
from wsikit.slides.geometry import Box

CLEAN = "path,label,patient,slide_id,mpp\na.png,tumor,007,s 1,0.5\nb.png,normal,1.10,1e5,0.25\n"


def read(path):
    return [replace(sample, source="") for sample in collect_inputs([path])]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace("0.", "0,"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Cohort of 2024, by site,,,\n\n" + CLEAN,
        "Site,Leeds\n" + CLEAN,
        CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN + CLEAN.splitlines()[0],
        CLEAN + "Total,2,2,,0.75",
        CLEAN + "\n,,Grand total: 2",
        CLEAN.replace("path,label,patient,slide_id", "File Name,LABEL,Patient ID,Slide ID"),
        CLEAN.replace("tumor", '"tumor\u00a0"'),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    (tmp_path / "saved.csv").write_bytes(text.encode())
    assert read(tmp_path / "saved.csv") == read(write_table(tmp_path / "clean.csv", CLEAN))


@pytest.mark.parametrize("rows", [("total,1", "total,2"), ("partial,a.svs", "total,b.svs")])
def test_a_class_called_total_is_no_row_of_totals(tmp_path, rows):
    assert len(read(write_table(tmp_path / "t.csv", "label,slide", *rows))) == 2


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    rows = [
        ["Our cohort"],
        [],
        ["Path", "Label", "Patient", "Slide ID", "mpp"],
        ["a.png", "tumor", 7, "s 1", 0.5],
        ["b.png", "normal", 1.1, "1e5", 0.25],
    ]
    book = write_workbook(tmp_path / "t.xlsx", notes=[["Made in May"]], cohort=rows)
    book["cohort"]["C4"].number_format = "000"
    book["cohort"]["C5"].number_format = "0.00"
    book["cohort"]["E5"].number_format = "0.0"
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx") == read(write_table(tmp_path / "clean.csv", CLEAN))


def test_a_merged_cell_counts_for_each_of_its_rows_and_a_margin_note_for_none(tmp_path):
    rows = [["path", "patient"], ["a", "P1", None, "rescan"], ["b"], ["c"], ["d", "P2"]]
    book = write_workbook(tmp_path / "t.xlsx", cohort=rows)
    book["cohort"].merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert [sample.patient for sample in read(tmp_path / "t.xlsx")] == ["P1", "P1", None, "P2"]


def test_a_workbook_that_defines_xml_entities_is_refused(tmp_path):
    write_workbook(tmp_path / "t.xlsx", cohort=[["path"], ["a"]])
    with (
        zipfile.ZipFile(tmp_path / "t.xlsx") as plain,
        zipfile.ZipFile(tmp_path / "entity.xlsx", "w") as changed,
    ):
        for name in plain.namelist():
            entity = b'<!DOCTYPE x [<!ENTITY e "text">]><worksheet'
            changed.writestr(name, plain.read(name).replace(b"<worksheet", entity))
    with pytest.raises(WsikitError, match="not a readable workbook"):
        read(tmp_path / "entity.xlsx")


def test_ids_stay_text_as_typed(tmp_path):
    ids = ["007", "1.10", "1e5", "NA", "=1+1", "<script>", "病人"]
    write_csv(tmp_path / "t.csv", ["path", "patient"], [(f"{n}.png", i) for n, i in enumerate(ids)])
    assert [sample.patient for sample in read(tmp_path / "t.csv")] == ids


def test_rows_give_regions_annotations_and_other_columns(tmp_path):
    table = write_table(
        tmp_path / "t.csv",
        "path,annotation,mpp,minx,miny,width,height,Grade",
        "a.svs,NA,NA,297.595,0,150,150.5,II",
        "b.svs,b.xml,0.25,,,,,",
    )
    first, second = read(table)
    assert (first.region, first.annotation, first.mpp) == (Box(297.595, 0, 150, 150.5), None, None)
    assert first.extra == {"Grade": "II"}
    assert (second.region, second.annotation, second.mpp) == (None, tmp_path / "b.xml", 0.25)


def test_an_images_width_and_height_are_no_region(tmp_path):
    (sample,) = read(write_table(tmp_path / "t.csv", "path,width,height", "a.png,640,480"))
    assert sample.region is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"path,label\n", "no rows"),
        (b"name,grade\na.png,1\n", "no column names the files.*name, grade"),
        ("path\nç.png\n".encode("cp1252"), "not UTF-8"),
        ("path\na.png\n".encode("utf-16-le"), "control character.*CSV UTF-8"),
        (b"path,label\na.png,tumor\x00\n", "row 2: the label .* control character"),
        (b"path,patient\na.png,#N/A\n", "row 2: the patient is #N/A, a formula's error"),
        (b"path,label,\na.png,tumor,invasive\n", "row 2: more cells"),
        (b"path,label\na.png,tumor, invasive\n", "row 2: more cells"),
        (b'path,label\na.png,"tumor\nb.png,normal\n', "quotes"),
        (b"path,label\n,tumor\n", "row 2 names no file"),
        (b"path,mpp\na.png,20x\n", "row 2: mpp is '20x'"),
        (b"path,mpp\na.png,#DIV/0!\n", "row 2: the mpp is #DIV/0!, a formula's error"),
        (b"path,annotation\na.png,#N/A\n", "row 2: the annotation is #N/A"),
        (b'path\tnote\na\t"2\nb\t3"\n', "row 2: a quotation mark is left open"),
        (b"path,label\na,x\npath,label,site\nb,y,Bern\n", "headings in row 1, and others in row 3"),
        (b"path,mpp\na.png,0\n", "row 2: mpp is '0'"),
        (b"path,minx,miny\na.png,1,2\n", "Add width and height"),
        (b"path,minx,miny,width,height\na.png,1,2,,4\n", "row 2: width"),
        (b"path;minx;miny;width;height\na.png;1.200;2;3;4\n", "thousands"),
        (b"path\tmpp\tminx\tminy\twidth\theight\na\t0,5\t1.200\t2\t3\t4\n", "thousands"),
        (b"path,case,subject\na.png,1,2\n", "'case' and 'subject' could each be the patient"),
        (b"path,label,Label\na.png,x,y\n", "could each be the label"),
        (b"path\nftp://example.invalid/a.svs\n", "is a URL"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(WsikitError, match=message):
        read(tmp_path / "t.csv")


def test_a_bad_workbook_is_refused_with_the_cause(tmp_path):
    write_workbook(tmp_path / "two.xlsx", a=[["path"], ["a.png"]], b=[["path"], ["b.png"]])
    with pytest.raises(WsikitError, match="'a', 'b' could each be the table"):
        read(tmp_path / "two.xlsx")
    with pytest.raises(WsikitError, match="not a readable workbook"):
        read(write_table(tmp_path / "text.xlsx", CLEAN))
    with pytest.raises(WsikitError, match="Save it as xlsx or CSV"):
        read(write_table(tmp_path / "old.xls", CLEAN))


def test_a_table_at_the_limits_is_read_and_one_past_them_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 3)
    monkeypatch.setattr(tables, "MAX_CELLS", 4)
    assert len(read(write_table(tmp_path / "t.csv", "path,age", "a,1", ",", "b,2"))) == 2
    with pytest.raises(WsikitError, match="more than 3 rows"):
        read(write_table(tmp_path / "t.csv", "path", "a", "b", "c", "d"))
    write_workbook(tmp_path / "t.xlsx", a=[["path", "age"], ["a"], ["b"], ["c"]])
    with pytest.raises(WsikitError, match="more than 4 cells"):
        read(tmp_path / "t.xlsx")


def test_a_workbook_formatted_to_its_far_corner_is_as_small_as_its_values(tmp_path):
    book = write_workbook(tmp_path / "t.xlsx", cohort=[["path"], ["a"]])
    for corner in ("XFD1", "XFD2", "A1048576"):
        book["cohort"][corner].number_format = "000"
    book.save(tmp_path / "t.xlsx")
    table = tables.read_table(tmp_path / "t.xlsx", ["path"], "")
    assert (table.header, table.rows) == (["path"], [["a"]])


def test_long_ids_in_a_workbook_keep_every_digit(tmp_path):
    ids = [1234567890123456, 1234567890123457]
    write_workbook(tmp_path / "t.xlsx", a=[["path", "patient"], *zip("ab", ids, strict=True)])
    assert [sample.patient for sample in read(tmp_path / "t.xlsx")] == list(map(str, ids))


def test_spaced_thousands_and_full_width_digits_are_numbers(tmp_path):
    row = "a.svs;1\u00a0200;12 000,5;\uff11\uff15\uff10;150"
    (sample,) = read(write_table(tmp_path / "t.csv", "path;minx;miny;width;height", row))
    assert sample.region == Box(1200, 12000.5, 150, 150)


def test_paths_are_relative_to_the_table_however_they_were_typed(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é 組織.png")
    touch(tmp_path, "data/sub/a.png", f"data/{decomposed}")
    table = write_table(tmp_path / "data/t.csv", "path", r"sub\a.png", "é 組織.png", "gone.png")
    samples = read(table)
    assert [sample.path.exists() for sample in samples] == [True, True, False]
    assert samples[0].name == r"sub\a.png"


def test_an_input_given_twice_is_taken_once_with_its_row(tmp_path):
    touch(tmp_path, "a.png", "sub/b.svs", "._a.png")
    table = write_table(tmp_path / "t.csv", "path,patient", "sub/../a.png,P1")
    samples = collect_inputs([tmp_path, tmp_path / "a.png", table])
    assert [(sample.path.name, sample.patient) for sample in samples] == [
        ("a.png", "P1"),
        ("b.svs", None),
    ]
    with pytest.raises(UsageError, match=r"a\.png again with another patient"):
        collect_inputs([table, write_table(tmp_path / "u.csv", "path,patient", "a.png,P2")])


def test_a_link_to_itself_is_one_more_input(tmp_path):
    (tmp_path / "a.svs").symlink_to("a.svs")
    assert len(read(write_table(tmp_path / "t.csv", "path", "a.svs", "b.svs"))) == 2


def test_a_url_a_wrong_path_and_an_empty_folder_are_wrong_calls(tmp_path):
    for given, message in [
        ("ftp://b/a.svs", "URL"),
        (tmp_path / "x", "no such"),
        (tmp_path, "no sl"),
    ]:
        with pytest.raises(UsageError, match=message):
            collect_inputs([given])


def test_loose_tiles_share_a_stain_by_slide_or_else_patient_and_never_by_label(tmp_path):
    rows = "a,x,P,A1", "b,y,p,a1", "c,x,P,", "d,y,P,", "e,x,,", "f,x,Q,A1", "g,x,P,A2"
    table = write_table(tmp_path / "t.csv", "path,label,patient,slide", *rows)
    a, b, c, d, alone, other_patient, other_slide = (sample.stain_group for sample in read(table))
    assert (a, c, alone) == (b, d, None)
    assert len({a, c, other_patient, other_slide}) == 4


def test_a_workbook_with_a_damaged_directory_is_refused(tmp_path):
    write_workbook(tmp_path / "t.xlsx", cohort=[["path"], ["a.svs"]])
    whole = (tmp_path / "t.xlsx").read_bytes()
    method = whole.rindex(b"PK\1\2") + 10
    for damaged in (whole[:100] + whole[1000:], whole[:method] + b"\x63" + whole[method + 1 :]):
        (tmp_path / "t.xlsx").write_bytes(damaged)
        with pytest.raises(WsikitError, match="not a readable workbook"):
            collect_inputs([tmp_path / "t.xlsx"])
