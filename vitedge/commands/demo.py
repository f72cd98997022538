"""`demo`: the whole job, with nothing to prepare."""

from pathlib import Path

from vitedge.commands.arguments import as_path
from vitedge.commands.compress import compress
from vitedge.commands.finetune import finetune
from vitedge.commands.options import PathLike
from vitedge.data.synthetic import write_shapes
from vitedge.pipeline.run_folder import check_out
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.support import defaults
from vitedge.support.messages import log

MODEL = "facebook/dinov2-small"


def demo(out: PathLike = defaults.DEMO_FOLDER, *, model: PathLike = MODEL) -> Results:
    """Teach a pretrained ViT a synthetic task, then compress it. `out` holds the final run."""
    out = as_path(out)
    check_out(out)
    images, probe = out / "synthetic-shapes", out / "probe"
    log.info("Step 1 of 3: drawing synthetic shapes in %s.", images)
    write_shapes(images)
    command = f"vitedge finetune {model} --mode probe --data {images} --out {probe}"
    log.info("Step 2 of 3: %s", command)
    finetune(model, images, probe, mode="probe")
    log.info("Step 3 of 3: vitedge compress %s --data %s --out %s", probe / "bundle", images, out)
    return compress(probe / "bundle", images, out)


def demo_command(out: Path) -> bool:
    if not (has_missed := show_results(demo(out), out)):
        print("The task is synthetic: it shows the workflow, not the accuracy on real photos.")
    return has_missed
