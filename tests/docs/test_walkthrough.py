"""`docs/getting-started.md`, followed from top to bottom. `tests/install` covers its first step."""

import os
import shutil
import sys
from pathlib import Path

from tests.docs.pages import WALKTHROUGH, blocks


def test_the_commands_work_and_print_what_the_page_shows(workspace):
    shutil.rmtree(workspace.root)
    workspace.root.mkdir()
    workspace.variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    install, *steps = blocks(WALKTHROUGH)
    assert "pip install" in install.text

    printed = None
    for step in steps:
        if step.language == "sh":
            printed = workspace.run("sh", "-ec", step.text).stdout
        elif step.language == "text":
            assert step.text in printed
        else:
            (workspace.root / step.file).write_text(step.text)

    assert printed is not None and workspace.processes() == []
