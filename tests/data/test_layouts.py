"""Data sets as people keep them. Each must give what plain class folders give."""

import csv
import io
import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_greys

import vitedge
from vitedge.data.named_files import NamedFiles
from vitedge.data.roles import scoring_images, split_images
from vitedge.data.tables import read_table
from vitedge.support.errors import InputError

LABELS = {"001.png": "tête", "002.png": "猫", "café 3.png": "a, b"}
CLEAN = 'file,label\n001.png,tête\n002.png,猫\ncafé 3.png,"a, b"\n'
SEMICOLONS = "file;label\n001.png;tête\n002.png;猫\ncafé 3.png;a, b\n"
AS_SAVED = {
    "clean": CLEAN.encode(),
    "Excel's UTF-8": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's Unicode text": SEMICOLONS.replace(";", "\t").replace("\n", "\r\n").encode("utf-16"),
    "semicolons": SEMICOLONS.encode(),
    "a sep line": f"sep=;\n{SEMICOLONS}".encode(),
    "old Mac": CLEAN.replace("\n", "\r").encode(),
    "no headings": CLEAN.partition("\n")[2].encode(),
    "empty rows and columns": (CLEAN.replace("\n", ",,\n") + ",,,\n\n").encode(),
    "spaces": CLEAN.replace(",", ", ").replace("a,  b", "a, b").replace("\n", " \n").encode(),
    "split accents": unicodedata.normalize("NFD", CLEAN).encode(),
    "labels first": 'Class,Image\ntête,001.png\n猫,002.png\n"a, b",café 3.png'.encode(),
    "pandas": ',id,y\n1,001,tête\n2,002,猫\n3,café 3,"a, b"'.encode(),
    "lost zeros": CLEAN.replace("00", "").replace(".png", "").encode(),
    "Windows paths": SEMICOLONS.replace("\n0", "\nC:\\x\\0").replace("png", "PNG").encode(),
    "more columns": SEMICOLONS.replace("\n", ";note\n").encode(),
    "a column a class": "f;tête;猫;a, b\n001.png;1;0;0\n002.png;0;1;0\ncafé 3.png;0;0;1".encode(),
    "a row twice": (CLEAN + "002.png,猫\n").encode(),
}
REFUSED = {
    "not UTF-8": CLEAN.replace("猫", "x").encode("cp1252"),
    "line 3: there is no image '009.png'": CLEAN.replace("002", "009").encode(),
    "line 1: there is no image '009.png'": b"009.png,a\n001.png,b\n",
    "line 3 has no labels": CLEAN.replace("猫", "").encode(),
    "line 5 and line 3 disagree": (CLEAN + "002.png,dog\n").encode(),
    "2 columns that could hold": b"file,kind,colour\n001.png,a,b\n",
    "line 2 has 2 labels": b"file,a,b\n001.png,1,1\n",
    "names none of the images": b"",
    "'odd' in the column that splits": b"file,label,split\n001.png,a,odd\n",
}


def rows_of(table, files):
    return read_table(table, NamedFiles(table.parent, lambda: files))


def labels(images):
    return {image.path.name: image.class_name for image in images}


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_table_as_people_save_it_gives_the_same_labels(tmp_path, form):
    (write_greys(tmp_path, *LABELS) / "Labels.CSV").write_bytes(AS_SAVED[form])
    assert labels(scoring_images(tmp_path)) == LABELS
    assert labels(scoring_images(tmp_path / "Labels.CSV")) == LABELS


@pytest.mark.parametrize("message", REFUSED)
def test_a_table_that_is_ambiguous_names_the_cause(tmp_path, message):
    (write_greys(tmp_path, *LABELS) / "labels.csv").write_bytes(REFUSED[message])
    with pytest.raises(InputError, match=rf"labels\.csv.*{message}"):
        scoring_images(tmp_path)


NAMES = st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]), min_size=1, max_size=6)


@given(
    names=st.lists(NAMES.map(str.strip).filter(bool), min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_headings=st.booleans(),
)
def test_what_the_csv_module_writes_is_read_back(
    tmp_path_factory, names, delimiter, encoding, quoting, has_headings
):
    text, table = io.StringIO(), tmp_path_factory.getbasetemp() / "any.csv"
    files = [Path(f"photo{number}.jpg") for number in range(len(names))]
    rows = [("image", "label")] * has_headings + list(zip(files, names, strict=True))
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    table.write_bytes(text.getvalue().encode(encoding))
    found = [row.label for row in rows_of(table, files)]
    assert found == [unicodedata.normalize("NFC", name) for name in names]


@given(st.lists(st.sampled_from([*b'a,;\t"\n\r\0\xff1', *b"a.png"])).map(bytes))
def test_any_bytes_give_rows_or_a_plain_error(tmp_path_factory, content):
    table = tmp_path_factory.getbasetemp() / "any.csv"
    table.write_bytes(content)
    try:
        assert all(row.label for row in rows_of(table, [Path("a.png"), Path("1.png")]))
    except InputError as error:
        assert "any.csv" in str(error)


TRAIN, VAL = "f,y\n1.png,a\n2.png,b\n", "f,y\n3.png,a\n"
FLAT = "train/1.png", "train/2.png", "val/3.png"
SPLIT = {
    "any case": (["TRAIN/a/1.png", "TRAIN/b/x/2.png", "Validation/a/3.png"], {}),
    "long names": (["training/a/1.png", "training/b/2.png", "testing/a/3.png"], {}),
    "unpacked": (["zip/train/train/a/1.png", "zip/train/train/b/2.png", "zip/test/a/3.png"], {}),
    "tables inside": (FLAT, {"train/_classes.csv": TRAIN, "val/_classes.csv": VAL}),
    "tables beside": (FLAT, {"train_labels.csv": TRAIN, "val.csv": VAL}),
    "one table": (FLAT, {"labels.csv": "train/1.png,a\ntrain/2.png,b\nval\\3.png,a"}),
    "two tables": ([f"images/{n}.png" for n in "123"], {"train.csv": TRAIN, "test.csv": VAL}),
    "a split column": (
        [f"images/{n}.png" for n in "123"],
        {"all.csv": "f,Split,y\n1,Train,a\n2,train,b\n3,val,a"},
    ),
}


@pytest.mark.parametrize("layout", SPLIT)
def test_each_split_layout_gives_the_same_roles(tmp_path, layout, caplog):
    files, tables = SPLIT[layout]
    write_greys(tmp_path, *files)
    for name, text in tables.items():
        (tmp_path / name).write_text(text)
    split = split_images(tmp_path)
    assert (labels(split.fit), labels(split.score)) == (
        {"1.png": "a", "2.png": "b"},
        {"3.png": "a"},
    )
    assert not caplog.records


def test_linked_classes_count_and_what_is_left_out_is_named(tmp_path, caplog):
    write_greys(tmp_path, "elsewhere/1.png", "data/b/2.png")
    (tmp_path / "data/a").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/c").symlink_to(tmp_path / "unplugged")
    (tmp_path / "data/b/3.HEIC").touch()
    (tmp_path / "data/notes.csv").write_text("1.png,other")
    assert labels(scoring_images(tmp_path / "data")) == {"1.png": "a", "2.png": "b"}
    assert "data/c leads nowhere" in caplog.text and "3.HEIC is left out" in caplog.text


def test_namesakes_unlisted_images_and_rival_tables_are_told_of(tmp_path, caplog):
    (write_greys(tmp_path, "images/x/1.png", "images/y/1.png") / "a.csv").write_text("y/1.png,cat")
    assert [image.path.parent.name for image in scoring_images(tmp_path)] == ["y"]
    assert "x/1.png has no row" in caplog.text
    (tmp_path / "b.csv").write_text("1.png,cat")
    with pytest.raises(InputError, match="could hold the labels"):
        scoring_images(tmp_path)
    with pytest.raises(InputError, match=r"'1\.png' could be"):
        scoring_images(tmp_path / "b.csv")


def test_the_whole_job_runs_on_a_table_under_paths_in_any_script(
    run, vit_folder, colours, tmp_path
):
    data, out, rows = tmp_path / "мои фото [1] 写真", tmp_path / "τρέξιμο 1*", []
    data.mkdir()
    for number, path in enumerate(sorted(colours.glob("train/*/*"))):
        shutil.copy(path, data / f"صورة {number}.PNG")
        rows.append(f"صورة {number}.PNG;{path.parent.name}")
    (data / "étiquettes.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    model = shutil.copytree(vit_folder, tmp_path / "mô hình")
    assert run("finetune", model, "--data", data, "--out", out / "tuned").code == 0
    given = "--data", data / "étiquettes.csv", "--out", out, "--baseline", "none"
    assert run("compress", out / "tuned", *given).code == 0
    assert vitedge.load_results(out).variant("balanced").top1 > 85
    assert run("inspect", out, "--data", data, "--limit", 2).code == 0
    found = json.loads(run("evaluate", out, "--data", data, "--json").out)
    assert found["top1"] == vitedge.evaluate(out, colours / "train").top1


@pytest.mark.parametrize("title", ["Line 3\n\n", "Line 3,\nExported in May,\n"])
def test_title_lines_above_the_headings_are_skipped(tmp_path, title):
    (table := tmp_path / "labels.csv").write_text(f"{title}file,label\na.png,red\nb.png,blue\n")
    rows = rows_of(table, [tmp_path / "a.png", tmp_path / "b.png"])
    assert [(row.path.name, row.label) for row in rows] == [("a.png", "red"), ("b.png", "blue")]
