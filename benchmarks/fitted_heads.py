"""What INT8 costs the two baseline CNNs once they have a head for other classes.

It resumes from --out, and exits 1 if any loses more than a point.
"""

import sys

from common import THREADS, data_options, print_markdown, report_goals

import vitedge

MODELS = ("mobilenetv3_large_100", "efficientnet_b0")
MAX_DROP = 1.0


def main() -> int:
    parser = data_options(__doc__)
    parser.add_argument("--target", default="onnxruntime")
    given, rows, goals = parser.parse_args(), [], {}
    tasks = {"Steel": given.data / "steel-defects", "Caltech": given.data / "caltech"}
    for task, data in tasks.items():
        for model in MODELS:
            tuned, out = (given.out / f"{task}-{model}-{part}" for part in ("tuned", given.target))
            vitedge.finetune(model, data, tuned, mode="probe", threads=THREADS)
            options = {"baselines": ["none"], "threads": THREADS, "analysis": False}
            results = vitedge.compress(
                tuned, data, out, recipe="int8", target=given.target, **options
            )
            before, after = results.variants
            drop = "{:.2f} ({:.2f} to {:.2f})".format(after.drop, *after.drop_ci)
            rows.append([task, f"`{model}`", f"{before.top1:.2f}", drop, f"{after.agreement:.1f}"])
            goals[f"{model} on {task}"] = round(after.drop, 6) <= MAX_DROP
    print_markdown(["Problem", "Model", "Top-1", "Drop (95% interval)", "Agrees %"], rows)
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
