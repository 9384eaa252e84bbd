import pytest

from tests.depthpilot import subjects


@pytest.fixture(scope="session")
def svd_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("svd")
    subjects.svd_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def estimator_folder(tmp_path_factory):
    return subjects.write_depth_estimator(tmp_path_factory.mktemp("estimator"))
