import json
import shutil

import pytest
import torch
import transformers
from tiny import SIDE, error, pixels_of, scrambled
from tokenizers import Tokenizer, models, pre_tokenizers

import vitedge
from vitedge.models.importers.class_names import PROMPTS
from vitedge.models.spec import ModelSpec

NAMES = ["red", "green", "blue"]
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}
QUICK = {"max_drop": 30, "baselines": ["none"], "threads": 1, "analysis": False}


@pytest.fixture(scope="module", params=["CLIP", "Siglip"])
def saved(request, tmp_path_factory):
    words = ["<pad>", "<unk>", *NAMES, *dict.fromkeys(" ".join(PROMPTS).replace("{}", "").split())]
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    text = SHAPE | {
        "vocab_size": 20,
        "max_position_embeddings": 9,
        "eos_token_id": 0,
        "bos_token_id": 1,
    }
    parts = {"text_config": text, "vision_config": SHAPE | {"image_size": SIDE, "patch_size": 8}}
    torch.manual_seed(0)
    config = getattr(transformers, f"{request.param}Config")(**parts)
    whole = scrambled(getattr(transformers, f"{request.param}Model")(config))
    whole.logit_scale.fill_(4)
    square = {"height": SIDE, "width": SIDE}
    sizes = (
        {"size": {"shortest_edge": SIDE}, "crop_size": square}
        if request.param == "CLIP"
        else {"size": square}
    )
    folder = tmp_path_factory.mktemp(request.param)
    for part in (
        whole,
        tokenizer,
        getattr(transformers, f"{request.param}ImageProcessor")(**sizes),
    ):
        part.save_pretrained(folder)
    return folder, whole, tokenizer


def test_the_head_gives_the_librarys_own_zero_shot_answers(saved, colours, monkeypatch):
    monkeypatch.setattr("vitedge.models.importers.class_names.PROMPTS", PROMPTS[:1])
    folder, whole, tokenizer = saved
    model = ModelSpec(str(folder), labels=NAMES).load()
    texts = [PROMPTS[0].format(name) for name in NAMES]
    ids = torch.tensor(tokenizer(texts, padding="max_length", max_length=9).input_ids)
    pixels = pixels_of(model, colours / "val")
    expected = whole(input_ids=ids, pixel_values=pixels).logits_per_image.log_softmax(1)
    assert error(model.network(pixels).log_softmax(1), expected) < 1e-3
    assert model.card.labels == NAMES and not any("text" in x for x in model.network.state_dict())


@pytest.mark.slow
def test_with_no_labels_at_all_the_verdict_is_of_agreement(
    saved, colours, photos, tmp_path, steady_search
):
    (flat := tmp_path / "flat").mkdir()
    for image in (colours / "val").glob("*/*"):
        shutil.copy(image, flat / f"{image.parent.name}{image.name}")
    out = tmp_path / "out"
    results = vitedge.search(saved[0], flat, out, labels=NAMES, calibration=photos, **QUICK)
    assert "agreement with the original" in results.verdict and "accura" not in results.verdict
    for variant in json.loads((out / "results.json").read_text())["variants"]:
        assert variant["top1"] is None and list(variant["metrics"]) == ["agreement"]
    said = [[x.label for x in vitedge.predict(out / v.bundle, flat)] for v in results.variants]
    same = 100 * sum(ours == theirs for ours, theirs in zip(*said, strict=True)) / 30
    assert results.variants[1].accuracy == pytest.approx(same)


@pytest.mark.slow
def test_with_no_labels_to_train_on_the_folders_name_the_classes(
    saved, colours, photos, tmp_path, steady_search
):
    results = vitedge.search(saved[0], colours / "val", tmp_path, calibration=photos, **QUICK)
    by_names = vitedge.evaluate(saved[0], colours / "val", labels=sorted(NAMES))
    assert not results.search.fitted_head and results.variants[0].top1 == by_names.top1


def test_one_name_is_refused(saved):
    with pytest.raises(vitedge.InputError, match="1 class names"):
        ModelSpec(str(saved[0]), labels=["red"]).load()
