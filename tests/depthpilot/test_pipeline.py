import copy
import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import colofast
from colofast.data import fit_frame
from colofast.data.depth import as_depth, normalise_depth
from colofast.models.depthpilot.depth_estimator import DepthEstimator
from colofast.pipelines import DepthPilotPipeline
from tests.checks import relative_error
from tests.depthpilot import subjects
from tests.depthpilot.subjects import pixel_pipeline, some_depth, some_image, wake

pytestmark = pytest.mark.filterwarnings("ignore:this model was trained at")


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def sample(pipe, depth=None, image=None, **options):
    depth, image = some_depth() if depth is None else depth, some_image() if image is None else image
    return pipe(depth, image, **{"num_inference_steps": 2, "generator": seeded(), "progress": False} | options)


@pytest.fixture(scope="module")
def pipe():
    return pixel_pipeline()


@pytest.mark.parametrize(("clips", "guidance"), [(2, 3.0), (1, 1.0)])
@pytest.mark.parametrize("options", [{}, {"sampler": "dpm++"}], ids=["euler", "dpm++"])
def test_fresh_model_follows_diffusers_step_for_step(svd_folder, clips, guidance, options):
    images = [Image.fromarray(some_image(seed, (8, 24))) for seed in range(clips)]
    trails = [], []

    def common(trail):
        def record(pipe, index, timestep, tensors):
            trail.append((float(timestep), tensors["latents"].clone()))
            return tensors

        sizes = {"height": 8, "width": 24, "num_frames": 3, "num_inference_steps": 4}
        return sizes | {"generator": seeded(), "callback_on_step_end": record}

    svd = subjects.svd_pipeline()
    if options:
        from diffusers import EDMDPMSolverMultistepScheduler

        svd.scheduler = EDMDPMSolverMultistepScheduler(sigma_max=700, sigma_data=1, prediction_type="v_prediction")
    theirs = svd(images, max_guidance_scale=guidance, output_type="np", **common(trails[0]))
    pipe = DepthPilotPipeline.from_svd(svd_folder, reference_latent=True)
    ours = pipe(some_depth(), images, guidance_scale=guidance, **options, **common(trails[1]))
    assert len(trails[1]) == 4
    for (expected_time, expected), (time, latents) in zip(*trails, strict=True):
        assert time == pytest.approx(expected_time, abs=1e-5) and relative_error(latents, expected) < 1e-4
    assert np.abs(ours.frames - 255 * theirs.frames).max() < 0.6


def test_depth_image_and_seed_each_matter_and_clips_do_not_mix(pipe):
    first = sample(pipe)
    assert first.frames.shape == (1, 3, 8, 8, 3) and first.frames.dtype == np.uint8
    assert np.array_equal(sample(pipe).frames, first.frames)
    for change in {"depth": some_depth(1)}, {"image": some_image(1)}, {"generator": seeded(1)}, {"guidance_scale": 1}:
        assert relative_error(sample(pipe, **change).latents, first.latents) > 1e-3
    both = sample(pipe, [some_depth(1), some_depth()], [some_image(1), some_image()], generator=[seeded(1), seeded()])
    assert relative_error(both.latents[1:], first.latents) < 1e-4
    shared_depth = sample(pipe, generator=[seeded(1), seeded()])
    assert relative_error(shared_depth.latents[1:], first.latents) < 1e-4


def test_depth_and_image_are_encoded_once_a_clip():
    pipe, calls = pixel_pipeline(), []
    for part in pipe.model.depth_encoder, pipe.image_encoder:
        part.register_forward_hook(lambda module, inputs, output: calls.append(len(output)))
    sample(pipe, num_inference_steps=3, num_clips=2)
    assert calls == [1, 3]


def test_depth_in_any_form_and_unit_gives_the_same_clip(pipe, tmp_path):
    depth = some_depth()
    np.save(tmp_path / "depth.npy", depth)
    expected = sample(pipe, depth).depth
    forms = (
        tmp_path / "depth.npy",
        torch.from_numpy(depth),
        list(depth),
        depth[None],
        depth[..., None],
        1000 * depth + 7,
    )
    for form in forms:
        np.testing.assert_allclose(sample(pipe, form, num_inference_steps=1).depth, expected, atol=1e-5)
    np.testing.assert_allclose(sample(pipe, 1 / depth, inverse_depth=True).depth, expected, atol=1e-5)


def test_long_depth_gives_a_window_and_short_depth_a_short_clip(pipe):
    depth = some_depth(shape=(9, 8, 8))
    np.testing.assert_array_equal(sample(pipe, depth, depth_start=4).depth[0], normalise_depth(depth[4:7]))
    assert sample(pipe, depth[:2]).frames.shape[1] == 2
    assert sample(pipe, depth, num_frames=5, height=6, width=11).frames.shape == (1, 5, 6, 11, 3)


def test_side_by_side_shows_near_as_bright(pipe):
    clips = sample(pipe, np.broadcast_to(np.arange(1.0, 9), (3, 8, 8)))
    shown = clips.side_by_side()
    assert np.array_equal(shown[:, :, :, 8:], clips.frames)
    assert (shown[:, :, :, 0] == 255).all() and (shown[:, :, :, 7] == 0).all()


def test_estimated_depth_is_turned_the_right_way(pipe, estimator_folder, tmp_path):
    video = np.stack([some_image(seed, (16, 20)) for seed in range(3)])
    estimator = DepthEstimator.load(estimator_folder)
    raw = [estimator(fit_frame(frame, 8, 8)) for frame in video]
    assert np.std(raw) > 0
    for inverse, given in (True, None), (False, False):
        expected = normalise_depth(np.stack([as_depth(each, inverse) for each in raw]))
        actual = sample(pipe, video, depth_model=estimator_folder, inverse_depth=given).depth[0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not DepthEstimator.load(subjects.write_depth_estimator(tmp_path, "metric")).inverse


def test_one_graph_serves_every_step_and_is_never_stale(graph_device, svd_folder):
    pipe = DepthPilotPipeline.from_svd(svd_folder, latent_size=(4, 4), depth_width=8).to(graph_device, torch.float32)
    wake(pipe.model)
    plain = DepthPilotPipeline(pipe.model, pipe.codec, pipe.image_encoder, pipe.fps, cuda_graphs=False)

    def check(**options):
        ours, expected = sample(pipe, **options), sample(plain, **options)
        assert relative_error(ours.latents, expected.latents) < 1e-4
        assert np.abs(ours.frames.astype(int) - expected.frames).max() <= 1
        return ours.latents

    with torch.inference_mode():
        first = check()
    kept = first.clone()
    check(depth=some_depth(1), image=some_image(1), guidance_scale=5, motion_bucket_id=9, num_inference_steps=3)
    check(sampler="dpm++", num_inference_steps=4)
    for name, weight in pipe.model.named_parameters():
        if "attn2.to_v" in name or "time_conv" in name or "temporal_res_block.conv" in name or name == "gamma":
            weight.data.mul_(1.5)
    assert relative_error(check(), kept) > 1e-3
    assert pipe.step.graphs.captures == 1 and torch.equal(first, kept)
    check(num_frames=2)
    check(num_clips=2)
    check()
    assert len(copy.deepcopy(pipe).step.graphs) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_frames": 4}, "gives 3 frames, and 4"),
        ({"num_frames": 10**6}, "from 1 to 256"),
        ({"depth_start": 3}, "no frame 3"),
        ({"depth": np.zeros((3, 8, 8))}, "no valid pixel"),
        ({"depth": np.stack([some_image()] * 3)}, "colour-mapped"),
        ({"depth": [np.ones((8, 8)), np.ones((8, 9))]}, "mixed sizes"),
        ({"depth": [some_depth(), some_depth()[:2]]}, "from 2 to 3 frames"),
        ({"depth": [some_depth()] * 2, "image": [some_image()] * 3}, "for 3 clips, to make 2"),
        ({"image": np.ones((8, 8, 3))}, "uint8"),
        ({"image": "absent.png"}, "does not exist"),
        ({"latents": torch.zeros(1, 3, 4, 8, 8)}, "latents must be shaped"),
        ({"num_inference_steps": 0}, "steps"),
        ({"sampler": "ddim"}, r"'ddim' for this model; choose from euler, dpm\+\+"),
        ({"guidance_scale": float("nan")}, "finite"),
        ({"height": 10**5}, "4096"),
    ],
)
def test_bad_input(pipe, options, message):
    with pytest.raises(ValueError, match=message):
        sample(pipe, **options)


def test_a_damaged_temporal_decoder_gives_no_black_video(graph_device, svd_folder):
    pipe = DepthPilotPipeline.from_svd(svd_folder, latent_size=(4, 4), depth_width=8).to(graph_device)
    pipe.codec.vae.decoder.time_conv_out.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="decoding gave NaN or infinity"):
        sample(pipe)


def test_what_a_model_needs_and_ignores(pipe):
    with pytest.raises(ValueError, match="--depth"):
        pipe(image=some_image())
    with pytest.raises(ValueError, match="--image"):
        pixel_pipeline(reference_latent=True)(some_depth())
    with pytest.warns(UserWarning, match="ignores it"):
        sample(pixel_pipeline(pda=False))
    assert pipe(some_depth(), num_inference_steps=1).frames.shape == (1, 3, 8, 8, 3)


def test_whole_model_and_adapter_load_again(svd_folder, tmp_path):
    base = shutil.copytree(svd_folder, tmp_path / "svd")
    pipe = DepthPilotPipeline.from_svd(base, latent_size=(4, 4), depth_width=8)
    wake(pipe.model)
    expected = sample(pipe).latents
    pipe.save_pretrained(tmp_path / "whole")
    pipe.save_pretrained(tmp_path / "adapter", adapter=True)
    assert load_file(tmp_path / "adapter" / "model.safetensors").keys() == pipe.model.adapter_state().keys()
    assert json.loads((tmp_path / "adapter" / "config.json").read_text())["base"]["name"] == str(base.resolve())
    assert torch.equal(sample(colofast.load(tmp_path / "adapter", "cpu")).latents, expected)

    moved = base.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="needs its base, which --base can name"):
        colofast.load(tmp_path / "adapter")
    for name in "whole", "adapter":
        assert torch.equal(sample(colofast.load(tmp_path / name, "cpu", base=moved)).latents, expected)


def test_adapter_takes_its_base_in_fp16_and_refuses_another(svd_folder, tmp_path):
    pipe = DepthPilotPipeline.from_svd(svd_folder, depth_width=8)
    pipe.save_pretrained(tmp_path / "adapter", adapter=True)
    other = shutil.copytree(svd_folder, tmp_path / "other")
    path = other / "unet" / "diffusion_pytorch_model.safetensors"
    weights = {name: value.half() for name, value in load_file(path).items()}
    path.unlink()
    save_file(weights, path.with_suffix(".fp16.safetensors"))
    assert colofast.load(tmp_path / "adapter", "cpu", base=other).dtype == torch.float32

    save_file(weights | {"conv_out.bias": weights["conv_out.bias"] + 0.01}, path.with_suffix(".fp16.safetensors"))
    with pytest.raises(ValueError, match="adapter for another base"):
        colofast.load(tmp_path / "adapter", base=other)


def test_adapter_that_would_lose_work_is_refused(pipe, svd_folder, tmp_path):
    with pytest.raises(ValueError, match="not built on a base"):
        pipe.save_pretrained(tmp_path, adapter=True)
    tuned = DepthPilotPipeline.from_svd(svd_folder, depth_width=8)
    with pytest.raises(ValueError, match="is the base"):
        tuned.save_pretrained(svd_folder, overwrite=True, adapter=True)
    tuned.model.unet.conv_in.weight.data.mul_(1.1)
    with pytest.raises(ValueError, match="save it whole"):
        tuned.save_pretrained(tmp_path, adapter=True)
    assert not any(tmp_path.iterdir())
