"""What saving may replace, what it keeps, and what the saved files give away."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lowerdeck
from lowerdeck import InputError
from lowerdeck.util.paths import made_relative
from toolkit import ROOT, export, mlp, needs_runner

STORED = ROOT / "tests/release/stored"
X = torch.ones(1, 8)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def programs():
    """Two models, whose artifacts have one name."""
    made = [lowerdeck.lower(mlp(), (X,), external_weights=True) for _ in range(2)]
    for number, each in enumerate(made):
        each.artifacts = {"deep/graph.bin": bytes([number])}
    return made


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def mode(path):
    return os.stat(path).st_mode & 0o777


@pytest.mark.parametrize("name", ["m.ptd", "m.artifacts/deep/graph.bin"])
@pytest.mark.parametrize("is_edit", [False, True])
def test_save_replaces_only_its_own_unedited_files(programs, name, is_edit):
    for each in programs * is_edit:
        each.save("m.pte")
        assert Path("m.ptd").read_bytes() == each.weights
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("mine")
    before = everything()
    with pytest.raises(InputError, match=f"would overwrite {name}"):
        programs[0].save("m.pte")
    assert everything() == before
    os.remove(name)
    programs[0].save("m.pte")


def test_weights_outlive_their_program_and_stay_ours(programs):
    programs[0].save("m.pte")
    os.remove("m.pte")
    programs[1].save("m.pte")
    with pytest.raises(InputError, match=r"m\.ptd"):
        programs[0].save("m")
    assert Path("m.ptd").read_bytes() == programs[1].weights


def test_weights_without_a_record_are_known_by_their_keys(programs):
    on_host = lowerdeck.lower(mlp(), (X,), external_weights=True, keep_on_host="linear")
    released = (STORED / "xnnpack.pte").read_bytes(), (STORED / "xnnpack.ptd").read_bytes()
    for number, (pte, ptd) in enumerate([released, (on_host.buffer, on_host.weights)]):
        path = Path(f"{number}.pte")
        path.write_bytes(pte)
        for foreign in (programs[1].weights, ptd[:-1] + bytes([ptd[-1] ^ 1])):
            path.with_suffix(".ptd").write_bytes(foreign)
            with pytest.raises(InputError, match="would overwrite"):
                programs[0].save(path)
        path.with_suffix(".ptd").write_bytes(ptd)
        programs[0].save(path)


def test_names_with_dots_keep_their_own_weights(programs, cli):
    np.save("x.npy", X)
    for number, each in enumerate(programs):
        each.save(f"net.v{number}")
    Path("old.v1").write_bytes(programs[0].buffer)  # as a release named them
    Path("old.ptd").write_bytes(programs[0].weights)
    for name, lowered in {
        "net.v0": programs[0],
        "net.v1": programs[1],
        "old.v1": programs[0],
    }.items():
        assert cli("run", name, "x.npy", "-o", "y.npy")[0] == 0
        np.testing.assert_allclose(np.load("y.npy"), lowered.run(X)[0], 1e-6)
    assert Path("net.v1.artifacts/deep/graph.bin").read_bytes() == b"\1"


def test_saving_keeps_modes_and_links(programs):
    umask = os.umask(0o027)
    try:
        programs[0].save("new.pte")
        Path("real.pte").touch(0o600)
        os.symlink("real.pte", "m.pte")
        programs[0].save("m.pte")
        assert [mode(x) for x in ("new.pte", "m.pte", "m.ptd")] == [0o640, 0o600, 0o600]
        os.chmod("m.ptd", 0o464)
        programs[1].save("m.pte")
    finally:
        os.umask(umask)
    assert mode("m.ptd") == 0o464 and Path("real.pte").read_bytes() == programs[1].buffer
    os.symlink("elsewhere", "other.ptd")
    with pytest.raises(InputError, match=r"other\.ptd"):
        programs[0].save("other.pte")


def test_reduce_keeps_a_test_of_the_users(cli):
    torch.export.save(export(mlp(), X), "m.pt2")
    for name, flags in {"test_net.py": ["-o", "net.pt2"], "reduced.pt2": []}.items():
        Path(name).write_text("mine")
        status, _, err = cli("reduce", "m.pt2", *flags)
        assert status == 2 and f"would overwrite {name}" in err


def test_suite_replaces_only_its_own_reports(cli):
    merge = ("suite", "merge", STORED / "results.json", "-o", "out")
    assert cli(*merge)[0] == 0
    os.remove("out/.lowerdeck-suite.json")  # as a release left the folder
    data = json.loads((STORED / "results.json").read_text())
    Path("fewer.json").write_text(json.dumps(data | {"cases": data["cases"][1:]}))
    assert cli("suite", "merge", "fewer.json", "-o", "out")[0] == 0
    with open("out/summary.md", "a") as file:
        file.write("my notes")
    before = everything()
    for command in (merge, ("suite", "--flow", "xnnpack-fp32", "-o", "out")):
        status, _, err = cli(*command)
        assert status == 2 and "summary.md (edited" in err and everything() == before


@needs_runner("mps2")
def test_runner_replaces_only_its_own_unedited_files(cli):
    def build(name, *flags):
        return cli("runner", "build", name, "--runner", "mps2", "-o", ".", *flags)

    def assert_kept(name, *flags):
        path = Path(name)
        path.parent.mkdir(exist_ok=True)
        if path.exists():
            path.rename("aside")
        path.write_text("mine")
        before = everything()
        status, _, err = build("b.pte", *flags)
        assert status == 2 and path.parts[0] in err and everything() == before, name
        os.replace("aside", path) if os.path.exists("aside") else path.unlink()

    for name, function in {"a.pte": torch.nn.ReLU(), "b.pte": torch.nn.Linear(8, 2)}.items():
        lowerdeck.lower(function, (X,), keep_on_host=[type(function)], runner="mps2").save(name)
    names = ["main.c", "model.h", "board/link.ld", "firmware.elf", "manifest.json"]
    for name in (*names, "CMakeLists.txt", "build/Makefile", "build/settings.txt"):
        assert_kept(name)
    assert build("a.pte")[0] == 0
    for name in names:
        assert_kept(name)
    os.remove(".lowerdeck-runner.json")  # as a release left the folder
    for name in names[:-1]:
        assert_kept(name)
    Path("build/image.bin").write_text("mine")
    image = Path("firmware.elf").read_bytes()
    assert build("b.pte", "--cpu", "cortex-m7")[0] == 0
    assert Path("firmware.elf").read_bytes() != image and Path("build/image.bin").exists()


def test_page_and_report_hold_no_absolute_path(cli, tmp_path):
    shutil.copy(ROOT / "examples/demo.py", "demo.py")
    words = [f"{tmp_path}/demo.py:classifier", "--keep-on-host", "linear", "--json"]
    printed = (
        cli("explain", *words, "--html", "page.html")[1] + cli("lower", *words, "-o", "m.pte")[1]
    )
    text = printed + Path("page.html").read_text() + Path("m.pte").read_text("latin-1")
    assert "<h1>demo.py:classifier" in text and '"source": "torch/nn/' in printed
    assert str(tmp_path) not in text and "site-packages" not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/work (1)/nets/a.py:3", "nets/a.py:3"),
        ("add (/home/a b/net.py:3) and x/y (/opt/n.py:4)", "add (net.py:3) and x/y (n.py:4)"),
        ("/work (1)/.venv/lib/site-packages/timm/a.py:3", "timm/a.py:3"),
        (r"C:\Users\Ann Lee\net.py:3", "net.py:3"),
        ("--config=/etc/boards/a.ini", "--config=a.ini"),
        (
            "x.shape[0] // 2 / y/z, see https://a.b/c/d",
            "x.shape[0] // 2 / y/z, see https://a.b/c/d",
        ),
    ],
)
def test_paths_are_made_relative(text, expected):
    assert made_relative({"a": [text]}, Path("/work (1)")) == {"a": [expected]}
