"""Tables that tools write, and tables that could be misread."""

import csv
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import write_greys

from vitedge.data.layouts import Labelling
from vitedge.data.roles import scoring_images, split_images
from vitedge.support.messages import InputError

# The ids are file names too, in another order.
TRUTH = {"1.png": "dog", "2.png": "cat", "3.png": "cat"}
TASKS = [(3, "1.png"), (1, "2.png"), (2, "3.png")]
UPLOADED = "/data/upload/7/0a1b2c3d-"


def labels(data, column=None):
    return {image.path.name: image.class_name for image in scoring_images(data, column)}


def as_csv(records):
    return "\n".join(",".join(map(str, row)) for row in [records[0], *map(dict.values, records)])


def label_studio_min(prefix=UPLOADED, name="choice"):
    return [
        {"annotation_id": id, "annotator": 1, name: TRUTH[file], "id": id, "image": prefix + file}
        | {"lead_time": 1.5 * id}
        for id, file in TASKS
    ]


def label_studio_task(id, file, *choices, **more):
    def result(choice):
        return [{"type": "choices", "from_name": "choice", "value": {"choices": [choice]}}]

    annotations = [{"result": result(choice), **more} for choice in choices]
    task = {"id": id, "data": {"image": UPLOADED + file}, "annotations": annotations}
    return task | {"predictions": [{"result": result("a model's guess")}]}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


ROWS = [{"file_name": file, "label": label} for file, label in TRUTH.items()]
EXPORTS = {
    "uploads.csv": as_csv(label_studio_min()),
    "own name.csv": as_csv(label_studio_min(name="species")),
    "local files.csv": as_csv(label_studio_min("/data/local-files/?d=my%20set/")),
    "bucket.csv": as_csv(label_studio_min("s3://bucket/set/")),
    "min.json": json.dumps(label_studio_min()),
    "full.json": json.dumps([label_studio_task(id, f, TRUTH[f]) for id, f in TASKS], indent=1),
    "two annotators.json": json.dumps([label_studio_task(i, f, *[TRUTH[f]] * 2) for i, f in TASKS]),
    "metadata.jsonl": lines(ROWS),
    "windows.jsonl": "\ufeff" + lines(ROWS).replace("\n", "\r\n") + "\r\n",
    "ids first.csv": as_csv([{"id": i, "image": f[0], "label": TRUTH[f]} for i, f in TASKS]),
    "row numbers.csv": as_csv([{"": i, "photo": f[0], "y": TRUTH[f]} for i, f in TASKS]),
    "name and number.csv": as_csv([row | {"target": int(row["label"] == "dog")} for row in ROWS]),
}


@pytest.fixture
def folder(tmp_path):
    return write_greys(tmp_path / "set", *TRUTH)


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_the_true_labels(folder, name, caplog):
    (folder / name).write_bytes(EXPORTS[name].encode())
    assert labels(folder) == labels(folder / name) == TRUTH
    assert not caplog.records


def test_a_task_that_nobody_labelled_is_named(folder, caplog):
    tasks = [label_studio_task(3, "1.png", "dog"), label_studio_task(1, "2.png")]
    tasks.append(label_studio_task(2, "3.png", "cat", was_cancelled=True))
    (folder / "export.json").write_text(json.dumps(tasks))
    assert labels(folder) == {"1.png": "dog"}
    assert "entry 2 was not labelled, and is left out (2 such)" in caplog.text


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        *(
            ("a.csv", f"file,label\n1.png,dog\n2.png,{cell}", "line 3 has no labels")
            for cell in ("#N/A", "#REF!", "#NV", "NaN", "<NA>", "NULL")
        ),
        ("a.csv", "file,label,class\n1.png,a,x\n2.png,a,y", "--label-column"),
        ("a.csv", "file,label\n1.png,dog,big", "more cells than there are headings"),
        ("a.csv", "left,right,label\n1.png,2.png,a", "2 columns that could name the images"),
        ("a.jsonl", '{"file_name": "1.png", "label": ["a", "b"]}', "line 1 has 2 labels"),
        ("a.jsonl", '{"file_name": "1.png", "label": "a"}\n{"file', "line 2 is not valid JSON"),
        ("a.json", json.dumps([label_studio_task(1, "1.png", "a", "b")]), "disagree about 1.png"),
    ],
)
def test_a_table_is_never_guessed_at(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        labels(folder)


def test_an_empty_label_column_gives_way_to_no_other(folder):
    (folder / "a.csv").write_text("file,label,note\n1.png,,dog\n2.png,,cat\n3.png,,cat")
    with pytest.raises(InputError, match="has nothing under 'label'"):
        labels(folder)
    assert labels(folder, "note") == TRUTH


def test_label_column_settles_it_and_a_wrong_one_is_named(folder, colours):
    (folder / "a.csv").write_text("file,Kind,colour\n1.png,dog,red\n2.png,cat,red\n3.png,cat,x")
    assert labels(folder, "kind") == TRUTH and labels(folder, "colour")["3.png"] == "x"
    with pytest.raises(InputError, match="Did you mean 'colour'"):
        labels(folder, "color")
    with pytest.raises(InputError, match="has none"):
        labels(colours, "kind")


@pytest.mark.parametrize(("delimiter", "point"), [(",", "."), (";", ",")])
def test_whole_numbers_are_one_class_however_they_were_saved(folder, delimiter, point):
    text = "file|label\n1.png|1\n2.png|1_0\n3.png|1_5".replace("|", delimiter).replace("_", point)
    (folder / "a.csv").write_text(text)
    assert labels(folder) == {"1.png": "1", "2.png": "1", "3.png": f"1{point}5"}


def test_absolute_paths_work_from_afar_and_after_a_copy(folder, tmp_path):
    text = "".join(f"{folder / file},{label}\n" for file, label in TRUTH.items())
    (tmp_path / "tables").mkdir()
    for place in (tmp_path / "tables", folder):
        (place / "a.csv").write_text(text)
    assert labels(tmp_path / "tables/a.csv") == TRUTH
    copy = shutil.copytree(folder, tmp_path / "copy")
    assert {image.path.parent for image in scoring_images(copy)} == {copy}
    shutil.rmtree(folder)
    assert labels(copy) == TRUTH


@pytest.mark.parametrize("prefix", ["", "./", "C:\\old\\", "/gone/set/", "{}/"])
@pytest.mark.parametrize("others", [["a/2.png"], []])
def test_a_missing_file_never_borrows_a_namesake(tmp_path, prefix, others):
    write_greys(tmp_path, "b/1.png", "c/3.png", *others)
    (tmp_path / "t.csv").write_text(f"file,label\n{prefix.format(tmp_path)}a/1.png,x\n")
    with pytest.raises(InputError, match="line 2: there is no image"):
        labels(tmp_path / "t.csv")


@given(st.lists(st.sampled_from(["train", "Training", "val", "VALID", "validation"]), max_size=6))
def test_every_spelling_of_a_side_is_used(tmp_path_factory, sides):
    sides, folder = ["train", "val", *sides], tmp_path_factory.mktemp("sides")
    write_greys(folder, *(f"{at}.png" for at in range(len(sides))))
    rows = "".join(f"{at}.png,a,{side}\n" for at, side in enumerate(sides))
    (folder / "a.csv").write_text(f"file,label,split\n{rows}")
    split = split_images(folder)
    training = sum(side.lower().startswith("t") for side in sides)
    assert (len(split.fit), len(split.score)) == (training, len(sides) - training)


def test_test_rows_beside_validation_rows_are_named(folder, caplog):
    (folder / "a.csv").write_text("file,label,split\n1.png,a,train\n2.png,a,val\n3.png,a,test")
    split_images(folder)
    [warning] = caplog.messages
    assert "the test rows of" in warning and "are not used" in warning


def test_metadata_outranks_folders_and_any_other_table_that_differs_is_refused(tmp_path):
    write_greys(tmp_path, "left/1.png", "left/2.png", "right/3.png")
    rows = [
        {"file_name": str(path.relative_to(tmp_path)), "label": TRUTH[path.name]}
        for path in tmp_path.rglob("*.png")
    ]
    (tmp_path / "metadata.jsonl").write_text(lines(rows))
    assert labels(tmp_path) == TRUTH
    (tmp_path / "metadata.jsonl").rename(tmp_path / "other.jsonl")
    with pytest.raises(InputError, match="otherwise than their folders"):
        labels(tmp_path)


SETS = [("cat",), ("dog",), ("cat", "dog"), ("bird", "cat"), ("bird", "cat", "dog"), ("bird",), ()]


@pytest.mark.parametrize(
    ("cell", "several"),
    [
        (";".join, None),
        (", ".join, None),
        ("|".join, None),
        (" ".join, True),
        (lambda x: str(list(x)), None),
        (json.dumps, None),
    ],
)
def test_several_labels_in_a_cell_are_read_as_people_write_them(tmp_path, cell, several):
    write_greys(tmp_path, *(f"{at}.png" for at in range(len(SETS))))
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("file", "labels"), *((f"{at}.png", cell(x)) for at, x in enumerate(SETS))]
        )
    assert [image.labels for image in scoring_images(tmp_path, None, Labelling(several))] == SETS


def test_a_column_for_each_label_is_read_and_a_comma_in_a_class_is_not(tmp_path):
    write_greys(tmp_path, *(f"{at}.png" for at in range(len(SETS))))
    names = "bird", "cat", "dog"
    rows = (
        ",".join([f"{at}.png", *(str(int(x in own)) for x in names)]) for at, own in enumerate(SETS)
    )
    (tmp_path / "labels.csv").write_text("\n".join(["file,bird,cat,dog", *rows]))
    assert [image.labels for image in scoring_images(tmp_path)] == SETS
    classes = [
        "dent, deep",
        "dent, light",
        "scratch, deep",
        "scratch, light",
        "good",
        "dent",
        "good",
    ]
    (tmp_path / "labels.csv").write_text(
        "\n".join(f'{at}.png,"{x}"' for at, x in enumerate(classes))
    )
    assert [image.class_name for image in scoring_images(tmp_path)] == classes


def test_a_failed_lookup_is_not_taken_for_an_image_with_no_labels(tmp_path):
    write_greys(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text("file,labels\na.png,cat;dog\nb.png,#N/A")
    with pytest.raises(InputError, match="line 3 has no labels, but only '#N/A'"):
        scoring_images(tmp_path, None, Labelling(several=True))


def written(folder, name, text, count):
    write_greys(folder, *(f"{number}.png" for number in range(count)))
    (folder / name).write_text(text)
    return [image.label_names for image in scoring_images(folder)]


@pytest.mark.parametrize(
    "spell",
    [list, lambda row: [*map(bool, row)], lambda row: [*map(float, row)]]
    + [lambda row, mark=mark: mark.join(map(str, row)) for mark in (" ", ",", ";")]
    + [lambda row: f"[{'. '.join(map(str, row))}.]"],
)
def test_a_list_of_ticks_has_a_label_for_each_place(tmp_path, spell):
    ticks = [[0, 1, 1], [1, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 1]]
    rows = [{"file_name": f"{at}.png", "labels": spell(row)} for at, row in enumerate(ticks)]
    found = written(tmp_path, "metadata.jsonl", lines(rows), 5)
    assert found == [("1", "2"), ("0", "1"), (), ("0", "2"), ("2",)]


def test_one_hot_lists_are_classes_that_sort_by_their_place(tmp_path):
    rows = [{"file": f"{x}.png", "label": [int(x == y) for y in range(11)]} for x in range(11)]
    found = written(tmp_path, "metadata.jsonl", lines(rows), 11)
    assert sorted(found) == [(f"{at:02}",) for at in range(11)]


@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_task_submitted_with_nothing_ticked_has_no_labels(tmp_path, form):
    ticked = [["dent", "rust"]] * 3 + [["dent"], [], None]
    tasks = [label_studio_task(at, f"{at}.png", "dent") for at in range(6)]
    table = "image,annotation_id,annotator,choice"
    for at, (task, names) in enumerate(zip(tasks, ticked, strict=True)):
        task["annotations"][0]["result"][0]["value"]["choices"] = names
        if not names:
            task["annotations"] = [] if names is None else [{"result": []}]
        table += f"\n{at}.png,{',' if names is None else '1,1'},{';'.join(names or ())}"
    found = written(tmp_path, f"export.{form}", json.dumps(tasks) if form == "json" else table, 6)
    assert found == [("dent", "rust")] * 3 + [("dent",), ()]


@pytest.mark.parametrize("cell", ["dent;scratch", "dent|rust", '"dent, scratch"'])
def test_a_stray_cell_of_two_labels_is_no_class(tmp_path, cell):
    cells = ["dent", "scratch"] * 3 + [cell]
    text = "file,label\n" + "\n".join(f"{at}.png,{each}" for at, each in enumerate(cells))
    with pytest.raises(InputError, match="line 8 has 2 labels"):
        written(tmp_path, "labels.csv", text, 7)
