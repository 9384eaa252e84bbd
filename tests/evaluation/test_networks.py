"""The papers' networks have random weights here, since their own are not always to be had."""

import hashlib
import json
import sys
from functools import partial
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch

from colofast.cli import main
from colofast.evaluation import evaluate, networks
from colofast.extras import MissingExtra
from tests.evaluation.subjects import FRESH, REAL, blurred, phantom, write_clips

CPU = torch.device("cpu")
CLIP = np.random.default_rng(0).integers(0, 256, (20, 40, 60, 3), np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class EchoingI3D(torch.nn.Module):
    """Has the signature of StyleGAN-V's file, and returns what it is given."""

    def forward(self, x, rescale: bool = True, resize: bool = True, return_features: bool = False):
        assert return_features and not rescale and not resize
        return x


@pytest.fixture
def i3d_file(tmp_path):
    torch.jit.script(EchoingI3D()).save(str(tmp_path / "i3d.pt"))
    return tmp_path / "i3d.pt"


def test_i3d_gets_the_centre_of_16_frames_from_minus_one_to_one(i3d_file):
    clip = np.zeros((20, 40, 80, 3), np.uint8)
    clip[:16, :, 19:61, 0] = 255
    video, _ = networks.i3d(i3d_file, CPU).embed(clip)
    assert video.shape == (1, 3, 16, 224, 224)
    torch.testing.assert_close(video, torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1, 1).expand_as(video))


def test_only_the_papers_file_gives_fvd(i3d_file, monkeypatch):
    assert networks.i3d(i3d_file, CPU).distance_name.startswith("Fréchet video distance (a file with SHA-256 ")
    monkeypatch.setattr(networks, "I3D_SHA256", hashlib.sha256(i3d_file.read_bytes()).hexdigest())
    assert networks.i3d(i3d_file, CPU).distance_name == "FVD"


def test_wrong_files_and_short_clips_are_refused(i3d_file, tmp_path):
    torch.save({"weight": torch.zeros(1)}, tmp_path / "weights.pt")
    with pytest.raises(ValueError, match="is not TorchScript"):
        networks.i3d(tmp_path / "weights.pt", CPU)
    torch.jit.script(torch.nn.Identity()).save(str(tmp_path / "other.pt"))
    with pytest.raises(ValueError, match="cannot be called as"):
        networks.i3d(tmp_path / "other.pt", CPU).embed(CLIP)
    short = write_clips(tmp_path / "short", [phantom(0)]).root
    with pytest.raises(ValueError, match="take clips of 16 frames, and these have 8"):
        evaluate(short, short, frame_network="none", i3d=i3d_file, progress=False)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_fidelity", None)
    with pytest.raises(MissingExtra, match=r"colofast\[evaluate\].*--frame-network"):
        networks.inception(CPU)


@pytest.fixture(scope="module")
def torch_home(tmp_path_factory):
    """PyTorch's cache, with seeded weights under the names that the libraries download them to."""
    from torch_fidelity import feature_extractor_inceptionv3 as library
    from torchvision.models import AlexNet_Weights, alexnet

    torch.manual_seed(0)
    kind = library.FeatureExtractorInceptionV3
    with patch.object(library, "load_state_dict_from_url"), patch.object(kind, "load_state_dict"):
        inception = kind("inception-v3-compat", ["logits"]).state_dict()
    for weight in inception.values():
        if weight.ndim == 4:
            torch.nn.init.kaiming_normal_(weight)
    # LPIPS does not use AlexNet's classifier, which would be 230 MB of the file.
    perceptual = {
        name: torch.zeros(()).expand_as(weight) if name.startswith("classifier") else weight
        for name, weight in alexnet().state_dict().items()
    }
    home = tmp_path_factory.mktemp("torch")
    (home / "hub/checkpoints").mkdir(parents=True)
    for url, weights in (library.URL_INCEPTION_V3, inception), (AlexNet_Weights.DEFAULT.url, perceptual):
        torch.save(weights, home / "hub/checkpoints" / Path(url).name)
    return home


@pytest.fixture
def offline(torch_home, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(torch_home))
    monkeypatch.setattr(torch.hub, "download_url_to_file", Mock(side_effect=OSError("no network")))


def test_inception_gives_features_logits_and_torchmetrics_lpips(offline, device):
    from torchmetrics.functional.image import learned_perceptual_image_patch_similarity as lpips

    network = networks.inception(device)
    features, logits = network.embed(CLIP[:2])
    assert features.shape == (2, 2048) and logits.shape == (2, 1008)
    pixels = torch.tensor(CLIP[:4], device=device).permute(0, 3, 1, 2) / 255
    expected = lpips(pixels[:2], pixels[2:], normalize=True).item()
    assert network.perceptual_distance(CLIP[:2], CLIP[2:4]) == pytest.approx(expected, rel=1e-3)


def test_the_command_with_no_option_gives_fid_is_and_lpips(offline, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, numbers in ("real", REAL[:4]), ("synthetic", FRESH[:20]):  # IS takes 20 clips
        write_clips(tmp_path / name, (phantom(number, 1) for number in numbers))
    with torch.enable_grad():  # as in a user's process
        assert main(["evaluate", "real", "synthetic", "-o", "report"]) == 0
    report = json.loads(Path("report/report.json").read_text())
    scores = {score["name"]: score["value"] for score in report["scores"] if score["attribute"] is None}
    assert list(scores) == ["FID", "IS", "LPIPS diversity"]
    assert scores["FID"] > 0 and scores["IS"] > 1 and scores["LPIPS diversity"] > 0
    assert "Copy check: none of 20" in capsys.readouterr().err and "FID" in Path("report/report.html").read_text(
        "utf-8"
    )

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "empty"))
    assert main(["evaluate", "real", "synthetic", "-o", "other"]) == 1
    assert "error: cannot download Inception-v3 and AlexNet: no network" in capsys.readouterr().err


def test_videomae_agrees_with_its_librarys_own_loader_and_preprocessing(monkeypatch, tmp_path):
    from cdfvd.third_party.VideoMAEv2 import utils as theirs
    from cdfvd.third_party.VideoMAEv2 import videomaev2_finetune as library

    narrow = partial(library.VisionTransformer, patch_size=14, embed_dim=32, depth=1, num_heads=2, qkv_bias=True)
    for module in (library, theirs):
        monkeypatch.setattr(module, "vit_giant_patch14_224", lambda pretrained=False, **options: narrow(**options))
    for classes in (174, 400):
        torch.save({"module": narrow(num_classes=classes).state_dict()}, tmp_path / f"{classes}.pth")
    model = theirs.load_videomae_model(CPU, str(tmp_path / "174.pth")).eval()
    network = networks.videomae(tmp_path / "174.pth", CPU)
    expected = model.forward_features(theirs.preprocess_videomae(CLIP[None, :16]))
    torch.testing.assert_close(network.embed(CLIP)[0], expected)
    assert network.distance_name == "CD-FVD"
    with pytest.raises(ValueError, match="is not vit_g_hybrid"):
        networks.videomae(tmp_path / "400.pth", CPU)


def test_transformers_models_are_scored_under_their_own_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    sizes |= {"image_size": 32, "patch_size": 16}
    resize = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    image = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_labels=5)).eval()
    video = transformers.VideoMAEModel(transformers.VideoMAEConfig(**sizes, num_frames=4))
    processor = transformers.BitImageProcessor(**resize)
    for name, parts in {
        "vit": (image, processor),
        "mae": (video, transformers.VideoMAEImageProcessor(**resize)),
    }.items():
        for part in parts:
            part.save_pretrained(tmp_path / name)

    frames = networks.from_transformers(str(tmp_path / "vit"), CPU, per_frame=True)
    features, logits = frames.embed(CLIP)
    assert features.shape == (20, 16) and frames.distance_name == "Fréchet frame distance (a local vit)"
    torch.testing.assert_close(logits, image(**processor(list(CLIP), return_tensors="pt")).logits)
    clips = networks.from_transformers(str(tmp_path / "mae"), CPU, per_frame=False)
    assert clips.embed(CLIP)[0].shape == (1, 16) and clips.distance_name == "Fréchet video distance (a local videomae)"
    with pytest.raises(ValueError, match="takes clips of 4 frames"):
        clips.embed(CLIP[:2])
    with pytest.raises(ValueError, match="is an image model; give it to --frame-network"):
        networks.from_transformers(str(tmp_path / "vit"), CPU, per_frame=False)
    with pytest.raises(ValueError, match="cannot load the network"):
        networks.from_transformers(str(tmp_path), CPU, per_frame=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_blur_worsens_the_distance_of_a_pretrained_network(name, tmp_path):
    subjects = [phantom(number, 1, 128) for number in range(72)]
    real = write_clips(tmp_path / "real", subjects[:36])
    distances = []
    for radius in (0, 3):
        clips = (subject._replace(frames=blurred(subject.frames, radius)) for subject in subjects[36:])
        synthetic = write_clips(tmp_path / f"blur{radius}", clips)
        scores = evaluate(real.root, synthetic.root, frame_network=name, copy_check=False, progress=False).scores
        print(radius, [(score.name, score.value) for score in scores if score.attribute is None])
        distances.append(scores[0].value)
    assert distances[1] > 1.5 * distances[0]
