import argparse
import json
import sys

from benchmarks import simulated_gpu
from benchmarks.simulated_gpu.cases import CASES
from benchmarks.simulated_gpu.launch import count, missed_targets

GIB = 2**30
COLUMNS = {
    "Micro-batch": lambda counts: f"{counts['microBatchTokens']:,}",
    "Recomputes": lambda counts: (
        f"all but {counts['keptLayers']}" if counts["keptLayers"] else "yes" if counts["recomputes"] else "no"
    ),
    "Stays gathered": lambda counts: "yes" if counts["staysGathered"] else "no",
    "FLOPs over the least": lambda counts: f"{counts['overLeast']:.3f}",
    "GB in collectives": lambda counts: f"{counts['collectiveBytes'] / 1e9:,.1f}",
    "Host waits": lambda counts: f"{sum(counts['waits'].values()):,}",
    "Between layers": lambda counts: f"{counts['waitsBetweenLayers']:,}",
    "Peak GiB": lambda counts: f"{counts['peak'] / GIB:.1f}",
    "Plan GiB": lambda counts: f"{counts['plan']['peak'] / GIB:.1f}, {counts['overPeak'] - 1:+.1%}",
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.simulated_gpu", description=simulated_gpu.__doc__)
    parser.add_argument("--case", action="append", choices=CASES, help="only this one; may be repeated")
    parser.add_argument("--details", action="store_true", help="also print every count, with where the host waits")
    options, missed = parser.parse_args(), []
    print("One step of rank 0, on a simulated GPU.\n")
    print(f"| Case | Simulated GPUs | {' | '.join(COLUMNS)} |\n" + "|---" * (len(COLUMNS) + 2) + "|")
    for name, counts in count(options.case or list(CASES)):
        case, cells = CASES[name], " | ".join(cell(counts) for cell in COLUMNS.values())
        print(f"| {name} | {case.ranks} of {case.gibibytes} GiB | {cells} |", flush=True)
        if options.details:
            print(counts.pop("log"), json.dumps(counts, indent=2), sep="", file=sys.stderr)
        missed += [f"{name} misses the target: {target}." for target in missed_targets(name, counts)]
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
