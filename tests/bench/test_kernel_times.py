from dataclasses import replace

import pytest
import torch

from bench import kernel_times, report_gpu, results, training_memory
from bench.cases import colodiff
from bench.kernel_times import Timed, by_part
from tests.models.subjects import random_model


def test_gpu_kernels_go_to_their_parts_and_the_parts_add_up():
    names = {
        "nvjet_hsh_256x128_64x4_1x2_h_bz_coopA_bias_TNT": "Matrix products",
        "sm90_xmma_fprop_implicit_gemm_f16f16_f16f32_f32_nhwckrsc_nhwc": "Convolutions",
        "cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16": "Attention",
        "_timestream_attention_fwd_kernel": "Fused attention across frames",
        "_modulated_norm_fwd_kernel": "Transformer norms",
        "Memcpy DtoH (Device -> Pinned)": "Copies",
        "vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>": "Other kernels",
    }
    parts = by_part([Timed(name, 2, 10.0 - index) for index, name in enumerate(names)], whole=50.0)
    assert [part.name for part in parts] == [*names.values(), kernel_times.REST]
    assert parts[-1].ms == 1.0


def test_a_profile_becomes_a_table_under_its_case(tmp_path, monkeypatch):
    workload = next(colodiff.workloads("small"))
    monkeypatch.setattr(kernel_times, "workloads_by_key", lambda scale: {workload.key: workload})
    kernel_times.main(["colodiff_640x512", "--small", "--save", str(tmp_path)])
    path = tmp_path / f"{results.card(torch.device('cpu'))}.csv"
    parts = {row["part"]: float(row["ms"]) for row in results.read(results.times_path(path))}
    assert min(parts["Matrix products"], parts["Convolutions"], parts["Attention"]) > 0

    row = dict.fromkeys(results.COLUMNS, "") | dict(zip(results.KEY, workload.key, strict=True))
    row |= {"provider": "colofast", "ms": 1.0, "error": 0.031}
    results.replace_rows(path, [row, row | {"case": "colodiff_640x512_fp8"}])
    page = "\n".join(report_gpu.sections(path, tmp_path))
    assert page.index("| Convolutions |") < page.index("| Whole |") < page.index("### `colodiff_640x512_fp8`")
    assert page.count("the error against half precision is 3.1%") == 1


def test_toy_times_cannot_replace_the_results():
    with pytest.raises(SystemExit):
        kernel_times.main(["colodiff", "--small", "--save"])


def test_the_peak_counts_results_while_they_live():
    x = torch.empty(1000)
    with training_memory.PeakBytes() as counted:
        for _ in range(3):
            x.add_(1)
            ((x + 1).view(10, 100) * 2).T.neg_()
    assert (counted.peak, counted.live) == (8000, 0)


def test_counted_memory_follows_the_batch_and_checkpointing():
    config = replace(random_model().config, depth=4, latent_size=(32, 32))
    (state, one), (_, two), (_, less) = (training_memory.count(config, *x) for x in [(1, False), (2, False), (1, True)])
    assert state == 16 * sum(weight.numel() for weight in random_model(depth=4).parameters())
    assert less < 0.7 * one and 1.8 * one < two <= 2 * one
