"""A program written against a release keeps working. Each folder here records one release."""

from pathlib import Path

import pytest
from release.surface import offered

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_every_name_argument_flag_route_and_field_is_still_offered(release):
    promised = set((release / "surface.txt").read_text().splitlines())

    assert sorted(promised - offered()) == []
