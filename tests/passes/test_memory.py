"""Calibration's memory must not grow with the number of images."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import write_colours

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Held activations would be 1 to 4 MB an image, and the ViT's held pixels 0.6 MB.
PROGRAM = """
import sys
from pathlib import Path
import timm
from tiny import compressed, labelled_images, timm_vit
from vitedge.models.importers import from_timm
from vitedge.runtime.device.sensors import peak_memory_bytes

SMALL = {"input_size": (3, 96, 96)}
images = labelled_images(Path(sys.argv[1]))
vit = lambda: timm_vit(img_size=224, patch_size=16, depth=2)
cnn = lambda: timm.create_model("test_efficientnet", pretrained_cfg_overlay=SMALL)
quantize = {"quantize": {}}
work = [(vit, quantize, method) for method in ("minmax", "percentile", "mse")]
work += [(cnn, quantize, "mse")]
work += [(vit, {name: {"ratio": 0.2}}, "mse") for name in ("prune_heads", "prune_mlp")]
for count in (32, 512):
    for source, step, method in work:
        calibration = {"images": count, "pruning_images": count, "range": method}
        model = compressed(from_timm.convert(source(), "m"), images, step, calibration=calibration)
        assert len(model.card.fitted_on) == count
    print(peak_memory_bytes())
"""


@pytest.mark.slow
def test_512_images_take_no_more_memory_than_32(tmp_path):
    write_colours(tmp_path, 171, seed=0)
    command = [sys.executable, "-c", PROGRAM, tmp_path]
    # Else glibc keeps freed tensors in a fragmented heap, which moves the peak by 100 MB or so.
    env = os.environ | {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "131072"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=env, stdout=subprocess.PIPE, check=True
    )
    few, many = map(int, done.stdout.split())
    # Torch itself is most of either figure, so a share of it would let a leak pass.
    assert many - few < 50e6
