import pytest

from outlast.numerics import linalg, parallel


@pytest.fixture
def three_threads(monkeypatch):
    """Make small arrays take the multithreaded code paths."""
    monkeypatch.setattr(parallel, "_MIN_BLOCK_CELLS", 10)
    monkeypatch.setattr(parallel, "_count_cores", lambda: 3)
    monkeypatch.setattr(linalg, "_MAX_SERIAL_CELLS", 0)
