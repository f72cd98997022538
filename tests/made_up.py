"""Results with chosen figures, for the views. No model lies behind them."""

import numpy as np

from vitedge.deploy.conditions import Conditions
from vitedge.measure.recommendation import best_baseline, check_budget, confirm, pick
from vitedge.measure.results import DataUsed, Latency, Results, Variant
from vitedge.measure.verdict import verdict
from vitedge.support.constraints import Constraints
from vitedge.tasks.figures import class_figures, paired_drop, top_k

HOSTILE = [
    "<script>alert(1)</script>",
    "=1+1",
    "a|b",
    "$x^$",
    "划痕",
    "*a* [b](c) `d` _e_ \\",
    "\x1b[31m[red]",
]
# A name, a role, the milliseconds, and the share of the original's right answers that go.
USUAL = (
    ("original", "reference", 200, 0),
    ("balanced", "compressed", 60, 0.005),
    ("mobilenetv3_large_100", "baseline", 6, 0.07),
    ("efficientnet_b0", "baseline", 11, 0.04),
)
CPU = Conditions(
    target="onnxruntime", engine="An engine", device="A CPU", features=[], system="Linux", threads=2
)


def made_up(models=USUAL, labels="abc", images=1500, max_drop=1, **changes):
    random, labels = np.random.default_rng(0), list(labels)
    truth, was_right = np.arange(images) % len(labels), random.random(images) < 0.8
    variants = []
    for name, role, median, loss in models:
        right = was_right & (np.arange(images) >= loss * images)
        said = np.where(
            right, truth, (truth + random.integers(1, len(labels), images)) % len(labels)
        )
        drop, interval = paired_drop(was_right, right)
        variant = Variant(
            name=name,
            role=role,
            bundle="bundle" if role == "compressed" else f"variants/{len(variants)}",
            precision="fp32",
            parameters=1000,
            gmacs=median / 10,
            gmacs_exported=median / 10,
            size_mb=1.5 * median,
            sha256=f"{name} {median}",
            target="onnxruntime",
            source="a/model",
            accuracy_source="measured",
            **top_k(said[:, None], truth) | {"top5": None},
            images=images,
            drop=drop,
            drop_ci=interval,
            latency_ms=Latency(p50=median, p90=1.1 * median, p99=1.3 * median, mean=median),
            speedup=models[0][2] / median,
            peak_memory_mb=50 + 2 * median,
            classes=class_figures(said, truth, labels, was_right),
        )
        variants.append(variant)
    results = judged(variants, Constraints(max_drop))
    results.data = DataUsed(
        description="Made up.", scoring_images=images, fitting_images=0, digest="d1"
    )
    return results.model_copy(update=changes)


def judged(variants, limits, validation=None):
    """The second is the run's own. By default validation gave the same figures as scoring."""
    rows = [each for each in validation or variants if each.accuracy is not None]
    choice = pick(rows, rows[1], limits)
    choice.baseline = (baseline := best_baseline(rows, limits)) and baseline.name
    [picked] = (each for each in variants if each.name == choice.picked)
    decision, recommended = confirm(picked, variants[0], choice, limits)
    results = Results(
        model="a/model",
        verdict="",
        reference=variants[0].name,
        chosen=variants[1].name,
        recommended=recommended.name,
        decision=decision,
        choice=choice,
        budget=check_budget(variants[1], limits),
        variants=variants,
        conditions=CPU,
    )
    results.verdict = verdict(results)
    return results


def with_hostile_names():
    models = [(name, role, *rest) for name, (_, role, *rest) in zip(HOSTILE, USUAL, strict=False)]
    models += [(name, "baseline", 6.1 + at / 10, 0.07) for at, name in enumerate(HOSTILE[4:])]
    return made_up(models, HOSTILE, model=HOSTILE[0], warnings=[HOSTILE[0]], command=HOSTILE[0])


def saved(results, folder):
    folder.mkdir(parents=True)
    (folder / "results.json").write_text(results.model_dump_json(), encoding="utf-8")
    return folder
