"""A user's project that is edited between runs, and jobs that run it in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

FILES = {
    "src/ranker/__init__.py": "",
    "src/ranker/weights.txt": "",
    "src/ranker/late.py": "",
    "src/ranker/gone.py": "",
    "src/ranker/.env": "TOKEN=1",
    "src/ranker/core.py": """
import os
from pathlib import Path

VERSION = {version}
CALLS = []


def score(_=None):
    from . import late

    CALLS.append(None)
    return {{
        "versions": [VERSION, late.VERSION, int(Path(__file__).with_name("weights.txt").read_text())],
        "files": sorted(path.name for path in Path(__file__).parent.iterdir() if path.is_file()),
        "calls": len(CALLS),
        "instance": os.environ["DASKSTACK_INSTANCE"],
        "setting": os.environ.get("SETTING"),
        "image": os.environ.get("DASKSTACK_IMAGE"),
    }}
""",
    # Each line of its input is an expression, whose value it prints.
    "jobs/job.py": """
import json, sys
import daskstack
from ranker import core

with daskstack.connect("dev", sys.argv[1], timeout=180) as client:
    score = lambda **options: client.submit(core.score, **options | {{"pure": False}}).result()
    for line in sys.stdin:
        try:
            print(json.dumps(eval(line)), flush=True)
        except BaseException as error:
            print(json.dumps(f"{{type(error).__name__}}: {{error}}"), flush=True)
""",
}


class EditedCode:
    """It lies outside the stack's project, so on `local` too only what is sent can be imported."""

    def __init__(self, workspace, folder: Path):
        self.folder, self._workspace, self._jobs = folder, workspace, []
        self.save(1)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for job in self._jobs:
            job.kill()

    def save(self, version):
        numbered = {"src/ranker/late.py": "VERSION = {version}", "src/ranker/weights.txt": "{version}"}
        for name, text in (FILES | numbered).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text.format(version=version))

    @property
    def variables(self):
        outputs = self.folder.with_name(f"{self.folder.name}-outputs.json")
        outputs.write_text(json.dumps(self._workspace.outputs))
        return {"DASKSTACK_OUTPUTS": str(outputs), "PYTHONPATH": str(self.folder / "src")}

    def start(self, model):
        self._jobs.append(Job(self.folder, model, self.variables))
        return self._jobs[-1]

    def run(self, model, expression="score()"):
        with self.start(model) as job:
            return job.ask(expression)


class Job:
    def __init__(self, folder, model, variables):
        self._log = folder.with_name(f"{folder.name}-{id(self)}.log")
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "jobs/job.py", model],
                cwd=folder,
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if not failure:
            self.end()

    @property
    def told(self):
        return self._log.read_text()

    def ask(self, expression):
        print(expression, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, self.told
        return json.loads(answer)

    def end(self):
        self._process.communicate(timeout=60)
        assert self._process.returncode == 0, self.told

    def kill(self):
        self._process.kill()
        self._process.wait()
