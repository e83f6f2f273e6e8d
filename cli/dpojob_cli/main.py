"""Parses the command line. Each command imports what it needs, so that `--help` is quick."""

import argparse
import contextlib
import sys
import traceback
from importlib.metadata import version
from pathlib import Path
from typing import Any

from dpojob_cli.check.options import add_check
from dpojob_cli.plan_options import add_plan
from dpojob_cli.plugin import commands as plugin
from dpojob_cli.terminal import note
from dpojob_trainer.runtime.output import guarded


class _Parser(argparse.ArgumentParser):
    def print_usage(self, file: Any = None) -> None:
        """Prints the usage line by line, because standard error marks the later lines of one write as continuations."""
        (file or sys.stdout).writelines(self.format_usage().splitlines(keepends=True))


def _volume(text: str) -> tuple[str, str]:
    claim, _, folder = text.partition("=")
    if not (claim and folder):
        raise argparse.ArgumentTypeError(f"{text} must be CLAIM=DIR")
    path = Path(folder).expanduser().resolve()
    if not path.is_dir():
        raise argparse.ArgumentTypeError(f"{folder} is not a folder")
    return claim, str(path)


def _is_kubectl() -> bool:
    return Path(sys.argv[0]).stem == "kubectl-dpo"


def build_parser() -> argparse.ArgumentParser:
    name = "kubectl dpo" if _is_kubectl() else "dpojob"
    parser = _Parser(prog=name, description="Tune a language model with DPO on DeepSpeed ZeRO.")
    parser.add_argument("--version", action="version", version=f"dpojob {version('dpojob')}")
    commands = parser.add_subparsers(dest="command", required=True)

    run = commands.add_parser(
        "run",
        help="run a DPOJob on this machine",
        description="Run a DPOJob on this machine. Exits 0 if it succeeded, 1 if it failed, and 2 for a bad spec.",
    )
    validate = commands.add_parser(
        "validate",
        help="check a DPOJob, its data and its tokenizer",
        description="Check a DPOJob, and its data and tokenizer where this machine can reach them. Loads no weights. "
        "Exits 0 if it finds nothing wrong, 1 for bad data or a bad model, and 2 for a bad spec.",
    )
    validate.add_argument("--json", action="store_true", help="print the report as JSON")
    export = commands.add_parser(
        "export",
        help="make a model from one of a DPOJob's checkpoints",
        description="Make a model from a checkpoint in a DPOJob's destination, in one process and with no GPU. "
        "Exits 0 if it did, 1 if it could not, and 2 for a spec that is bad or does not fit the checkpoint.",
    )
    export.add_argument(
        "--step",
        type=int,
        metavar="N",
        help="the checkpoint's step; default: the best one, the last sound one, or else the newest undamaged one",
    )
    export.add_argument("--to", type=Path, required=True, metavar="DIR", help="the folder for model/ and adapter/")
    evaluate = commands.add_parser(
        "evaluate",
        help="give any model a DPOJob's evaluation",
        description="Evaluate a model on a DPOJob's held-out data, against its reference, and compare its answers with "
        "the starting model's. Trains nothing, and only reads the destination. Exits 0 if the model is sound, 1 if it "
        "has collapsed or could not be evaluated, and 2 for a bad spec.",
    )
    evaluate.add_argument(
        "--model",
        metavar="DIR",
        help="a model, or a LoRA adapter for model.source: a folder, a Hub id, pvc://CLAIM/PATH or s3://BUCKET/KEY; "
        "default: the job's export",
    )
    evaluate.add_argument("--to", type=Path, metavar="DIR", help="a folder for report.html and the files behind it")
    evaluate.add_argument("--json", action="store_true", help="print the report as JSON")
    report = commands.add_parser(
        "report",
        help="write the report of a run, or compare several",
        description="Write one HTML page that says whether the model got better, for a run that has finished or not. "
        "With several runs, it compares them. Exits 0 if it wrote the page, 1 if it could not, and 2 for a bad "
        "argument.",
    )
    report.add_argument(
        "destinations",
        nargs="+",
        metavar="DESTINATION",
        help="a run's output.destination: a folder, pvc://CLAIM/PATH or s3://BUCKET/KEY",
    )
    report.add_argument("-o", "--output", type=Path, metavar="FILE", help="the page's file; default: report.html")
    with_file, check = (run, validate, add_plan(commands), export, evaluate), add_check(commands)
    for command in with_file:
        command.add_argument(
            "file", type=Path, metavar="FILE", help="a DPOJob in YAML; relative paths start at its folder"
        )
    for command in (*with_file, check, report):
        command.add_argument(
            "--volume",
            type=_volume,
            action="append",
            default=[],
            metavar="CLAIM=DIR",
            help="the folder that stands for pvc://CLAIM; repeat it for each claim",
        )

    render = commands.add_parser(
        "render",
        help="print the objects that the operator would create",
        description="Print, as YAML documents, the objects that the operator would create for a DPOJob.",
    )
    render.add_argument("file", type=Path, metavar="FILE", help="a DPOJob in YAML")
    render.add_argument(
        "--image",
        default=f"dpojob-trainer:{version('dpojob')}",
        help="the trainer image, if the spec names none; default: dpojob-trainer at this version",
    )
    for command in (*with_file, check, render):
        command.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="PATH=VALUE",
            help="change a field of FILE's spec, such as training.learningRate=1e-6; repeat it for each field",
        )
    plugin.add_to(parser, commands, check)
    return parser


def _dispatch(options: argparse.Namespace) -> int:
    if plugin.is_for_a_cluster(options) or (options.command == "check" and _is_kubectl()):
        return plugin.run(options)
    if options.command == "check":
        from dpojob_cli.check.command import check
        from dpojob_cli.check.local import ThisMachine

        return check(options, ThisMachine(dict(options.volume)))
    if options.command == "evaluate":
        from dpojob_cli.evaluate import evaluate

        return evaluate(options)
    if options.command == "report":
        from dpojob_cli.report import report

        return report(options.destinations, dict(options.volume), options.output)
    if options.command == "validate":
        from dpojob_cli.validate import validate

        return validate(options.file, dict(options.volume), options.set, as_json=options.json)
    from dpojob_api.spec.manifest import ManifestError
    from dpojob_cli.assignments import load_job

    try:
        job = load_job(options.file, options.set)
        if options.command == "plan":
            from dpojob_cli.plan import plan

            return plan(
                job, options.file, dict(options.volume), options.gpu_memory, options.pair_tokens, as_json=options.json
            )
        if options.command == "export":
            from dpojob_cli.export import export

            return export(job, options.file, dict(options.volume), options.step, options.to)
        if options.command == "render":
            from dpojob_cli.render import render

            return render(job, options.image)
        from dpojob_cli.run import run
        from dpojob_cli.volumes import with_config_map

        with with_config_map(job.spec, options.file, dict(options.volume)) as volumes:
            return run(job, options.file.absolute().parent, volumes)
    except ManifestError as error:
        for line in error.lines(options.file):
            note(line)
        return 2


def main() -> int:
    # argparse, the libraries and tracebacks repeat users' text too.
    with contextlib.redirect_stderr(guarded(sys.stderr)):
        try:
            return _dispatch(build_parser().parse_args())
        except Exception:
            note(traceback.format_exc().rstrip())
            return 1
