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
from vitedge.data.copies import History
from vitedge.data.layouts import parts_of
from vitedge.data.named_files import NamedFiles
from vitedge.data.roles import never_seen, scoring_images, split_images
from vitedge.data.tables import read_table
from vitedge.support.messages import InputError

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
    "line 2 has a cell that holds more rows": b'f,label,note\n001.png,a,"x\n002.png,b,\n',
    "line 1 has a cell that holds more": b'f,label,"note\n001.png,a,x"\n002.png,b,\n',
    "'valid' ticks most rows": b"file,label,valid\n001,a,1\n002,b,1\n003,b,0\n",
    "'a b' could be one class, or several": "f,y\n001,a\n002,b\ncafé 3,a b\n".encode(),
    "'0' in the column that splits": b"file,label,train_test\n001.png,a,0\n",
    "'2' in the column that splits": b"file,label,partition\n001.png,a,2\n",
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
IMAGES, CLASSES = [f"images/{n}.png" for n in "123"], ["a/1.png", "b/2.png", "a/3.png"]
SPLIT = {
    "any case": (["TRAIN/a/1.png", "TRAIN/b/x/2.png", "Validation/a/3.png"], {}),
    "long names": (["training/a/1.png", "training/b/2.png", "testing/a/3.png"], {}),
    "unpacked": (["zip/train/train/a/1.png", "zip/train/train/b/2.png", "zip/test/a/3.png"], {}),
    "tables inside": (FLAT, {"train/_classes.csv": TRAIN, "val/_classes.csv": VAL}),
    "tables beside": (FLAT, {"train_labels.csv": TRAIN, "val.csv": VAL}),
    "one table": (FLAT, {"labels.csv": "train/1.png,a\ntrain/2.png,b\nval\\3.png,a"}),
    "two tables": ([f"images/{n}.png" for n in "123"], {"train.csv": TRAIN, "test.csv": VAL}),
    **{
        f"{train} and {val}": ([f"{train}/a/1.png", f"{train}/b/2.png", f"{val}/a/3.png"], {})
        for train, val in [
            ("training_set/training_set", "test_set/test_set"),
            ("seg_train/seg_train", "seg_test/seg_test"),
            ("TrainImages", "ValImages"),
            ("trainset", "testset"),
            ("train2017", "val2017"),
            ("Training Data", "hold-out"),
            ("trainval", "public_test"),
            ("train", "dev"),
            ("训练集", "测试集"),
        ]
    },
    **{
        f"the column {heading}": (IMAGES, {"all.csv": f"f,{heading},y\n1,{x},a\n2,{x},b\n3,{y},a"})
        for heading, x, y in [
            ("is_valid", False, True),
            ("isTrain", 1, 0),
            ("is_test", "no", "yes"),
            ("valid", "", "x"),
            ("Usage", "Training", "PublicTest"),
            ("data set", "train", "validation"),
            ("is_train,is_val", "1,0", "0,1"),
        ]
    },
    "a contest's tables": (
        ["train_images/1.png", "train_images/2.png", "val_images/3.png"],
        {"trainLabels.csv": TRAIN, "labels_val.csv": VAL, "sample_submission.csv": "f,y\n3,b"},
    ),
    "classes, and a split column": (CLASSES, {"x.csv": "f,split\n1,train\n2,train\n3,val"}),
    "classes, and two tables": (CLASSES, {"train.csv": "f,y\n1,0\n2,1", "val.csv": "f,y\n3,0"}),
    "classes, and two lists": (
        CLASSES,
        {"train.txt": "a/1.png 0\nb/2.png 1", "test.txt": "a/3.png"},
    ),
    "images in pieces": (
        ["part_1/1.png", "part_1/2.png", "part_2/3.png"],
        {"meta.csv": "f,phase,dx\n1,train,a\n2,train,b\n3,test,a"},
    ),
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


def laid_out(folder, files, tables):
    write_greys(folder, *files)
    for name, text in tables.items():
        (folder / name).write_text(text)
    return folder


def test_each_class_may_have_a_split_of_its_own(tmp_path):
    write_greys(tmp_path, "a/train/1.png", "b/train/2.png", "a/val/3.png", "b/val/4.png")
    train, val = (labels(part.read()) for part in parts_of(tmp_path))
    assert (train, val) == ({"1.png": "a", "2.png": "b"}, {"3.png": "a", "4.png": "b"})


def test_a_table_may_lie_in_a_folder_of_its_own(tmp_path):
    (tmp_path / "annotations").mkdir()
    laid_out(tmp_path, ["images/1.png", "images/2.png"], {"annotations/all.csv": TRAIN})
    assert labels(scoring_images(tmp_path)) == {"1.png": "a", "2.png": "b"}


CONTEST = "train_images/1.png", "train_images/2.png", "test_images/3.png"
BLIND = {
    "ids alone": (CONTEST, {"train.csv": TRAIN, "test.csv": "f\n3", "sample_submission.csv": VAL}),
    "other columns": (
        CONTEST,
        {"train.csv": "f,age,label\n1,7,a\n2,8,b", "test.csv": "f,age\n3,9"},
    ),
    "no table": (CONTEST, {"train.csv": TRAIN}),
    "a shared table": (CONTEST, {"labels.csv": TRAIN}),
    "one folder": (IMAGES, {"train.csv": TRAIN, "test.csv": "f\n3"}),
    "class folders": (["train/a/1.png", "train/b/2.png", "test1/3.png"], {}),
    "a dummy class": (["train/a/1.png", "train/b/2.png", "test/unknown/3.png"], {}),
}


@pytest.mark.parametrize("layout", BLIND)
def test_a_test_set_without_labels_is_named_and_left_out(tmp_path, layout, caplog):
    train, rest = parts_of(laid_out(tmp_path, *BLIND[layout]))
    assert train is None and labels(rest.read()) == {"1.png": "a", "2.png": "b"}
    assert "has no labels, so it is left out" in caplog.text


BLIND_ROWS = IMAGES, {"all.csv": "f,label,split\n1,a,train\n2,b,train\n3,,test"}


@pytest.mark.parametrize("layout", [*BLIND.values(), BLIND_ROWS])
def test_a_training_side_scores_only_a_model_whose_training_is_known(tmp_path, layout):
    images = scoring_images(laid_out(tmp_path, *layout))
    known, unknown = (History([], [], {}, is_whole) for is_whole in (True, False))
    assert never_seen(images, [known]) == images
    with pytest.raises(InputError, match=r"is on the training side, in \S+(\.csv|/train), and"):
        never_seen(images, [known, unknown])


@pytest.mark.slow
def test_no_command_scores_your_checkpoint_on_a_contests_training_side(
    vit_folder, blind_folder, colours, tmp_path
):
    data, out = tmp_path / "data", tmp_path / "out"
    shutil.copytree(colours / "train", data / "train")
    shutil.copytree(colours / "val/red", data / "test")
    for command in (
        lambda: vitedge.evaluate(vit_folder, data),
        lambda: vitedge.compress(vit_folder, data, out),
        lambda: vitedge.compress(vit_folder, data, out, calibration=data / "test"),
        lambda: vitedge.compare(vit_folder, vit_folder, data),
    ):
        with pytest.raises(InputError, match="is on the training side"):
            command()
    assert vitedge.evaluate(vit_folder, data / "train").images == 72
    assert vitedge.finetune(blind_folder, data, out, mode="probe").data.scoring_images > 0


FOLDED = "f,label,kfold\n1,a,0\n2,b,1\n3,a,2"


@pytest.mark.parametrize(
    "layout",
    [
        (IMAGES, {"all.csv": FOLDED}),
        (IMAGES, {"all.csv": "f,a,b,fold\n1,1,0,0\n2,0,1,1\n3,1,0,2"}),
        (["a/1.png", "b/2.png", "a/3.png"], {"folds.csv": FOLDED}),
        (["train/1.png", "train/2.png", "train/3.png", "test/4.png"], {"train.csv": FOLDED}),
    ],
)
def test_folds_are_never_cut_by_a_split_of_our_own(tmp_path, layout):
    with pytest.raises(InputError, match="has folds, and nothing says which is the test set"):
        parts_of(laid_out(tmp_path, *layout))


@pytest.mark.parametrize(
    "tables",
    [
        {"all.csv": "f,label,fold,split\n1,a,0,train\n2,b,1,train\n3,a,2,val"},
        {"train.csv": "f,label,fold\n1,a,0\n2,b,1", "val.csv": "file,label,fold\n3,a,2"},
    ],
)
def test_folds_beside_a_split_are_no_obstacle(tmp_path, tables):
    assert labels(scoring_images(laid_out(tmp_path, IMAGES, tables))) == {"3.png": "a"}


def test_a_fold_may_be_a_defect(tmp_path):
    laid_out(tmp_path, IMAGES, {"all.csv": "f,fold,hole,ok\n1,1,0,0\n2,0,1,0\n3,0,0,1"})
    assert labels(scoring_images(tmp_path)) == {"1.png": "fold", "2.png": "hole", "3.png": "ok"}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ("a/1 b/2 test_images/3", "test_images could be one side of a split, or a class like 'a'"),
        ("a/1 b/2 val/a/3 val/b/4", "val could be one side"),
        ("train/a/1 train/b/2 new/a/3 new/b/4", "train could be one side"),
        ("train/1 test/2 car/3", "test could be one side"),
        ("train_a/1 train_b/2 test_a/3 test_b/4", "two parts of the train side, or two different"),
        ("fold1/a/1 fold1/b/2 fold2/a/3 fold2/b/4", "outer folders, such as 'fold1', or the inner"),
        ("nut/ok/1 nut/ng/2 bolt/ok/3 bolt/ng/4", "outer folders, such as 'bolt', or the inner"),
        ("learn/a/1 learn/b/2 check/a/3 check/b/4", "outer folders, such as 'check', or the inner"),
        ("x/train/a/1 x/test/a/2 y/train/a/3 y/test/a/4", "a data set of its own, or one class"),
    ],
)
def test_a_layout_with_two_readings_is_refused_with_both(tmp_path, files, said):
    with pytest.raises(InputError, match=said):
        scoring_images(write_greys(tmp_path, *(f"{name}.png" for name in files.split())))


@pytest.mark.parametrize(
    "folders",
    [
        "train car",
        "valid invalid",
        "bullet_train test_tube boat",
        "ok/lot1 ok/lot2 ng/lot1 ng/lot2",
        "part_1 part_2",
        "ok/top ok/side ng/top ng/side",
        "nut/front nut/back bolt/front bolt/back",
        "nut/supplier_a nut/supplier_b bolt/supplier_a bolt/supplier_b",
    ],
)
def test_classes_that_only_sound_like_something_else_stay_classes(tmp_path, folders):
    write_greys(tmp_path, *(f"{name}/1.png" for name in folders.split()))
    found = {image.class_name for image in scoring_images(tmp_path)}
    assert found == {name.partition("/")[0] for name in folders.split()}


def test_it_says_what_it_understood_and_names_every_image_that_it_leaves(tmp_path, caplog):
    write_greys(tmp_path, "train/a/1.png", "train/b/2.png", "val/a/3.png", "more/4.png", "5.png")
    write_greys(tmp_path, "train/a/6.tga", "train/b/7.png")
    (tmp_path / "train/b/7.png").rename(tmp_path / "train/b/7")
    (tmp_path / "train/b/notes.txt").write_text("Not an image.")
    with caplog.at_level("INFO", "vitedge"):
        said = split_images(tmp_path).understood
    assert said[1] == f"Read 2 images in {tmp_path}/train, with 2 classes from their folders: a, b."
    for said in ("more is not used", "5.png is on no side", "6.tga is left out (2 such)"):
        assert said in caplog.text


def test_labels_that_never_stand_alone_are_still_several(tmp_path):
    table = "f,y\n1,day|rust\n2,night|rust\n3,day|dent"
    found = scoring_images(laid_out(tmp_path, IMAGES, {"labels.csv": table}))
    assert [x.labels for x in found] == [("day", "rust"), ("night", "rust"), ("day", "dent")]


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


@pytest.mark.slow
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
