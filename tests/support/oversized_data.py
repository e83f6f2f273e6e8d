"""Small files that unpack to very much. Making them takes little memory."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support import tiny

ROW = {"prompt": "why the sun", "chosen": " please runs", "rejected": " no rain"}
LINE = json.dumps(ROW) + "\n"


def repeated(value, count):
    """A column that stores the value once."""
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), count), pa.array([value]))


def table(count, **columns):
    return pa.table({name: repeated(text, count) for name, text in ROW.items()} | columns)


def huge_cells(count=64, empty_before=0):
    """A column of `count` cells of 20 MB, after `empty_before` empty ones."""
    return pa.DictionaryArray.from_arrays([1] * empty_before + [0] * count, ["a" * 20_000_000, ""])


def parquet(folder, content, **options):
    options |= {"compression": "zstd", "store_schema": False, "write_statistics": False}
    pq.write_table(content, folder / "a.parquet", dictionary_pagesize_limit=2**30, **options)
    return "a.parquet"


def saved_to_disk(folder, content):
    (folder := folder / "saved").mkdir()
    (folder / "dataset_info.json").write_text("{}")
    (folder / "state.json").write_text(json.dumps({"_data_files": [{"filename": "a.arrow"}]}))
    with pa.ipc.new_stream(
        folder / "a.arrow", content.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
    ) as file:
        file.write(content)
    return "saved"


def gzipped(folder, name, start, filler):
    """Writes a gzip file that unpacks to `start` and 10 GB of `filler`."""
    (folder / name).write_bytes(
        gzip.compress(start.encode()) + gzip.compress(filler.encode() * (10**7 // len(filler))) * 1000
    )
    return name


def text(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_text(content)
    return name


def rows(folder, *content):
    return tiny.write_rows(folder / "a.jsonl", content).name


def one_list(values):
    return pa.ListArray.from_arrays([0, len(values)], values)


def card_with_aliases(folder):
    """Writes a dataset whose card has nested YAML aliases, which expand to 10**12 strings."""
    levels = "".join(f"a{level + 1}: &a{level + 1} [{f'*a{level},' * 10}]\n" for level in range(12))
    text(folder, "set/train.jsonl", LINE)
    text(folder, "set/README.md", f"---\na0: &a0 {'a' * 1000}\n{levels}configs: [{{config_name: *a12}}]\n---\n")
    return "set"
