"""Printing reports."""

from collections.abc import Sequence


def table_text(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, without those that are empty in every row."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:]) or not rows]
    justified = [[cell.ljust(max(map(len, column))) for cell in column] for column in columns]
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*justified, strict=True))
