import hashlib
import json
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny import scrambled

from vitedge.models.card import imagenet_classes, name_classes
from vitedge.models.importers import from_timm, from_torchvision
from vitedge.models.importers.from_transformers import find_processor, preprocessing_of
from vitedge.models.importers.weights import WeightsUnavailableError
from vitedge.models.loading import load_model
from vitedge.models.model import load_checkpoint, save_checkpoint
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.support.messages import InputError, VitedgeError

TINY = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 3}
LABELS = ["dent", "scratch", "good"]


def assert_same_logits(model, source):
    generator = torch.Generator().manual_seed(1)
    pixels = torch.randn(2, 3, *model.card.preprocessing.size, generator=generator)
    with torch.no_grad():
        expected = source(pixels)
    spread = float((expected[0] - expected[1]).abs().max())
    assert spread > 0
    torch.testing.assert_close(model.network(pixels), expected, rtol=1e-5, atol=1e-3 * spread)


def reloaded(model, tmp_path):
    save_checkpoint(model, tmp_path / "checkpoint")
    return load_checkpoint(tmp_path / "checkpoint")


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_model(*arguments)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def tiny_timm(name="vit_tiny_patch16_224", **options):
    return scrambled(timm.create_model(name, **TINY | {"num_classes": 3} | options))


def save_timm(folder, name="vit_tiny_patch16_224"):
    module = tiny_timm(name)
    config = {
        "architecture": name,
        "num_classes": 3,
        "label_names": LABELS,
        "model_args": TINY,
        "pretrained_cfg": module.pretrained_cfg | {"input_size": [3, 32, 32], "license": "mit"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    save_file(module.state_dict(), folder / "model.safetensors")
    return module


def tiny_transformers(architecture, **options):
    kind = getattr(transformers, architecture)
    shape = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
    shape |= {"intermediate_size": 40, "image_size": 32, "patch_size": 8}
    config = kind.config_class(**shape | {"id2label": dict(enumerate(LABELS))} | options)
    return scrambled(kind(config))


def save_transformers(folder, architecture="ViTForImageClassification", side=32, **options):
    module = tiny_transformers(architecture, **options)
    module.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    return module


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"qkv_bias": False, "act_layer": "gelu_tanh"}),
        ("vit_tiny_patch16_224", {"img_size": (24, 44), "dynamic_img_size": False}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "fc_norm": False}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "num_classes": 0}),
        ("vit_tiny_patch16_224", {"fc_norm": True}),
        ("vit_wee_patch16_reg1_gap_256", {}),
        ("deit_tiny_distilled_patch16_224", {}),
        ("deit3_small_patch16_224", {}),
        ("vit_small_patch14_reg4_dinov2", {}),
        ("vit_small_patch14_reg4_dinov2", {"num_classes": 0}),
    ],
)
def test_timm_vits_become_ours_with_the_same_logits(tmp_path, name, options):
    source = tiny_timm(name, **options)
    model = from_timm.convert(source, name)
    assert isinstance(model.network, ViT)
    assert_same_logits(model, source)
    assert_same_logits(reloaded(model, tmp_path), source)


def test_a_distilled_backbone_gives_its_class_token():
    source = tiny_timm("deit_tiny_distilled_patch16_224", num_classes=0)
    model = from_timm.convert(source, "backbone")
    assert_same_logits(model, lambda pixels: source.forward_features(pixels)[:, 0])
    assert model.card.labels == []


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"global_pool": "max"}),
        ("vit_tiny_patch16_224", {"qk_norm": True}),
        ("vit_small_patch16_18x2_224", {}),
        ("vit_base_patch16_xp_224", {}),
    ],
)
def test_vits_with_parts_that_ours_lacks_are_wrapped(name, options):
    source = tiny_timm(name, **options)
    model = from_timm.convert(source, name)
    assert isinstance(model.network, Wrapped)
    assert model.network.module is source


def test_deit_tiny_has_its_published_size():
    model = from_timm.untrained("deit_tiny_patch16_224")
    assert model.parameters == 5_717_416
    assert model.card.synsets[217] == "n02102040"


def test_the_shape_of_vit_base_has_its_published_operation_count():
    with torch.device("meta"):
        network = from_timm.copy_vit(timm.create_model("vit_base_patch16_224"))
    assert round(network.structure.macs(trimmed=False) / 1e9, 1) == 17.6


def test_an_untrained_cnn_is_repeatable_marked_and_keeps_its_signal():
    state = torch.get_rng_state()
    model = from_timm.untrained("test_efficientnet")
    assert torch.equal(torch.get_rng_state(), state)
    assert model.identity() == from_timm.untrained("test_efficientnet").identity()
    assert not model.card.source.pretrained
    assert model.network(torch.randn(2, 3, *model.card.preprocessing.size)).std() > 1e-3


def test_a_source_that_computes_something_else_fails_the_logit_check():
    source = tiny_timm()
    source.blocks[0].attn.register_forward_hook(lambda layer, inputs, output: 1.1 * output)
    with pytest.raises(VitedgeError, match="differs from the source"):
        from_timm.convert(source, "altered")


def test_weights_that_are_not_finite_fail_the_logit_check():
    source = tiny_timm()
    source.norm.bias[0] = torch.nan
    with pytest.raises(VitedgeError, match="not finite"):
        from_timm.convert(source, "ruined")


def test_a_model_for_four_channels_is_refused():
    with pytest.raises(InputError, match="three channels"):
        from_timm.convert(tiny_timm(in_chans=4), "infrared")


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "vit_base_patch32_clip_224"])
def test_a_timm_folder_brings_its_weights_labels_and_licence(tmp_path, name):
    source = save_timm(tmp_path, name)
    model = load_model(tmp_path)
    assert (model.card.labels, model.card.source.licence) == (LABELS, "mit")
    assert_same_logits(model, source)
    assert_same_logits(reloaded(model, tmp_path), source)


def test_a_weights_file_overrides_a_timm_folders_weights_and_classes(tmp_path):
    save_timm(tmp_path, "deit_tiny_distilled_patch16_224")
    source = tiny_timm("deit_tiny_distilled_patch16_224", num_classes=2)
    torch.save(source.state_dict(), tmp_path / "tuned.pth")
    model = load_model(tmp_path, tmp_path / "tuned.pth")
    assert model.card.labels == ["0", "1"]
    assert_same_logits(model, source)


def test_a_timm_cnn_takes_a_weights_file_with_its_own_classes(tmp_path):
    source = timm.create_model("test_resnet", num_classes=4).eval()
    save_file(source.state_dict(), tmp_path / "tuned.safetensors")
    model = load_model("test_resnet", tmp_path / "tuned.safetensors")
    assert isinstance(model.network, Wrapped)
    assert model.card.labels == ["0", "1", "2", "3"]
    assert_same_logits(reloaded(model, tmp_path), source)


def test_a_known_name_without_its_weights_says_how_to_give_them(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(WeightsUnavailableError, match="--weights"):
        load_model("test_resnet.r160_in1k")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": "vit_tiny_patch16_225"}, "Did you mean 'vit_tiny_patch16_224'"),
        ({"model_args": {"no_such_option": 1}}, "no_such_option"),
    ],
)
def test_a_timm_config_that_cannot_be_built_is_refused(tmp_path, changes, message):
    save_timm(tmp_path)
    edit_config(tmp_path, **changes)
    assert message in refusal(tmp_path)
    assert message in refusal(tmp_path, tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("ViTForImageClassification", {}),
        ("ViTForImageClassification", {"qkv_bias": False, "hidden_act": "gelu_new"}),
        ("DeiTForImageClassification", {}),
        ("DeiTForImageClassificationWithTeacher", {}),
    ],
)
def test_hugging_face_classifiers_keep_their_logits_and_labels(tmp_path, architecture, options):
    source = save_transformers(tmp_path, architecture, **options)
    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    model = load_model(tmp_path)
    assert (model.card.labels, model.card.source.licence) == (LABELS, "apache-2.0")
    assert_same_logits(reloaded(model, tmp_path), lambda pixels: source(pixels).logits)


@pytest.mark.parametrize(
    ("architecture", "side"),
    [("ViTModel", 32), ("DeiTModel", 32), ("Dinov2Model", 32), ("Dinov2Model", 24)],
)
def test_hugging_face_backbones_give_their_class_token(tmp_path, architecture, side):
    source = save_transformers(tmp_path, architecture, side)
    model = load_model(tmp_path)
    assert_same_logits(model, lambda pixels: source(pixels).last_hidden_state[:, 0])
    with pytest.raises(InputError, match="has no classifier"):
        model.require_classifier()


@pytest.mark.parametrize(
    "architecture", ["ViTForImageClassification", "DeiTForImageClassificationWithTeacher"]
)
def test_a_weights_file_overrides_a_hugging_face_folders_classes(tmp_path, architecture):
    save_transformers(tmp_path / "base", architecture)
    source = save_transformers(tmp_path / "tuned", architecture, id2label={0: "a", 1: "b"})
    torch.save(source.state_dict(), tmp_path / "tuned.pth")
    for weights in (tmp_path / "tuned" / "model.safetensors", tmp_path / "tuned.pth"):
        model = load_model(tmp_path / "base", weights)
        assert model.card.labels == ["0", "1"]
        assert_same_logits(model, lambda pixels: source(pixels).logits)


def test_a_missing_hugging_face_tensor_is_named_and_not_made_up(tmp_path):
    save_transformers(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["classifier.bias"]
    save_file(tensors, tmp_path / "partial.safetensors")
    assert "'classifier.bias'" in refusal(tmp_path, tmp_path / "partial.safetensors")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3}, "lacks the tensor"),
        ({"intermediate_size": 8}, "cannot be loaded"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"architectures": ["ResNetForImageClassification"]}, "cannot import"),
    ],
)
def test_a_hugging_face_config_that_does_not_fit_is_refused(tmp_path, changes, message):
    save_transformers(tmp_path)
    edit_config(tmp_path, **changes)
    assert message in refusal(tmp_path)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.875}),
        ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.875}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}}),
        ("EfficientNet", {"size": {"height": 32, "width": 32}, "rescale_offset": True}),
        ("MobileNetV2", {}),
        ("Levit", {}),
        ("MobileViT", {"size": {"shortest_edge": 288}}),
    ],
)
def test_each_familys_processor_is_followed(tmp_path, kind, settings):
    theirs = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    theirs.save_pretrained(tmp_path)
    noise = np.random.default_rng(0).integers(256, size=(61, 90, 3), dtype=np.uint8)
    expected = theirs(Image.fromarray(noise))["pixel_values"][0]
    ours, is_bgr = preprocessing_of(*find_processor(str(tmp_path)))
    found = ours.apply(Image.fromarray(noise))
    assert is_bgr == (kind == "MobileViT")
    np.testing.assert_allclose(found[::-1] if is_bgr else found, expected, atol=1e-5)


def test_a_processor_that_does_more_is_refused(tmp_path):
    transformers.DPTImageProcessor(keep_aspect_ratio=True).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="cannot follow the DPT"):
        preprocessing_of(*find_processor(str(tmp_path)))


def test_a_config_cannot_name_a_kernel_to_fetch(tmp_path):
    save_transformers(tmp_path, hidden_act="relu")
    edit_config(tmp_path, attn_implementation="nobody/kernel")
    network = reloaded(load_model(tmp_path), tmp_path).network
    assert network.module.config._attn_implementation == "eager"


def test_a_background_class_shifts_the_synsets():
    names, synsets = name_classes(1001, ["background", *imagenet_classes()[0]])
    assert (synsets[218], len(names)) == ("n02102040", 1001)


def test_a_processor_of_another_size_is_refused(tmp_path):
    save_transformers(tmp_path, side=48)
    assert "(48, 48)" in refusal(tmp_path)


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_a_folders_pickle_with_code_is_refused_and_not_run(tmp_path, save):
    class LeavesAMark:
        def __reduce__(self):
            return shutil.copy, (str(tmp_path / "config.json"), str(tmp_path / "mark"))

    save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"weight": LeavesAMark()}, tmp_path / "pytorch_model.bin")
    assert "weights of" in refusal(tmp_path)
    assert not (tmp_path / "mark").exists()


@pytest.mark.parametrize("save", [save_timm, save_transformers])
def test_a_folders_truncated_weights_are_refused(tmp_path, save):
    save(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "weights of" in refusal(tmp_path)


def test_a_torchvision_vit_becomes_ours_with_the_same_logits():
    source = scrambled(torchvision.models.VisionTransformer(32, 8, 2, 3, 24, 40, num_classes=3))
    published = torchvision.models.ViT_B_16_Weights.DEFAULT
    model = from_torchvision.convert(source, "torchvision:vit_b_16", published, 3)
    assert isinstance(model.network, ViT)
    assert_same_logits(model, source)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("squeezenet1_1", {}),
        ("densenet121", {}),
        # As torchvision builds it for its published weights.
        ("googlenet", {"transform_input": True, "aux_logits": False, "init_weights": False}),
    ],
)
def test_a_torchvision_cnn_takes_a_weights_file_with_its_own_classes(tmp_path, name, options):
    torch.manual_seed(0)
    source = torchvision.models.get_model(name, num_classes=3, **options)
    torch.optim.swa_utils.update_bn([torch.randn(4, 3, 64, 64)], source)
    torch.save(source.eval().state_dict(), tmp_path / "tuned.pth")
    model = load_model(f"torchvision:{name}", tmp_path / "tuned.pth")
    assert model.card.labels == ["0", "1", "2"]
    assert_same_logits(reloaded(model, tmp_path), source)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("deit_tiny_patch16_225", "Did you mean 'deit_tiny_patch16_224'?"),
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'?"),
        ("torchvision:vit_b16", "Did you mean 'vit_b_16'?"),
        ("torchvision:resnet18.BEST", "IMAGENET1K_V1"),
        ("nobody/nothing", "Unknown model"),
        ("runs/last/bundle", "no such folder. Give"),
    ],
)
def test_an_unknown_name_gives_one_plain_message(name, message):
    assert message in refusal(name)


def test_a_path_that_is_no_model_gives_one_plain_message(tmp_path):
    assert "holds no manifest.json or config.json" in refusal(tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "not a JSON object" in refusal(tmp_path)
    assert "--weights" in refusal(tmp_path / "config.json")


@pytest.fixture
def bundle(tmp_path):
    folder = tmp_path / "bundle"
    folder.mkdir()
    save_checkpoint(from_timm.convert(tiny_timm(), "tiny"), folder / "checkpoint")
    weights = "checkpoint/model.safetensors"
    hashes = {weights: hashlib.sha256((folder / weights).read_bytes()).hexdigest()}
    manifest = {"format_version": 1, "labels": [], "preprocessing": {}, "hashes": hashes}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def test_a_bundle_loads_by_its_run_folder_and_takes_no_other_weights(bundle):
    assert load_model(bundle.parent).card.source.name == "tiny"
    assert "Drop --weights" in refusal(bundle, bundle / "checkpoint" / "model.safetensors")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("checkpoint/model.safetensors", "other", "does not match the hash"),
        ("manifest.json", "[]", "damaged"),
        ("manifest.json", '{"format_version": 99}', "Upgrade vitedge"),
        ("manifest.json", '{"format_version": 1}', "`labels`"),
        (
            "manifest.json",
            '{"format_version": 1, "labels": [], "preprocessing": {}, "hashes": null}',
            "`hashes`",
        ),
    ],
)
def test_a_damaged_bundle_is_refused(bundle, file, content, message):
    (bundle / file).write_text(content)
    assert message in refusal(bundle)
