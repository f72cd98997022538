"""`vitedge demo`."""

from pathlib import Path

import vitedge
from vitedge.cli.arguments import Out
from vitedge.cli.output import show_results
from vitedge.support import defaults


def demo(out: Out = Path(defaults.DEMO_FOLDER)) -> None:
    """Run the whole job on a small synthetic task."""
    show_results(vitedge.demo(out), out)
    print("The task is synthetic: it shows the workflow, not the accuracy on real photos.")
