"""Time the library beside its peers and the machine's limits, on data that this script makes.

python tools/bench.py            # everything
python tools/bench.py A B --scale 0.1

The exit status is 1 if a target is missed at full scale.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import benchmarks
from benchmarks.harness import WORKLOADS, Run
from rich.console import Console
from rich.table import Table


def parse_arguments() -> argparse.Namespace:
    # Workload files import their peers inside their functions, so this is quick.
    for module in pkgutil.iter_modules(benchmarks.__path__):
        importlib.import_module(f"benchmarks.{module.name}")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", help=f"of {', '.join(sorted(WORKLOADS))}")
    parser.add_argument("--scale", type=float, default=1.0, help="size of the data (default 1)")
    parser.add_argument("--passes", type=int, default=5, help="timed passes of our side")
    parser.add_argument("--peer-passes", type=int, default=3, help="timed passes of a slow peer")
    parser.add_argument("--data", type=Path, help="keep the generated data here for later runs")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for name in set(arguments.names) - set(WORKLOADS):
        parser.error(f"there is no workload {name!r}")
    return arguments


def measure_here(arguments: argparse.Namespace) -> None:
    chosen = WORKLOADS[arguments.names[0]]
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: chosen.cores])
    folder = arguments.data / f"scale-{arguments.scale:g}"
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder, arguments.scale, arguments.passes, arguments.peer_passes)
    chosen.measure(run)
    arguments.json.write_text(json.dumps(run.figures))


def measure_in_child(name: str, arguments: argparse.Namespace, scratch: Path) -> list[Any]:
    result = scratch / "figures.json"
    command = [sys.executable, __file__, name, "--child", f"--json={result}"]
    command += [f"--data={arguments.data or scratch}", f"--scale={arguments.scale}"]
    command += [f"--passes={arguments.passes}", f"--peer-passes={arguments.peer_passes}"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "RETURNN_BRIDGE_CACHE": str(scratch / "c")}
    # Peers print progress to standard output; the tables should stand there alone.
    subprocess.run(command, check=True, stdout=sys.stderr, env=environment)
    return json.loads(result.read_text())


def show(name: str, figures: list[Any]) -> bool:
    """Print one workload's table, and say whether it met its targets."""
    table = Table("", "Measured", "Target", "", title=f"{name}: {WORKLOADS[name].title}")
    all_met = True
    for figure in figures:
        value, unit, least, most = (figure[key] for key in ("value", "unit", "at_least", "at_most"))
        met = (least is None or value >= least) and (most is None or value <= most)
        target = f"≥ {least:g}" if least is not None else f"≤ {most:g}" if most is not None else ""
        verdict = "" if not target else "met" if met else "MISSED"
        table.add_row(figure["name"], f"{value:.4g} {unit}", target, verdict)
        all_met &= met
    Console(markup=False).print(table)
    return all_met


def main() -> int:
    arguments = parse_arguments()
    if arguments.child:
        measure_here(arguments)
        return 0
    results, all_met = {}, True
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.names or sorted(WORKLOADS):
            results[name] = measure_in_child(name, arguments, Path(scratch))
            all_met &= show(name, results[name])
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    return 0 if all_met or arguments.scale != 1 else 1


if __name__ == "__main__":
    sys.exit(main())
