import copy
import shutil
from dataclasses import replace

import pytest
import torch
from tiny import VIT, compressed, pixels_of, save_timm, timm_vit

from vitedge.data.folders import labelled_images, unlabelled_images
from vitedge.models.loading import load_model
from vitedge.passes.calibration import Calibration, CalibrationImages
from vitedge.passes.teach import Student
from vitedge.pipeline.recipe import load_recipe
from vitedge.support.messages import InputError
from vitedge.training.distillation import Teacher
from vitedge.training.heads import fit_head


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    arguments = VIT | {"embed_dim": 16, "depth": 2}
    module = timm_vit(num_classes=0, **arguments)
    return str(save_timm(tmp_path_factory.mktemp("student"), module, [], arguments))


@pytest.fixture
def teacher(vit_folder):
    return load_model(vit_folder)


def top1(model, colours):
    truth = torch.tensor(model.card.truth(labelled_images(colours / "val")))
    return model.card.task.percent_right(model.network(pixels_of(model, colours / "val")), truth)


@pytest.mark.slow
def test_it_learns_from_the_teacher_with_no_labels_at_all(teacher, backbone, photos, colours):
    labels, pool = teacher.card.labels, unlabelled_images(photos)
    student = compressed(teacher, pool, {"student": {"model": backbone, "unlabelled": 90}})
    assert student.vit.structure.width == 16 and student.card.source.name == backbone
    assert student.card.labels == labels and top1(student, colours) > 90
    assert len(student.card.fitted_on) == 90 and not student.card.probed_on


@pytest.mark.slow
def test_distilling_teaches_a_student_what_no_head_can(teacher, blind_folder, photos, colours):
    training = {"epochs": 12, "learning_rate": 3e-3, "batch_size": 8, "augment": [], "patience": 0}
    probed, distilled = (
        compressed(copy.deepcopy(teacher), unlabelled_images(photos), {"student": settings})
        for settings in ({"model": str(blind_folder), "distill": x} for x in (None, training))
    )
    assert top1(probed, colours) < 60 and top1(distilled, colours) > 90


def test_pseudo_labels_that_are_right_count_as_labels_do(teacher, backbone, photos, images):
    """The photos lie in class folders, and the teacher gets every one of them right."""
    by_hand = Student(model=backbone).replacement(teacher)
    fit_head(by_hand, [*images, *labelled_images(photos)], "balanced", penalty=0.1)
    steps = {"student": {"model": backbone}}, {"fit_head": {"penalty": 0.1}}
    student = compressed(teacher, unlabelled_images(photos), *steps, labelled=images)
    # The temperatures differ, as only true labels set one.
    ours, theirs = (model.head[1].weight.flatten() for model in (student, by_hand))
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.99999
    assert len(student.card.probed_on) == len(images)


def test_a_copy_of_a_labelled_image_is_not_labelled_again(teacher, backbone, images):
    pool = [replace(image, class_name="") for image in images]
    student = compressed(teacher, pool, {"student": {"model": backbone}}, labelled=images)
    assert not student.teacher_answers


@pytest.mark.slow
def test_one_that_knows_the_classes_keeps_its_head(teacher, cnn_folder, images):
    framing = {"roi": (0.0, 0.0, 0.5, 1.0), "resize": (48, 48)}
    teacher.card.preprocessing = replace(teacher.card.preprocessing, **framing)
    student, own = (
        compressed(teacher, images, {"student": {"model": str(cnn_folder)}}),
        load_model(cnn_folder),
    )
    assert torch.equal(student.head[1].weight, own.head[1].weight)
    assert student.card.preprocessing == replace(own.card.preprocessing, roi=(0, 0, 0.5, 1))


def test_it_can_be_taught_at_a_smaller_size(teacher, backbone, images, colours):
    step = {"student": {"model": backbone, "size": 16}}
    student = compressed(teacher, images, step, labelled=images)
    assert student.card.preprocessing.size == (16, 16) and top1(student, colours) > 90


def test_images_past_its_count_teach_it_nothing_even_with_labels(teacher, backbone, images):
    step = {"student": {"model": backbone, "images": 30}}
    student = compressed(teacher, images, step, labelled=images)
    first = CalibrationImages(images, Calibration()).order[:30]
    assert set(student.card.fitted_on) == {image.digest for image in first}


def test_a_class_that_no_image_shows_is_refused(teacher, backbone, photos):
    pool = [each for each in unlabelled_images(photos) if each.path.parent.name != "blue"]
    with pytest.raises(InputError, match="No image shows the student 'blue'"):
        compressed(teacher, pool, {"student": {"model": backbone}})


def test_its_own_distillation_reads_no_labelled_image(teacher, backbone, photos, images, colours):
    """Their held-out answers would then flatter it."""
    step, before = {"model": backbone, "distill": {"epochs": 1}}, load_model(backbone)
    pool, shown = [*images, *unlabelled_images(photos)], set()
    outputs = Teacher.outputs

    def noting(self, views, *others):
        shown.update(view.image.digest for view in views)
        return outputs(self, views, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Teacher, "outputs", noting)
        student = compressed(teacher, pool, {"student": step}, labelled=images)
    assert shown == {image.digest for image in unlabelled_images(photos)}
    assert not torch.equal(student.vit.embed.weight, before.vit.embed.weight)
    assert top1(student, colours) > 90


def test_distilling_it_takes_unlabelled_images(teacher, backbone, images):
    with pytest.raises(InputError, match="needs unlabelled images"):
        step = {"student": {"model": backbone, "distill": {}}}
        compressed(teacher, images, step, labelled=images)


def test_it_can_become_the_teacher_of_its_own_cuts(teacher, backbone, photos):
    first = {"student": {"model": backbone, "becomes_teacher": True}}
    later = {"prune_mlp": {"ratio": 0.5}}, {"distill": {"epochs": 1, "images": 40}}
    student = compressed(teacher, unlabelled_images(photos), first, *later)
    assert student.card.steps[-1]["distill"]["by"] == "blocks"


def test_distillation_after_it_learns_from_the_original(teacher, backbone, photos, colours):
    steps = {"student": {"model": backbone}}, {"distill": {"epochs": 1, "images": 40}}
    student = compressed(teacher, unlabelled_images(photos), *steps)
    assert student.card.steps[-1]["distill"]["by"] == "logits" and top1(student, colours) > 90


def test_later_passes_are_checked_against_the_student(teacher, cnn_folder, images):
    steps = {"student": {"model": str(cnn_folder)}}, {"reduce_tokens": {"keep": 0.5}}
    with pytest.raises(InputError, match=f"`reduce_tokens` on {cnn_folder}: it needs a plain"):
        compressed(teacher, images, *steps)


def test_other_weights_under_the_same_name_are_refused(teacher, backbone, images):
    with pytest.raises(InputError, match="no longer has the weights"):
        compressed(teacher, images, {"student": {"model": backbone, "sha256": "0" * 64}})


def test_a_model_is_not_its_own_student(teacher, vit_folder, images, tmp_path):
    twin = shutil.copytree(vit_folder, tmp_path / "twin")
    with pytest.raises(InputError, match="has the model's own weights"):
        compressed(teacher, images, {"student": {"model": str(twin)}})


def test_it_comes_first(tmp_path):
    (path := tmp_path / "late.yaml").write_text("passes: [resize: {size: 16}, student: {model: a}]")
    with pytest.raises(InputError, match="`student` would undo `resize`"):
        load_recipe(path)
