"""Where each bundle's time goes, by operator, from its engine's profiler."""

import argparse
from pathlib import Path

from common import THREADS, print_markdown

from vitedge.deploy.artifact import open_artifact
from vitedge.runtime.backends import load_backend
from vitedge.runtime.device.jobs import Jobs
from vitedge.runtime.engines import find_engine

SMALLEST_SHARE = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundles", type=Path, nargs="+", metavar="BUNDLE")
    for bundle in parser.parse_args().bundles:
        model = open_artifact(bundle).deployable(str(bundle))
        backend = load_backend(find_engine(model.deployment.engine))
        [times] = Jobs(backend, THREADS).operators(model.record())
        total = sum(times.values())
        large = [item for item in times.items() if item[1] >= SMALLEST_SHARE * total]
        large.append(("the rest", total - sum(time for _, time in large)))
        print(f"\n{bundle}: {total:.1f} ms\n")
        rows = [[kind, f"{time:.2f}", f"{time / total:.1%}"] for kind, time in large]
        print_markdown(["operator", "ms", "share"], rows)


if __name__ == "__main__":
    main()
