"""Reading a dataset's rows from a file, a module, the Hub or an object, and hashing them."""

import hashlib
import io
import json
import logging
import math
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, cast

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.files import json_files, parquet, tables
from rollbook.files.text import (
    BOM,
    Placed,
    compressed,
    open_text,
    replacing,
    starts_with,
    uncompressed_name,
)
from rollbook.records.values import plain
from rollbook.rollout.user_code import describe_failure, load_object, normalize_reference

MAX_ROWS = 1_000_000
_KINDS = (
    "a JSON Lines, JSON, CSV, Parquet or Arrow file, a saved dataset's folder, module:name or "
    "hf:NAME[:SPLIT]"
)

log = logging.getLogger("rollbook")


class Rows(NamedTuple):
    name: str
    items: Iterable[Placed]
    """Each row, after the words that say where it is."""
    are_text: bool = False
    """Every value is text, as in a CSV file."""
    path: Path | None = None
    """Its file, if `write_rows` can keep that format."""
    folder: Path = Path()
    """Where the image files that it names are looked for first."""


def read_rows(dataset: Any, known_columns: Collection[str]) -> Rows:
    """`known_columns` tell a CSV file's header from a title above it."""
    rows = _open(dataset, known_columns)
    return rows._replace(items=_checked(rows))


def row_hash(row: Mapping[str, Any]) -> str:
    content = without_nulls(plain(row, content_hash))
    return content_hash(json.dumps(content, sort_keys=True).encode())


def content_hash(value: Any) -> str:
    """An image is hashed by its pixels, since its `repr` holds only an address."""
    if hasattr(value, "convert"):  # by colour, since a palette's indices mean nothing alone
        value = repr(value.size).encode() + value.convert("RGBA").tobytes()
    content = value if isinstance(value, bytes) else ascii(value).encode()
    return hashlib.sha256(content).hexdigest()[:16]


def without_nulls(value: Any) -> Any:
    """A dataset fills in None for each key that only its other rows have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item not in (None, [])}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _open(dataset: Any, known_columns: Collection[str]) -> Rows:
    if not isinstance(dataset, str | os.PathLike):
        return _of_object("dataset", dataset)
    given, path = os.fspath(dataset), Path(dataset).expanduser()
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        if _suffix(path) in (".arrow", ".feather"):
            return Rows(path.name, _arrow_rows(path), folder=path.parent)
        return _of_file(path, known_columns)._replace(path=path, folder=path.parent)
    if os.path.isdir(path):  # noqa: PTH112
        return _of_saved_folder(path)
    if given.startswith("hf:"):
        return _of_hub(given)
    if ":" in given and "://" not in given:
        return _of_object(normalize_reference(given), load_object(given, "--dataset"))
    raise InputError(f"--dataset {given:.300} does not exist: give {_KINDS}")


def _of_file(path: Path, known_columns: Collection[str]) -> Rows:
    suffix = _suffix(path)
    if parquet.is_parquet(path) or suffix == ".parquet":
        return Rows(path.name, parquet.read_rows(path))
    if suffix in (".csv", ".tsv"):
        spellings = {spell(name) for name in known_columns for spell in (str, str.title, str.upper)}
        return Rows(path.name, tables.read_rows(path, spellings), are_text=True)
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a spreadsheet: save it as CSV")
    return Rows(path.name, _json_rows(path, known_columns))


def _json_rows(path: Path, known_columns: Collection[str]) -> Iterator[Placed]:
    """A file of one object may hold its rows in a list, as BIG-Bench does under `examples`."""
    records = json_files.read_records(path)
    first = list(islice(records, 2))
    only = first[0][1] if len(first) == 1 else None
    if isinstance(only, dict) and only.keys().isdisjoint(known_columns):
        lists = [
            value
            for value in only.values()
            if value and isinstance(value, list) and isinstance(value[0], dict)
        ]
        if len(lists) == 1:
            return ((f"{path}, row {number}", row) for number, row in enumerate(lists[0], 1))
    return chain(first, records)


def _of_saved_folder(path: Path) -> Rows:
    """What `save_to_disk` of the `datasets` library writes, for one split or several."""
    name = path.resolve().name
    if (path / "state.json").is_file() and (files := sorted(path.glob("data-*.arrow"))):
        return Rows(name, chain.from_iterable(map(_arrow_rows, files)), folder=path)
    splits = sorted(state.parent for state in path.glob("*/state.json"))
    if not splits:
        raise InputError(f"--dataset {path} is a folder with no saved dataset: give {_KINDS}")
    if len(splits) > 1 and path / "test" not in splits:
        listed = ", ".join(split.name for split in splits)
        raise InputError(f"{path} has the splits {listed}: give one, as in --dataset {splits[0]}")
    split = path / "test" if len(splits) > 1 else splits[0]
    log.info("Using the %s split of %s.", split.name, name)
    return _of_saved_folder(split)._replace(name=f"{name}/{split.name}")


def _arrow_rows(path: Path) -> Iterator[Placed]:
    import pyarrow as pa  # slow to load

    try:
        with pa.memory_map(str(path)) as file:
            reader = pa.ipc.open_file if starts_with(path, b"ARROW1") else pa.ipc.open_stream
            batches = reader(file).read_all().to_batches()
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read as Arrow ({first_line(error)}): save it again"
        ) from error


def _of_hub(given: str) -> Rows:
    require_extra("datasets", "train", "--dataset hf:NAME")
    import datasets

    name, *rest = given.removeprefix("hf:").split(":")
    try:
        splits = datasets.load_dataset(name, *rest[:-1], split=rest[-1] if rest else None)
    except Exception as error:
        raise InputError(
            f"--dataset {given} could not be loaded ({first_line(error)}): "
            "give hf:NAME, hf:NAME:SPLIT or hf:NAME:SUBSET:SPLIT"
        ) from error
    if rest:
        return _of_object(given, splits)
    if len(splits) > 1 and "test" not in splits:
        raise InputError(f"{given} has the splits {', '.join(splits)}: give {given}:SPLIT")
    split = "test" if "test" in splits else next(iter(splits))
    log.info("Using the %s split of %s.", split, name)
    return _of_object(f"{given}:{split}", splits[split])


def _of_object(name: str, rows: Any) -> Rows:
    def placed() -> Iterator[Placed]:
        try:
            for number, row in enumerate(_iterable(name, rows), start=1):
                yield f"{name}, row {number}", row
        except RollbookError:
            raise
        except Exception as error:
            raise InputError(f"{name} could not be read: {describe_failure(error)}") from error

    return Rows(name, placed())


def _iterable(name: str, rows: Any) -> Iterable[Any]:
    if callable(rows) and not isinstance(rows, Iterable):
        rows = rows()
    if hasattr(rows, "itertuples"):  # pandas, which marks a missing value with NaN
        return (
            {key: None if _is_nan(value) else value for key, value in row.items()}
            for row in rows.to_dict("records")
        )
    if isinstance(rows, Mapping):
        raise InputError(
            f"{name} is a {type(rows).__name__} with the keys {', '.join(map(str, rows)):.200}: "
            "give one split, or a list with a dictionary for each row"
        )
    if isinstance(rows, str | bytes) or not isinstance(rows, Iterable):
        raise InputError(f"{name} is a {type(rows).__name__}: give a list of dictionaries")
    return rows


def _checked(rows: Rows) -> Iterator[Placed]:
    count = 0
    for count, (place, row) in enumerate(rows.items, start=1):
        if isinstance(row, InputError):
            raise InputError(f"{row}: fix or remove it")
        if not isinstance(row, Mapping):
            raise InputError(f"{place} is {row!r:.60}: each row must be an object with a prompt")
        if count > MAX_ROWS:
            raise InputError(f"{rows.name} has more than {MAX_ROWS:,} rows: split it")
        yield place, row
    if not count:
        raise InputError(f"{rows.name} has no rows: give a dataset with at least one prompt")


def write_rows(source: Rows, positions: Sequence[int], output: Path) -> None:
    """Write these rows as their file has them. Rows that came from no file are written as JSON."""
    path, suffix, items = source.path, _suffix(output), list(source.items)
    allowed = [_suffix(path)] if path else [".jsonl", ".json"]
    if suffix not in allowed:
        raise InputError(f"--output keeps the dataset's format: end its name in {allowed[0]!r}")
    if path and output.exists() and output.samefile(path):
        raise InputError(f"--output would overwrite {path}: choose another file")
    with replacing(output, "--output") as raw, compressed(raw, output) as file:
        if path and parquet.is_parquet(path):
            parquet.copy_rows(path, positions, file)
        elif path and (
            source.are_text or (json_files.has_lines(path) and ", line " in items[0][0])
        ):
            # A row's text runs from its own first line to that of the next row.
            starts = [int(place.rpartition(" ")[2]) - 1 for place, _ in items]
            with open_text(path) as text:
                cast(io.TextIOWrapper, text).reconfigure(newline="")
                lines = [line.lstrip(BOM) for line in text]
            starts.append(len(lines))
            for start, stop in [(0, starts[0]), *(starts[at : at + 2] for at in positions)]:
                file.write("".join(lines[start:stop]).encode(errors="surrogateescape"))
        else:
            texts = [json.dumps(plain(items[at][1], _not_json)) for at in positions]
            listed = "[\n" + ",\n".join(texts) + "\n]" if suffix == ".json" else "\n".join(texts)
            file.write(f"{listed}\n".encode())


def _suffix(path: Path) -> str:
    return Path(uncompressed_name(path)).suffix.lower()


def _not_json(value: Any) -> NoReturn:
    raise InputError(
        f"JSON cannot hold the dataset's {type(value).__name__} values: save it as Parquet, and "
        "give that file"
    )


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)
