"""Two copies of one file are equally fast. How often does the speed-up's interval say so?

python benchmarks/timing_noise.py runs/deit
"""

import argparse
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from common import THREADS, print_markdown, report_goals

import vitedge
from vitedge.runtime.manifest import find_bundle

TRIES, MIN_HELD = 20, 18
LOADS = {
    "nothing": None,
    "a busy loop": "while True: pass",
    "a loop that comes and goes": """
import random, time
while True:
    end = time.time() + random.random()
    while time.time() < end: pass
    time.sleep(random.random())
""",
}


@contextmanager
def beside(program: str | None) -> Iterator[None]:
    with ExitStack() as stack:
        if program:
            stack.callback(
                stack.enter_context(subprocess.Popen([sys.executable, "-c", program])).kill
            )
        yield


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=find_bundle, help="a bundle or a run folder")
    parser.add_argument("--threads", type=int, default=THREADS)
    given, rows, goals = parser.parse_args(), [], {}
    if given.bundle is None:
        parser.error("that is neither a bundle nor a run folder")
    with TemporaryDirectory() as scratch:
        both = [shutil.copytree(given.bundle, Path(scratch, name)) for name in "ab"]
        for name, program in LOADS.items():
            with beside(program):
                found = [vitedge.benchmark(both, threads=given.threads)[1] for _ in range(TRIES)]
            intervals, speedups = [each.speedup_ci for each in found], [e.speedup for e in found]
            held = sum(low <= 1 <= high for low, high in intervals)
            reach = statistics.median((high / low) ** 0.5 - 1 for low, high in intervals)
            spread = f"{min(speedups):.3f}x to {max(speedups):.3f}x"
            warned = sum(bool(each.warnings) for each in found)
            rows.append([name, f"{held} of {TRIES}", f"±{reach:.1%}", spread, str(warned)])
            goals[f"beside {name}"] = held >= MIN_HELD
    print_markdown(["Beside", "Holds 1.0", "Median interval", "Speed-ups", "Warned"], rows)
    return report_goals(goals)


if __name__ == "__main__":
    sys.exit(main())
