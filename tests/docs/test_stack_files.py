"""Every stack file in the docs is valid, and so is every part of one."""

import pytest
import yaml

from daskstack.errors import SpecError
from daskstack.plan.review import load_reviewed
from tests.docs.pages import PAGES, WALKTHROUGH, blocks

# Keys that mark YAML for Kubernetes, Helm or Pulumi.
_FOREIGN = {"apiVersion", "containers", "additional_worker_groups", "config"}


def stack_files(page):
    return [block for block in blocks(page, "yaml") if not _FOREIGN & yaml.safe_load(block.text).keys()]


@pytest.mark.parametrize(
    "block", [block for page in PAGES if page != WALKTHROUGH for block in stack_files(page)], ids=str
)
def test_it_is_valid_alone_or_as_an_edit_to_the_pages_first(block, tmp_path):
    first, *others = stack_files(block.page)
    for other in (first, *others):
        if other.file:
            (tmp_path / other.file.rpartition("/")[2]).write_text(other.text)
    (tmp_path / "first.yaml").write_text(first.text)
    (tmp_path / "alone.yaml").write_text(block.text)
    (tmp_path / "edited.yaml").write_text("extends: [first.yaml, alone.yaml]")
    try:
        plan, _ = load_reviewed(tmp_path / "alone.yaml", "prod")
    except SpecError:
        if "target" in yaml.safe_load(block.text):
            raise
        plan, _ = load_reviewed(tmp_path / "edited.yaml", "prod")
    assert plan.spec.model_fields_set
