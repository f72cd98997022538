"""`demo`: the whole job, with nothing to prepare."""

from pathlib import Path

from vitedge.commands.arguments import as_path
from vitedge.commands.compress import compress
from vitedge.commands.finetune import finetune
from vitedge.commands.options import PathLike
from vitedge.data.samples import write_samples
from vitedge.pipeline.run_folder import check_out
from vitedge.report.shown import Results
from vitedge.report.terminal import show_results
from vitedge.support import defaults
from vitedge.support.messages import log

MODEL, SAMPLES = "facebook/dinov2-small", "samples"
# A small input and a single baseline keep it short.
SIZE, BASELINE = 140, defaults.BASELINES[0]


def demo(out: PathLike = defaults.DEMO_FOLDER, *, model: PathLike = MODEL) -> Results:
    """Teach a pretrained ViT a synthetic task, then compress it. `out` holds the final run."""
    out = as_path(out)
    check_out(out)
    data, tuned = out / SAMPLES / "parts", out / "tuned"
    log.info("Step 1 of 3: drawing sample images in %s.", data.parent)
    write_samples(data.parent)
    size = SIZE if model == MODEL else None  # another may have other patches
    flags = f"--size {size} " * bool(size)
    command = f"finetune {model} --data {data} --mode probe {flags}--out {tuned}"
    log.info("Step 2 of 3: vitedge %s", command)
    finetune(model, data, tuned, mode="probe", size=size)
    command = f"compress {tuned} --data {data} --baseline {BASELINE} --out {out}"
    log.info("Step 3 of 3: vitedge %s", command)
    return compress(tuned, data, out, baselines=[BASELINE])


def demo_command(out: Path) -> bool:
    if not (has_missed := show_results(demo(out), out)):
        print("The task is synthetic: it shows the workflow, not the accuracy on real photos.")
        print(f"Sample images for each of the three jobs are in {out / SAMPLES}.")
    return has_missed
