"""One table, shown as terminal text or as notebook HTML. Every cell is text, never markup."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


@dataclass(frozen=True, repr=False)
class Table:
    """Rows of text under column headings, below warnings and a title, above notes and a footer."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    right_aligned: Sequence[str] = ()
    warnings: Sequence[str] = ()
    title: str = ""
    footer: str = ""
    notes: Sequence[str] = ()

    def __rich__(self) -> "RenderableType":
        from rich import box, console, table
        from rich.text import Text

        grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for column in self.columns:
            side: console.JustifyMethod = "right" if column in self.right_aligned else "left"
            grid.add_column(Text(printable(column)), justify=side, overflow="fold")
        for row in self.rows:
            grid.add_row(*(Text(printable(cell)) for cell in row))
        above = [Text(f"Warning: {printable(line)}", style="yellow") for line in self.warnings]
        title, footer = ([Text(printable(t))] if t else [] for t in (self.title, self.footer))
        notes = [Text(printable(line)) for line in self.notes]
        return console.Group(*above, *title, *([grid] if self.rows else []), *notes, *footer)

    def __repr__(self) -> str:
        from rich.console import Console

        # Wide enough never to wrap: a path must stay in one piece to be copied or searched for.
        out = io.StringIO()
        Console(file=out, width=100_000, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in out.getvalue().splitlines())

    def _repr_html_(self) -> str:
        def element(tag: str, text: str, style: str = "") -> str:
            return f'<{tag} style="{style}">{html.escape(printable(text))}</{tag}>' if text else ""

        def line(tag: str, cells: Sequence[str]) -> str:
            sides = ("right" if name in self.right_aligned else "left" for name in self.columns)
            styles = (f"text-align:{side};padding:.15em .8em" for side in sides)
            parts = (element(tag, c or " ", s) for c, s in zip(cells, styles, strict=True))
            return f"<tr>{''.join(parts)}</tr>"

        alert = "border-left:4px solid #d98a00;padding-left:.6em"
        body = "".join(line("td", row) for row in self.rows)
        grid = (
            '<table style="border-collapse:collapse;font-variant-numeric:tabular-nums">'
            f'<thead style="border-bottom:1px solid">{line("th", self.columns)}</thead>'
            f"<tbody>{body}</tbody></table>"
        )
        alerts = "".join(element("p", f"Warning: {text}", alert) for text in self.warnings)
        title, footer = element("p", self.title), element("p", self.footer)
        notes = "".join(element("p", line) for line in self.notes)
        return f"<div>{alerts}{title}{grid if self.rows else ''}{notes}{footer}</div>"
