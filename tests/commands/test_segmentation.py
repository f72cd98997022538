"""Segmenting, through every command."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from sklearn.metrics import jaccard_score
from tiny import SCENE_CLASSES, pass_names, scene, write_scenes
from torch import nn
from torch.nn import functional
from torchvision import transforms

import vitedge

QUICK = {"baselines": ["none"], "analysis": False}


def pixels_of(run, scenes):
    """The true and the predicted class of each that is not ignored."""
    found = list(vitedge.predict(run, scenes / "val/images"))
    true = np.ravel([Image.open(scenes / "val/masks" / Path(x.path).name) for x in found])
    return true[true != 255], np.ravel([x.map for x in found])[true != 255]


def test_masks_give_a_segmenter_whose_figures_are_those_of_scikit_learn(segmenter, scenes):
    [found] = vitedge.load_results(segmenter).variants
    expected = 100 * jaccard_score(*pixels_of(segmenter, scenes), average=None)
    assert [(x.label, x.iou) for x in found.classes] == [
        (name, pytest.approx(iou)) for name, iou in zip(SCENE_CLASSES, expected, strict=True)
    ]
    assert (found.metric, found.accuracy) == ("miou", pytest.approx(expected.mean()))
    assert found.accuracy > 80 and found.accuracy_ci[0] < found.accuracy < found.accuracy_ci[1]
    assert vitedge.evaluate(segmenter, scenes).accuracy == found.accuracy
    page = (segmenter / "report.html").read_text()
    assert "IoU" in page and "The hardest images" in page and "100.png" not in page


def test_the_file_is_right_by_itself_and_keeps_the_frames_shape(segmenter):
    session = onnxruntime.InferenceSession(segmenter / "bundle/model.onnx")
    picture, module = scene(7, (101, 77))[0], vitedge.load_model(segmenter)
    [logits] = session.run(
        ["logits"], {"pixels": (pixels := module.transform(picture)[None]).numpy()}
    )
    assert pixels.shape[2:] == (48, 64) and np.allclose(logits, module(pixels), atol=1e-3)
    expected = functional.interpolate(torch.from_numpy(logits), (77, 101), mode="bilinear")
    assert np.array_equal(vitedge.Predictor(segmenter)(picture).map, expected[0].argmax(0))


def test_the_bundle_writes_a_palette_png(segmenter, tmp_path):
    (picture := scene(7)[0]).save(frame := tmp_path / "frame.png")
    command = [sys.executable, segmenter / "bundle/predict.py", "--json", "--maps", tmp_path / "m"]
    found = json.loads(subprocess.check_output([*command, frame]))
    written, classes = Image.open(found["map"]), vitedge.Predictor(segmenter)(picture).map
    assert set(found) == {"path", "areas", "map"} and written.mode == "P"
    assert np.array_equal(written, classes)
    assert found["areas"]["disc"] == pytest.approx((classes == 1).mean())


def test_it_is_benchmarked_and_inspected(run, segmenter):
    assert vitedge.benchmark(segmenter, runs=4)[0].latency_ms.p50 > 0
    done = run("inspect", segmenter)
    assert done.code == 0 and "3 classes, 48 x 64 px" in done.said


def test_a_probe_learns_one_object_on_photos_of_many_sizes(run, vit_folder, tmp_path):
    for seed in range(30):
        size = 40 + 3 * seed, 90 - seed
        write_scenes(
            tmp_path / "data", [seed], lambda x: Image.fromarray(255 * np.uint8(x == 1)), size=size
        )
    flags = "--data", tmp_path / "data", "--mode", "probe", "--out", tmp_path / "out"
    done = run("finetune", vit_folder, *flags)
    assert done.code == 0 and "mIoU" in done.said and "object" in done.said
    assert vitedge.load_results(tmp_path / "out").variants[0].classes[1].iou > 60


def test_what_a_segmenter_cannot_do_is_refused(
    run, segmenter, vit_folder, scenes, colours, tmp_path
):
    out, data = ("--out", tmp_path / "out"), ("--data", scenes)
    assert "Start from the original" in run("finetune", segmenter, "--data", colours, *out).err
    assert "no images with masks" in run("evaluate", segmenter, "--data", colours).err
    assert "no class for each pixel" in run("compress", vit_folder, *data, *out).err
    assert "gives no map" in run("compress", segmenter, *data, "--reject-unknown", 0.1, *out).err
    assert "does not suit" in run("evaluate", segmenter, *data, "--metric", "top1").err
    other = shutil.copytree(scenes, tmp_path / "other")
    (other / "classes.txt").write_text("ground\ndisk\nbar")
    assert "has 'disk'" in run("evaluate", segmenter, "--data", other).err


def test_masks_may_number_the_classes_otherwise(segmenter, scenes, tmp_path):
    write_scenes(tmp_path, range(100, 124), lambda x: Image.fromarray(np.where(x < 3, 2 - x, x)))
    (tmp_path / "classes.txt").write_text("\n".join(SCENE_CLASSES[::-1]))
    scores = [vitedge.evaluate(segmenter, each).accuracy for each in (tmp_path, scenes)]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.slow
def test_the_pictures_have_a_key_even_if_no_scoring_mask_shows_a_class(segmenter, tmp_path):
    def key(page):
        return re.findall(r'<li style="--colour:(#\w+)">(.*?)</li>', page.read_text())

    expected = list(zip(["#000000", "#800000", "#008000", "#808000"], SCENE_CLASSES, strict=False))
    assert key(segmenter / "report.html") == key(segmenter / "report.private.html") == expected
    run, page = shutil.copytree(segmenter, tmp_path / "run"), tmp_path / "page.html"
    results = vitedge.load_results(run)
    for variant in results.variants:
        del variant.classes[0]
    (run / "results.json").write_text(results.model_dump_json())
    assert key(vitedge.write_report(run, page, images=True)) == expected
    shutil.rmtree(run / "bundle")
    assert not key(vitedge.write_report(run, page, images=True))
    assert "The hardest images" in page.read_text()


@pytest.mark.slow
def test_compressing_guards_each_class_and_sets_lr_aspp_beside_it(
    segmenter, cnn_folder, scenes, tmp_path
):
    options = {"baselines": [str(cnn_folder)], "max_drop": 50, "max_class_drop": 0.001}
    (recipe := tmp_path / "r.yaml").write_text("passes: [resize: {size: 32}, quantize: {}]")
    results = vitedge.compress(segmenter, scenes, out := tmp_path / "out", recipe=recipe, **options)
    original, compressed, *cnns = results.variants
    assert compressed.precision == "int8" and compressed.accuracy > 65
    assert results.budget.met is False and not [x for x in results.warnings if "partial" in x]
    for before, after in zip(original.classes, compressed.classes, strict=True):
        assert after.drop_ci[0] < after.drop == pytest.approx(before.iou - after.iou)
    assert [each.precision for each in cnns] == ["fp32", "int8"]
    assert all(each.accuracy > 55 for each in cnns)
    assert "Images that changed most" in (out / "report.html").read_text()
    compared = vitedge.compare(segmenter, out, scenes, out=tmp_path / "compared.html")
    same = np.equal(*(pixels_of(each, scenes)[1] for each in (segmenter, out))).mean()
    assert compared.drop == pytest.approx(compressed.drop)
    assert compared.agreement == pytest.approx(100 * same, abs=2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["merge", "windows"])
def test_every_pass_works(segmenter, scenes, tmp_path, method):
    passes = [{"drop_blocks": {"remove": [1]}}, {"reduce_tokens": {"keep": 0.7, "method": method}}]
    passes += [{"prune_heads": {"ratio": 0.25}}, {"prune_mlp": {"ratio": 0.25}}, {"fit_head": {}}]
    passes += [{"teach": {"epochs": 1, "labelled": 30}}, {"distill": {"epochs": 1, "labels": 0.5}}]
    passes += [{"qat": {"epochs": 1}}]
    (recipe := tmp_path / "all.yaml").write_text(json.dumps({"passes": passes}))
    results = vitedge.compress(segmenter, scenes, tmp_path / "out", recipe=recipe, **QUICK)
    assert results.variants[1].accuracy > 70
    for target in ("openvino", "jetson-xavier-nx", "jetson-orin-nano"):
        precision = {"precision": "fp32" if target == "openvino" else "fp16"}
        vitedge.export_model(tmp_path / "out", tmp_path / target, target=target, **precision)
        found = vitedge.evaluate(tmp_path / target, scenes).accuracy
        assert found == pytest.approx(results.variants[1].accuracy, abs=2)


@pytest.mark.slow
def test_a_search_finds_a_faster_one_and_its_recipe_replays(
    segmenter, cnn_folder, scenes, tmp_path, steady_search
):
    options = QUICK | {"max_drop": 15, "max_class_drop": 30, "baselines": [str(cnn_folder)]}
    found = vitedge.search(segmenter, scenes, tmp_path / "out", **options)
    original, winner, *cnns = found.variants
    assert winner.gmacs_exported < original.gmacs_exported and winner.drop < 15
    recipe = tmp_path / "out/recipe.yaml"
    assert winner.is_student or (cnns and "resize" in pass_names(recipe))
    again = vitedge.compress(segmenter, scenes, tmp_path / "again", recipe=recipe, **QUICK)
    assert again.variants[1].sha256 == winner.sha256


@pytest.mark.slow
def test_a_search_from_a_backbone_infers_the_task(
    run, blind_folder, scenes, tmp_path, steady_search
):
    flags = "--max-drop", 20, "--student", "none", "--baseline", "none", "--no-analysis"
    assert run("search", blind_folder, "--data", scenes, *flags, "--out", tmp_path).code in (0, 3)
    assert vitedge.load_results(tmp_path).metric == "miou"


@pytest.mark.slow
def test_tiles_segment_a_large_frame(vit_folder, tmp_path):
    write_scenes(tmp_path / "data", range(40), size=(100, 70))
    found = vitedge.finetune(vit_folder, tmp_path / "data", tmp_path / "out", tile=48, epochs=4)
    picture, mask = scene(999, (203, 131))
    assert found.variants[0].accuracy > 75
    assert (vitedge.Predictor(tmp_path / "out")(picture).map == mask).mean() > 0.95


def test_a_region_is_all_that_is_answered_and_scored(segmenter, scenes, tmp_path):
    found = vitedge.export_model(segmenter, tmp_path, roi=(16, 0, 48, 40), data=scenes)
    true, said = pixels_of(tmp_path, scenes)
    assert (said != 255).sum() == 24 * 48 * 39
    expected = jaccard_score(true[said != 255], said[said != 255], average="macro")
    assert found.variants[0].accuracy == pytest.approx(100 * expected)


def test_a_clip_has_a_map_for_each_frame(segmenter, tmp_path):
    with av.open(clip := tmp_path / "drive.mkv", "w") as file:
        stream = file.add_stream("ffv1", 10, width=64, height=48)
        for seed in range(3):
            file.mux(stream.encode(av.VideoFrame.from_image(scene(seed)[0])))
        file.mux(stream.encode())
    *frames, whole = vitedge.predict(segmenter, clip, maps=tmp_path / "maps")
    assert whole.map is None and whole.frames == 3
    assert all(np.equal(Image.open(x.map), scene(x.frame)[1]).mean() > 0.85 for x in frames)


class UNet(nn.Module):
    """It has been trained by hand: a pixel's class is its strongest colour."""

    def __init__(self, ending=None, classes=3):
        super().__init__()
        torch.manual_seed(0)
        self.down, self.up = nn.Conv2d(3, 8, 3, 2, 1), nn.ConvTranspose2d(8, 4, 2, 2)
        self.last, self.ending = nn.Conv2d(7, classes, 1), ending or nn.Identity()
        self.last.weight.data[:, :3, 0, 0] = 20 * torch.eye(3)[[1, 0, 2]][-classes:]
        self.last.bias.data[0] = 4 if classes > 1 else -13

    def forward(self, pixels):
        return self.ending(self.last(torch.cat([pixels, self.up(self.down(pixels).relu())], 1)))


class Scenes(torch.utils.data.Dataset):
    def __init__(self, seeds, classes=3):
        self.seeds, self.count = seeds, classes
        self.transform = transforms.Compose([transforms.Resize((24, 32)), transforms.ToTensor()])

    def __len__(self):
        return len(self.seeds)

    def __getitem__(self, at):
        picture, mask = scene(self.seeds[at])
        mask = torch.from_numpy(mask[1::2, 1::2].copy()).long()
        return self.transform(picture), mask if self.count > 1 else (mask == 2).float()[None]


@pytest.mark.slow
@pytest.mark.parametrize(("ending", "classes"), [(None, 3), (nn.Softmax(1), 3), (nn.Sigmoid(), 1)])
def test_a_module_with_its_loaders_is_quantized_and_answers_as_it_does(tmp_path, ending, classes):
    module, sides = UNet(ending, classes), (range(30), range(100, 112))
    loaders = [torch.utils.data.DataLoader(Scenes(each, classes), 4) for each in sides]
    results = vitedge.compress(module, loaders, tmp_path, recipe="int8", **QUICK)
    assert all(each.accuracy > 80 for each in results.variants)
    picture = scene(500, (32, 24))[0]
    with torch.no_grad():
        [own] = module(loaders[0].dataset.transform(picture)[None])
    expected = own.argmax(0) if classes > 1 else own[0] > 0.5
    assert np.array_equal(vitedge.Predictor(tmp_path / "variants/original")(picture).map, expected)


@pytest.mark.slow
def test_an_onnx_file_is_scored_and_quantized_and_teaches(vit_folder, scenes, tmp_path):
    axes, file = {"x": {0: "n"}}, tmp_path / "unet.onnx"
    how = {"input_names": ["x"], "dynamic_axes": axes, "opset_version": 13, "dynamo": False}
    torch.onnx.export(UNet(), (torch.zeros(1, 3, 48, 64),), file, **how)
    levels = {"mean": [0], "std": [1]}
    assert (score := vitedge.evaluate(file, scenes, **levels).accuracy) > 95
    (recipe := tmp_path / "r.yaml").write_text(f"passes: [student: {{model: {vit_folder}}}]")
    options = QUICK | levels | {"recipe": ["int8", recipe]}
    original, rounded, student = vitedge.compress(
        file, scenes, tmp_path / "out", **options
    ).variants
    assert original.accuracy == pytest.approx(score) and rounded.accuracy > 95
    assert student.is_student and student.accuracy > 70


@pytest.mark.slow
def test_segformer_answers_as_in_transformers_and_learns_new_classes(scenes, tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_sizes": [8, 8, 16, 16], "num_attention_heads": [1] * 4, "depths": [1] * 4}
    config = transformers.SegformerConfig(num_labels=5, decoder_hidden_size=32, **shape)
    source = transformers.SegformerForSemanticSegmentation(config).eval()
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 96})
    for each in (source, processor):
        each.save_pretrained(folder := tmp_path / "segformer")
    vitedge.export_model(folder, tmp_path / "plain")
    with torch.no_grad():
        outputs = source(**processor(picture := scene(1)[0], return_tensors="pt"))
    [expected] = processor.post_process_semantic_segmentation(outputs, [(48, 64)])
    assert (vitedge.Predictor(tmp_path / "plain")(picture).map == expected.numpy()).mean() > 0.97
    assert vitedge.finetune(folder, scenes, tmp_path / "ours", epochs=2).variants[0].accuracy > 70
    rounded = vitedge.compress(tmp_path / "ours", scenes, tmp_path / "int8", recipe="int8", **QUICK)
    assert rounded.variants[1].drop < 3
    processor.do_reduce_labels = True
    processor.save_pretrained(folder)
    with pytest.raises(vitedge.InputError, match="first class may be a mask's 0 or its 1"):
        vitedge.evaluate(folder, shutil.copytree(scenes / "val", tmp_path / "unnamed"))
    source.save_pretrained(checkpoint := folder / "checkpoint-5")  # its processor lies above it
    with pytest.raises(vitedge.InputError, match="first class may be a mask's 0 or its 1"):
        vitedge.evaluate(checkpoint, tmp_path / "unnamed")
