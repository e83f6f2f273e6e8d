import argparse
import os

from tests.support.simulated_gpu import environment

parser = argparse.ArgumentParser(
    "python -m tests.support.simulated_gpu", description="Runs a command on a simulated GPU."
)
parser.add_argument("--memory", type=float, default=80, metavar="GIB", help="of each device (default: 80)")
parser.add_argument("--count-only", action="store_true", help="compute no values, so that real sizes fit")
parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND")
options = parser.parse_args()
if not options.command:
    parser.error("name a command to run, such as: python -m pytest tests/gpu")
if not options.memory > 0:
    parser.error("--memory must be above 0")
try:
    os.execvpe(options.command[0], options.command, os.environ | environment(options.memory, options.count_only))
except FileNotFoundError as error:
    parser.error(f"cannot find {error.filename}")
