"""`--reject-unknown 0.02` and `drift`, for a Caltech model that never saw a fifth of the classes.

python benchmarks/unknown_images.py --data DATA --out runs/unknown
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from common import THREADS, data_options, print_markdown, report_goals
from PIL import Image, ImageEnhance, ImageFilter
from sklearn.metrics import roc_auc_score

import vitedge
from vitedge.runtime.drift import Familiar, appearance, detect_drift

MODELS = "vit_small_patch16_224", "mobilenetv3_large_100"
RATE, SAMPLE, TRIES = 0.02, 100, 200
CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(1.5)),
    "both": lambda image: CHANGES["darkened"](CHANGES["blurred"](image)),
}


def without_a_fifth(caltech: Path, out: Path) -> list[Path]:
    """Link the other classes into `out`, and give the scoring images of that fifth."""
    names = sorted(folder.name for folder in (caltech / "train").iterdir())
    for name in set(names) - set(names[::5]):
        for side in ("train", "val"):
            shutil.copytree(caltech / side / name, out / side / name, dirs_exist_ok=True)
    return [path for name in names[::5] for path in sorted((caltech / "val" / name).iterdir())]


def blanks_and_noise() -> Iterator[np.ndarray]:
    """Of other colours, sizes and kinds of noise than those that the test is fitted with."""
    random = np.random.default_rng(1)
    for shape in ((64, 64), (224, 224), (480, 640), (1080, 1920)):
        for colour in (0, 255, *random.integers(256, size=4), *random.integers(256, size=(6, 3))):
            yield np.full((*shape, 3), colour, np.uint8)
        for channels in (1, 3):
            yield random.integers(256, size=(*shape, channels), dtype=np.uint8)
            yield 255 * random.integers(2, size=(*shape, channels), dtype=np.uint8)
            for level in (2, 10, 60):
                yield random.poisson(level, (*shape, channels)).clip(0, 255).astype(np.uint8)


def measure(model: str, data: Path, unseen: list[Path], steel: list[Path], out: Path) -> dict:
    vitedge.finetune(model, data, out / "plain", threads=THREADS)
    vitedge.finetune(model, data, out / "tested", threads=THREADS, reject_unknown=RATE)
    predictor = vitedge.Predictor(out / "tested", threads=THREADS)
    familiar = sorted((data / "val").glob("*/*"))
    seen, new, other = (
        np.array([predictor.predict_file(path).novelty for path in paths])
        for paths in (familiar, unseen, steel)
    )
    _, timing = vitedge.benchmark([out / "plain", out / "tested"], threads=THREADS, runs=600)
    # Each image is measured once, and the samples are then drawn from those figures.
    framing = predictor._model.preprocessing
    rows = np.column_stack([seen, [appearance(framing.load(x), framing) for x in familiar]])
    stored = Familiar(**json.loads((out / "tested/bundle/manifest.json").read_text())["familiar"])
    random = np.random.default_rng(0)
    alarms = sum(
        detect_drift(random.permutation(rows)[:SAMPLE], stored).drifted for _ in range(TRIES)
    )
    sample = [Image.open(path).convert("RGB") for path in random.permutation(familiar)[:SAMPLE]]
    drifts = {x: predictor.drift(np.asarray(CHANGES[x](each)) for each in sample) for x in CHANGES}
    return {
        "familiar": (seen > 1).mean(),
        "blank": np.mean([not predictor(frame).known for frame in blanks_and_noise()]),
        "steel": (other > 1).mean(),
        "unseen": (new > 1).mean(),
        "auroc": roc_auc_score([0] * len(seen) + [1] * len(new), [*seen, *new]),
        "slower": 1 / timing.speedup - 1,
        "slower_ci": [1 / each - 1 for each in timing.speedup_ci[::-1]],
        "alarms": alarms,
        "flagged": [name for name in drifts if drifts[name].drifted],
    }


def main() -> int:
    given = data_options(__doc__).parse_args()
    unseen = without_a_fifth(given.data / "caltech", data := given.out / "data")
    steel = sorted((given.data / "steel-defects/val").glob("*/*"))
    found = [measure(model, data, unseen, steel, given.out / model) for model in MODELS]
    cells = {
        "Familiar images rejected": "{familiar:.1%}",
        "Blank and noisy frames rejected": "{blank:.1%}",
        "Steel images rejected": "{steel:.1%}",
        "Unseen classes rejected": "{unseen:.1%}",
        "AUROC for unseen classes": "{auroc:.3f}",
        "Slower by": "{slower:.1%} ({slower_ci[0]:.1%} to {slower_ci[1]:.1%})",
        f"Drift in {TRIES} samples of familiar images": "{alarms}",
        "Drift found": "{flagged}",
    }
    rows = [[name, *(cell.format(**each) for each in found)] for name, cell in cells.items()]
    print_markdown(["", *MODELS], rows)
    goals = {}
    for model, each in zip(MODELS, found, strict=True):
        goals |= {
            f"{model} keeps 96% of familiar images": each["familiar"] <= 0.04,
            f"{model} rejects every blank": each["blank"] == 1,
            f"{model} rejects 99% of steel": each["steel"] >= 0.99,
            f"{model} has an AUROC of 0.93": each["auroc"] >= 0.93,
            f"{model} is at most 3% slower": each["slower"] <= 0.03,
            f"{model} tells drift": each["alarms"] <= TRIES / 20 and "both" in each["flagged"],
        }
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
