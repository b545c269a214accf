"""Writes tables as CSV or Parquet, a batch at a time, with every decimal exact."""

import csv
import tempfile
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Final, TypeVar

from bookcast_ops import Failure
from bookcast_ops.record.export.tables import Table

_BATCH_ROWS: Final = 4096
_GROUP_BATCHES: Final = 16
_DECIMAL_DIGITS: Final = 38  # readers turn a wider decimal into a float, so such a column is written as text
_FORMULA_STARTS: Final = ("=", "+", "-", "@", "\t", "\r", "\n", "'")

T = TypeVar("T")


def write_csv(table: Table, path: Path) -> int:
    count = 0
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(table.columns)
        for row in table.rows:
            writer.writerow(map(_cell, row))
            count += 1
    return count


def _cell(value: object) -> object:
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        return f"'{value}"  # without the quote, a spreadsheet would run it as a formula
    return value


def write_parquet(table: Table, path: Path) -> int:
    """A column's scale is known only at the end, so decimals wait as text in a file beside the output."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise Failure("Parquet needs the `parquet` extra, or `pip install pyarrow`. CSV needs none") from None
    types = {str: pyarrow.string(), Decimal: pyarrow.string(), int: pyarrow.int64(), bool: pyarrow.bool_()}
    schema = pyarrow.schema([(name, types[kind]) for name, kind in table.columns.items()])
    digits = {index: (1, 0) for index, kind in enumerate(table.columns.values()) if kind is Decimal}
    count = 0
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        with pyarrow.ipc.new_stream(spool, schema, options=pyarrow.ipc.IpcWriteOptions(compression="lz4")) as stream:
            for batch in _chunks(table.rows, _BATCH_ROWS):
                count += len(batch)
                columns = [list(column) for column in zip(*batch)]
                for index, (whole, fraction) in digits.items():
                    columns[index] = [None if value is None else f"{value:f}" for value in columns[index]]
                    for before, _, after in (text.partition(".") for text in set(columns[index]) if text):
                        whole, fraction = max(whole, len(before)), max(fraction, len(after))
                    digits[index] = whole, fraction
                stream.write_batch(pyarrow.record_batch(columns, schema=schema))
        for index, (whole, fraction) in digits.items():
            if whole + fraction <= _DECIMAL_DIGITS:
                schema = schema.set(index, schema.field(index).with_type(pyarrow.decimal128(_DECIMAL_DIGITS, fraction)))
        spool.seek(0)
        with pyarrow.parquet.ParquetWriter(path, schema, compression="zstd") as writer:
            for group in _chunks(iter(pyarrow.ipc.open_stream(spool)), _GROUP_BATCHES):
                writer.write_table(pyarrow.Table.from_batches(group).cast(schema))
    return count


def _chunks(items: Iterator[T], size: int) -> Iterator[list[T]]:
    while chunk := list(islice(items, size)):
        yield chunk
