"""Splits a dataset into tables. The keys of a table start with its name and a colon."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

TableDecoders = Mapping[str, Callable[[str], Any]]


def table_of(key: str) -> str | None:
    table, colon, _ = key.partition(":")
    return table if colon else None


def split_by_table(items: Iterable[tuple[str, T]]) -> defaultdict[str, dict[str, T]]:
    """Returns each table's items, by their keys without the table's name."""
    tables: defaultdict[str, dict[str, T]] = defaultdict(dict)
    for key, value in items:
        table, colon, short_key = key.partition(":")
        if colon:
            tables[table][short_key] = value
    return tables


def check_tables(tables: TableDecoders, index_names: Iterable[str]) -> None:
    for name, decode in tables.items():
        if not re.fullmatch("[A-Za-z0-9_-]+", name):
            raise ValueError(f"{name!r} is not a table's name: use letters, digits, '_' and '-'")
        if not callable(decode):
            raise ValueError("tables must map each name to a function or to None")
    for name in index_names:
        if table_of(name) not in tables:
            raise ValueError(f"the index {name!r} must be named TABLE:NAME, after one of tables")
