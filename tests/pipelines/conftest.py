import pytest

from colofast.models import FrameCodec
from colofast.pipelines import ColoDiffPipeline
from tests.models.subjects import random_model


@pytest.fixture(scope="session")
def vae_folder(tmp_path_factory):
    pytest.importorskip("diffusers")
    from bench.rivals.autoencoder import random_vae

    folder = tmp_path_factory.mktemp("vae")
    random_vae(small=True).save_pretrained(folder)
    return folder


@pytest.fixture
def pipe(vae_folder):
    """Three frames of 48x32, in fp32 on the CPU."""
    return ColoDiffPipeline(random_model(prediction="v"), FrameCodec.load(vae_folder), fps=12.5)
