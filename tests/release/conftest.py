import pickle

import pytest


@pytest.fixture(params=["as stored", "stored again"])
def records(request):
    """The pickles of the release that the test's module is about."""
    records = {}
    for file in request.module.STORED.glob("*.pickle"):
        records |= pickle.loads(file.read_bytes())
    return records if request.param == "as stored" else pickle.loads(pickle.dumps(records))
