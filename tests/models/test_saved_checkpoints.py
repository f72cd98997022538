"""Checkpoints as people save them, against the model that was saved."""

import json
from types import SimpleNamespace

import onnx
import peft
import pytest
import timm
import torch
import transformers
from huggingface_hub.errors import GatedRepoError
from onnxruntime import quantization
from safetensors.torch import load_file, save_file
from tiny import SIDE, VIT, error, save_timm, scrambled, timm_vit
from torch import nn

import vitedge
from vitedge import InputError
from vitedge.models.framing import Framing
from vitedge.models.importers.common import LUMA
from vitedge.models.loading import load_model
from vitedge.models.spec import ModelSpec

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SHAPE |= {"intermediate_size": 64, "image_size": SIDE}
HALVES = Framing(mean=[0.5], std=[0.5])


def assert_same(model, source, size=(SIDE, SIDE)):
    pixels = torch.randn(4, 3, *size, generator=torch.Generator().manual_seed(0))
    expected = source(pixels)
    assert model.card.preprocessing.size == size
    assert error(model.network(pixels), getattr(expected, "logits", expected)) < 1e-3


def in_grey(module):
    return lambda pixels: module(nn.functional.conv2d(pixels, LUMA[:, :, None, None]))


def hugging_face(folder=None, kind="ViTForImageClassification", **changed):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    module = scrambled(kind(kind.config_class(**SHAPE | changed)))
    if folder:
        module.save_pretrained(folder)
        transformers.ViTImageProcessor(size=SIDE).save_pretrained(folder)
    return module


@pytest.fixture
def architecture(tmp_path):
    return save_timm(tmp_path / "timm", timm_vit(), [], VIT)


def test_the_size_is_read_from_the_position_table(architecture, tmp_path):
    square, oblong = timm_vit(img_size=48), timm_vit(img_size=(24, 40))
    assert_same(load_model(architecture, square.state_dict()), square, (48, 48))
    with pytest.raises(InputError, match=r"15 patches.*--size HEIGHTxWIDTH"):
        load_model(architecture, oblong.state_dict())
    spec = ModelSpec(str(architecture), oblong.state_dict(), framing=Framing(size=(24, 40)))
    assert_same(spec.load(), oblong, (24, 40))
    hugging_face(tmp_path / "hf")
    larger = hugging_face(image_size=48)
    assert_same(load_model(tmp_path / "hf", larger.state_dict()), larger, (48, 48))


def test_one_input_channel_is_given_grey(architecture, tmp_path):
    vit, cnn = timm_vit(in_chans=1), timm.create_model("test_resnet", in_chans=1).eval()
    assert_same(load_model(architecture, vit.state_dict()), in_grey(vit))
    assert_same(
        load_model("test_resnet", cnn.state_dict()), in_grey(cnn.requires_grad_(False)), (160, 160)
    )
    grey = hugging_face(tmp_path / "hf", num_channels=1)
    processor = transformers.ViTImageProcessor(size=SIDE, image_mean=[0.3], image_std=[0.2])
    processor.save_pretrained(tmp_path / "hf")
    assert_same(model := load_model(tmp_path / "hf"), in_grey(grey))
    assert model.card.preprocessing.mean == pytest.approx([0.3] * 3)


@pytest.mark.parametrize("name", ["backbone", "model", "0"])
def test_a_head_beside_a_wrapped_backbone_is_found(architecture, name, caplog):
    whole = nn.Sequential()
    whole.add_module(name, timm_vit(num_classes=0))
    whole.add_module("fc", scrambled(nn.Sequential(nn.Dropout(), nn.Linear(32, 3))))
    assert_same(load_model(architecture, whole.state_dict()), whole)
    assert "the linear layer 'fc.1'" in caplog.text


def test_a_replaced_head_of_transformers_is_found(tmp_path):
    module = hugging_face(tmp_path)
    module.classifier = scrambled(nn.Sequential(nn.Dropout(), nn.Linear(32, 5)))
    module.save_pretrained(tmp_path)
    assert_same(load_model(tmp_path), module)


def test_a_head_that_weights_cannot_settle_says_how_to_give_it(architecture, tmp_path):
    deep = timm_vit()
    deep.head = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))
    after_its_own = nn.ModuleDict({"model": timm_vit(), "fc": nn.Linear(10, 3)})
    normed = {"model": timm_vit(num_classes=0), "bn": nn.BatchNorm1d(32), "fc": nn.Linear(32, 3)}
    for module in (deep, after_its_own, nn.ModuleDict(normed)):
        with pytest.raises(InputError, match=r"layers of its own.*in Python"):
            load_model(architecture, module.state_dict())
    torch.save(after_its_own.state_dict(), tmp_path / "last.pth")
    assert_same(load_model(architecture, tmp_path / "last.pth#model"), after_its_own["model"])


def adapted(module, folder, base, **settings):
    settings = {"r": 2, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings
    module = peft.get_peft_model(module, peft.LoraConfig(**settings)).eval()
    for weights in (each for each in module.parameters() if each.requires_grad):
        weights.requires_grad_(False).add_(0.3 * torch.randn_like(weights))
    module.peft_config["default"].base_model_name_or_path = str(base)
    module.save_pretrained(folder, save_embedding_layers=False)
    return module


def test_an_adapter_is_merged_beside_its_base_or_apart_from_it(tmp_path):
    base, apart = tmp_path / "base", tmp_path / "adapter"
    module = adapted(hugging_face(base), apart, base, use_rslora=True)
    assert_same(load_model(apart), module)
    assert load_model(apart).card.framing_is_assumed
    assert_same(load_model(base, apart / "adapter_model.safetensors"), module)
    module.save_pretrained(base, save_embedding_layers=False)
    assert_same(load_model(base), module)


def test_an_adapter_brings_a_head_for_a_backbone(tmp_path):
    backbone, module = hugging_face(tmp_path / "base", "ViTModel"), hugging_face(num_labels=5)
    module.vit.load_state_dict(backbone.state_dict(), strict=False)
    module = adapted(
        module, tmp_path / "adapter", tmp_path / "base", modules_to_save=["classifier"]
    )
    assert_same(load_model(tmp_path / "adapter"), module)


def test_an_adapters_head_has_its_own_classes(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    adapted(
        hugging_face(base, id2label={0: "cat", 1: "dog"}),
        adapter,
        base,
        modules_to_save=["classifier"],
    )
    assert load_model(adapter).card.labels == ["0", "1"]
    own = {"id2label": {0: "rust", 1: "dent"}, "problem_type": "multi_label_classification"}
    transformers.ViTConfig(**SHAPE | own).save_pretrained(adapter)
    card = load_model(adapter).card
    assert (card.labels, card.output_kind) == (["rust", "dent"], "multi-label")


def test_an_adapter_from_an_older_transformers_has_other_names(tmp_path):
    module = adapted(hugging_face(tmp_path), tmp_path, tmp_path)
    file, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    names = {
        "vit.layers": "vit.encoder.layer",
        "q_proj": "attention.query",
        "v_proj": "attention.value",
    }
    tensors = load_file(file)
    for new, old in names.items():
        tensors = {key.replace(new, old): tensor.clone() for key, tensor in tensors.items()}
    save_file(tensors, file)
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"target_modules": ["query", "value"]})
    )
    assert_same(load_model(tmp_path), module)


def test_an_adapter_of_timm_is_merged_and_one_that_does_not_fit_is_refused(architecture, tmp_path):
    save_timm(architecture, timm_vit(), list("abcdefghij"), VIT)
    module = adapted(timm_vit(), tmp_path / "adapter", "", target_modules=["qkv"])
    assert_same(load_model(architecture, tmp_path / "adapter"), module)
    with pytest.raises(InputError, match="does not name a usable base"):
        load_model(tmp_path / "adapter")
    with pytest.raises(InputError, match="lora_alpha"):
        load_model(architecture, module.state_dict())
    adapted(timm_vit(depth=5), tmp_path / "deeper", "", target_modules=["qkv"])
    with pytest.raises(InputError, match="does not fit its base"):
        load_model(architecture, tmp_path / "deeper")


def test_a_checkpoint_with_no_processor_takes_the_runs_or_the_users(tmp_path):
    module = hugging_face()
    module.save_pretrained(folder := tmp_path / "checkpoint-20")
    with pytest.raises(InputError, match="--mean, --std and --resize"):
        load_model(folder)
    assert_same(ModelSpec(str(folder), framing=HALVES).load(), module)
    transformers.ViTImageProcessor(size=SIDE, image_mean=[0.1] * 3).save_pretrained(tmp_path)
    card = load_model(folder).card
    assert card.preprocessing.mean == pytest.approx([0.1] * 3) and not card.framing_is_assumed


def test_what_is_assumed_is_said_as_the_flags_that_would_give_it(architecture, tmp_path, run):
    torch.save(timm_vit().state_dict(), weights := tmp_path / "mine.pth")
    said = run(
        "export", architecture, "--weights", weights, "--std", "0.25", "--out", tmp_path / "a"
    )
    [warning] = vitedge.load_results(tmp_path / "a").warnings
    flags = warning.split("assumed: ")[1].split(". If")[0].split()
    assert flags[::2] == ["--resize", "--filter", "--mean"] and "is assumed" in said.err
    run(
        "export",
        architecture,
        "--weights",
        weights,
        "--std",
        "0.25",
        *flags,
        "--out",
        tmp_path / "b",
    )
    assert not vitedge.load_results(tmp_path / "b").warnings
    assert (
        load_model(tmp_path / "a").card.preprocessing
        == load_model(tmp_path / "b").card.preprocessing
    )


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"num_labels": 1}, "binary"),
        ({"problem_type": "multi_label_classification"}, "multi-label"),
    ],
)
def test_the_config_says_what_the_outputs_are(tmp_path, settings, kind):
    hugging_face(tmp_path, **settings)
    assert load_model(tmp_path).card.output_kind == kind


def test_regression_is_refused_by_name(tmp_path, run):
    hugging_face(tmp_path / "m", num_labels=1, problem_type="regression")
    for more in ([], ["--output", "regression"]):
        done = run("export", tmp_path / "m", *more, "--out", tmp_path / "out")
        assert done.code == 2 and "regression" in done.err and "does not support" in done.err
    assert run("export", tmp_path / "m", "--output", "binary", "--out", tmp_path / "out").code == 0


class AsTensorFlowHasIt(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, pixels):
        return pixels * 2, self.network(pixels.permute(0, 3, 1, 2)).softmax(1)


@pytest.mark.filterwarnings("ignore")
def test_an_onnx_file_is_timed_scored_and_used_as_a_baseline(vit_folder, colours, tmp_path):
    model, file = load_model(vit_folder), tmp_path / "theirs.onnx"
    blank = torch.zeros(1, SIDE, SIDE, 3)
    torch.onnx.export(AsTensorFlowHasIt(model.network).eval(), (blank,), file, dynamo=False)
    stored = onnx.load(file)
    framing = {"mean": [0.5], "std": [0.5], "resize": "crop:0.9", "filter": "bicubic"}
    own = vitedge.evaluate(vit_folder, colours)
    found = vitedge.evaluate(file, colours, labels=model.card.labels, **framing)
    assert (found.top1, found.warnings) == (own.top1, [])
    assert found.calibration_error == pytest.approx(own.calibration_error, abs=0.01)
    assert vitedge.benchmark(file, runs=5)[0].latency_ms.p50 > 0
    with pytest.raises(InputError, match="one image at a time"):
        vitedge.benchmark(file, batch_size=2)
    with pytest.raises(InputError, match="can only be timed"):
        vitedge.compress(file, colours, tmp_path / "run")
    vitedge.export_model(file, tmp_path / "named", labels=model.card.labels[::-1], **framing)
    with pytest.raises(InputError, match="one image at a time"):
        vitedge.benchmark(tmp_path / "named", batch_size=2)
    options = {
        "recipe": "int8",
        "baselines": [str(file), str(tmp_path / "named")],
        "analysis": False,
    }
    results = vitedge.compress(vit_folder, colours, tmp_path / "run", **options)
    assert results.variant("theirs").top1 == own.top1 > results.variant("theirs-2").top1
    assert results.variant("theirs").gmacs is None and onnx.load(file) == stored
    assert any("the original's classes and preprocessing" in each for each in results.warnings)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", quantization.QuantFormat)
def test_a_quantized_onnx_file_loses_its_last_sigmoid_too(form, tmp_path):
    torch.manual_seed(0)
    pixels = torch.randn(16, 3, 4, 4)
    network = scrambled(nn.Sequential(nn.Flatten(), nn.Linear(48, 1), nn.Sigmoid()))
    torch.onnx.export(network, (pixels[:1],), tmp_path / "a.onnx", input_names=["x"], dynamo=False)
    feeds = iter([*({"x": each[None].numpy()} for each in pixels), None])
    reader = SimpleNamespace(get_next=lambda: next(feeds))
    quantization.quantize_static(
        tmp_path / "a.onnx", tmp_path / "b.onnx", reader, form, reduce_range=True
    )
    vitedge.export_model(tmp_path / "b.onnx", tmp_path / "out")
    assert error(vitedge.load_model(tmp_path / "out")(pixels), network[:2](pixels)) < 0.1


@pytest.mark.parametrize(
    ("problem", "kind"), [("multi_label_classification", "multi-label"), ("regression", "classes")]
)
def test_a_timm_model_that_transformers_saved_keeps_its_problem_type(
    vit_folder, tmp_path, problem, kind
):
    saved = transformers.AutoModelForImageClassification.from_pretrained(
        vit_folder, problem_type=problem
    )
    saved.save_pretrained(tmp_path)
    card = load_model(tmp_path).card
    assert (card.output_kind, card.is_regression) == (kind, problem == "regression")


@pytest.mark.parametrize("file", ["adapter_model.safetensors", "adapter_model.bin"])
def test_a_cached_adapter_of_the_hub_loads_offline_even_beside_a_config(file, tmp_path):
    repository, commit = tmp_path / "no-models/models--me--lora", "0" * 40
    base, snapshot = tmp_path / "base", repository / "snapshots" / commit
    module = adapted(hugging_face(base), snapshot, base)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    tensors = load_file(stored := snapshot / "adapter_model.safetensors")
    if file != stored.name:
        stored.unlink(), torch.save(tensors, snapshot / file)
        (snapshot / "config.json").write_bytes((base / "config.json").read_bytes())
    assert_same(load_model("me/lora"), module)


def test_a_gated_model_and_one_that_its_library_fails_on_are_told_of(monkeypatch, architecture):
    def gated(*_):
        raise GatedRepoError.__new__(GatedRepoError)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", gated)
    with pytest.raises(InputError, match="Accept its terms"):
        load_model("me/gated")
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: {}["part"])
    with pytest.raises(InputError, match=r"cannot be imported \(KeyError"):
        load_model(architecture)
