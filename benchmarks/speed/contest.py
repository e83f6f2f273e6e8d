"""One data file on one layout: dpojob's run, the search for TRL's best, and the comparison."""

import functools
import importlib.util
import itertools
import math
import sys
from os.path import commonprefix
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.speed import ours, ranked, theirs
from dpojob_api.status.failures import JobError
from dpojob_trainer.data.dataset import load_dataset
from dpojob_trainer.data.microbatches import micro_batches
from dpojob_trainer.data.schedule import Schedule
from dpojob_trainer.logprobs.packed import PackedPairs
from dpojob_trainer.model.loader import ModelLoader
from dpojob_trainer.model.source import Sources
from dpojob_trainer.runtime.ranks import Alone
from tests.support.manifests import overlay
from tests.support.ranks import job_config

# The targets for the first epoch and for later ones, on CPUs and on GPUs.
SPEEDUPS = {False: (2.0, 2.8), True: (2.5, 2.5)}
SPEEDUP_OF_TREES = 4
EXTRA_TOKENS, BUSIEST, MFU = 1.02, 1.1, 0.45
# A setting of TRL's that takes this much longer than its best may only have been unlucky.
CLOSE = 1.1
# Adam's first step turns the rounding of a gradient near zero into a whole step.
TOLERANCE = {False: 2e-3, True: 0.1}
# TRL's default.
MAX_LENGTH = 1024


class Run(NamedTuple):
    name: str
    ranks: list[dict]
    steps: int
    """In an epoch."""

    def epoch(self, number, rank=0):
        return self.ranks[rank]["steps"][number * self.steps :][: self.steps]

    def seconds(self, number):
        """Infinite for an epoch that was not run to its end."""
        steps = self.epoch(number)
        return sum(step["seconds"] for step in steps) if len(steps) == self.steps else math.inf

    def tokens(self, number):
        return sum(step["tokens"] for rank in range(len(self.ranks)) for step in self.epoch(number, rank))

    def peak(self):
        return max(rank["peak"] for rank in self.ranks)

    def figures(self, pairs):
        """Tokens are those of the data, with each prompt once and no padding, so that both trainers count alike."""
        tokens = sum(pair.tokens for pair in pairs)
        return {
            "trainer": self.name,
            "pairsPerSecond": [len(pairs) / self.seconds(epoch) or None for epoch in (0, 1)],
            "tokensPerSecond": [tokens / self.seconds(epoch) or None for epoch in (0, 1)],
            "peakBytes": self.peak(),
            "steps": self.ranks[0]["steps"],
        }


def is_close(limit, steps, done):
    """A trial that is far behind after the first epoch is spared the second."""
    return len(done) != steps or sum(step["seconds"] for step in done) < limit


def least_tokens(pairs, job, ranks):
    """For these micro-batches. An answer's last token predicts nothing, and what all prompts begin with comes once."""
    plan = micro_batches(pairs, ranks, job.resolved.micro_batch_tokens, PackedPairs().cost)
    batches = [
        [list(pairs[member].prompt[:-1]) for member in members] for share in plan for members in share if members
    ]
    shared = sum((len(prompts) - 1) * len(commonprefix(prompts)) for prompts in batches)  # noqa: RUF071
    return sum(pair.tokens - 2 for pair in pairs) - shared


def busiest(pairs, job, ranks):
    """Over the whole file at 8 pairs a rank: the busiest rank's tokens over the mean, in each step."""
    schedule = Schedule(len(pairs), job.spec.training.model_copy(update={"global_batch_size": 8 * ranks}), 1)
    for step in range(1, len(pairs) // (8 * ranks) + 1):
        batch = [pairs[row] for row in schedule.rows(step)]
        plan = micro_batches(batch, ranks, job.resolved.micro_batch_tokens, PackedPairs().cost)
        rows = [[[batch[member] for member in members] for members in share if members] for share in plan]
        loads = [sum(PackedPairs().layout(packed).tokens for packed in share) for share in rows]
        yield max(loads) / fmean(loads)


class Contest:
    def __init__(self, folder, options, data, count, stage):
        self.folder, self.options, self.count, self.stage = folder, options, count, stage
        self.title = f"{data.name}, {count} rank{'s' * (count > 1)}, ZeRO-{stage}"
        model = str(Path(options.model).resolve()) if Path(options.model).exists() else options.model
        whole = {
            "model": {"source": model},
            "data": {"train": {"source": str(data.resolve())}, "maxLength": MAX_LENGTH},
            "lora": None if options.all_weights else {"rank": 8, "alpha": 16},
            "training": {"globalBatchSize": options.batch, "epochs": 2, "schedule": "constant"},
            "zero": {"stage": stage},
            "workers": {"gpusPerReplica": count * options.gpus, "processesPerReplica": count},
        }
        whole["training"]["learningRate"] = 2e-6 if options.all_weights or options.gpus else 1e-4
        if options.sharded and stage == 3:
            whole["zero"]["overrides"] = {"zero_optimization": {"stage3_max_reuse_distance": 0}}
        try:
            # TRL gets these tokens, so they are made as the job makes its own.
            loader = ModelLoader(job := job_config(folder, folder, **whole), Sources(job, Alone(), {}))
            load = functools.partial(load_dataset, tokenizer=loader.tokenizer, conditions=loader.conditions)
            self.all_pairs = load(job).train
            if options.trees:
                file = ranked.write_ranked(folder / "ranked.jsonl", load(job), loader.tokenizer)
                whole["data"] |= {"train": {"source": str(file)}, "pairing": "all"}
            self.spec = overlay(whole, {"data": {"maxSamples": options.batch * options.steps}})
            self.job = job_config(folder, folder, **self.spec)
            self.pairs, order = (loaded := load(self.job)).train, loaded.order
        except JobError as error:
            sys.exit(str(error))
        if len(self.pairs) < options.batch * options.steps:
            sys.exit(f"{data} has only {len(self.pairs)} pairs. Lower --batch or --steps.")
        schedule = Schedule(order, self.job.spec.training, 2)
        self.steps, self.trials = [schedule.rows(step + 1) for step in range(schedule.steps)], {}

    def show(self, run):
        rates = (
            f"{len(self.pairs) / seconds:.3f}" if seconds < math.inf else "" for seconds in map(run.seconds, (0, 1))
        )
        tokens = " / ".join(f"{run.tokens(epoch):,}" for epoch in (0, 1) if run.tokens(epoch))
        print(f"| {run.name} | {' | '.join(rates)} | {tokens} | {run.peak() / 2**20:,.0f} |", flush=True)
        return run

    def new_folder(self):
        return self.folder / f"run-{len(list(self.folder.iterdir()))}"

    def run_ours(self):
        return self.show(
            Run("dpojob", ours.run(self.new_folder(), self.count, self.spec, rated=True), self.options.steps)
        )

    def run_theirs(self, settings, seconds_to_beat=math.inf):
        going_on = functools.partial(is_close, seconds_to_beat, self.options.steps)
        ranks = theirs.run(self.new_folder(), self.count, self.job, settings, self.pairs, self.steps, going_on)
        return ranks and self.show(Run(f"TRL, {settings}", ranks, self.options.steps))

    def trial(self, settings):
        """The first epoch's seconds."""
        if settings not in self.trials:
            rivals = (trial for key, trial in self.trials.items() if trial and key.precompute >= settings.precompute)
            self.trials[settings] = self.run_theirs(
                settings, min((rival.seconds(0) for rival in rivals), default=math.inf)
            )
        return self.trials[settings].seconds(0) if self.trials[settings] else math.inf

    def search(self):
        """From a batch of some 500 tokens, or 4,000 on GPUs, in each direction for as long as it gets faster."""
        shardings = list(theirs.SHARDING)[: 2 if self.options.sharded else 3] if self.stage == 3 else [None]
        share = self.options.batch // self.count
        sizes = [2**power for power in range(share.bit_length()) if share % 2**power == 0]
        guess = (4000 if self.options.gpus else 500) / fmean(2 * pair.length for pair in self.pairs)
        best = theirs.Settings(
            min(sizes, key=lambda size: abs(math.log(size / guess))), True, shardings[-1], self.stage
        )
        if self.options.gpus and self.count == 1:
            # One GPU has nothing to shard, so TRL may use whichever stage is the fastest.
            best = best._replace(stage=0, sharding=None)
        # A batch that fails has most likely run out of memory.
        while self.trial(best) == math.inf and best.batch // 2 in sizes:
            sizes, best = [size for size in sizes if size < best.batch], best._replace(batch=best.batch // 2)
        if self.options.gpus and importlib.util.find_spec("liger_kernel"):
            best = min(best, best._replace(liger=True), key=self.trial)
        for factor in (2, 0.5):
            while (size := int(best.batch * factor)) in sizes:
                if self.trial(other := best._replace(batch=size)) >= self.trial(best):
                    break
                best = other
        if self.options.gpus:
            best = min(best, best._replace(cudnn=True), key=self.trial)
        if self.options.gpus and self.count == 1:
            # Under DeepSpeed its adapter is in 16 bits, and without DeepSpeed in fp32.
            best = min(best, best._replace(stage=1), key=self.trial)
        for sharding, precompute in itertools.product(shardings, (True, False)) if self.options.every_setting else ():
            self.trial(best._replace(sharding=sharding, precompute=precompute))

    def disagreements(self, mine):
        for run in filter(None, self.trials.values()):
            for step, both in enumerate(zip(mine.ranks[0]["steps"], run.ranks[0]["steps"], strict=False), 1):
                for name in ("loss", "norm"):
                    if not math.isclose(*(side[name] for side in both), rel_tol=TOLERANCE[self.options.gpus]):
                        yield f"the {name} of step {step} is {both[0][name]}, and {both[1][name]} for {run.name}"

    def rounds(self, mine):
        """dpojob's run and TRL's best ones. They take turns, so that a drift of the machine reaches both."""
        runs = {key: trial for key, trial in self.trials.items() if trial} or sys.exit("TRL failed with every setting.")
        least = [min(run.seconds(epoch) for run in runs.values()) for epoch in (0, 1)]
        runs = {key: run for key, run in runs.items() if any(run.seconds(n) <= CLOSE * least[n] for n in (0, 1))}
        yield mine, runs
        for _ in range(self.options.rounds - 1):
            yield self.run_ours(), {key: self.run_theirs(key) or sys.exit(1) for key in runs}

    def verdicts(self, rounds):
        mine, runs = rounds[0]
        first, later = (min(runs.values(), key=lambda run, epoch=epoch: run.seconds(epoch)) for epoch in (0, 1))
        speeds = [
            min(median(others[key].seconds(epoch) / run.seconds(epoch) for run, others in rounds) for key in runs)
            for epoch in (0, 1)
        ]
        again = min(
            (trial.seconds(1) for key, trial in self.trials.items() if trial and not key.precompute), default=math.inf
        )
        steps, facts = ([self.pairs[row] for row in step] for step in self.steps[self.options.steps :]), mine.ranks[0]
        if self.options.trees:
            for epoch, name in enumerate(("first epoch", "later epochs")):
                yield f"Speed over TRL's best, {name}", speeds[epoch], SPEEDUP_OF_TREES, math.inf
            yield "TRL's tokens over ours, first epoch", first.tokens(0) / mine.tokens(0), 1, math.inf
            yield "Our tokens over the trees' own", mine.tokens(1) / sum(map(ranked.own_tokens, steps)), 0, EXTRA_TOKENS
            return
        least = sum(least_tokens(step, self.job, self.count) for step in steps)
        rate = max(sum(rank["rate"] for rank in run.ranks) for run, *_ in rounds)
        answers = sum(len(pair.chosen) + len(pair.rejected) for pair in self.pairs)
        # Only the matmuls with the model's weights. A frozen weight takes part in two, and one that trains in three.
        work = 2 * (2 + self.options.all_weights) * (mine.tokens(1) * facts["body"] + answers * facts["head"])
        flops = work / median(run.seconds(1) for run, *_ in rounds)
        first_target, later_target = SPEEDUPS[self.options.gpus]
        yield "Speed over TRL's best, first epoch", speeds[0], first_target, math.inf
        yield "Speed over TRL's best, later epochs", speeds[1], later_target, math.inf
        if again < math.inf:
            yield "The same where TRL does not precompute", again / mine.seconds(1), later_target, math.inf
        yield "Peak memory over TRL's at its best", mine.peak() / min(first.peak(), later.peak()), 0, 1
        yield "TRL's tokens over ours, first epoch", first.tokens(0) / mine.tokens(0), 1, math.inf
        yield "Our tokens over the least possible", mine.tokens(1) / least, 1, EXTRA_TOKENS
        for ranks in (2, 8):
            if loads := list(busiest(self.all_pairs, self.job, ranks)):
                yield f"Busiest of {ranks} ranks over their mean, in the worst step", max(loads), 1, BUSIEST
        yield f"Share of {rate / 1e9:,.0f} GFLOPS, later epochs", flops / rate, 0, math.inf
        if facts["datasheet"]:
            yield "MFU, later epochs", flops / (facts["datasheet"] * self.count), MFU, math.inf

    def run(self):
        """Returns the figures, and what is wrong."""
        print(
            f"\n## {self.title}\n\n| Trainer | Pairs/s, epoch 1 | Epoch 2 | Tokens | Peak MiB |"
            + "\n"
            + "|---" * 5
            + "|"
        )
        mine = self.run_ours()
        self.search()
        rounds = list(self.rounds(mine))
        losses = ", ".join(f"{step['loss']:.4f}" for step in mine.ranks[0]["steps"])
        print(f"\n- dpojob's losses: {losses}. It took {mine.ranks[0]['start-up']:.1f} s to start, after its imports.")
        report = {name: mine.ranks[0][name] for name in ("device", "choices")} | {
            "title": self.title,
            "runs": [run.figures(self.pairs) for run in (mine, *self.trials.values()) if run],
            "disagreements": list(self.disagreements(mine)),
            "ratios": {},
            "missed": [],
        }
        for name, value, low, high in self.verdicts(rounds):
            print(f"- {name}: {value:.3f}", flush=True)
            report["ratios"][name] = value
            if not low <= value <= high:
                report["missed"].append(f"{name} is {value:.3f}, and the target is {low if value < low else high}")
        return report
