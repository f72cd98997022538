from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models import ResNet18_Weights

from vitedge.data.folders import ImageFile
from vitedge.data.labels import class_indices, matching_outputs
from vitedge.models.card import imagenet_classes, name_classes
from vitedge.support.messages import InputError


def indices(folders, labels, synsets=None):
    images = [ImageFile(Path(name, "1.png"), "digest", name) for name in folders]
    return class_indices(images, labels, synsets)


def test_a_subset_of_imagenet_keeps_its_class_numbers():
    assert indices(["n01440764", "n02102040", "n03888257"], *imagenet_classes()) == [0, 217, 701]


@pytest.mark.parametrize(
    "folder", ["English springer", "english_springer_spaniel", "n02102040-springer", "217", "0217"]
)
def test_an_imagenet_class_goes_by_any_of_its_names(folder):
    assert indices([folder], *imagenet_classes()) == [217]


def test_imagenet_classes_equal_the_published_list(real_data):
    lines = (real_data / "imagenet-synsets.txt").read_text(encoding="utf-8").splitlines()
    synsets, names = zip(*(line.split(" ", 1) for line in lines), strict=True)
    assert imagenet_classes() == (list(names), list(synsets))


def test_numbered_folders_follow_the_models_own_list():
    assert indices(["0", "1", "2", "10"], ["0", "1", "10", "2"]) == [0, 1, 3, 2]


def test_numbered_folders_are_outputs_when_the_classes_have_no_names():
    assert indices(["0", "1", "10", "2"], *name_classes(11, None)) == [0, 1, 10, 2]


@pytest.mark.parametrize("labels", [["1", "2", "3"], ["1", "2", "reject"]])
def test_a_number_is_no_position_when_labels_are_numbers(labels):
    with pytest.raises(InputError, match="'0' is not one of"):
        indices(["0", "1"], labels)


def test_an_unknown_class_is_refused_with_the_nearest_name():
    with pytest.raises(InputError, match=r"'scrach' is not one .* Did you mean 'scratch'\?"):
        indices(["dent", "scrach"], ["dent", "scratch"])


def test_a_name_that_two_classes_share_is_refused():
    with pytest.raises(InputError, match=r"could be class 134 .* or 517"):
        indices(["crane"], *imagenet_classes())


def test_case_separators_and_accent_encoding_do_not_matter():
    labels = ["rolled-in scale", "caf\u00e9"]
    assert indices(["cafe\u0301", "Rolled_in_Scale"], labels) == [1, 0]


@given(st.lists(st.text("aA1 _,", min_size=1, max_size=3), min_size=1, unique=True), st.data())
def test_a_folder_named_exactly_as_a_label_is_that_class(labels, data):
    folders = data.draw(st.lists(st.sampled_from(labels), min_size=1))
    assert indices(folders, labels) == [labels.index(name) for name in folders]


def test_another_librarys_spelling_of_imagenet_gets_its_synsets():
    names = ResNet18_Weights.DEFAULT.meta["categories"]
    assert name_classes(1000, names) == (names, imagenet_classes()[1])


def test_a_thousand_other_classes_are_not_taken_for_imagenet():
    names = [f"part {number}" for number in range(1000)]
    assert name_classes(1000, names) == (names, None)


@pytest.mark.parametrize(("name", "label"), [("-1", "1"), ("A-", "A"), ("x²", "x2")])
def test_a_name_is_not_taken_for_another_that_is_nearly_like_it(name, label):
    assert matching_outputs([name], [label, "7"], None) == {name: set()}
