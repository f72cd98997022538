"""A user's own `nn.Module`. What is made of it must give its outputs, in PyTorch and in ONNX."""

import copy

import peft
import pytest
import timm
import torch
import torchvision
import transformers
from tiny import SIDE, compressed, error, exported, pixels_of, scrambled, separable, timm_vit
from torch import nn
from torch.nn import functional

from vitedge import InputError
from vitedge.deploy.targets import find_target
from vitedge.models.importers import from_module
from vitedge.models.importers.common import LUMA
from vitedge.models.model import load_checkpoint, save_checkpoint
from vitedge.models.vit import ViT
from vitedge.models.wrapped import Wrapped
from vitedge.pipeline.build import check_model_and_recipe
from vitedge.pipeline.recipe import Recipe
from vitedge.training.problem import Problem
from vitedge.training.settings import Effort
from vitedge.training.teach import teach

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
SHAPE |= {"intermediate_size": 64, "image_size": SIDE}
PIXELS = torch.randn(6, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(1))
PIXELS += PIXELS[:, :, :1, :1].clone()


class Own(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, pixels):
        return self.run(self, pixels)


def with_head(vit, head):
    vit.head = head
    return vit


def mlp(*between):
    return nn.Sequential(nn.Dropout(), nn.Linear(32, 16), *between, nn.Linear(16, 3))


def hugging_face(name, **more):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**SHAPE | more))


def from_torchvision():
    vit = torchvision.models.VisionTransformer(SIDE, 8, 2, 2, 32, 64)
    vit.heads = mlp(nn.SiLU())
    return vit


VITS = {
    "plain": lambda: timm_vit(),
    "another linear head": lambda: with_head(timm_vit(), nn.Linear(32, 3, bias=False)),
    "an MLP head": lambda: with_head(timm_vit(), mlp(nn.BatchNorm1d(16), nn.ReLU(inplace=True))),
    "averaged": lambda: with_head(timm_vit(global_pool="avg"), mlp(nn.LayerNorm(16), nn.GELU())),
    "distilled": lambda: timm_vit("deit_tiny_distilled_patch16_224"),
    "torchvision": from_torchvision,
    "parallel": lambda: nn.DataParallel(
        nn.Sequential(timm_vit(num_classes=0), mlp(nn.Hardswish()))
    ),
    "normalising": lambda: Own(
        lambda self, x: self.fc(functional.leaky_relu(self.vit((x.flip(1) - 0.4) / 0.3), 0.2)) / 2,
        vit=timm_vit(num_classes=0),
        fc=nn.Linear(32, 3),
    ),
    "turning its pixels grey": lambda: Own(
        lambda self, x: self.vit(x.mean(1, keepdim=True)), vit=timm_vit(in_chans=1)
    ),
    "a classifier of transformers": lambda: hugging_face("Dinov2ForImageClassification"),
    "its pooler": lambda: Own(
        lambda self, x: self.fc(self.vit(pixel_values=x).pooler_output),
        vit=hugging_face("ViTModel"),
        fc=nn.Linear(32, 3),
    ),
    "the mean of all tokens": lambda: Own(
        lambda self, x: self.fc(self.vit(x).last_hidden_state.mean(1)),
        vit=hugging_face("DeiTModel"),
        fc=nn.Linear(32, 3),
    ),
}


def built(make):
    torch.manual_seed(0)
    return scrambled(make(), spread=0.1)


def outputs_of(module, pixels=PIXELS):
    found = module(pixels)
    return getattr(found, "logits", found)


@pytest.mark.slow
@pytest.mark.parametrize("name", VITS)
def test_a_vit_is_recognised_whatever_is_around_it(name, tmp_path):
    module = built(VITS[name])
    model = from_module.load(module, None, None)
    assert isinstance(model.network, ViT)
    save_checkpoint(model, tmp_path / "saved")
    found = exported(load_checkpoint(tmp_path / "saved"), tmp_path)(PIXELS)
    assert error(found, outputs_of(module)) < 1e-3


@pytest.mark.slow
def test_a_head_of_its_own_survives_the_passes_and_goes_with_a_new_one(images, tmp_path):
    module = built(VITS["an MLP head"])
    steps = {"reduce_tokens": {"keep": 0.9}}, {"prune_mlp": {"ratio": 0.1}}, {"quantize": {}}
    model = compressed(from_module.load(module, None, None), images, *steps, {"qat": {"epochs": 1}})
    assert len(model.vit.neck) == 2 and "head" in model.vit.structure.layer_names
    assert error(exported(model, tmp_path)(PIXELS), model.network(PIXELS)) < 0.1
    model = from_module.load(module, None, None)
    model.card.labels = ["red", "green", "blue"]
    assert not compressed(model, images, {"fit_head": {}}, labelled=images).vit.neck


def test_the_module_is_left_as_it_was():
    module = built(VITS["an MLP head"]).train().requires_grad_().double()
    before, seed = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    model = from_module.load(module, None, None)
    for weights in model.network.parameters():
        weights.zero_()
    torch.testing.assert_close(module.state_dict(), before, atol=0, rtol=0)
    assert all(part.training and not part._forward_pre_hooks for part in module.modules())
    assert module.pos_embed.requires_grad and torch.equal(torch.get_rng_state(), seed)


@pytest.mark.parametrize(
    ("ending", "width", "kind"),
    [
        (torch.sigmoid, 1, "binary"),
        (lambda x: x.squeeze(1), 1, "binary"),
        (torch.sigmoid, 4, "multi-label"),
        (lambda x: x.log_softmax(1), 4, "classes"),
        (functional.normalize, 4, "embedding"),
    ],
)
@pytest.mark.parametrize("is_vit", [True, False])
def test_its_last_step_says_what_its_outputs_are(ending, width, kind, is_vit):
    body = timm_vit(num_classes=width) if is_vit else small_cnn(width)
    model = from_module.load(
        Own(lambda self, x: ending(self.body(x)), body=body), None, (SIDE,) * 2
    )
    expected = ending(body(PIXELS)) if kind == "embedding" else body(PIXELS)
    assert model.card.output_kind == kind and error(model.network(PIXELS), expected) < 1e-3


def small_cnn(outputs=3, channels=3):
    torch.manual_seed(0)
    stem = (
        nn.Conv2d(channels, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3, 2),
        nn.SiLU(),
    )
    pool = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout()
    return scrambled(nn.Sequential(*stem, *pool, nn.Linear(16, outputs)))


@pytest.mark.parametrize("make", [lambda: timm_vit(in_chans=1), lambda: small_cnn(channels=1)])
def test_one_that_takes_grey_is_given_it(make):
    module = make()
    expected = module(functional.conv2d(PIXELS, LUMA[:, :, None, None]))
    assert error(from_module.load(module, None, (SIDE, SIDE)).network(PIXELS), expected) < 1e-3


def test_a_cnn_of_a_library_stays_that_architecture():
    from_timm = timm.create_model("test_resnet")
    from_timm.fc = nn.Sequential(nn.Dropout(), nn.Linear(from_timm.num_features, 3))
    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}
    resnet = transformers.ResNetForImageClassification(transformers.ResNetConfig(**stages))
    shuffle = torchvision.models.shufflenet_v2_x0_5(num_classes=3)
    wrapper = Own(lambda self, x: self.backbone(x), backbone=from_timm)
    for library, module in {
        "timm": wrapper,
        "transformers": resnet,
        "torchvision": shuffle,
    }.items():
        model = from_module.load(scrambled(module, spread=0.05), None, (SIDE, SIDE))
        assert model.network.structure.library == library
        assert error(model.network(PIXELS), outputs_of(module)) < 1e-3


@pytest.mark.slow
def test_a_backbone_or_a_clip_model_is_an_embedding():
    cnn = scrambled(torchvision.models.shufflenet_v2_x0_5(), spread=0.05)
    cnn.fc = nn.Identity()
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.CLIPConfig(vision_config=SHAPE, text_config=text, projection_dim=12)
    clip, dino = scrambled(transformers.CLIPModel(config)), scrambled(hugging_face("Dinov2Model"))
    expected = (
        cnn(PIXELS),
        clip.get_image_features(PIXELS).pooler_output,
        dino(PIXELS).pooler_output,
    )
    for module, embeddings in zip((cnn, clip, dino), expected, strict=True):
        model = from_module.load(module, None, (SIDE, SIDE))
        assert model.card.output_kind == "embedding" and isinstance(model.network, ViT) == (
            module is not cnn
        )
        assert error(model.network(PIXELS), embeddings) < 1e-3


def test_any_other_module_trains_resizes_and_quantizes_as_its_graph(images, colours, tmp_path):
    model = from_module.load(small_cnn(), None, (SIDE, SIDE))
    first = model.network.module.layers[0].weight.clone()
    model.reset_head(["red", "green", "blue"])
    # With no early stop: the head alone tells these colours, so that would keep the first weights.
    teach(model, Problem(labelled=images), Effort(epochs=2, learning_rate=0.01), "own")
    assert not torch.equal(model.network.module.layers[0].weight, first)
    model = compressed(model, images, {"resize": {"size": 24}}, {"fit_head": {}}, labelled=images)
    pixels = pixels_of(model, colours / "val")
    expected = model.network(pixels)
    save_checkpoint(model, tmp_path / "saved")
    model = load_checkpoint(tmp_path / "saved")
    assert error(exported(model, tmp_path)(pixels), expected) < 1e-3
    rounding = {"quantize": {"prefer": "size", "float_layers": ["layers.0"]}}
    assert compressed(model, images, rounding).precision == "int8"
    assert 0 < error(exported(model, tmp_path)(pixels), expected) < 0.1


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_taken_as_its_graph_unless_it_branches(tmp_path):
    cnn, vit = small_cnn().eval(), timm_vit(depth=1).eval()
    for module, scripted in ((cnn, torch.jit.script(cnn)), (vit, torch.jit.trace(vit, PIXELS))):
        model = from_module.load(scripted, None, (SIDE, SIDE))
        assert error(exported(model, tmp_path)(PIXELS), module(PIXELS)) < 1e-3
        assert model.card.source.name == type(module).__name__
    with pytest.raises(InputError, match="TorchScript with loops or branches"):
        from_module.load(torch.jit.script(vit), None, (SIDE, SIDE))


def test_a_vit_that_cannot_be_held_is_traced_with_a_reason(caplog):
    module = Own(lambda self, x: self.vit(x).cumsum(1), vit=timm_vit(depth=1))
    model = from_module.load(module, None, None)
    assert isinstance(model.network, Wrapped) and "its head calls `cumsum`" in caplog.text
    assert error(model.network(PIXELS), module(PIXELS)) < 1e-3


def test_weights_and_adapters_are_applied_to_the_copy():
    trained = Own(lambda self, x: self.model(x), model=scrambled(timm_vit(), seed=5))
    blank = Own(trained.run, model=timm_vit())
    assert (
        error(from_module.load(blank, trained.state_dict(), None).network(PIXELS), trained(PIXELS))
        < 1e-3
    )
    adapted = scrambled(peft.get_peft_model(timm_vit(), peft.LoraConfig(target_modules=["qkv"])))
    model = from_module.load(adapted, None, None)
    assert isinstance(model.network, ViT) and error(model.network(PIXELS), adapted(PIXELS)) < 1e-3
    assert any("lora_" in name for name in adapted.state_dict())
    trained.register_buffer("mean", torch.ones(3))
    for module in (trained, adapted):
        model = from_module.load(module, module.state_dict(), (SIDE // 2, SIDE // 2))
        assert error(model.network(PIXELS), module(PIXELS)) < 1e-3


@pytest.mark.parametrize(
    ("module", "size", "said"),
    [
        (nn.Flatten(2), (8, 8), "for detection"),
        (Own(lambda self, x: (x.mean((2, 3)), self.net(x)), net=small_cnn()), (8, 8), "2 outputs"),
        (
            Own(lambda self, x: self.net(x).softmax(1)[:, 1], net=small_cnn()),
            (8, 8),
            "all of its logits",
        ),
        (small_cnn(), None, "Nothing says what size"),
        (nn.Linear(5, 2), (8, 8), "does not run on a batch of images of 8 x 8"),
        (
            Own(lambda self, x: self.net(x).argmax(1), net=small_cnn()),
            (8, 8),
            "does not give logits",
        ),
        (
            Own(lambda self, x: self.net(x if x.any() else x + 1), net=small_cnn()),
            (8, 8),
            "once it is traced",
        ),
    ],
)
def test_what_cannot_be_taken_is_refused_by_name(module, size, said):
    with pytest.raises(InputError, match=said):
        from_module.load(module, None, size)


@pytest.mark.parametrize("target", ["cuda", "torch-tensorrt"])
def test_a_traced_module_is_refused_where_it_would_be_captured(target):
    model = from_module.load(separable(nn.ReLU), None, (SIDE, SIDE))
    with pytest.raises(InputError, match="Use --target onnxruntime-cuda"):
        check_model_and_recipe(model, Recipe("none"), find_target(target))
