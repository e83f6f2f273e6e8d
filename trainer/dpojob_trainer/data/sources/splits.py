"""Which files of a folder or a Hub repository make up a subset and a split, by the Hub's conventions.

It works on a list of names, so only the chosen files are downloaded, and no type is inferred for their cells.
`datasets.data_files` cannot take its place. That globs a file system itself, so it would find the job's own output. It
also minds letter case, reads neither a card's configs nor a save_to_disk folder, and does not say what it left out.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from fsspec.utils import glob_translate

from dpojob_api.spec.data import DataFile
from dpojob_api.status.failures import JobError
from dpojob_trainer.data.budget import OverBudget, within_budget
from dpojob_trainer.data.errors import bad_data
from dpojob_trainer.storage.local_listing import CARD, is_about_the_data, is_data, plain_glob

Splits = dict[str, list[str]]

_KEYWORDS = {
    "train": ("train", "training"),
    "validation": ("validation", "valid", "dev", "val"),
    "test": ("test", "testing", "eval", "evaluation"),
}
_SHARD = re.compile(r"(?:.*/)?([^/]+)-\d{5}-of-\d{5}[^/]*")
_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---", re.DOTALL)


def _keyword(text: str) -> str | None:
    words = re.split(r"[-._ 0-9/]+", text.lower())
    return next((split for split, keywords in _KEYWORDS.items() if set(words) & set(keywords)), None)


def _split_of(name: str) -> str | None:
    shard, path = _SHARD.fullmatch(name), PurePosixPath(name)
    if shard and name.startswith("data/"):
        return shard[1]
    return _keyword(str(path.parent)) or (shard[1] if shard and _keyword(shard[1]) else _keyword(path.name))


class Repository:
    """A folder or a Hub dataset, as the names of its files. `fetch` gives the local path of one of them."""

    def __init__(self, spec: DataFile, field: str, names: list[str], fetch: Callable[[str], Path]) -> None:
        self._spec, self._field, self._names, self._fetch = spec, field, names, fetch
        self.passed_over: list[str] = []
        """Files that belong to no split, and that their owner may expect to be read."""

    def _choose(self, what: str, wanted: str | None, choices: Any) -> JobError:
        problem = f'there is no {what} "{wanted}"' if wanted else f"there are several {what}s"
        remedy = (
            f"Set {self._field}.{what} to one of: {', '.join(choices)}." if choices else f"Remove {self._field}.{what}."
        )
        return bad_data(self._spec.source, f"{problem}. {remedy}")

    def _text(self, name: str) -> str:
        return self._fetch(name).read_text("utf-8-sig", "replace")

    def _configs(self) -> dict[str, Any]:
        matter = _FRONT_MATTER.match(self._text(CARD)) if CARD in self._names else None
        # YAML's aliases can make much of little.
        with within_budget():
            card = yaml.safe_load(matter[1]) if matter else None
            return (
                {str(config["config_name"]): config for config in card.get("configs") or ()}
                if isinstance(card, dict)
                else {}
            )

    def _saved_shards(self, folder: str) -> list[str]:
        return [folder + shard["filename"] for shard in json.loads(self._text(f"{folder}state.json"))["_data_files"]]

    def _by_names(self, folder: str) -> Splits:
        if f"{folder}dataset_dict.json" in self._names:
            splits = json.loads(self._text(f"{folder}dataset_dict.json"))["splits"]
            return {split: self._saved_shards(f"{folder}{split}/") for split in splits}
        if {f"{folder}state.json", f"{folder}dataset_info.json"} <= set(self._names):
            return {"train": self._saved_shards(folder)}
        inside = [name for name in self._names if name.startswith(folder) and not is_about_the_data(name)]
        found: dict[str | None, list[str]] = {}
        for name in filter(is_data, inside):
            found.setdefault(_split_of(name.removeprefix(folder)), []).append(name)
        self.passed_over = [name for name in inside if not is_data(name)]
        if (split := self._spec.split) and split not in found:
            own = re.compile(rf"(^|/){re.escape(split)}(/|\.[^/]*$|[-_]\d[^/]*$)")
            if named := [name for name in inside if is_data(name) and own.search(name.removeprefix(folder))]:
                return {split: named}
        if set(found) == {None}:
            return {"train": found[None]}
        self.passed_over += found.get(None, [])
        return {split: names for split, names in found.items() if split}

    def _by_config(self, config: Any) -> Splits:
        folder = f"{config['data_dir'].strip('/')}/".removeprefix("./") if config.get("data_dir") else ""
        if not (entries := config.get("data_files")):
            return self._by_names(folder)
        if isinstance(entries, str) or isinstance(entries[0], str):
            entries = [{"split": "train", "path": entries}]
        splits: Splits = {}
        for entry in entries:
            patterns = [entry["path"]] if isinstance(entry["path"], str) else entry["path"]
            forms = [
                re.compile(glob_translate(plain_glob(folder + pattern.removeprefix("./")))) for pattern in patterns
            ]
            matches = (
                name for form in forms for name in self._names if form.match(name) and not is_about_the_data(name)
            )
            splits[str(entry["split"])] = list(dict.fromkeys(matches))
        return splits

    def _splits(self) -> Splits:
        subset, configs = self._spec.subset, self._configs()
        if subset in configs:
            return self._by_config(configs[subset])
        if subset:
            if any(name.startswith(folder := f"{subset.strip('/')}/") for name in self._names):
                return self._by_names(folder)
            if subset != "default" or configs:
                folders = sorted({name.partition("/")[0] for name in self._names if "/" in name})
                raise self._choose("subset", subset, configs or folders)
        if not configs:
            return self._by_names("")
        for name, config in configs.items():
            if len(configs) == 1 or name == "default" or config.get("default"):
                return self._by_config(config)
        raise self._choose("subset", None, configs)

    def files(self) -> list[str]:
        """The names of the files in the spec's subset and split."""
        try:
            splits = self._splits()
        except (
            yaml.YAMLError,
            ValueError,
            LookupError,
            TypeError,
            AttributeError,
            RecursionError,
            OverBudget,
        ) as error:
            problem = f"its {CARD} or state.json does not describe its files ({error!r}). Give them as a glob."
            raise bad_data(self._spec.source, problem) from None
        usual = ("train",) if self._field != "data.eval" else ("validation", "test", "eval", "valid", "dev", "val")
        default = next((name for name in usual if name in splits), next(iter(splits)) if len(splits) == 1 else None)
        split = self._spec.split or default
        if split not in (self._spec.split, *usual) and (others := [name for name in self.passed_over if is_data(name)]):
            problem = f'it holds the split "{split}", and {others[0]}, which is in no split. Name the file to read.'
            raise bad_data(self._spec.source, problem)
        if splits and split not in splits:
            raise self._choose("split", split, splits)
        if not (files := splits.get(split or "")):
            raise bad_data(self._spec.source, "there is no JSON, JSON Lines, Parquet, CSV or TSV file to read there.")
        return files
