"""What `mkdocs build --strict` cannot see."""

import re
from pathlib import Path

import pytest

from colofast import ops

ROOT = Path(__file__).parents[2]


def test_the_table_of_back_ends_has_every_op():
    first_cells = re.findall(r"^\|(.*?)\|", (ROOT / "docs/ops.md").read_text("utf-8"), re.MULTILINE)
    listed = set(re.findall(r"`([a-z]\w+)`", " ".join(first_cells)))
    assert listed == {name.removesuffix("_packed") for name in ops.__all__}


def test_the_reference_has_every_op():
    listed = re.findall(r"^::: colofast\.ops\..*?(\w+)$", (ROOT / "docs/reference/ops.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(ops.__all__)


@pytest.mark.parametrize("page", ["README.md", "CHANGELOG.md"])
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text("utf-8"))
    assert targets and [target for target in targets if not (ROOT / target).is_file()] == []
