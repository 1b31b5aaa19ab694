"""Where an exported program was made, and whether JAX promises that it runs here."""

import dataclasses
import datetime
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import jax

from leafwise.checkpoint import named
from leafwise.errors import LeafwiseValueError
from leafwise.tree import printable

_PROMISED = datetime.timedelta(days=183)
"""The six months for which `jax.export` promises that later versions run a program.

JAX counts between the days on which the two versions were built, which it does not tell. The age of
the file stands in for that. Its promise for earlier versions, three weeks, is shorter than the
usual time between two releases, so none is accepted.
"""


def today() -> datetime.date:
    """The date in UTC, which is the same for author and reader."""
    return datetime.datetime.now(datetime.UTC).date()


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", version)[:3]))


@dataclasses.dataclass(frozen=True)
class Origin:
    """The version of JAX that exported a program, the day, and the platforms it is for."""

    jax: str
    date: datetime.date
    platforms: tuple[str, ...]

    @classmethod
    def here(cls, platforms: Sequence[str]) -> Self:
        """That of a program exported now."""
        return cls(jax.__version__, today(), tuple(platforms))

    @property
    def fix(self) -> str:
        """What to do when this JAX will not run it."""
        return printable(f"Export it again, or run it after: pip install 'jax=={self.jax}'")

    def check(self, file: Path) -> None:
        """Refuse a program that JAX does not promise to run here."""
        made = f"{named(file)} was exported with JAX {printable(self.jax)} on {self.date}"
        then, now = _release(self.jax), _release(jax.__version__)
        if now < then:
            raise LeafwiseValueError(
                f"{made}, and this is the earlier JAX {jax.__version__}, which is not promised to "
                f"run it.\n{self.fix}"
            )
        if now > then and today() > self.date + _PROMISED:
            raise LeafwiseValueError(
                f"{made}. Later versions, such as this {jax.__version__}, are promised to run it "
                f"for six months, which ended on {self.date + _PROMISED}.\n{self.fix}"
            )
        if (platform := jax.export.default_export_platform()) not in self.platforms:
            wanted = printable(",".join(self.platforms))
            raise LeafwiseValueError(
                f"{named(file)} was exported for {wanted}, and JAX here runs on {platform}.\n"
                f"Export it again on {platform}, or start Python with JAX_PLATFORMS={wanted}."
            )
