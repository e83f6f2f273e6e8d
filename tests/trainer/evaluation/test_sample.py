"""Which prompts the checks take."""

from types import SimpleNamespace

from dpojob_api.spec.manifest import parse
from dpojob_trainer.data.example import Example, Original, Prompt
from dpojob_trainer.evaluation.sample import take_sample
from tests.support.manifests import manifest


def test_prompt_that_only_several_ranks_could_hold_loses_its_middle():
    prompts = [list(range(length)) for length in (16_384, 100_000)]
    data = SimpleNamespace(
        train=[Example(ids, ([1], [2])) for ids in prompts],
        train_originals=[Original(row, Prompt(ids, "text", {})) for row, ids in enumerate(prompts)],
        eval=[],
        eval_originals=[],
    )
    sample = take_sample(parse(manifest()).spec, data, None)
    whole, cut = (list(original.prompt.ids) for original in sample.prompts)
    assert whole == prompts[0] and cut == [*range(8192), *range(100_000 - 8192, 100_000)]
    assert sorted(len(example.prompt) for example in sample.chosen) == [16_384, 100_000]
