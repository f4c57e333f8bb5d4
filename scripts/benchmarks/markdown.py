"""Printing results."""

from collections.abc import Iterable


def print_table(rows: Iterable[dict[str, str]]) -> None:
    """Prints each row as soon as it is measured, under the first row's keys."""
    for number, row in enumerate(rows):
        if number == 0:
            print_row(row.keys())
            print_row("---" for _ in row)
        print_row(row.values())


def print_row(cells: Iterable[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def gigabytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
