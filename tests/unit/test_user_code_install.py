"""Code that is laid over an image's, and then imported by a real process."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES

import pytest

from daskstack.errors import CodeError
from daskstack.user_code import image as image_module
from daskstack.user_code.collect import collect_folder
from daskstack.user_code.install import image_has, lacking, unpack
from tests.unit.test_user_code import KEY, environment, machine, write  # noqa: F401

PROJECT = {"ranker/__init__.py": "raise SystemExit", "ranker/table.csv": "1", "solo.py": "", "ns/a.py": ""}


@pytest.fixture
def image(tmp_path, monkeypatch):
    """An import root that is built into the image."""
    monkeypatch.setattr(image_module, "_volumes", lambda: ())
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path / "app"), str(tmp_path / "site-packages")])
    return tmp_path / "app"


def client(tmp_path, files):
    return collect_folder(write(tmp_path / "client", files))


def listing(folder):
    walk = os.walk(folder, followlinks=True)
    found = (os.path.relpath(f"{parent}/{name}", folder) for parent, _, files in walk for name in files)
    return set(found) - {".daskstack-code.json"}


@pytest.mark.parametrize(
    ("difference", "is_same"),
    [
        ({}, True),
        ({"ranker/weights.bin": "", "other.py": ""}, True),
        ({"ranker/table.csv": "2"}, False),
        ({"solo.py": "x"}, False),
        ({"ranker/deleted.py": ""}, False),
        ({"ns/deleted.py": ""}, False),
    ],
)
def test_the_image_has_the_code_only_if_it_is_the_same(tmp_path, image, difference, is_same):
    write(image, PROJECT | difference)
    manifest = replace(client(tmp_path, PROJECT | {"job.py": ""}).manifest, script="job.py")
    assert image_has(manifest, is_mutable=False) == is_same


def test_copies_that_can_change_do_not_count(tmp_path, image, monkeypatch):
    code = client(tmp_path, PROJECT)
    unpack(code, tmp_path / "out", is_mutable=False)
    sys.path.insert(0, str(tmp_path / "out"))
    assert not image_has(code.manifest, is_mutable=False)
    write(tmp_path / "site-packages", PROJECT | {"ns/another_distribution/__init__.py": ""})
    assert image_has(code.manifest, is_mutable=True)
    write(image, PROJECT)
    assert not image_has(code.manifest, is_mutable=True)
    monkeypatch.setattr(image_module, "_volumes", lambda: (f"{image}/",))
    assert not image_has(code.manifest, is_mutable=False)


def test_what_the_image_has_identically_stays_the_images(tmp_path, image):
    write(image, PROJECT)
    unpack(client(tmp_path, PROJECT | {"solo.py": "new"}), tmp_path / "out", is_mutable=False)
    assert listing(tmp_path / "out") == {"solo.py"}


def test_a_sent_package_keeps_what_only_the_image_has(tmp_path, image):
    extension = f"ranker/fast{EXTENSION_SUFFIXES[0]}"
    kept = ["ranker/weights/w.bin", "ranker/_version.py", "ranker/made/pb.py", extension, "models/m.bin"]
    lost = [
        "ranker/old.py",
        "ranker/old.pyc",
        "ranker/gone/__init__.py",
        "ranker/gone/x.txt",
        "ranker/loose/x.py",
    ]
    lost += ["ranker/weights/.token", ".env", "unrelated.py"]
    write(image, dict.fromkeys(["ranker/__init__.py", *kept, *lost], "") | {"ranker/weights/tls": KEY})
    write(image, {"ranker/big.bin": 2**26})
    files = {
        "ranker/__init__.py": "new",
        "ranker/_version.py": "",
        "ranker/made/pb.py": "",
        "ranker/big.bin": 2**26,
    }
    code = client(
        tmp_path, files | {"ranker/fast.cpython-39-darwin.so": "", ".gitignore": "_version.py\nmade"}
    )
    unpack(code, tmp_path / "out", is_mutable=False)
    assert listing(tmp_path / "out") == {"ranker/__init__.py", "ranker/big.bin", *kept}
    assert lacking(code.manifest) == []
    write(image, {"ranker/big.bin": 5})
    assert lacking(code.manifest) == ["ranker/big.bin"]


def test_new_data_is_found_by_modules_that_the_image_has(tmp_path, image):
    write(image, {"solo.py": "'a.csv'", "a.csv": "old"})
    unpack(client(tmp_path, {"solo.py": "'a.csv'", "a.csv": "new"}), tmp_path / "out", is_mutable=False)
    assert listing(tmp_path / "out") == {"solo.py", "a.csv"}


def test_a_process_imports_the_new_code_and_no_deleted_module(tmp_path, image, machine):  # noqa: F811
    old = {
        "ranker/__init__.py": "",
        "ranker/old.py": "",
        "ns/a.py": "",
        "ns/old.py": "",
        "models/m": "weights",
    }
    write(image, old)
    late = "from pathlib import Path\nVALUE = (Path(__file__).parents[1] / ('mod' + 'els/m')).read_text()"
    first = "def f():\n    from .late import VALUE\n    return VALUE"
    code = client(tmp_path, {"ranker/__init__.py": first, "ranker/late.py": late, "ns/a.py": "X = 2"})
    unpack(code, tmp_path / "out", is_mutable=False)
    program = "import ranker, ns.a; from importlib.util import find_spec as find\n"
    program += "print(ranker.f(), ns.a.X, find('ranker.old'), find('ns.old'))"
    assert machine.run("-c", program, cwd=tmp_path, path=["out", "app"]) == "weights 2 None None"


def test_many_may_unpack_at_once(tmp_path, image):
    write(tmp_path / "client", {"ranker/tool.sh": ""}).joinpath("ranker/tool.sh").chmod(0o755)
    code, folder = client(tmp_path, PROJECT), tmp_path / "versions/one"

    def unpacked(_):
        unpack(code, folder, is_mutable=True)
        return listing(folder)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(unpacked, range(16))) == [{"ranker/tool.sh", *PROJECT}] * 16
    assert list(folder.parent.iterdir()) == [folder]
    assert [os.access(folder / path, os.X_OK) for path in ("ranker/tool.sh", "solo.py")] == [True, False]


def test_a_folder_that_cannot_be_made_is_named(tmp_path, image):
    with pytest.raises(CodeError, match="Cannot unpack your code into .*solo.py/out"):
        unpack(client(tmp_path, PROJECT), tmp_path / "client/solo.py/out", is_mutable=True)
