"""Each family's real weights, in float and in INT8. It resumes from --out."""

from common import THREADS, data_options, print_markdown

import vitedge

MODELS = (
    "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "swin_tiny_patch4_window7_224.ms_in1k",
    "convnext_tiny.fb_in1k",
    "microsoft/resnet-50",
    "mobilenetv2_100.ra_in1k",
    "mobilenetv4_conv_small.e2400_r224_in1k",
)


def main() -> None:
    parser = data_options(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--recipe", default="int8")
    given, rows = parser.parse_args(), []
    for model in given.models:
        results = vitedge.compress(
            model,
            given.data / "imagenet-val",
            given.out / model.replace("/", "-"),
            calibration=given.data / "imagenet-calibration",
            recipe=given.recipe,
            baselines=["none"],
            threads=THREADS,
            analysis=False,
        )
        before, after = results.variants
        drop = "{:.2f} ({:.2f} to {:.2f})".format(after.drop, *after.drop_ci)
        times = (f"{each.latency_ms.p50:.1f}" for each in (before, after))
        rows.append([f"`{model}`", f"{before.top1:.2f}", drop, *times, f"{after.speedup:.2f}x"])
    print_markdown(["Model", "Top-1", "Drop (95% interval)", "FP32 ms", "INT8 ms", "Speed"], rows)


if __name__ == "__main__":
    main()
