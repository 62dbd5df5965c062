"""Results are tables that need no library to read, and that pandas takes as they are."""

from html import escape
from typing import Any

from posttrain.report.overview import aligned, shortened

SHOWN_ROWS, SHOWN_CHARACTERS = 30, 60


class Table(list[dict[str, Any]]):
    """A table is a list with a dict for each row, so `pandas.DataFrame(table)` works."""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in self for name in row))

    def column(self, name: str) -> list[Any]:
        """Return a column's values, with None where a row has none."""
        if self and name not in self.columns:
            raise KeyError(f"There is no column '{name}'. There are: {', '.join(self.columns)}.")
        return [row.get(name) for row in self]

    def _cells(self) -> list[list[str]]:
        def shown(value: Any) -> str:
            text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
            return shortened(text, SHOWN_CHARACTERS)

        columns = self.columns
        return [columns, *([shown(row.get(name)) for name in columns] for row in self[:SHOWN_ROWS])]

    def _rest(self) -> str:
        return f"… and {len(self) - SHOWN_ROWS:,} more rows" if len(self) > SHOWN_ROWS else "" if self else "No rows."

    def __repr__(self) -> str:
        return "\n".join([*aligned(self._cells(), left=range(len(self.columns))), self._rest()]).strip("\n")

    def _repr_html_(self) -> str:
        rows = (("td" if number else "th", row) for number, row in enumerate(self._cells()))
        lines = ("".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row) for tag, row in rows)
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>{self._rest()}"
