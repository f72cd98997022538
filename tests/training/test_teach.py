import copy

import pytest
import torch
from tiny import compressed, pixels_of

from vitedge.data.folders import labelled_images, unlabelled_images
from vitedge.models.loading import load_model
from vitedge.pipeline.recipe import load_recipe
from vitedge.support.messages import InputError
from vitedge.training.distributed import FastProducts
from vitedge.training.features import answers_of, logits_of
from vitedge.training.front import FrozenFront
from vitedge.training.lesson import Hint
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort, View
from vitedge.training.teach import finetune, teach

SHORT = {"epochs": 2, "views": 2, "batch_size": 16, "precision": "fp32"}


def top1(model, colours):
    truth = torch.tensor(model.card.truth(labelled_images(colours / "val")))
    return model.card.task.percent_right(model.network(pixels_of(model, colours / "val")), truth)


@pytest.fixture(params=["vit", "merging vit", "cnn"])
def model(request, vit_folder, cnn_folder, images):
    if request.param == "cnn":
        return load_model(cnn_folder)
    steps = [{"reduce_tokens": {"keep": [12, 9, 6, 6]}}] * (request.param != "vit")
    return compressed(load_model(vit_folder), images, *steps)


def test_only_the_last_blocks_change(model, images):
    before, depths = copy.deepcopy(model.network.state_dict()), model.network.parameter_depths()
    teach(model, Problem(labelled=images), Effort(blocks=2, **SHORT))
    after = model.network.state_dict()
    assert {depths[x] for x in depths if not torch.equal(before[x], after[x])} == {0, 1, 2}


def test_cached_activations_teach_what_the_pixels_would(model, images, colours, monkeypatch):
    monkeypatch.setattr("vitedge.training.features.has_fast_bf16", lambda: False)
    plain, fronts, run = copy.deepcopy(model), [], FrozenFront.run_rest
    monkeypatch.setattr(FrozenFront, "run_rest", lambda *given: fronts.append(1) or run(*given))
    effort, pixels = Effort(blocks=2, optimizer="sgd", **SHORT), pixels_of(model, colours / "val")
    start = model.network.features(pixels)
    teach(model, Problem(labelled=images), effort)
    assert len(fronts) > 10
    monkeypatch.setattr("vitedge.training.front.MAX_CACHED_BYTES", 0)
    teach(plain, Problem(labelled=images), effort)
    cached, uncached = (each.network.features(pixels) for each in (model, plain))
    assert (cached - uncached).norm() < 0.1 * (uncached - start).norm()


@pytest.mark.slow
def test_more_effort_goes_on_from_less_and_learns_what_no_head_can(blind_folder, images, colours):
    model, problem = load_model(blind_folder), Problem(labelled=images)
    model.reset_head(["red", "green", "blue"])
    finetune(model, problem, Effort(blocks=0))
    assert top1(model, colours) < 60
    teach(model, problem, Effort(epochs=12, learning_rate=3e-3, layer_decay=1.0, batch_size=8))
    assert top1(model, colours) > 90


@pytest.mark.slow
def test_it_learns_from_a_teacher_with_no_labels(vit_folder, blind_folder, photos, colours):
    training = {"blocks": None, "views": None, "epochs": 12, "learning_rate": 3e-3, "batch_size": 8}
    steps = {"student": {"model": str(blind_folder)}}, {"teach": training}
    student = compressed(load_model(vit_folder), unlabelled_images(photos), *steps)
    assert top1(student, colours) > 90 and not student.card.trained_on
    assert student.card.steps[-1]["teach"]["blocks"] is None


def test_the_hint_starts_from_the_best_linear_map(vit_folder, images):
    model = load_model(vit_folder)
    model.teacher_answers = answers = answers_of(model, images)
    hint = Hint(model, images)
    own, others = (
        hint(answers.features, x).mean() for x in (answers.features, answers.features.roll(30, 0))
    )
    assert own < 0.05 and others > 0.5


def test_a_teachers_answers_are_its_logits_in_the_order_asked(vit_folder, images, photos):
    model = load_model(vit_folder)
    finetune(model, Problem(labelled=images), Effort(blocks=0))
    mixed = [*unlabelled_images(photos)[:5], *images[:5]][::-1]
    expected = logits_of(model, mixed)
    assert (answers_of(model, mixed).logits - expected).norm() < 0.03 * expected.norm()


def test_two_views_of_an_image_are_flipped_in_turn(vit, images):
    framing, flips = vit.card.preprocessing, Effort(augment=("flip",))
    for image in images[:6]:
        plain, *views = (View(image, n).picture(framing, flips).tobytes() for n in range(3))
        assert views.count(plain) == 1


def test_products_run_as_convolutions_keep_their_values_and_gradients():
    layer, values = torch.nn.Linear(256, 512), torch.randn(3, 100, 256, requires_grad=True)
    expected = layer(values)
    with FastProducts():
        found = layer(values)
    assert "Addmm" not in repr(found.grad_fn.next_functions)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    gradients = (
        torch.autograd.grad(x.square().mean(), [values, layer.weight]) for x in (found, expected)
    )
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("bias", [None, torch.rand(2, 1, 1, 9).log()], ids=["plain", "merged"])
def test_attention_as_plain_products_keeps_its_values_and_gradients(bias):
    given = torch.randn(3, 2, 4, 9, 8, requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(*given, bias)
    with FastProducts():
        found = torch.nn.functional.scaled_dot_product_attention(*given, bias)
    assert "Attention" not in repr(found.grad_fn)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x.square().mean(), given) for x in (found, expected))
    torch.testing.assert_close(*gradients)


def test_only_a_head_may_be_taught_after_quantizing(tmp_path):
    (file := tmp_path / "recipe.yaml").write_text("passes: [quantize, teach: {blocks: 0}]")
    assert len(load_recipe(file).passes) == 2
    file.write_text("passes: [quantize, teach]")
    with pytest.raises(InputError, match="`teach` follows `quantize`"):
        load_recipe(file)
