import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import compressed, pass_names

import vitedge
from vitedge.commands.options import command_line
from vitedge.passes.prune import PruneHeads
from vitedge.pipeline.analysis import token_picture
from vitedge.pipeline.inspection import layer_sensitivities
from vitedge.support.messages import VitedgeError
from vitedge.tasks.classes import Classes

TOKENS, HEADS = "reduce_tokens: {keep: 0.4}", "prune_heads: {ratio: 0.25}"
RUIN = "quantize: {float_layers: [], bias_correction: false}"


@pytest.fixture
def recipe(tmp_path):
    def write(name, *passes, before=""):
        (tmp_path / f"{name}.yaml").write_text(f"{before}passes: [{', '.join(passes)}]")
        return tmp_path / f"{name}.yaml"

    return write


@pytest.fixture
def compress(vit_folder, colours, tmp_path):
    def call(recipe, out="out", **more):
        given = {"recipe": recipe, "baselines": ["none"], "threads": 1} | more
        return vitedge.compress(vit_folder, colours, tmp_path / out, **given)

    return call


@pytest.fixture(autouse=True)
def timings_that_agree(monkeypatch):
    """A tiny model's two timings may not, and the steps then have no speeds."""
    monkeypatch.setattr("vitedge.pipeline.analysis.differ", lambda *_: False)


@pytest.fixture
def ruin(recipe):
    narrow = "calibration: {range: percentile, percentile: 50.01}\n"
    return recipe("ruin", "drop_blocks: {remove: [1]}", TOKENS, RUIN, before=narrow)


@pytest.mark.slow
def test_each_step_is_the_model_that_the_shorter_recipe_gives(compress, recipe):
    passes = "drop_blocks: {remove: [0, 2]}", TOKENS, "prune_mlp: {ratio: 0.5}", "quantize"
    recipes = [recipe(f"first-{count}", *passes[:count]) for count in (4, 1, 2, 3)]
    original, whole, *shorter = compress(recipes).variants
    steps = whole.analysis.steps
    assert [step.passes for step in steps] == [[], *([each.split(":")[0]] for each in passes)]
    for step, variant in zip(steps, [original, *shorter, whole], strict=True):
        assert (step.gmacs, step.drop) == (variant.gmacs_exported, variant.drop)
        assert step.size_mb == pytest.approx(variant.size_mb, rel=0.01)
        assert step.speedup == pytest.approx(steps[0].latency_ms / step.latency_ms)
    assert (steps[-1].speedup, steps[-1].speedup_ci) == (whole.speedup, whole.speedup_ci)
    assert [block.origin for block in whole.analysis.blocks] == [1, 3]
    assert "choosing tokens" in whole.analysis.operators_ms
    assert "choosing tokens" not in original.analysis.operators_ms


@pytest.mark.slow
def test_flips_are_the_images_that_predict_answers_otherwise(compress, ruin, colours, tmp_path):
    results, out = compress(ruin), tmp_path / "out"
    analysis = results.variant("ruin").analysis
    assert analysis.lost - analysis.gained == round(results.variant("ruin").drop * 30 / 100) > 5
    assert [step.agreement < 80 for step in analysis.steps] == [False, False, False, True]
    assert analysis.flips and analysis.token_maps
    for flip in analysis.flips[:3]:
        said = [
            next(vitedge.predict(out / bundle, [colours / "val" / flip.file])).label
            for bundle in ("variants/original", "bundle")
        ]
        assert said == [flip.before, flip.after] and flip.file.startswith(f"{flip.truth}/")
    page = (out / "report.html").read_text(encoding="utf-8")
    private = (out / "report.private.html").read_text(encoding="utf-8")
    pictures = len(list((out / "pictures").iterdir()))
    assert page.count('src="pictures/') == private.count("data:image/jpeg") == pictures
    assert f"These are {len(analysis.flips)} of the {analysis.lost + analysis.gained}." in page
    assert flip.file in private and flip.file not in page
    assert "<code>quantize</code> changed most answers" in page

    vitedge.write_report(out, tmp_path / "sent.html")
    vitedge.write_report(out, tmp_path / "sent.json")
    (out / analysis.flips[0].picture).write_bytes(b"torn")
    with pytest.raises(vitedge.InputError, match=r"flip-1-1\.jpg is missing or damaged"):
        vitedge.write_report(out, tmp_path / "again.html", images=True)
    assert compress(ruin, images=False).variant("ruin").analysis.lost == analysis.lost
    assert not (out / "pictures").exists() and not (out / "report.private.html").exists()
    for file in (*tmp_path.glob("sent.*"), out / "report.html", out / "results.json"):
        text = file.read_text(encoding="utf-8")
        assert "data:image" not in text and ".png" not in text


@pytest.mark.slow
def test_training_is_not_repeated_and_a_stale_head_is_not_scored(compress, recipe):
    taught = recipe("taught", TOKENS, "distill: {epochs: 1, images: 12}", HEADS, "quantize")
    probed = recipe("probed", "resize: {size: [16, 16]}", "drop_blocks: {remove: [3]}", "fit_head")
    taught, probed = (each.analysis.steps for each in compress([taught, probed]).variants[1:])
    assert [step.passes for step in taught[2:]] == [["distill", "prune_heads"], ["quantize"]]
    assert [step.drop is None for step in probed] == [False, True, False]
    assert probed[2].passes == ["drop_blocks", "fit_head"] and probed[1].speedup


@pytest.mark.slow
def test_a_pass_that_changes_nothing_is_left_out(compress, recipe, tmp_path):
    idle = "resize: {size: 32}", "reduce_tokens: {keep: 1.0}", "prune_heads: {ratio: 0.01}"
    _, padded, plain = compress([recipe("a", *idle, "quantize"), recipe("b", "quantize")]).variants
    assert [step.passes for step in padded.analysis.steps] == [[], ["quantize"]]
    assert (
        pass_names(tmp_path / "out/recipe.yaml") == ["quantize"] and padded.sha256 == plain.sha256
    )


@pytest.mark.slow
def test_a_failed_analysis_costs_no_result(compress, monkeypatch):
    def fail(*_):
        raise VitedgeError("No room.")

    monkeypatch.setattr("vitedge.pipeline.analysis.open_artifact", fail)
    results = compress("balanced")
    assert results.variant("balanced").top1 >= 90 and "partial. No room." in results.warnings[-1]


@pytest.mark.slow
def test_recipes_share_their_first_passes_and_give_the_files_of_lone_runs(
    compress, recipe, monkeypatch
):
    distill = "distill: {epochs: 1, images: 12, by: blocks}"
    start = "drop_blocks: {remove: [1]}", HEADS
    recipes = [recipe("a", *start, "quantize"), recipe("b", *start, distill), recipe("c", *start)]
    calls, change = [], PruneHeads.apply
    monkeypatch.setattr(PruneHeads, "apply", lambda *given: calls.append(1) or change(*given))
    together = compress(recipes, analysis=False)
    assert len(calls) == 1 and together.chosen == "a"
    assert [each.bundle for each in together.variants[1:]] == ["bundle", "variants/b", "variants/c"]
    for file in recipes[1:]:
        alone = compress(file, file.stem, analysis=False)
        assert alone.variant(file.stem).sha256 == together.variant(file.stem).sha256


@pytest.mark.slow
def test_the_bundle_is_a_recipe_within_the_budget_and_the_command_repeats_the_run(
    compress, run, ruin, tmp_path
):
    results = compress([ruin, "int8"], max_drop=10, analysis=False)
    assert (results.chosen, results.budget.met) == ("int8", True)
    assert vitedge.inspect_model(tmp_path / "out").steps == ["quantize"]
    assert "name: int8" in (tmp_path / "out" / "recipe.yaml").read_text()
    assert "already holds this run" in run(*shlex.split(results.command)[1:]).err
    again = run(*shlex.split(results.command)[1:], "--max-drop", 11)
    assert again.err.count("The model is the same") == 2


def test_recipes_are_all_checked_first(compress, recipe, tmp_path):
    twin = recipe("twin", "quantize", before="name: balanced\n")
    with pytest.raises(vitedge.InputError, match="Two different recipes are named 'balanced'"):
        compress(["balanced", twin])
    with pytest.raises(vitedge.InputError, match="there is no block 9"):
        compress(["int8", recipe("deep", "drop_blocks: {remove: [9]}")])
    assert not (tmp_path / "out").exists()


def test_a_command_keeps_odd_values_whole():
    given = {"data": "my $(photos)", "out": "o", "size": (64, 96), "std": [0.5] * 3}
    words = shlex.split(command_line("finetune", vitedge.finetune, "m", given))
    assert words[:5] == ["vitedge", "finetune", "m", "--data", "my $(photos)"]
    assert words[5:] == ["--out", "o", "--size", "64x96", "--std", "0.5,0.5,0.5"]


def test_sensitivity_is_the_divergence_that_rounding_or_noise_really_gives(vit, images, unseen):
    model = compressed(vit, images, {"quantize": {"float_layers": ["embed"]}})
    name, pixels = "layers.1.fc2", unseen.repeat(12, 1, 1, 1)
    rounded = model.network.linear(name)
    found = {layer.name: layer for layer in layer_sensitivities(model, [pixels])}
    assert found[name].quantized and not found["embed"].quantized and found["embed"].rounding > 0
    exact, network = model.network.linear(name), model.network.double()
    before, noise = network(pixels.double()), torch.Generator().manual_seed(0)

    def shake(_, __, output):
        spread = output.flatten(1).std(1)[:, None, None]
        return output + 0.1 * spread * torch.randn(output.shape, generator=noise)

    with exact.register_forward_hook(shake):
        shaken = Classes().divergence(before, network(pixels.double())).mean()
    network.set_submodule(name, rounded.double())
    moved = Classes().divergence(before, network(pixels.double())).mean()
    assert found[name].noise == pytest.approx(float(shaken), rel=0.25)
    assert found[name].rounding == pytest.approx(float(moved), rel=0.25)


def test_a_token_map_shows_kept_merged_and_pruned_patches():
    levels = np.random.default_rng(0).integers(200, size=(20, 20, 3), dtype=np.uint8)
    holds = np.array([[1, 0, 0, 0], [0, 1, 0, 1]])
    drawn = np.array(token_picture(Image.fromarray(levels), holds, (2, 2)))
    assert (drawn[:10, :10] == levels[:10, :10]).all()
    assert (drawn[:, 11:] == levels[:, 10:].mean((0, 1)).astype(int)).all()
    assert set(drawn[11:, :10].ravel()) == {30, 110}


@pytest.mark.slow
def test_openvino_tells_its_operators_too(compress):
    pytest.importorskip("openvino")
    spent = compress("int8", target="openvino").variant("int8").analysis.operators_ms
    assert len(spent) > 2 and list(spent.values()) == sorted(spent.values(), reverse=True)
