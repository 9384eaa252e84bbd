import copy
import os

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import colofast
from colofast.models import EndoGen, EndoGenConfig
from colofast.models.endogen.model import CLASS_TABLE
from colofast.training.endogen.train import NextTokenLoss
from tests.checks import relative_error
from tests.models.endogens import random_endogen, write_released_gpt


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_logits_are_those_of_the_released_code(shared, device, backend):
    case = load_file(shared / "conformance" / "endogen_gpt.safetensors")
    model = EndoGen.from_checkpoint(shared / "conformance" / "endogen_gpt.pt", grid_size=8).to(device)
    with colofast.backend(backend), torch.no_grad():
        assert relative_error(model(case["tokens"], case["labels"]), case["logits"]) < 1e-5


@pytest.mark.parametrize(("preset", "hidden", "millions"), [("B", 2048, 111), ("L", 2816, 343), ("XL", 3584, 775)])
def test_presets_have_llamagens_sizes(preset, hidden, millions):
    with torch.device("meta"):
        model = EndoGen(EndoGenConfig.preset(preset, attributes={"label": [str(index) for index in range(1000)]}))
    assert (model.config.hidden, model.config.head_dim) == (hidden, 64)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions


@given(length=st.integers(0, 16), changed=st.integers(0, 15))
def test_a_token_changes_only_the_logits_after_it_and_only_in_its_clip(length, changed):
    torch.manual_seed(0)
    model, tokens, labels = random_endogen(), torch.randint(39, (2, length)), torch.tensor([0, 2])
    other = tokens + (torch.arange(length) == changed) * torch.tensor([[0], [1]])
    differs = (model(tokens, labels) != model(other, labels)).any(2)
    assert differs.tolist() == [[False] * (length + 1), [position > changed for position in range(length + 1)]]


def test_several_attributes_each_have_a_null():
    model = random_endogen(attributes={"finding": ("normal", "polyp"), "modality": ("nbi",)})
    tokens, table = torch.randint(40, (1, 3)), model.state_dict()[CLASS_TABLE]
    torch.testing.assert_close(model.cls_embedding(torch.tensor([[1, 0]]))[0], table[1] + table[3])
    torch.testing.assert_close(model(tokens), model(tokens, torch.tensor([[2, 1]])))
    assert random_endogen(attributes={})(tokens).shape == (1, 4, 40)


@pytest.mark.parametrize("rule", ["paper", "released"])
def test_sat_masks_image_tokens_in_training_and_never_the_class_token(rule):
    def first_layer_input(model):
        seen = []
        model.layers[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        model(torch.randint(40, (32, 15)), torch.zeros(32, dtype=torch.long))
        return seen[0]

    fields = {"p_max": 1.0, "sat_segment": 2, "sat_rule": rule}
    masked = first_layer_input(random_endogen(**fields).train())
    assert masked[:, 0].all()
    assert not masked[:, 1:].all()
    assert first_layer_input(random_endogen(**fields)).all()
    assert first_layer_input(random_endogen(**fields, sat=False).train()).all()


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_training_loss_and_gradients_are_the_cross_entropy_of_the_logits(device, backend):
    model = random_endogen(depth=1, dropout=0.0, sat=False).to(device).train()
    tokens, labels = torch.randint(40, (2, 4), device=device), torch.tensor([[0], [2]], device=device)
    exact = copy.deepcopy(model).double()
    expected = F.cross_entropy(exact(tokens[:, :-1], labels).mT, tokens)
    with colofast.backend(backend):
        loss = NextTokenLoss(model)(tokens, labels)
    results = [
        (x, *torch.autograd.grad(x, list(owner.parameters()))) for x, owner in ((loss, model), (expected, exact))
    ]
    assert max(map(relative_error, *results)) < 1e-5


def test_gradient_checkpointing_repeats_the_dropout(device):
    model, tokens = random_endogen(dropout=0.5).to(device).train(), torch.randint(40, (1, 2))
    gradients = []
    for model.gradient_checkpointing in False, True:
        torch.manual_seed(1)
        with colofast.backend("triton"):
            gradients.append(torch.autograd.grad(model(tokens).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients)


def test_a_hooked_feed_forward_layer_is_called():
    model, tokens = random_endogen(), torch.randint(40, (1, 3))
    plain = model(tokens)
    with model.layers[0].feed_forward.w3.register_forward_hook(lambda *_: None):
        torch.testing.assert_close(model(tokens), plain)
    model.layers[0].feed_forward.w3.register_forward_hook(lambda layer, inputs, output: 0 * output)
    assert not torch.allclose(model(tokens), plain)


def test_a_cast_leaves_the_rope_table_exact():
    model = random_endogen()
    table = model.rope.clone()
    assert torch.equal(model.bfloat16().rope, table)
    assert model(torch.zeros(1, 2, dtype=torch.long)).dtype == torch.float32


def test_resized_shares_the_weights_and_leaves_the_original():
    model = random_endogen()
    larger = model.resized(model.config.sized(9, 12, None))
    assert (larger.config.grid_size, len(larger.rope), len(model.rope)) == (9, 82, 17)
    assert larger.output.weight is model.output.weight


def test_adapted_keeps_class_rows_by_name():
    model = random_endogen()
    config = random_endogen(attributes={"label": ("polyp", "ulcer")}).config
    old, kept, fresh = (m.state_dict() for m in (model, model.adapted(config), model.adapted(config, False)))
    assert torch.equal(kept[CLASS_TABLE][[0, 2]], old[CLASS_TABLE][[1, 2]])
    assert torch.cdist(torch.cat([kept[CLASS_TABLE][1:2], fresh[CLASS_TABLE]]), old[CLASS_TABLE]).min() > 0.1
    assert all(torch.equal(old[name], fresh[name]) for name in old if name != CLASS_TABLE)


@pytest.mark.parametrize("key", ["model", "module", "state_dict", None])
def test_each_released_layout_opens(tmp_path, key):
    model = write_released_gpt(tmp_path / "gpt.pt", key=key)
    opened = EndoGen.from_checkpoint(tmp_path / "gpt.pt")
    assert (opened.config.grid_size, opened.config.attributes) == (32, {"label": ("0", "1", "2")})
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": random_endogen().state_dict(), "args": MakesAFolder()}, tmp_path / "gpt.pt")
    for open_file in EndoGen.from_checkpoint, colofast.models.VQTokenizer.from_checkpoint, colofast.load:
        with pytest.raises(ValueError, match="could run code"):
            open_file(tmp_path / "gpt.pt")
    assert not (tmp_path / "ran").exists()


def test_an_incomplete_or_foreign_checkpoint_is_named(tmp_path):
    weights = write_released_gpt(tmp_path / "gpt.pt").state_dict()
    for name, message in ("norm.weight", "missing, norm.weight first"), (CLASS_TABLE, "not a class-conditional"):
        torch.save({key: value for key, value in weights.items() if key != name}, tmp_path / "gpt.pt")
        with pytest.raises(ValueError, match=f"cannot import .*gpt.pt: .*{message}"):
            EndoGen.from_checkpoint(tmp_path / "gpt.pt")


@pytest.mark.parametrize(
    ("tokens", "labels", "message"),
    [
        ([[0, 40]], [0], "tokens must be from 0 to 39, and got 40"),
        ([[-1]], [0], "tokens must be from 0 to 39, and got -1"),
        ([[0.0]], [0], "tokens must be integers"),
        ([[0] * 17], [0], "up to 16"),
        ([[0]], [3], "labels of 'label' must be from 0 to 2, and got 3"),
        ([[0]], [0, 1], r"labels must be integers shaped \(1, 1\)"),
    ],
)
def test_out_of_range_input_is_refused_before_any_layer_runs(device, tokens, labels, message):
    model = random_endogen().to(device)
    model.hidden_states = None
    with pytest.raises(ValueError, match=message):
        model(torch.tensor(tokens, device=device), torch.tensor(labels, device=device))


@pytest.mark.parametrize(
    ("size", "message"),
    [
        ((12, None, None), "12 frames do not fill a square grid; try 9 or 16"),
        ((0, None, None), "0 frames do not fill"),
        ((16, 512, 640), "square, not 640x512; try 512x512"),
        ((16, 100, 100), "multiples of 16, not 100x100; try 96x96 or 112x112"),
        ((256, 256, 256), "65536 tokens, and a clip may have 16384"),
    ],
)
def test_impossible_sizes(size, message):
    with pytest.raises(ValueError, match=message):
        EndoGenConfig().sized(*size)


def test_the_papers_sizes():
    sizes = [(16, 128, 128), (64, 128, 128), (16, 256, 256)]
    assert [EndoGenConfig().sized(*size).tokens for size in sizes] == [1024, 4096, 4096]
