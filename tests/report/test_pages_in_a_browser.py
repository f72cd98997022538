import json
import math
import shutil
from contextlib import contextmanager
from itertools import combinations

import pytest
from made_up import HOSTILE, USUAL, made_up, saved, with_hostile_names
from playwright.sync_api import sync_playwright

import vitedge
from vitedge.measure.results import Power
from vitedge.support.messages import printable

SCREENS = {"desktop": (1280, 720), "phone": (375, 812)}
SHOWN_TEXTS = """() => [...document.querySelectorAll('svg text')]
    .map(each => [each.textContent, each.getBoundingClientRect(),
        each.closest('svg').getBoundingClientRect()])
    .filter(([, box]) => box.width)"""
# For each point of each plot in view: its middle, its label's box, and the ends of its leader.
LABELLED_POINTS = """() => [...document.querySelectorAll('svg')]
    .filter(svg => svg.getBoundingClientRect().width)
    .flatMap(svg => [...svg.querySelectorAll('[id^=point-]')]
      .filter(point => svg.querySelector(`[id=${point.id.replace('point', 'label')}]`)).map(point =>
      { const own = kind => svg.querySelector(`[id=${point.id.replace('point', kind)}] > *`); const
      line = own('leader'), box = point.getBoundingClientRect(); const ends = [0,
      line.getTotalLength()].map(at =>
      line.getPointAtLength(at).matrixTransform(line.getScreenCTM())); return [[box.x + box.width /
      2, box.y + box.height / 2], own('label').getBoundingClientRect(), ends.map(end => [end.x,
      end.y])];
    }))"""


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or pytest.skip("needs Chromium")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def pages(vit_folder, blind_folder, cnn_folder, colours, tmp_path_factory):
    out = tmp_path_factory.mktemp("pages")
    options = {"recipe": ["fast", "int8"], "baselines": [str(cnn_folder)], "max_drop": 50}
    vitedge.compress(vit_folder, colours, out / "real", threads=1, **options)
    gate = {"ok_class": "red", "max_escape": 0.1}
    vitedge.finetune(blind_folder, colours, out / "line", mode="probe", **gate)
    vitedge.inspect_model(out / "real", data=colours, out=out, limit=4)
    hostile = with_hostile_names()
    published, timed = hostile.variants[-2:]
    published.published_top1, published.accuracy_source = 75.8, "published"
    published.top1 = timed.top1 = None
    hostile.variants[1].power = Power(
        watts=5, millijoules_per_image=9, rails=[], samples=1, peak_temperature_c=1, gpu_mhz=1
    )
    crowd = [*USUAL[:2], *((f"{USUAL[2][0]}@{at}-int8", "baseline", 6, 0.07) for at in range(8))]
    swarm = [*USUAL[:2], *((f"cnn {at}", "baseline", 6 + at % 5, at / 900) for at in range(38))]
    runs = [saved(hostile, out / "hostile"), saved(made_up(crowd), out / "crowded")]
    runs.append(saved(made_up(swarm), out / "forty"))
    vitedge.compare(out / "real", out / "real/variants/original", colours, out=out / "new.html")
    for folder in runs:
        vitedge.write_report(folder, folder / "report.html")
    vitedge.write_report([*runs[:2], out / "real"], out / "compared.html")
    return out


@pytest.fixture(params=SCREENS)
def opened(request, browser, pages):
    @contextmanager
    def open_page(name, **options):
        width, height = SCREENS[request.param]
        page = browser.new_page(
            viewport={"width": width, "height": height}, offline=True, **options
        )
        address, events = (pages / name).as_uri(), []
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        own = address, ((pages / name).parent / "pictures").as_uri()
        page.on("request", lambda each: each.url.startswith(own) or events.append(each.url))
        page.goto(address)
        yield page
        page.close()
        assert not events

    return open_page


def overlap(one, other):
    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
    return across > 0 and min(one["bottom"], other["bottom"]) > max(one["top"], other["top"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *(f"{run}/report.html" for run in ("real", "hostile", "crowded", "forty")),
        "line/report.html",
        "compared.html",
        "new.private.html",
        "inspection.html",
    ],
)
def test_nothing_overlaps_overflows_or_is_requested(opened, name):
    with opened(name) as page:
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.evaluate("[...document.images].every(each => each.naturalWidth)")
        for label in page.locator(".views > label").all():
            label.click()
            texts = page.evaluate(SHOWN_TEXTS)
            assert len(texts) > 6
            assert not [(a[0], b[0]) for a, b in combinations(texts, 2) if overlap(a[1], b[1])]
            for _, box, frame in texts:
                assert frame["left"] - 1 <= box["left"] and box["right"] <= frame["right"] + 1


@pytest.mark.slow
@pytest.mark.parametrize(("run", "count"), [("real", 5), ("crowded", 10), ("forty", 3)])
def test_a_leader_joins_every_point_to_its_own_label(opened, run, count):
    with opened(f"{run}/report.html") as page:
        found = page.evaluate(LABELLED_POINTS)
        boxes = [each.bounding_box() for each in page.locator("[id^=point-]:visible").all()]
    assert len(found) == count
    for middle, label, (start, end) in found:
        across = max(label["left"] - start[0], start[0] - label["right"], 0)
        down = max(label["top"] - start[1], start[1] - label["bottom"], 0)
        assert math.dist(middle, end) < 2 and math.hypot(across, down) < 10
        for box in boxes:  # no label lies against any point
            edges = {"left": box["x"] - 3, "right": box["x"] + box["width"] + 3}
            assert not overlap(
                label, edges | {"top": box["y"] - 3, "bottom": box["y"] + box["height"] + 3}
            )


def test_pointing_at_a_model_names_it_and_the_table_shows_what_is_plotted(browser, pages):
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.goto((pages / "forty/report.html").as_uri())
    for number, name in ((1, "original"), (40, "cnn 37")):
        page.locator(f"[id=point-{number}]:visible").hover()
        assert page.locator("g:hover > title").last.text_content().startswith(f"{name}: ")
    for heading in ("top-1", "95% interval", "p50 ms", "file MB", "RAM MB"):
        box = page.get_by_role("columnheader", name=heading, exact=True).first.bounding_box()
        assert box["x"] + box["width"] <= 1280
    page.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["forty/report.html", "compared.html"])
def test_a_scrolled_table_keeps_its_names_and_headings(opened, name):
    with opened(name) as page:
        table = page.locator(".scrolls").first
        table.evaluate("box => box.scrollTo(9999, 9999)")
        frame = table.bounding_box()
        assert table.locator("tbody th").last.bounding_box()["x"] == pytest.approx(
            frame["x"], abs=1
        )
        assert table.locator("thead th").last.bounding_box()["y"] == pytest.approx(
            frame["y"], abs=1
        )
        assert {"drop", "top-1", "precision"} <= set(page.locator(".terms dt").all_inner_texts())


@pytest.mark.slow
def test_the_figures_are_those_of_the_results(opened, pages):
    stored = json.loads((pages / "real" / "results.json").read_text())
    with opened("real/report.html") as page:
        assert page.inner_text(".verdict") == stored["verdict"]
        headings, *rows = (
            row.locator("th, td").all_inner_texts()
            for row in page.locator("table").first.locator("tr").all()
        )
        for row, variant in zip(rows, stored["variants"], strict=True):
            cells = dict(zip(headings, row, strict=True))
            assert cells["model"] == variant["name"]
            shown = [float(cells[key].rstrip("x")) for key in ("top-1", "drop", "speed", "p50 ms")]
            exact = [variant[key] for key in ("top1", "drop", "speedup")]
            assert shown == pytest.approx([*exact, variant["latency_ms"]["p50"]], abs=0.0501)
    with opened("real/report.private.html") as page:
        assert stored["command"] in page.inner_text(".facts")


@pytest.mark.slow
def test_the_first_screen_holds_the_decision_and_the_cost_can_be_swapped(opened):
    with opened("real/report.html") as page:
        for part in (".verdict", ".answers", ".plot"):
            box = page.locator(part).first.bounding_box()
            assert box["y"] + box["height"] <= page.viewport_size["height"]
    with opened("hostile/report.html") as page:
        for title, axis in (
            ("Energy", "Millijoules"),
            ("Size", "File size"),
            ("Latency", "Median"),
        ):
            page.get_by_text(title, exact=True).click()
            [shown] = (text for text, *_ in page.evaluate(SHOWN_TEXTS) if "log scale" in text)
            assert shown.startswith(axis)


@pytest.mark.slow
def test_the_first_screen_gives_both_errors_and_the_mistakes_are_shown(opened, pages):
    gate = vitedge.load_results(pages / "line").variants[0].gate
    with opened("line/report.html") as page:
        for title, rate in (
            ("Missed defects", gate.escapes),
            ("Rejected good", gate.false_rejects),
        ):
            answer = page.locator(".answers > div", has_text=title)
            assert f"{rate.count} of {rate.total}" in answer.inner_text()
            assert answer.bounding_box()["y"] < page.viewport_size["height"]
        assert page.locator("[id=threshold]:visible").count() == 1
        assert page.locator("img").count() == gate.escapes.count + gate.false_rejects.count > 0
        assert "`" not in page.inner_text("body")


@pytest.mark.slow
def test_names_stay_text_and_dark_mode_reaches_the_plot(opened):
    with opened("hostile/report.html", color_scheme="dark") as page:
        names = page.locator("table").first.locator("tbody th").all_inner_texts()
        assert names == list(map(printable, HOSTILE)) and not page.locator("script").count()
        inks = "[...document.querySelectorAll('svg text')].map(each => getComputedStyle(each).fill)"
        assert set(page.evaluate(inks)) == {"rgb(236, 236, 236)", "rgb(169, 173, 179)"}
        page.emulate_media(media="print")
        assert set(page.evaluate(inks)) == {"rgb(26, 26, 26)", "rgb(92, 92, 92)"}
