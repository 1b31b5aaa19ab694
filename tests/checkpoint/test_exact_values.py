"""Values whose usual text leaves something out come back equal, and are told apart in `like`."""

import datetime
import functools
import re
import uuid
from zoneinfo import ZoneInfo

import astropy.units as u
import numpy as np
import pytest
import unxt
from astropy.units import cds, imperial
from checkpoint_tools import forge, round_trip, split

import leafwise as lw


@lw.model
class Box:
    content: object
    setting: object = lw.static(default=None)


NEW_YORK = ZoneInfo("America/New_York")
TWICE = datetime.datetime(2020, 11, 1, 1, 30)


@pytest.mark.parametrize("fold", [0, 1])
@pytest.mark.parametrize("zone", [None, NEW_YORK, datetime.UTC], ids=str)
def test_a_time_keeps_its_fold_and_zone(tmp_path, fold, zone):
    when = TWICE.replace(fold=fold, tzinfo=zone)
    lw.save(tmp_path / "a", {when: Box(when, when)}, metadata={"at": when})
    [(key, box)] = lw.load(tmp_path / "a").items()
    other = round_trip(tmp_path, when, like=when.replace(fold=1 - fold))
    for back in (key, box.content, box.setting, lw.read_metadata(tmp_path / "a")["at"], other):
        assert (back, back.fold, back.tzinfo) == (when, fold, zone)


def test_a_zone_that_the_system_lacks_is_not_looked_for(tmp_path):
    lw.save(tmp_path / "a", {"at": TWICE.replace(tzinfo=NEW_YORK)})
    header, manifest, data = split(tmp_path / "a")
    manifest["tree"]["children"][".at"]["value"]["object"][1]["zone"] = "Mars/Olympus"
    forge(tmp_path / "a", header, manifest, data)
    with pytest.raises(ValueError, match="'at' is a time in Mars/Olympus.*tzdata"):
        lw.load(tmp_path / "a")


KNOT = u.def_unit("kt", 1852 * u.m / u.h)
UNITS = [KNOT, u.def_unit("h", 2 * u.m), u.def_unit("m s", 3 * u.kg), cds.G, cds.R, KNOT * u.s]


@pytest.mark.parametrize("unit", [*UNITS, u.deg_C, u.Unit(np.pi * u.km)], ids=str)
def test_a_unit_is_not_taken_for_another_of_its_name(tmp_path, unit):
    back = round_trip(tmp_path, Box(unxt.Quantity(1.0, unit), unit))
    assert back.content.unit == back.setting == unit


def test_a_logarithmic_unit_comes_back(tmp_path):
    assert round_trip(tmp_path, u.ABmag) == u.ABmag


def test_like_tells_units_of_one_name_apart(tmp_path):
    double = u.def_unit("kt", 2 * KNOT)
    back = round_trip(tmp_path, unxt.Quantity(6.0, KNOT), like=unxt.Quantity(0.0, double))
    assert back.value == pytest.approx(3)
    hand = u.def_unit("h", 4 * imperial.inch)
    for saved, wanted in ((KNOT, double), (hand, u.h), (u.h, hand)):
        with pytest.raises(ValueError, match="'setting' is static Unit"):
            round_trip(tmp_path, Box(1, saved), like=Box(1, wanted))


def test_units_that_were_enabled_for_the_save_are_not_needed_to_load(tmp_path):
    with cds.enable():
        lw.save(tmp_path / "a", cds.G)
    with imperial.enable():
        lw.save(tmp_path / "b", imperial.mile)
    assert (lw.load(tmp_path / "a"), lw.load(tmp_path / "b")) == (cds.G, imperial.mile)


def test_units_that_are_enabled_for_the_load_change_nothing_in_silence(tmp_path):
    lw.save(tmp_path / "a", {"field": u.G})
    with cds.enable(), pytest.raises(ValueError, match="'field' is in 'G'.*before enabling"):
        lw.load(tmp_path / "a")
    assert lw.load(tmp_path / "a") == {"field": u.G}


class Private:
    def __init__(self, order):
        self._order = order

    def __eq__(self, other):
        return self._order == other._order

    def __hash__(self):
        return hash(self._order)


@pytest.mark.parametrize(
    "make",
    [
        Private,
        lambda i: re.compile("ab"[i]),
        lambda i: uuid.UUID(int=i),
        lambda i: functools.partial(print, [1.0] * (u.m, u.km)[i]),
        lambda i: functools.partial(print, np.ma.array([1.0], mask=[i])),
        lambda i: (lw.Parameterization({"a": 1.0}, {"a": lw.Bounds(i)}),),
    ],
)
def test_a_static_object_without_public_attributes_is_not_matched_by_any_other(tmp_path, make):
    assert round_trip(tmp_path, Box(1, make(0)), like=Box(0, make(0))).content == 1
    with pytest.raises(ValueError, match="'setting' is static"):
        round_trip(tmp_path, Box(1, make(0)), like=Box(0, make(1)))


def test_classes_that_share_a_name_are_not_merged(tmp_path):
    def power(n):
        @lw.model
        class Power:
            x: float

            def __call__(self):
                return self.x**n

        return Power

    tree = [power(2)(3.0), power(3)(3.0)]
    with pytest.raises(ValueError, match=r"'\[0\]', '\[1\]' is one of several classes.*like="):
        round_trip(tmp_path, tree)
    assert [term() for term in round_trip(tmp_path, tree, like=tree)] == [9, 27]
