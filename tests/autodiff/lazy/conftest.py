import pytest

import autodiff as ad
from dispatch import settings
from tests.autodiff.lazy.helpers import forget_everything


@pytest.fixture(autouse=True)
def nothing_seen_yet(monkeypatch):
    """Each test starts eager, with lazy mode's own policy and no history, whatever the environment says."""
    monkeypatch.setattr(settings, "compiles_always", False)
    with ad.lazy(False):
        forget_everything()
        yield


@pytest.fixture
def always(monkeypatch):
    monkeypatch.setattr(settings, "compiles_always", True)
