import abc
import dataclasses
from typing import ClassVar, Generic, TypeVar

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw
from leafwise.tree._classes import class_info


@lw.model
class Line:
    height: float
    on: bool = True
    label: str = lw.static(default="")
    count: ClassVar[int] = 0


def test_only_marked_fields_are_static():
    assert lw.paths(Line(1.0)) == ["height", "on"]


def test_a_model_is_a_frozen_dataclass():
    line = Line(1.0, label="a")
    assert repr(dataclasses.replace(line, height=2.0)) == "Line(height=2.0, on=True, label='a')"
    with pytest.raises(dataclasses.FrozenInstanceError, match="leafwise.replace") as caught:
        line.height = 2.0
    assert isinstance(caught.value, lw.LeafwiseError)
    with pytest.raises(dataclasses.FrozenInstanceError):
        del line.height


def test_instances_compare_and_hash_by_identity():
    a, b = Line(jnp.ones(2)), Line(jnp.ones(2))
    assert a != b
    assert len({a, a, b}) == 2


def test_an_array_in_a_static_field_is_refused_at_construction():
    with pytest.raises(lw.LeafwiseError, match="'label' of Line holds an array"):
        Line(1.0, label=jnp.ones(2))


@pytest.mark.parametrize(
    "decorate",
    [
        lambda cls: cls,
        lw.model,
        dataclasses.dataclass(frozen=True),
        dataclasses.dataclass(frozen=True, slots=True),
    ],
)
def test_subclasses_are_models_too(decorate):
    @decorate
    class Wide(Line):
        width: float = 2.0
        order: int = lw.static(default=3)

    class Wider(Wide):
        pass

    for cls in (Wide, Wider):
        wide = jax.tree.map(lambda x: x, cls(1.0, order=4))
        assert (lw.paths(wide), wide.order) == (["height", "on", "width"], 4)
    with pytest.raises(dataclasses.FrozenInstanceError):
        wide.width = 1.0
    with pytest.raises(lw.LeafwiseError, match="'order' of Wide"):
        Wide(1.0, order=[])


def test_name_and_version_are_recorded_and_not_inherited():
    @lw.model(name="spectra.Base", version=3)
    class Base:
        x: float

    class Child(Base):
        pass

    assert (class_info(Base).name, class_info(Base).version) == ("spectra.Base", 3)
    assert (class_info(Child).name.rpartition(".")[2], class_info(Child).version) == ("Child", 1)


def test_static_takes_the_options_of_a_field():
    @lw.model
    class Grid:
        shape: tuple = lw.static(default_factory=tuple, kw_only=True, metadata={"unit": "px"})
        x: float

    assert (lw.paths(Grid(1.0)), Grid(1.0).shape) == (["x"], ())
    assert dataclasses.fields(Grid)[0].metadata["unit"] == "px"


def test_slots_are_kept():
    @lw.model
    @dataclasses.dataclass(frozen=True, slots=True)
    class Point:
        x: float
        name: str = lw.static(default="p")

    moved = jax.tree.map(lambda x: x + 1, Point(1.0, "q"))
    assert (moved.x, moved.name) == (2.0, "q")


def test_generic_and_abstract_bases_work():
    T = TypeVar("T")

    @lw.model
    class Shape(abc.ABC, Generic[T]):
        size: T

        @abc.abstractmethod
        def area(self): ...

    class Square(Shape[T]):
        def area(self):
            return self.size**2

    assert jax.grad(Square.area)(Square[float](3.0)).size == 6
