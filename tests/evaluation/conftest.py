import pytest

from tests.evaluation.subjects import FRESH, REAL, phantom, write_clips


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("phantom") / "real", map(phantom, REAL))


@pytest.fixture(scope="session")
def fresh(tmp_path_factory):
    """What a perfect generator would make."""
    return write_clips(tmp_path_factory.mktemp("phantom") / "fresh", map(phantom, FRESH), prefix="fresh")
