"""The verdict: what to ship, and then why, in short sentences."""

from collections.abc import Iterator

from vitedge.measure.recommendation import (
    USUAL_DROP,
    accuracy_is_proved,
    check_budget,
    clearly_misses,
    is_within,
    meets,
    obstacle,
    with_usual_drop,
    worst_class,
)
from vitedge.measure.results import Budget, Results, Variant, typical_ms, varies_by_image, worst_ms
from vitedge.tasks.figures import AnomalyFigures, GateFigures, Interval, Rate, Scores
from vitedge.tasks.metrics import COSINE, SYNTHETIC_AUROC, title_of

# Below this cosine, in points, queries should not be looked up among the original's embeddings.
SAME_SPACE = 98
MAX_CLASSES_NAMED = 10
NOT_MEASURED = "Missed defects were not measured, as no test image shows a real one."


def verdict(results: Results) -> str:
    picked, chosen, budget = results.picked, results.variant(results.chosen), results.budget
    if picked.accuracy is None:
        return (
            f"The {picked.precision.upper()} file is {picked.size_mb:.1f} MB. Its accuracy and "
            "speed were not measured: the commands evaluate and benchmark do that."
        )
    said = [*_opening(results)]
    if len(results.variants) == 1:
        said.append(f"It scores {describe_accuracy(picked)} on images that it was not trained on.")
        said += [f"It takes {describe_ms(typical_ms(picked) or 0)} ms."] * bool(picked.latency_ms)
    elif picked.role != "reference":
        said += _describe(picked, budget, "It")
    said += _describe_lost_classes(picked)
    if picked.role != "reference" or picked.gate:
        said += describe_limits(picked, budget)
    if picked is not chosen:
        said += _describe_own(chosen, budget, in_full=picked.role == "reference")
    if (rival := rival_baseline(results)) and rival is not picked:
        said.append(_in_brief(f"Of the small CNNs that serve as baselines, {rival.name}", rival))
    elif not rival and any(variant.role == "baseline" for variant in results.variants):
        said.append("No small CNN could be scored as a baseline.")
    if (
        results.search
        and budget.max_drop is not None
        and not is_within(chosen.drop, budget.max_drop)
    ):
        said.append("A search with more training images, or a smaller --max-drop, would cut less.")
    if results.search and (names := results.search.baselines_cut_short):
        was_stopped = results.search.was_interrupted
        said.append(
            f"The {'search was stopped' if was_stopped else 'time ran out'} before "
            f"{' and '.join(names)} had a full turn, so a small CNN may do better than this shows. "
            f"{'The same command again' if was_stopped else 'A longer --time-budget'} would tell."
        )
    return " ".join(said)


def _describe_lost_classes(variant: Variant) -> Iterator[str]:
    """An average hides those. Among many classes, some have too few images for it to say much."""
    lost = [each for each in variant.classes if each.images and not each.recall]
    if lost and variant.top1 is not None and len(variant.classes) <= MAX_CLASSES_NAMED:
        names = ", ".join(f"'{each.label}'" for each in lost)
        yield f"It gets every test image of {names} wrong, so check those images and add more."


def rival_baseline(results: Results) -> Variant | None:
    """The best on validation. Without that it is only described, so the most accurate will do."""
    if results.choice and results.choice.baseline:
        return results.variant(results.choice.baseline)
    scored = [x for x in results.variants if x.role == "baseline" and x.accuracy is not None]
    return min(scored, key=lambda x: (round(x.drop or 0, 6), typical_ms(x) or 0), default=None)


def _opening(results: Results) -> Iterator[str]:
    picked, budget, is_alone = results.picked, results.budget, len(results.variants) == 1
    name = subject = picked.name
    if picked.role != "baseline":
        words = "your model" if is_alone else _what_it_is(picked)
        name = words + f" ({picked.name})" * (picked.role == "compressed")
        subject = name[0].upper() + name[1:]
    why = obstacle(picked, budget)
    where = f", from {picked.bundle}/" if picked.bundle and picked.name != results.chosen else ""
    if why:
        advice = "Keep the original" if results.decision == "keep-original" else "Ship nothing yet"
        if meets(picked, budget) or clearly_misses(picked, budget):
            yield f"{advice}. {subject} {why}."
        else:
            yield f"{advice}: {describe_too_few(picked, name, budget)}. On these, it {why}."
        if results.choice and results.choice.rows > 1:
            yield (
                f"It was picked among {results.choice.rows} models on {results.choice.images:,} "
                "validation images, and the test images pick no other."
            )
    elif results.decision == "unproved":
        is_timing = budget.max_latency is not None and accuracy_is_proved(picked, budget)
        lack = f"The timing cannot tell whether {name} keeps to the budget"
        yield f"{lack if is_timing else describe_too_few(picked, name, budget)}."
        if results.recommended != picked.name:
            yield "It may lose far more, so keep the original until you have scored more."
        elif not is_alone:
            yield f"It is the model to try{where}."
    elif results.decision == "keep-original":
        yield f"Keep the original{where if picked.gate else ''}."
    elif is_alone:
        yield f"Ship {name}, or compress it."
    else:
        when = "" if picked.latency_ms else ", once it is timed"
        yield f"Ship {picked.name}, {_what_it_is(picked)}{where}{when}."


def _what_it_is(variant: Variant) -> str:
    own = "your model's student" if variant.is_student else "your compressed model"
    others = {"reference": "the original", "baseline": "a small CNN that served as a baseline"}
    return others.get(variant.role, own)


def describe_too_few(variant: Variant, name: str, budget: Budget) -> str:
    images, effective = variant.images or 0, round(variant.effective_images or variant.images or 0)
    counted = f", which count as {effective:,} independent ones," * (effective < 0.95 * images)
    kind = "real and synthetic test" if variant.metric == SYNTHETIC_AUROC.name else "test"
    question = f"whether {name} keeps to the budget"
    if budget.met is None and variant.role != "reference":
        question = f"whether {name} loses more than {USUAL_DROP:g} points"
    elif budget.met is None or check_budget(variant, with_usual_drop(budget)).proved:
        question = f"how good {name} is"
    if len(variant.classes) == 1 and variant.top1 is not None:
        return f"{images:,} test images of a single class are too few to tell {question}"
    return f"{images:,} {kind} images{counted} are too few to tell {question}"


def describe_interval(interval: Interval) -> str:
    return "95% interval {:z.2f} to {:z.2f}".format(*interval)


def describe_accuracy(scores: Scores) -> str:
    assert scores.accuracy_ci is not None
    interval = describe_interval(scores.accuracy_ci)
    return f"{scores.accuracy:.2f}% {title_of(scores.metric)} ({interval})"


def describe_cosine(variant: Variant) -> Iterator[str]:
    """Recall@1 would not show that embeddings no longer match an index of the original's."""
    if (cosine := variant.metrics.get(COSINE.name)) is not None and variant.role != "reference":
        advice = ", so make your index again with it" if cosine < SAME_SPACE else ""
        yield f"Its mean cosine to the original is {cosine / 100:.4f}{advice}."


def describe_ms(milliseconds: float) -> str:
    return f"{milliseconds:.2f}" if 0 < milliseconds < 10 else f"{milliseconds:.1f}"


def describe_speed(variant: Variant, subject: str, against: str = "the original's") -> str:
    speedup, time = variant.speedup or 0, f"{describe_ms(typical_ms(variant) or 0)} ms"
    if varies_by_image(variant):
        time += f" on the mean and {describe_ms(worst_ms(variant) or 0)} at worst"
    low, high = variant.speedup_ci or (speedup, speedup)
    interval = f" ({describe_interval(variant.speedup_ci)})" if variant.speedup_ci else ""
    remark = " That is slower." if high < 1 else " That is within the noise." if low <= 1 else ""
    return f"{subject} runs at {speedup:.2f}x {against} speed{interval}, in {time}.{remark}"


def describe_change(points: float) -> str:
    """Of a drop, which is a gain below zero."""
    return f"{'gains' if round(points, 2) < 0 else 'loses'} {abs(points):.2f} points"


def describe_change_interval(interval: Interval) -> str:
    best, worst = (f"a {'gain' if round(x, 2) < 0 else 'loss'} of {abs(x):.2f}" for x in interval)
    return f"95% interval: from {best} to {worst}"


def describe_drop(variant: Variant, budget: Budget, subject: str = "It") -> str:
    assert variant.drop is not None and variant.drop_ci is not None
    said = f"{subject} {describe_change(variant.drop)} of {title_of(variant.metric)}"
    said += f" ({describe_change_interval(variant.drop_ci)})"
    if (limit := budget.max_drop) is not None:
        said += f", {_within_or_over(variant.drop, limit)} the {limit:g}-point budget"
    return f"{said}."


def describe_limits(variant: Variant, budget: Budget) -> Iterator[str]:
    """A sentence for each limit but `max_drop`, and one on what the images prove."""
    if (limit := budget.max_latency) is not None:
        yield f"Its time is {_within_or_over(worst_ms(variant), limit)} the {limit:g} ms allowed."
    if (limit := budget.max_class_drop) is not None and (worst := worst_class(variant)):
        drop = worst.drop or 0
        loss = f"'{worst.label}' loses most, {drop:.1f} points" if drop > 0 else "No class loses"
        yield f"{loss}, {_within_or_over(drop, limit)} the {limit:g} allowed."
    if gate := variant.gate:
        missed = _against_limit(gate.escapes, "defects", budget.max_escape)
        rejected = _against_limit(gate.false_rejects, "good parts", budget.max_false_rejects)
        if gate.escapes.total or not variant.anomaly:
            yield f"It misses {missed}, and rejects {rejected}."
        else:
            yield f"It rejects {rejected}. {NOT_MEASURED}"
        yield from _describe_conflict(gate, budget.max_escape or 1, budget.max_false_rejects or 1)
    if variant.anomaly and variant.anomaly.synthetic_recall:
        yield describe_smallest(variant.anomaly)
    own = check_budget(variant, budget)
    if budget.met is False and own.met:
        return
    if own.proved:
        yield "The budget is proved."
    elif own.images_to_prove:
        yield (
            "The budget is met on these images, and it would take about "
            f"{own.images_to_prove:,} to prove it."
        )
    elif own.met and not accuracy_is_proved(variant, budget):
        yield "The budget is met with nothing to spare, so only a better model could prove it."
    elif own.met:
        yield "The budget is met but not proved, as the time is within the noise of its limit."


def describe_smallest(found: AnomalyFigures) -> str:
    if size := found.smallest_found:
        least = ", and none smaller was tried" * (size == min(found.synthetic_recall))
        return f"It finds most synthetic defects of {size} px and up{least}."
    return f"It misses most synthetic defects, even of {max(found.synthetic_recall)} px."


def describe_errors(gate: GateFigures) -> str:
    missed, rejected = gate.escapes, gate.false_rejects
    if not missed.total:
        return f"rejects {rejected.count} of {rejected.total} good parts"
    return (
        f"misses {missed.count} of {missed.total} defects and rejects {rejected.count} of "
        f"{rejected.total} good parts"
    )


def _against_limit(rate: Rate, what: str, limit: float | None) -> str:
    if limit is None:
        return f"{rate.count} of {rate.total} {what}"
    side = _within_or_over(rate.rate, limit) if rate.total else "which says nothing of"
    return f"{rate.count} of {rate.total} {what}, {side} the {100 * limit:.3g}% allowed"


def _describe_conflict(gate: GateFigures, max_escape: float, max_rejects: float) -> Iterator[str]:
    """What each limit would cost, where the threshold does not hold both."""
    defects, goods = gate.escapes.total, gate.false_rejects.total
    holds = is_within(gate.escapes.rate, max_escape) and is_within(
        gate.false_rejects.rate, max_rejects
    )
    if holds or not (defects and goods and gate.curve):
        return
    points = [(missed / defects, rejected / goods) for missed, rejected in gate.curve]
    rejects = min(rejected for missed, rejected in points if is_within(missed, max_escape))
    if is_within(rejects, max_rejects):
        yield "Another threshold might hold both, and more training images would help to find it."
        return
    said = (
        f"No threshold holds both limits. To miss at most {100 * max_escape:.3g}% of the defects, "
        f"it would reject {rejects:.0%} of the good parts."
    )
    if misses := [missed for missed, rejected in points if is_within(rejected, max_rejects)]:
        yield f"{said} To reject at most {100 * max_rejects:.3g}%, it would miss {min(misses):.0%}."
    else:
        yield (
            f"{said} Even the laxest one rejects {points[0][1]:.0%} of those, and it misses "
            f"{points[0][0]:.0%} of the defects."
        )


def _describe(variant: Variant, budget: Budget, subject: str) -> Iterator[str]:
    if variant.latency_ms:
        yield describe_speed(variant, subject)
    yield describe_drop(variant, budget, "It" if variant.latency_ms else subject)
    yield from describe_cosine(variant)
    if not variant.latency_ms:
        yield "Its speed is unknown until it is measured with --device."


def _describe_own(chosen: Variant, budget: Budget, in_full: bool) -> Iterator[str]:
    """It is the model in `bundle/`, which every other command takes for the run."""
    subject, own = f"{chosen.name}, which is in bundle/,", check_budget(chosen, budget)
    if in_full:
        yield from (*_describe(chosen, budget, subject), *describe_limits(chosen, budget))
    else:
        yield _in_brief(subject, chosen)
    if why := obstacle(chosen, budget):
        yield f"It {why}."
    elif own.met and not in_full:
        yield f"Its budget is {'proved' if own.proved else 'met, but not proved'}."


def _in_brief(subject: str, variant: Variant) -> str:
    speed = f"runs at {variant.speedup:.2f}x and " if variant.speedup else ""
    said = f"{subject} {speed}{describe_change(variant.drop or 0)}."
    return f"{said} It {describe_errors(variant.gate)}." if variant.gate else said


def _within_or_over(value: float | None, limit: float) -> str:
    return "within" if is_within(value, limit) else "over"
