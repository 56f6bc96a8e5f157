"""A program written against a release keeps working. Each folder here records one release."""

import importlib
from pathlib import Path

import pytest
from release.surface import PACKAGES, offered

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_argument_flag_route_and_field_is_still_offered(release):
    promised = set((release / "surface.txt").read_text().splitlines())

    assert sorted(promised - offered()) == []


@pytest.mark.parametrize("name", PACKAGES)
def test_a_public_class_is_pickled_under_its_public_name(name):
    package = importlib.import_module(name)
    classes = [it for each in package.__all__ if isinstance(it := getattr(package, each), type)]
    classes += [each.WorkerTag for each in classes if hasattr(each, "WorkerTag")]

    assert {each.__module__ for each in classes} <= {name}
