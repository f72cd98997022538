"""The model families that vitedge takes, as tiny instances. Run it to print the docs' table."""

from dataclasses import dataclass, field
from functools import partial

import timm
import torch
import transformers
from safetensors.torch import save_file
from tiny import SIDE, VIT, save_timm, scrambled
from torchvision import models
from torchvision.models.convnext import CNBlockConfig
from torchvision.models.efficientnet import MBConvConfig
from torchvision.models.resnet import BasicBlock

FOR_ANY = {"fit_head", "teach", "distill", "quantize", "qat", "shrink"}
FOR_VITS = {"drop_blocks", "reduce_tokens", "low_rank", "quantize_weights"}
PRUNING = {"prune_heads", "prune_mlp"}
TAKES = {
    "vit": FOR_ANY | FOR_VITS | PRUNING | {"resize"},
    "swin": FOR_ANY | PRUNING | {"resize"},
    "fixed swin": FOR_ANY | PRUNING,
    "fixed": FOR_ANY,
    "cnn": FOR_ANY | {"resize"},
}
CLASSES = 5


@dataclass(frozen=True)
class Family:
    """`save` writes an instance, and gives what `load_model` takes and the source's own output."""

    title: str
    kind: str
    name: str
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.library}-{self.title}".replace(" ", "_")


class Timm(Family):
    library = "timm"

    def save(self, folder):
        arguments = (VIT if self.name.startswith(("vit", "deit")) else {}) | self.options
        module = _settled(timm.create_model(self.name, num_classes=CLASSES, **arguments))
        side = arguments.get("img_size", SIDE)
        save_timm(folder, module, list("abcde"), arguments, side if isinstance(side, int) else SIDE)
        return [folder], module


class HuggingFace(Family):
    library = "Hugging Face"

    def save(self, folder):
        kind, options = getattr(transformers, self.name), dict(self.options)
        processor = options.pop("processor", "ViT")
        module = _settled(kind(kind.config_class(num_labels=CLASSES, **options)))
        module.save_pretrained(folder)
        sizes = {"size": {"height": SIDE, "width": SIDE}}
        if processor in ("Bit", "CLIP", "ConvNext", "Levit", "MobileNetV2", "MobileViT"):
            sizes = {"size": {"shortest_edge": SIDE}, "crop_size": sizes["size"]}
        getattr(transformers, f"{processor}ImageProcessor")(**sizes).save_pretrained(folder)
        tower = module.get_image_features if self.name in ("CLIPModel", "SiglipModel") else module

        def output(pixels):
            found = tower(pixels.flip(1) if processor == "MobileViT" else pixels)
            return found.logits if "logits" in found else found.pooler_output.flatten(1)

        return [folder], output


class Torchvision(Family):
    library = "torchvision"

    def save(self, folder):
        module = _settled(tiny_torchvision(self.name, num_classes=CLASSES))
        save_file(module.state_dict(), folder / "weights.safetensors")
        return [f"torchvision:{self.name}", folder / "weights.safetensors"], module


def tiny_torchvision(name, num_classes, **_):
    """In place of `get_model`, whose architectures all have their full size."""
    inverted = [MBConvConfig(1, 3, 1, 8, 8, 1), MBConvConfig(4, 3, 2, 8, 16, 2)]
    return {
        "vit_b_32": partial(models.VisionTransformer, 224, 32, 3, 4, 32, 64),
        "swin_t": partial(models.SwinTransformer, [4, 4], 8, [2, 2], [2, 4], [3, 3]),
        "convnext_tiny": partial(
            models.ConvNeXt, [CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)]
        ),
        "resnet18": _narrow_resnet,
        "mobilenet_v2": partial(
            models.MobileNetV2, inverted_residual_setting=[[1, 8, 1, 1], [4, 16, 2, 2]]
        ),
        "mobilenet_v3_small": partial(models.mobilenet_v3_small, width_mult=0.25),
        "efficientnet_b0": partial(models.EfficientNet, inverted, 0.0),
    }[name](num_classes=num_classes)


def _narrow_resnet(num_classes):
    module = models.ResNet(BasicBlock, [1, 1, 1, 1], num_classes)
    module.layer3 = module.layer4 = torch.nn.Identity()
    module.fc = torch.nn.Linear(128, num_classes)
    return module


def _settled(module):
    """A deep CNN with random weights is chaotic, unless its units mostly stay on."""
    scrambled(module, spread=0.1)
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm1d | torch.nn.BatchNorm2d):
            layer.weight.uniform_(0.4, 0.6)
            layer.bias += 1
            layer.momentum = 1.0
            layer.train()
    blotches = torch.randn(64, 3, 1, 1) + 0.5 * torch.randn(64, 3, 8, 8)
    if any(layer.training for layer in module.modules()):
        module(torch.nn.functional.interpolate(blotches, SIDE, mode="bicubic"))
    return module.eval()


SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SHAPE |= {"intermediate_size": 64, "image_size": SIDE, "patch_size": 8}
DINO = SHAPE | {"image_size": 48, "processor": "Bit"}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
CLIP = {"vision_config": SHAPE, "text_config": TEXT, "processor": "CLIP"}
SIGLIP = {"vision_config": SHAPE, "text_config": TEXT, "processor": "Siglip"}
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [2, 4], "window_size": 4}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1], "processor": "ConvNext"}
EFFICIENT = {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320}
MOBILE_VIT = {"hidden_sizes": [16] * 3, "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32]}
MOBILE_VIT |= {"expand_ratio": 2.0, "output_stride": 16, "processor": "MobileViT"}
LINEAR_ATTENTION = {"widths": [8, 8, 16, 16, 32], "depths": [1] * 5, "head_dim": 8}
LINEAR_ATTENTION |= {"head_widths": [32, 32]}
CASCADED = {"embed_dim": [16, 32, 32], "depth": [1] * 3, "num_heads": [2] * 3, "img_size": SIDE}
FAST_VIT = {"layers": [1] * 4, "embed_dims": [16, 16, 32, 32]}
TINY_VIT = {"embed_dims": [16, 16, 32, 32], "depths": [1] * 4, "num_heads": [2] * 4}
TINY_VIT |= {"window_sizes": [2] * 4}
LEVIT = {"embed_dim": [64, 64, 64], "key_dim": 8, "num_heads": [2] * 3, "depth": [1] * 3}
HF_LEVIT = {"hidden_sizes": [64, 64, 64], "key_dim": [8] * 3, "num_attention_heads": [2] * 3}
HF_LEVIT |= {"depths": [1] * 3, "image_size": SIDE, "processor": "Levit"}

# These cannot be made shallow, and fifty untrained layers amplify any rounding without bound.
# Their INT8 is therefore checked layer by layer, and on real weights in `reference_figures.yaml`.
FULL_DEPTH = {
    *("mobilenetv2_035", "mobilenetv3_small_050", "mobilenetv4_conv_small_035"),
    *("mobilenet_v3_small", "mobilevit_xxs", "MobileNetV2ForImageClassification"),
    *("EfficientNetForImageClassification", "MobileViTForImageClassification"),
    "efficientvit_m0",
}
# Untrained, these pool nearly the same features from every image, so their heads amplify noise.
FAINT_SIGNAL = {"efficientvit_b0", "fastvit_sa12", "tiny_vit_5m_224", "levit_128s"}
FAINT_SIGNAL |= {"LevitForImageClassificationWithTeacher"}
FAMILIES = [
    Timm("ViT", "vit", "vit_tiny_patch16_224", {"img_size": [32, 48], "patch_size": 16}),
    HuggingFace("ViT", "vit", "ViTForImageClassification", SHAPE),
    Torchvision("ViT", "vit", "vit_b_32"),
    Timm("DeiT", "vit", "deit_tiny_patch16_224"),
    HuggingFace("DeiT", "vit", "DeiTForImageClassification", SHAPE),
    Timm("Distilled DeiT", "vit", "deit_tiny_distilled_patch16_224"),
    HuggingFace("Distilled DeiT", "vit", "DeiTForImageClassificationWithTeacher", SHAPE),
    Timm("DeiT III", "vit", "deit3_small_patch16_224"),
    Timm("DINOv2", "vit", "vit_small_patch14_dinov2", {"img_size": 42, "patch_size": 14}),
    HuggingFace("DINOv2", "vit", "Dinov2ForImageClassification", DINO),
    Timm("DINOv2 with registers", "vit", "vit_small_patch14_reg4_dinov2"),
    HuggingFace("DINOv2 with registers", "vit", "Dinov2WithRegistersModel", DINO),
    Timm("CLIP image tower", "vit", "vit_base_patch32_clip_quickgelu_224"),
    HuggingFace("CLIP image tower", "vit", "CLIPModel", CLIP),
    Timm("SigLIP image tower", "vit", "vit_base_patch16_siglip_224"),
    HuggingFace("SigLIP image tower", "vit", "SiglipModel", SIGLIP),
    Timm("Average-pooled ViT", "vit", "vit_tiny_patch16_224", {"global_pool": "avg"}),
    HuggingFace("Average-pooled ViT", "vit", "CLIPForImageClassification", CLIP),
    Timm("ViT with no class token", "vit", "vit_medium_patch16_gap_256"),
    Timm("Swin", "fixed swin", "swin_tiny_patch4_window7_224", SWIN | {"img_size": SIDE}),
    HuggingFace("Swin", "swin", "SwinForImageClassification", SWIN | {"image_size": SIDE}),
    Torchvision("Swin", "swin", "swin_t"),
    Timm("ConvNeXt", "cnn", "test_convnext"),
    HuggingFace("ConvNeXt", "cnn", "ConvNextForImageClassification", STAGES | {"num_stages": 2}),
    Torchvision("ConvNeXt", "cnn", "convnext_tiny"),
    Timm("ResNet", "cnn", "test_resnet"),
    HuggingFace("ResNet", "cnn", "ResNetModel", STAGES | {"embedding_size": 8}),
    Torchvision("ResNet", "cnn", "resnet18"),
    Timm("MobileNetV2", "cnn", "mobilenetv2_035"),
    HuggingFace(
        "MobileNetV2",
        "cnn",
        "MobileNetV2ForImageClassification",
        {"depth_multiplier": 0.25, "processor": "MobileNetV2"},
    ),
    Torchvision("MobileNetV2", "cnn", "mobilenet_v2"),
    Timm("MobileNetV3", "cnn", "mobilenetv3_small_050"),
    Torchvision("MobileNetV3", "cnn", "mobilenet_v3_small"),
    Timm("MobileNetV4", "cnn", "mobilenetv4_conv_small_035"),
    Timm("EfficientNet", "cnn", "test_efficientnet"),
    HuggingFace(
        "EfficientNet",
        "cnn",
        "EfficientNetForImageClassification",
        EFFICIENT | {"processor": "EfficientNet"},
    ),
    Torchvision("EfficientNet", "cnn", "efficientnet_b0"),
    Timm("MobileViT", "cnn", "mobilevit_xxs"),
    HuggingFace("MobileViT", "cnn", "MobileViTForImageClassification", MOBILE_VIT),
    Timm("EfficientViT (MIT)", "cnn", "efficientvit_b0", LINEAR_ATTENTION),
    Timm("EfficientViT (Microsoft)", "cnn", "efficientvit_m0", CASCADED),
    Timm("FastViT", "cnn", "fastvit_sa12", FAST_VIT),
    Timm("TinyViT", "cnn", "tiny_vit_5m_224", TINY_VIT),
    Timm("LeViT", "fixed", "levit_128s", LEVIT | {"img_size": SIDE}),
    HuggingFace("LeViT", "fixed", "LevitForImageClassificationWithTeacher", HF_LEVIT),
    Timm("ViT with other parts", "fixed", "vit_tiny_patch16_224", {"qk_norm": True}),
    HuggingFace(
        "ViT with other parts", "fixed", "ViTForImageClassification", SHAPE | {"hidden_act": "relu"}
    ),
]


def support_table():
    columns = {"`resize`": {"resize"}, "Pruning": PRUNING, "The passes for ViTs": FOR_VITS}
    rows = [["Family", "From", *columns], ["---"] * (2 + len(columns))]
    for title in dict.fromkeys(family.title for family in FAMILIES):
        own = [family for family in FAMILIES if family.title == title]
        rows.append([title, ", ".join(family.library for family in own)])
        for passes in columns.values():
            lacking = [family.library for family in own if not passes <= TAKES[family.kind]]
            partly = f"not from {', '.join(lacking)}" if len(lacking) < len(own) else "no"
            rows[-1].append(partly if lacking else "yes")
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    print(support_table(), end="")
