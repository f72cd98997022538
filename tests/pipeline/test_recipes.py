import pytest
import timm
import yaml
from hypothesis import given
from hypothesis import strategies as st

import vitedge
from vitedge.models.importers import from_timm
from vitedge.models.loading import load_model
from vitedge.passes import PASSES
from vitedge.pipeline.recipe import as_yaml, load_calibration, load_recipe
from vitedge.support.messages import InputError
from vitedge.support.settings import presets

PLAIN = """\
calibration: minmax
passes:
  - prune_heads: {ratio: 0.1}   # share removed
  - prune_mlp: {ratio: 0.1}
  - reduce_tokens: {method: merge, keep: 0.4}
  - quantize: {weights: int8, activations: int8}
"""


def read(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(tmp_path / "mine.yaml")


@pytest.mark.parametrize("name", ["int8", "balanced", "fast"])
@pytest.mark.parametrize(("depth", "side"), [(2, 32), (12, 224), (24, 384)])
def test_shipped_recipes_fit_models_of_any_shape(name, depth, side):
    module = timm.create_model("vit_tiny_patch16_224", depth=depth, img_size=side, embed_dim=24)
    recipe, model = load_recipe(name), from_timm.convert(module, "any")
    recipe.check(model)
    assert recipe.passes[-1].name == "quantize"
    assert name in vitedge.list_recipes()


def test_shipped_calibrations_cover_each_range_estimator():
    methods = {load_calibration(name).range for name in presets("calibration")}
    assert methods == {"minmax", "percentile", "mse"}


@pytest.mark.parametrize(
    "saved",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
        "---\n" + PLAIN.rstrip(),
        PLAIN.replace("0.1}", "1e-1}"),
    ],
)
def test_a_recipe_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert read(tmp_path, saved) == read(tmp_path, PLAIN)


def test_the_record_of_a_recipe_reads_back_the_same(tmp_path):
    recipe = read(tmp_path, PLAIN)
    assert read(tmp_path, as_yaml(recipe.record())) == recipe
    assert recipe.calibration.range == "minmax"


def test_a_calibration_file_is_found_beside_its_recipe(tmp_path):
    (tmp_path / "few.yaml").write_text("images: 7")
    assert read(tmp_path, "calibration: few.yaml\npasses: []").calibration.images == 7


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "expected `key: value`"),
        ("pases: []", "Did you mean 'passes'"),
        ("passes: [prune_head: {ratio: 0.1}]", "Did you mean 'prune_heads'"),
        ("passes: [prune_heads: {ration: 0.1}]", "Did you mean 'ratio'"),
        ("passes: [prune_heads: {ratio: 1.5}]", "less than 1"),
        ("passes: [prune_mlp: {ratio: -0.1}]", "greater than or equal to 0"),
        ("passes: [prune_mlp: {ratio: .nan}]", "'ratio' is nan"),
        ("passes: [prune_mlp: {ratio: yes}]", "'ratio' is True"),
        ("passes: [prune_mlp]", "give `ratio`"),
        ("passes: [reduce_tokens: {keep: 40}]", "a share above 0 and up to 1"),
        ("passes: [reduce_tokens: {keep: [0.4, 0.5]}]", "cannot come back"),
        ("passes: [quantize: {weights: int3}]", "'weights' is 'int3'"),
        ("passes: [quantize, prune_mlp: {ratio: 0.1}]", "Put `quantize` last"),
        ("passes: []\npasses: []", "'passes' is repeated"),
        ("passes:\n\t- quantize", "line 2"),
        ("passes: []\ncalibration: defualt", "Did you mean 'default'"),
        ("format_version: 3\nsteps: []", "Upgrade vitedge"),
        ("passes: !!python/object/apply:print []", "not valid YAML"),
        ("passes: []\ndescription: 2026-13-45", "not valid YAML"),
        ("passes: []\n# caf\xe9".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_faulty_recipe_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError) as caught:
        read(tmp_path, text)
    assert cause in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("passes", "cause"),
    [
        ("prune_heads: {ratio: 0.9}", "Use at most 0.75"),
        ("prune_heads: {remove: [[4], [], [], []]}", "block 0 has 4 heads"),
        ("reduce_tokens: {keep: [100, 50]}", "4 blocks and 16 patches"),
        ("resize: {size: 30}", "Use 32"),
        ("drop_blocks: {ratio: 0.95}", "all 4 blocks"),
        ("reduce_tokens: {keep: 0.5}, resize: {size: 16}", "Put `resize` before"),
        ("quantize: {float_layers: [layers.9.fc1]}", "no layer 'layers.9.fc1'"),
    ],
)
def test_a_pass_that_the_model_cannot_take_is_refused(tmp_path, vit, passes, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, f"passes: [{passes}]").check(vit)


def test_a_cnn_is_pointed_to_the_recipe_that_suits_it(cnn_folder):
    with pytest.raises(InputError, match="Use the recipe `int8`"):
        load_recipe("balanced").check(load_model(cnn_folder))
    load_recipe("int8").check(load_model(cnn_folder))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 40) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=4),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", PASSES)
@given(data=st.data())
def test_any_settings_are_accepted_or_plainly_refused(name, data, vit_folder, tmp_path_factory):
    keys = st.sampled_from(list(PASSES[name].model_fields))
    text = yaml.safe_dump({"passes": [{name: data.draw(st.dictionaries(keys, VALUES))}]})
    try:
        recipe = read(tmp_path_factory.mktemp("recipe"), text)
        recipe.check(load_model(vit_folder))
    except InputError as error:
        assert name in str(error)
    else:
        assert read(tmp_path_factory.mktemp("again"), as_yaml(recipe.record())) == recipe
