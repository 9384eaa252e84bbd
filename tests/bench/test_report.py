import pytest

from bench import report, results


def save(path, case, mode, **times):
    row = dict.fromkeys(results.COLUMNS, "") | {"case": case, "shape": "S", "mode": mode, "floor_ms": 1.0}
    results.replace_rows(path, [row | {"provider": name, "ms": ms} for name, ms in times.items()])


def written(folder):
    """The README and the page of benchmarks."""
    (folder / "docs").mkdir()
    pages = {"headline": folder / "README.md", "results": folder / "docs/benchmarks.md"}
    for marker, page in pages.items():
        page.write_text(f"Above\n<!-- {marker} -->\nstale\n<!-- end -->\nBelow\n")
    report.write(folder, folder)
    return [page.read_text() for page in pages.values()]


def test_a_gpu_row_quotes_the_fastest_rival_and_marks_a_loss(tmp_path):
    times = {"colofast": 2.0, "colofast-triton": 0.5, "eager": 8.0, "sdpa-cudnn": 1.0, "compiled": None}
    save(tmp_path / "card.csv", "colodiff_128", "sample", **times)
    readme, page = written(tmp_path)
    assert "| 2 | 8 | 1 sdpa-cudnn | **0.50x** | 50% |\n<!-- end -->\nBelow" in page
    assert "stale" not in readme


def test_instruction_sets_stand_side_by_side_with_losses_and_failures_in_view(tmp_path):
    wide, narrow = tmp_path / "cpu-avx512.csv", tmp_path / "cpu-avx2.csv"
    save(wide, "vae_decode_640x512", "forward", colofast=2.0, eager=8.0, compiled=6.0, nnpack=5.0)
    save(narrow, "vae_decode_640x512", "forward", colofast=4.0, eager=12.0, compiled=10.0)
    save(wide, "blend", "train", colofast=1.06, eager=1.0)
    save(narrow, "blend", "train", colofast=1.04, eager=1.0)
    save(narrow, "rope", "train", colofast=None, eager=1.0)
    save(tmp_path / "cpu-avx2-threads-1.csv", "vae_decode_640x512", "forward", colofast=7.0)
    readme, page = written(tmp_path)
    assert "| `vae_decode_640x512` forward | S | 2 | 2.50x nnpack | 4 | 2.50x compiled |\n<!-- end" in readme
    assert "| S | 2 | 4.00x | 3.00x | 2.50x nnpack | 4 | 3.00x | 2.50x |" in page
    assert "| S | 1.06 | **0.94x** | - | - | 1.04 | 0.96x | - |" in page
    assert "- AVX-512: 1 of 2: `blend` train at S.\n- AVX2: none of 3.\n" in page
    assert "| `rope` train | S | - | - | - | - | **failed** |" in page
    assert "| `vae_decode_640x512` forward | S | AVX2 | 7 (1.00x) | 4 (1.75x) |\n<!-- end" in page


def test_no_results_do_not_blank_the_pages(tmp_path):
    with pytest.raises(SystemExit, match="no results"):
        written(tmp_path)
