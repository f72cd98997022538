"""One of anomalib's models, on data in MVTec's layout. It runs in anomalib's own environment.

python anomalib_peer.py NAME DATA OUT

It writes each scoring image's score to OUT/scores.json, and the model's own ONNX export below OUT.
"""

import json
import sys
from functools import partial
from pathlib import Path

from anomalib.data import Folder
from anomalib.engine import Engine
from anomalib.models import AnomalyDINO, Padim, Patchcore

# Its default coreset of 10% takes hours on two cores.
CORESET = 0.01
MODELS = {
    "PatchCore": partial(Patchcore, backbone="resnet50", coreset_sampling_ratio=CORESET),
    "PaDiM": Padim,
    "AnomalyDINO": partial(AnomalyDINO, coreset_subsampling=True, sampling_ratio=CORESET),
}


def main(name: str, data: Path, out: Path) -> None:
    # Its post-processor would clip the scores, and fit them to the scoring images.
    model = MODELS[name](post_processor=False, evaluator=False, visualizer=False)
    whole = {"test_split_mode": "none", "val_split_mode": "none"}
    images = Folder(data.name, "train/good", data, num_workers=0, **whole)
    quiet = {"logger": False, "enable_progress_bar": False}
    engine = Engine(default_root_dir=out, limit_val_batches=0, **quiet)
    engine.fit(model, datamodule=images)
    batches = engine.predict(model, data_path=data / "test")
    scores = {str(each.image_path): float(each.pred_score) for batch in batches for each in batch}
    (out / "scores.json").write_text(json.dumps(scores))
    engine.export(model, "onnx", export_root=out)


if __name__ == "__main__":
    main(sys.argv[1], *map(Path, sys.argv[2:]))
