"""`lowerdeck build`: its file, its budgets, what it skips, and jobs that fail."""

import json
import operator
import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from lowerdeck import InputError
from lowerdeck.cli.building import recipes, settings, state, summary
from lowerdeck.execute.stock import StockExecutor
from toolkit import needs_runner, needs_target

MODELS = """
import os
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

from sizes import WIDTH

torch.manual_seed(0)


def plain():
    return torch.nn.Linear(WIDTH, 4).eval(), (torch.randn(2, WIDTH),)


def pickled():
    model, inputs = plain()
    model.load_state_dict(torch.load("weights.pt"))
    return model, inputs


def native():
    model, inputs = plain()
    name = "later" if Path("later.safetensors").exists() else "weights"
    model.load_state_dict(load_file(f"{name}.safetensors"))
    return model, inputs


def raises():
    torch.set_default_dtype(torch.float64)
    os.chdir("..")
    raise KeyError("<b>no|such</b>")


def curious():
    try:
        import optional_width
    except ImportError:
        optional_width = None
    width = optional_width.WIDTH if optional_width else int(os.getenv("MODEL_WIDTH", WIDTH))
    width += len(Path("current").resolve().joinpath("name.txt").read_text())
    width += Path("switch").is_dir() + ("again" in Path("lowerdeck.toml").read_text())
    return torch.nn.Linear(width, 4).eval(), (torch.randn(2, width),)


def prefixed():
    assert not [name for name in os.environ if name.startswith("MODEL_")]
    return plain()


def shelling():
    os.system("true")
    return plain()


def crashes():
    os.abort()


def hangs():
    time.sleep(600)
"""
JOBS = """
[defaults]
budget = { max-host-ops = 0 }

[jobs.raises]
model = "models.py:raises"

[jobs.plain]
model = "models.py:plain"
watch = "notes.txt"
watch-env = ["MODEL_SIZE"]

[jobs.misspelt]
model = "models.py:plain"
calibraton = "data"

[jobs.pickled]
model = "models.py:pickled"
target = ["xnnpack-fp32", "xnnpack-int8"]
calibration = "data"
external_weights = true
test-data = "unseen.npy"
budget = { min-snr-db = 25, min-top-class-agreement = 0.5 }

[jobs.native]
model = "models.py:native"

[jobs.large]
model = "models.py:plain"
budget = { max-bytes = 100, max-cycles = 5 }

[jobs.neighbour]
model = "other/models.py:plain"

[jobs.again]
model = "models.py:plain"
"""
GOOD = ["plain", "pickled-xnnpack-fp32", "pickled-xnnpack-int8", "native", "neighbour", "again"]


def write_project(folder, jobs):
    torch.manual_seed(0)
    for place, width in ((folder, 8), (folder / "other", 16)):
        place.mkdir(exist_ok=True)
        (place / "models.py").write_text(MODELS)
        (place / "sizes.py").write_text(f"WIDTH = {width}")
    weights = {"weight": torch.randn(4, 8), "bias": torch.randn(4)}
    torch.save(weights, folder / "weights.pt")
    save_file(weights, folder / "weights.safetensors")
    (folder / "data").mkdir()
    np.save(folder / "data" / "0.npy", np.linspace(-4, 4, 16, dtype=np.float32).reshape(2, 8))
    np.save(folder / "unseen.npy", torch.randn(2, 8).numpy())
    (folder / "notes.txt").write_text("read by native code")
    (folder / "lowerdeck.toml").write_text(jobs)


def build(folder, *words):
    command = [sys.executable, "-m", "lowerdeck", "build", "--json", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.stdout, done.stderr
    return done, {job["name"]: job for job in json.loads(done.stdout)["jobs"]}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    write_project(folder := tmp_path_factory.mktemp("project"), JOBS)
    return folder, *build(folder)


@pytest.fixture
def project(built, tmp_path, monkeypatch):
    """A copy in another place, whose files all have new times."""
    shutil.copytree(built[0], tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path / "copy")
    return tmp_path / "copy"


def stale(folder, names=GOOD):
    kept = state.State(folder / ".lowerdeck" / "lowerdeck.state.json")
    jobs = recipes.chosen(recipes.read(folder / "lowerdeck.toml"), names)
    return {job.name: reason for job in jobs if (reason := kept.why_stale(job))}


def test_programs_are_those_of_their_own_models(built):
    folder, _, jobs = built
    assert [name for name, job in jobs.items() if job["status"] == "built"] == GOOD
    x, weights = torch.randn(2, 8), torch.load(folder / "weights.pt")
    pte, ptd = ((folder / name).read_bytes() for name in jobs["pickled-xnnpack-fp32"]["outputs"])
    (found,) = StockExecutor(pte, ptd).run("forward", [x])
    torch.testing.assert_close(found, torch.nn.functional.linear(x, **weights))
    # Each job runs the file's own seed again, and finds the `sizes` that lies beside its model.
    assert (folder / "build/plain.pte").read_bytes() == (folder / "build/again.pte").read_bytes()
    assert jobs["neighbour"]["report"]["methods"][0]["inputs"][0]["shape"] == [2, 16]
    assert jobs["plain"]["figures"]["bytes"] == (folder / "build/plain.pte").stat().st_size


def test_accuracy_is_that_on_the_test_data(built):
    folder, _, jobs = built
    job, x = jobs["pickled-xnnpack-int8"], torch.from_numpy(np.load(folder / "unseen.npy"))
    pte, ptd = ((folder / name).read_bytes() for name in job["outputs"])
    (found,) = StockExecutor(pte, ptd).run("forward", [x])
    expected = torch.nn.functional.linear(x, **torch.load(folder / "weights.pt"))
    ratio = 20 * (expected.norm() / (found - expected).norm()).log10().item()
    assert job["figures"]["snr_db"] == pytest.approx(ratio, abs=0.01)


def test_failures_are_named_and_write_nothing(built):
    folder, done, jobs = built
    assert done.returncode == 2 and not json.loads(done.stdout)["ok"]
    assert "raised KeyError" in jobs["raises"]["problems"][0]
    assert "'calibraton'; did you mean calibration?" in jobs["misspelt"]["problems"][0]
    size, cycles = jobs["large"]["problems"]
    assert jobs["large"]["status"] == "over budget" and size.endswith("and max-bytes is 100")
    assert cycles.startswith("max-cycles cannot be checked")
    assert not (folder / "build/large.pte").exists()


def test_summary_is_written_three_ways(built):
    folder, done, _ = built
    text, data, page = (
        (folder / ".lowerdeck" / f"summary.{kind}").read_text() for kind in ("txt", "json", "md")
    )
    assert json.loads(data) == json.loads(done.stdout) and json.loads(data)["version"] == 1
    assert "2 failed, 6 built, 1 over budget" in text and "<b>no|such</b>" in text
    assert "FAILED" in page and "| large | xnnpack-fp32 | over budget |" in page
    assert str(folder) not in text + data + page and "site-packages" not in data
    assert "<b>" not in page and "no|such" not in page


def test_nothing_to_do_imports_no_torch(project, monkeypatch):
    # The variable reaches any worker too, whose imports --verbose would show.
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done, jobs = build(project / "data", "--verbose", *GOOD)
    assert done.returncode == 0 and {job["status"] for job in jobs.values()} == {"up to date"}
    assert "typer" in done.stderr and "torch" not in done.stderr


@pytest.mark.parametrize(
    ("changed", "expected"),
    [
        ("models.py", set(GOOD) - {"neighbour"}),
        ("other/sizes.py", {"neighbour"}),
        ("weights.pt", {"pickled-xnnpack-fp32", "pickled-xnnpack-int8"}),
        ("data/0.npy", {"pickled-xnnpack-fp32", "pickled-xnnpack-int8"}),
        ("data/1.npy", {"pickled-xnnpack-fp32", "pickled-xnnpack-int8"}),
        ("unseen.npy", {"pickled-xnnpack-fp32", "pickled-xnnpack-int8"}),
        ("weights.safetensors", {"native"}),
        ("later.safetensors", {"native"}),
        ("notes.txt", {"plain"}),
        ("build/pickled-xnnpack-int8.ptd", {"pickled-xnnpack-int8"}),
        ("unrelated.py", set()),
    ],
)
def test_a_change_outdates_just_the_jobs_that_depend_on_it(project, changed, expected):
    with (project / changed).open("ab") as file:
        file.write(b"\n")
    found = stale(project)
    assert set(found) == expected
    assert all(changed.startswith(reason.removesuffix(" changed")) for reason in found.values())


def test_an_edit_that_keeps_size_and_time_is_seen(built):
    path = built[0] / "other" / "sizes.py"
    before, text = path.stat(), path.read_text()
    path.write_text(text.replace("16", "32"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found = stale(built[0])
    path.write_text(text)
    assert found == {"neighbour": "other/sizes.py changed"}


CURIOUS = "".join(
    f"[jobs.{name}]\nmodel = 'models.py:{name}'\n"
    for name in ("curious", "prefixed", "shelling", "plain")
)


@pytest.fixture(scope="module")
def curious(tmp_path_factory):
    write_project(folder := tmp_path_factory.mktemp("curious"), CURIOUS)
    for name in ("first", "second", "switch"):
        (folder / name).mkdir()
        (folder / name / "name.txt").write_text(name[:5])
    (folder / "current").symlink_to("first")
    done, _ = build(folder)
    assert done.returncode == 0, done.stdout
    return folder


def repoint(link, target):
    link.unlink()
    link.symlink_to(target)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda env: env.setenv("OLDPWD", "/") or Path("unrelated.py").touch(), set()),
        (lambda env: Path("optional_width.py").touch(), {"curious"}),
        (lambda env: Path("optional_width").mkdir(), {"curious"}),
        (lambda env: Path("sizes").mkdir(), {"curious", "prefixed", "plain"}),
        (lambda env: env.setenv("MODEL_WIDTH", "3"), {"curious", "prefixed"}),
        (lambda env: env.setenv("MODEL_OTHER", "3"), {"prefixed"}),
        (lambda env: env.setenv("PYTHONPATH", "other"), {"curious", "prefixed", "plain"}),
        (lambda env: repoint(Path("current"), "second"), {"curious"}),
        (lambda env: shutil.rmtree("switch"), {"curious"}),
        (lambda env: Path("lowerdeck.toml").write_text(f"{CURIOUS}# again"), {"curious"}),
    ],
)
def test_imports_variables_and_links_outdate(curious, tmp_path, monkeypatch, change, expected):
    shutil.copytree(curious, folder := tmp_path / "copy", symlinks=True)
    monkeypatch.chdir(folder)
    change(monkeypatch)
    found = stale(folder, ())
    assert found.pop("shelling") and set(found) == expected


def test_link_to_a_file_of_the_same_size_and_times_is_seen(tmp_path):
    (link := tmp_path / "link").symlink_to("a")
    for name in "ab":
        (tmp_path / name).write_text(name)
    before = state.stamp(link)
    repoint(link, "b")
    assert all(map(operator.ne, before, state.stamp(link)))


def test_edited_source_is_not_built_from_its_old_bytecode(project):
    path = project / "other" / "sizes.py"
    py_compile.compile(path)
    before = path.stat()
    path.write_text("WIDTH = 32")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert build(project, "neighbour")[1]["neighbour"]["report"]["methods"][0]["inputs"][0][
        "shape"
    ] == [2, 32]


def test_summary_holds_no_absolute_path(tmp_path):
    report = {"source": f"{tmp_path}/nets/a.py:3", "why": "cannot read /my data/x.npy: no"}
    result = summary.Result("a", "t", outputs=[str(tmp_path.parent / "a.pte")], report=report)
    (found,) = summary.without_absolute_paths([result], tmp_path)
    assert found.report == {"source": "nets/a.py:3", "why": "cannot read x.npy: no"}
    assert found.outputs == ["../a.pte"]


def test_summary_replaces_only_its_own(project, cli):
    (page := project / "reports" / "summary.md").parent.mkdir()
    page.write_text("my notes")
    status, _, err = cli("build", "plain", "--summary", "reports")
    assert status == 2 and "summary.md" in err and os.listdir("reports") == ["summary.md"]
    assert page.read_text() == "my notes"
    (project / ".lowerdeck" / ".lowerdeck-summary.json").unlink()  # as a release left the folder
    assert cli("build", "plain")[0] == 0


def test_options_variables_packages_and_lost_outputs_outdate(project, monkeypatch, tmp_path):
    (project / "lowerdeck.toml").write_text(JOBS + "repair = false")
    monkeypatch.setenv("MODEL_SIZE", "large")
    (project / "build/native.pte").unlink()
    assert stale(project) == {
        "plain": "its options changed",
        "native": "build/native.pte is gone",
        "again": "its options changed",
    }
    (tmp_path / "ethos_u_vela-99.dist-info").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    assert stale(project)["neighbour"] == "the installed packages changed"


@pytest.mark.parametrize("text", ["", "[1]", '{"version": 2, "jobs": {}}'])
def test_a_damaged_state_counts_as_none(project, text):
    (project / ".lowerdeck" / "lowerdeck.state.json").write_text(text)
    assert list(stale(project)) == GOOD


def test_a_tighter_budget_fails_what_is_up_to_date(project, cli):
    (project / "lowerdeck.toml").write_text(JOBS.replace("min-snr-db = 25", "min-snr-db = 90"))
    status, out, err = cli("build", "pickled-*")
    assert status == 1 and "1 up to date, 1 over budget" in out and "built" not in err
    assert "error: pickled-xnnpack-int8: snr_db is" in out


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("[job.a]", "unknown key 'job'; did you mean jobs?"),
        ("[jobs.a]\nbudget.max-byte = 1", "unknown key 'max-byte'; did you mean max-bytes?"),
        ("[jobs.a]\nbudget.max-bytes = 'big'", "max-bytes must be a number"),
        ("[jobs.a]\nbudget = 3", "jobs.a.budget must be a table"),
        ("[[jobs]]\nmodel = 'm.pt2'", "jobs must be a table"),
        ("[jobs.a]\ntarget = []", "target must be a name or a list"),
        ("[jobs.a]\nkeep_on_host = 'a'\nkeep-on-host = 'b'", "keep-on-host twice"),
        ("[jobs.a]\ntarget = ['x', 'y']\noutput = 'a.pte'", "a-x and a-y both write a.pte"),
        ("[jobs.a]\nmodel = m.pt2", "not valid TOML: Invalid value (at line 2"),
        ("version = 2", "has version 2"),
        ("", "has no jobs"),
    ],
)
def test_bad_file(cli, tmp_path, text, told):
    (tmp_path / "jobs.toml").write_text(text)
    status, _, err = cli("build", "--config", tmp_path / "jobs.toml")
    assert status == 2 and told in err


def lowering(tmp_path, text):
    (path := tmp_path / "pyproject.toml").write_text(
        f"[project]\nname = 'x'\n[tool.lowerdeck.jobs.a]\nmodel = 'm.pt2'\n{text}"
    )
    return settings.read(*recipes.read(path))


def test_keys_are_the_flags_of_lower(tmp_path):
    found, model, own = lowering(
        tmp_path,
        "verify = false\nexternal-weights = false\npass = ['p.py:a', 'p.py:b']\nblock_size = 64\n"
        "precision = { head = 'float' }\netrecord = '{job}.etrecord'\nmax-detections = 7",
    )
    assert (model, own) == ("m.pt2", {"xnnpack-fp32": {"block_size": 64}})
    assert not found.flags.verify and not found.flags.external_weights
    assert [str(path) for path in found.outputs] == ["build/a.pte", "a.etrecord"]
    assert (found.flags.passes, found.flags.precision) == (["p.py:a", "p.py:b"], ["head=float"])
    assert found.flags.max_detections == 7 and found.flags.repair


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("blocksize = 64", "did you mean block-size"),
        ("verify = 'no'", "verify takes true or false"),
        ("fallback = ['xnnpack-int8']", "fallback takes one value"),
        ("block-size = [32, 64]", "block-size takes one value"),
        ("calibration = true", "calibration takes a value"),
        ("max-detections = 'few'", "max-detections"),
    ],
)
def test_bad_setting(tmp_path, text, told):
    with pytest.raises(InputError, match=told):
        lowering(tmp_path, text)


@pytest.mark.slow  # Each of these failures costs a new process.
def test_crash_hang_and_file_that_runs_only_once_spoil_no_other_job(tmp_path):
    names = ["crashes", "hangs", "plain"]
    jobs = "".join(f"[jobs.{name}]\nmodel = 'models.py:{name}'\n" for name in names)
    jobs += "[jobs.op]\nmodel = 'op.py:plain'\ntarget = ['xnnpack-fp32', 'xnnpack-fp16']"
    write_project(tmp_path, jobs)
    (tmp_path / "op.py").write_text(MODELS + "torch.library.define('mine::op', '() -> ()')")
    done, found = build(tmp_path, "--jobs", "2", "--timeout", "60")
    assert done.returncode == 1 and "SIGABRT" in found.pop("crashes")["problems"][0]
    assert "did not finish" in found.pop("hangs")["problems"][0]
    assert [job["status"] for job in found.values()] == ["built"] * 3


@needs_target("ethos-u55")
@needs_runner("corstone-300")
@pytest.mark.slow
def test_firmware_is_built_under_a_budget_of_cycles(tmp_path):
    job = "model = 'models.py:plain'\ntarget = 'ethos-u55'\nrunner = 'corstone-300'\nmacs = 64\n"
    write_project(tmp_path, f"[jobs.a]\n{job}npu-macs = 64\nbudget.max-cycles = 100_000")
    done, jobs = build(tmp_path)
    assert done.returncode == 0 and jobs["a"]["report"]["options"]["macs"] == 64
    assert jobs["a"]["figures"]["cycles"] > 0 and jobs["a"]["figures"]["runner_flash_bytes"] > 0
    assert "arm-none-eabi-gcc" in (tmp_path / ".lowerdeck/lowerdeck.state.json").read_text()
    assert build(tmp_path)[1]["a"]["status"] == "up to date"
    (tmp_path / "build/a-corstone-300/firmware.elf").unlink()
    assert build(tmp_path)[1]["a"]["reason"].endswith("firmware.elf is gone")


@pytest.mark.parametrize("figure", ["bytes", "arena_bytes", "snr_db"])
def test_a_job_that_got_worse_than_its_baseline_fails(project, cli, figure):
    job, earlier = "pickled-xnnpack-int8", project / "earlier.json"
    shutil.copy(project / ".lowerdeck" / "summary.json", earlier)
    assert cli("build", job, "--baseline", earlier)[0] == 0
    better = json.loads(earlier.read_text())
    (figures,) = (each["figures"] for each in better["jobs"] if each["name"] == job)
    figures[figure] = figures[figure] + 3 if figure == "snr_db" else figures[figure] / 1.1
    earlier.write_text(json.dumps(better))
    status, out, _ = cli("build", job, "--baseline", earlier)
    assert status == 1 and "regressed" in out
    failure = ElementTree.parse(project / ".lowerdeck" / "junit.xml").find(".//failure")
    assert ("accuracy fell" if figure == "snr_db" else f"{figure} rose") in failure.get("message")
