import csv
import json
import re
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import CPU, HOSTILE, USUAL, made_up, saved, with_hostile_names
from markdown_it import MarkdownIt
from PIL import Image
from rich.cells import cell_len

import vitedge
from vitedge.deploy.conditions import Board
from vitedge.measure.results import Analysis, Step
from vitedge.report.formats import _escaped
from vitedge.report.headline import advice, answers, run_command
from vitedge.report.plot_points import LATENCY, Chart, Point
from vitedge.report.terminal import print_results
from vitedge.support.messages import printable

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def on_board(mode):
    board = Board(model="Orin", l4t=None, jetpack=None, power_mode=mode, clocks_mhz={})
    return made_up(conditions=CPU.model_copy(update={"board": board}))


def markdown_texts(source):
    inline = [token.children for token in MARKDOWN.parse(source) if token.type == "inline"]
    return [[(each.type, each.content) for each in children] for children in inline]


@pytest.fixture
def report(tmp_path):
    def write(ending, *results):
        runs = [saved(each, tmp_path / ending / f"run-{at}") for at, each in enumerate(results)]
        return vitedge.write_report(runs, tmp_path / f"report.{ending}")

    return write


def test_devices_power_modes_and_data_are_kept_apart(report):
    other_data, no_digest = (
        made_up(data=made_up().data.model_copy(update={"digest": digest}))
        for digest in ("d2", None)
    )
    other_engine = made_up(conditions=CPU.model_copy(update={"engine": "B", "target": "openvino"}))
    other_cpu = made_up(conditions=CPU.model_copy(update={"device": "Another CPU"}))
    runs = made_up(), on_board("7W"), other_data, other_engine, on_board("15W"), other_cpu
    runs += no_digest, no_digest
    groups = json.loads(report("json", *runs).read_text())["groups"]
    assert [[run["run"][-1] for run in group["runs"]] for group in groups] == [
        ["0", "3"],
        *([number] for number in "124567"),
    ]
    labels = [group["label"] for group in groups]
    assert "mode 7W" in labels[1] and "d2" in labels[2] and "mode 15W" in labels[3]
    stored = runs[0].model_dump(
        mode="json", exclude={"variants": {"__all__": {"mistakes", "caught", "segmented"}}}
    )
    assert groups[0]["runs"][0]["variants"] == stored["variants"]
    for ending in ("md", "svg", "csv"):
        text = report(ending, *runs[:5]).read_text("utf-8")
        assert "mode 7W" in text and "mode 15W" in text
        assert ending != "md" or "differ in the board's settings and their test images" in text


def test_a_csv_has_the_exact_figures_and_no_formula(report):
    results = with_hostile_names()
    results.variants[1].drop = -0.25
    rows = list(csv.DictReader(report("csv", results).read_text("utf-8-sig").splitlines()))
    assert [row["name"] for row in rows] == [HOSTILE[0], "'=1+1", *map(printable, HOSTILE[2:])]
    for row, variant in zip(rows, results.variants, strict=True):
        figures = [float(row[key]) for key in ("top1", "drop", "drop_high", "p50_ms")]
        assert figures == [variant.top1, variant.drop, variant.drop_ci[1], variant.latency_ms.p50]


def test_names_stay_text_in_markdown_and_plots(report):
    results, names = with_hostile_names(), list(map(printable, HOSTILE))
    texts = markdown_texts(report("md", results).read_text("utf-8"))
    assert all([("text", name)] in texts for name in names)
    assert {kind for each in texts for kind, _ in each} == {"text", "strong_open", "strong_close"}
    drawing = ElementTree.parse(report("svg", results))
    assert set(names) <= {each.text for each in drawing.iter("{http://www.w3.org/2000/svg}text")}
    assert Image.open(report("PNG", results)).format == "PNG"


@given(st.text("ab _*`~[]()<>|\\&#!$:划", min_size=1).filter(lambda text: text == text.strip()))
def test_any_text_stays_one_markdown_cell(text):
    assert markdown_texts(f"| a | b |\n|--|--|\n| {_escaped(text)} | c |")[2:] == [
        [("text", text)],
        [("text", "c")],
    ]


def test_a_baselines_longest_name_stays_whole_beside_a_gain(capsys, tmp_path):
    results = with_hostile_names()
    for at, variant in enumerate(results.variants):
        variant.name, variant.drop = f"mobilenetv3_large_100@{128 + at}-int8", -0.28
    results.reference = results.chosen = results.recommended = results.variants[0].name
    results.choice = None
    print_results(results, tmp_path)
    rows = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "gain 0.28" in line]
    assert rows and set(rows) <= {variant.name for variant in results.variants}


def with_long_names(*names):
    results = made_up(labels=names)
    for variant, name in zip(results.variants[2:], names, strict=True):
        variant.name = name
    return results


@pytest.mark.parametrize("columns", ["40", "200"])
def test_a_piped_table_has_each_row_whole_on_one_line(columns, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", columns)
    names = "vit_base_patch16_224.augreg2_in21k_ft_in1k-int8", "a great white shark, " * 5 + "划痕"
    results = with_long_names(*names)
    print_results(results, tmp_path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "model precision top-1 drop p50 ms speed" in lines
    for each in results.variants:
        start, end = f"{each.name} FP32 {each.top1:.2f} ", f" {each.speedup:.2f}x"
        assert any(line.startswith(start) and line.endswith(end) for line in lines)
    assert any(line.startswith(f"2 {names[1]} ") for line in lines)


@pytest.mark.parametrize("columns", [30, 60, 70])
def test_a_narrow_terminal_parts_names_only_between_words(columns, capsys, monkeypatch, tmp_path):
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("COLUMNS", str(columns))
    results = with_long_names("mobilenetv3_large_100", "the convolutional network of last year")
    print_results(results, tmp_path)
    table = re.search(r"^model .*?\n\n", capsys.readouterr().out, re.M | re.S)[0]
    for each in results.variants:
        assert {*each.name.split(), f"{each.top1:.2f}", f"{each.speedup:.2f}x"} <= {*table.split()}
    assert columns < 70 or max(map(cell_len, table.splitlines())) <= columns


def test_in_a_terminal_the_summary_fits_80_columns(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"FORCE_COLOR": "1", "NO_COLOR": "1", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    results = with_hostile_names()
    results.variants[3].name = results.variants[3].note = "划痕" * 60
    print_results(results, tmp_path.relative_to(tmp_path))
    out = capsys.readouterr().out
    assert max(map(cell_len, out.splitlines())) <= 80 and "\x1b" not in out
    assert printable(results.verdict) in " ".join(out.split()) and "[red]" in out


def test_in_a_pipe_only_a_table_grows_past_80_columns_for_a_name(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    print_results(made_up(), tmp_path.relative_to(tmp_path))
    assert max(map(cell_len, capsys.readouterr().out.splitlines())) <= 80
    results = with_hostile_names()
    results.variants[3].name = results.variants[3].note = "划痕" * 60
    print_results(results, tmp_path.relative_to(tmp_path))
    out = capsys.readouterr().out
    prose = re.sub(rf".*\n─+\n(.*\n){{{len(HOSTILE)}}}", "", out)
    assert max(map(cell_len, prose.splitlines())) <= 80 and "\x1b" not in out
    assert f"\n{results.variants[3].name}  " in out
    assert printable(results.verdict) in " ".join(out.split()) and "[red]" in out


@pytest.mark.parametrize(
    ("cnn", "ship", "said"),
    [
        ((6, 0.07), "balanced", "No"),
        ((6, 0.017), "balanced", "Not on these images"),
        ((6, 0.002), "cnn", "Yes"),
        ((90, 0.002), "balanced", "As accurate, but no faster"),
    ],
)
def test_the_first_screen_says_whether_a_cnn_would_have_done(cnn, ship, said):
    first, _, last = answers(made_up([*USUAL[:2], ("cnn", "baseline", *cnn)]))
    assert (first.short, last.short) == (ship, said)


def test_advice_follows_the_figures():
    def advised(loss, **more):
        return " ".join(advice(made_up([USUAL[0], ("x", "compressed", 50, loss)], **more)))

    assert "was missed" in advised(0.05) and "room" not in advised(0.05)
    assert "room in the budget" in advised(0.001) and "No budget" in advised(0, max_drop=None)
    assert not advised(0.001, images=200)


def test_no_pass_is_blamed_within_the_noise():
    def advised(gain_ci, changed):
        results, sizes = made_up(), {"gmacs": 1, "size_mb": 1}
        results.variants[1].drop_ci = 0.1, 0.9
        results.variants[1].analysis = Analysis(
            step_images=200,
            steps=[
                Step(passes=[], agreement=100, **sizes),
                Step(passes=["resize"], agreement=100 - changed, gain_ci=gain_ci, **sizes),
                Step(passes=["quantize"], agreement=99 - changed, gain_ci=(2, 3), **sizes),
            ],
        )
        return " ".join(advice(results))

    assert "resize" not in advised((0.8, 1.26), changed=2)
    assert "at most 1.01x the speed here. Try without it" in advised((0.99, 1.01), changed=2)
    assert "`resize` changed most answers, 9.0 in 100" in advised((1.5, 1.6), changed=9)


def test_the_page_is_about_the_recommended_model(report):
    results = made_up([USUAL[0], ("ours", "compressed", 60, 0.2), ("cnn", "baseline", 6, 0.002)])
    page = report("html", results).read_text("utf-8")
    assert results.verdict.startswith("Ship cnn, a small CNN") and "What changed: cnn" in page
    assert "What changed: ours, which is not recommended" in page and "was missed" not in page


def test_what_misses_its_budget_is_not_headed_ship():
    results = made_up(recommended="efficientnet_b0", choice=None, decision=None)
    assert (answers(results)[0].question, run_command(results)) == ("Decision", None)


@pytest.mark.parametrize(("labels", "is_shown"), [("abcde", False), ("abcdef", True)])
def test_top5_is_shown_only_past_five_classes(report, labels, is_shown):
    results = made_up(labels=labels)
    for variant in results.variants:
        variant.top5 = 100
    for ending in ("html", "md"):
        text = report(ending, results).read_text("utf-8")
        assert ("top-5" in text) == is_shown and "FP32" in text and "onnxruntime" in text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "max_drop", "said"),
    [
        ((30, 0.008), 1, "The winner is run-1, with x at"),
        ((58, 0.005), 1, "too close to call"),
        ((30, 0.04), 5, "No run wins on both counts"),
        ((30, 0.04), 1, "The winner is run-0"),
    ],
)
def test_a_comparison_of_runs_says_which_wins_or_why_it_cannot(report, other, max_drop, said):
    runs = made_up(), made_up([USUAL[0], ("x", "compressed", *other)], max_drop=max_drop)
    assert said in json.loads(report("json", *runs).read_text())["groups"][0]["winner"]
    assert said in report("html", *runs).read_text("utf-8")


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9), st.booleans()), min_size=1))
def test_the_front_is_the_measured_points_that_none_beats(given):
    points = [Point("", "", "baseline", *each[:2], None, each[2], *[False] * 3) for each in given]
    measured = {(cost, top1) for cost, top1, is_measured in given if is_measured}
    beaten = {a for a in measured for b in measured if a != b and b[0] <= a[0] and b[1] >= a[1]}
    assert Chart(LATENCY, points, [], []).front == sorted(measured - beaten)


@pytest.mark.slow
def test_a_thousand_classes_make_a_small_page(report):
    results = made_up(labels=map("class {}".format, range(1000)), images=50_000)
    page = report("html", results)
    assert page.stat().st_size < 500_000 and "matrix of 1000 classes" in page.read_text("utf-8")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: None, "has not finished"),
        (lambda text: text[:200], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: text.replace('"format_version":3', '"format_version":4'), "Upgrade vitedge"),
        (lambda text: text.replace('"chosen":"balanced"', '"chosen":"x"'), "lacks 'x'"),
        (lambda text: text.replace('"p50":60.0', '"p50":"soon"'), "variants.1.latency_ms.p50"),
        (
            lambda text: text.replace(
                '"analysis":null',
                '"analysis":{"flips":[{"file":"","truth":"","before":"","after":"",'
                '"picture":"../private.jpg"}]}',
            ),
            "flips.0.picture",
        ),
    ],
)
def test_a_bad_run_is_named_with_its_cause(run, tmp_path, damage, cause):
    good, bad = (saved(made_up(), tmp_path / name) for name in ("good", "bad"))
    text = damage((bad / "results.json").read_text())
    (bad / "results.json").write_text(text) if text else (bad / "results.json").unlink()
    done = run("report", good, bad, "--out", tmp_path / "both.html")
    assert done.code == 2 and str(bad / "results.json") in done.err and cause in done.err
    assert not (tmp_path / "both.html").exists()


def test_a_bad_out_loses_nothing(run, tmp_path):
    folder = saved(made_up(), tmp_path / "run")
    before = (folder / "results.json").read_bytes()
    for out, cause in [
        (folder / "results.json", "would be lost"),
        (tmp_path / "report.pdf", r"\.html, \.md"),
        (folder / "results.json" / "a.md", "cannot be written"),
    ]:
        done = run("report", folder, "--out", out)
        assert done.code == 2 and re.search(cause, done.err)
    assert (folder / "results.json").read_bytes() == before
