"""What has been released keeps working.

surface.json has the names that the manual shows, and stored/ has files that releases wrote.
A signature there lists the parameters, with "=" after each that has a default.
"""

import inspect
import json
import pkgutil
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer

import lowerdeck
from lowerdeck import registry
from lowerdeck.cli import app
from lowerdeck.suite.discovery import flow_names
from toolkit import lowered_case

HERE = Path(__file__).parent
STORED = HERE / "stored"
SURFACE = json.loads((HERE / "surface.json").read_text("utf-8"))


def require_backend_of(name):
    for backend in registry.backends():
        is_its = name.startswith(f"lowerdeck_{backend.name}") or name in backend.targets
        if is_its and backend.missing:
            pytest.skip(f"the {backend.name} backend has a job of its own")


@pytest.mark.parametrize("name", SURFACE["names"])
def test_name_takes_the_calls_that_it_took(name):
    require_backend_of(name)
    found, released = pkgutil.resolve_name(name), SURFACE["names"][name]
    if released is None:
        return
    signature, words = inspect.signature(found), released.split()
    star = next((at for at, word in enumerate(words) if word.startswith("*")), len(words))
    positional = [word.rstrip("=") for word in words[:star]]
    assert list(signature.parameters)[:star] == positional
    named = [word for word in words if not word.startswith("*")]
    keywords = {word.rstrip("="): None for word in named[star:]}
    signature.bind(*positional, **keywords)
    required = {word: None for word in named[star:] if not word.endswith("=")}
    signature.bind(*(word for word in words[:star] if not word.endswith("=")), **required)
    kinds = {each.kind for each in signature.parameters.values()}
    stars = {word.count("*") for word in words if word.strip("*") and word.startswith("*")}
    assert 1 not in stars or inspect.Parameter.VAR_POSITIONAL in kinds
    assert 2 not in stars or inspect.Parameter.VAR_KEYWORD in kinds


@pytest.mark.parametrize("path", SURFACE["commands"])
def test_command_keeps_its_flags(path):
    command = typer.main.get_command(app)
    for word in path.split():
        command = command.commands[word]
    flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
    assert flags >= set(SURFACE["commands"][path].split())


def test_targets_runners_and_flows_keep_their_names():
    backends = registry.backends()
    assert {name for each in backends for name in each.targets} >= set(SURFACE["targets"])
    assert {runner.name for runner in registry.runners()} >= set(SURFACE["runners"])
    assert set(flow_names()) >= set(SURFACE["flows"])


def fields(value, path=""):
    """Every field of a JSON value that is not null, as its path and its kind."""
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for item in value for found in fields(item, f"{path}[]")}
    return set() if value is None else {(path, isinstance(value, str))}


def test_report_keeps_its_fields():
    lowered, _, _ = lowered_case("model/classifier", "xnnpack-int8", keep_on_host=["linear"])
    lowered.verify()
    released, now = (
        json.loads((STORED / "report.json").read_text("utf-8")),
        lowered.report.to_dict(),
    )
    assert now["version"] == released["version"]
    for each in (released, now):
        each["partitions"][0]["ops"], each["seconds"] = {"an op": 1}, {"a stage": 1}
    assert fields(json.loads(json.dumps(now))) >= fields(released)


def test_suite_results_open_whole(cli):
    status, out, _ = cli("suite", "merge", STORED / "results.json", "--json")
    released, now = json.loads((STORED / "results.json").read_text("utf-8")), json.loads(out)
    assert status == 0
    for before, after in zip(released.pop("cases"), now["cases"], strict=True):
        assert before.items() <= after.items()
    assert all(now[key] == value for key, value in released.items())
    assert cli("suite", "compare", STORED / "results.json", STORED / "results.json")[0] == 0


def test_manifest_is_still_checked(cli):
    assert cli("runner", "check", STORED / "ethos.pte", STORED / "manifest.json")[0] == 0
    status, out, err = cli("runner", "check", STORED / "xnnpack.pte", STORED / "manifest.json")
    assert status == 1 and "XnnpackBackend" in out + err


@pytest.mark.parametrize(("name", "target"), [("xnnpack", "xnnpack-int8"), ("ethos", "ethos-u55")])
def test_saved_program_gives_what_it_gave(name, target, cli, tmp_path):
    require_backend_of(target)
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    words = tmp_path / f"{name}.pte", tmp_path / "input.npy", "-o", tmp_path / "now.npy"
    assert cli("run", *words)[0] == 0
    np.testing.assert_allclose(np.load(tmp_path / "now.npy"), np.load(STORED / f"{name}.npy"), 1e-5)


def test_sums_of_rules_and_of_rewrites_keep_their_order():
    from lowerdeck.rewrites import Rewrites
    from lowerdeck.rules import Rules

    rules, rewrites = [Rules(), Rules()], [Rewrites(), Rewrites()]
    for each, function in zip([*rules, *rewrites], [min, max] * 2, strict=True):
        each.add("op")(function)
    assert (rules[0] + rules[1])["op"].function is max
    assert [each.function for each in (rewrites[0] + rewrites[1]).of("op")] == [min, max]


def test_errors_keep_their_base():
    names = (name.partition(":")[2] for name in SURFACE["names"] if name.endswith("Error"))
    assert all(issubclass(getattr(lowerdeck, name), lowerdeck.LowerdeckError) for name in names)


@pytest.mark.parametrize(
    ("name", "target"), [("forward", "xnnpack-fp32"), ("two_methods", "coreml-fp32")]
)
def test_saved_language_model_writes_what_it_wrote(name, target, cli):
    require_backend_of(target)
    words = "--tokenizer", STORED / "forward.tokenizer", "--prompt", "the cat sat"
    assert cli("generate", STORED / f"{name}.pte", *words)[:2] == (0, "rjjj.ljjjh\n")


def test_project_files_and_input_names_still_work(cli, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    model, (left, right) = runpy.run_path("two_inputs.py")["model"]()
    np.savez("inputs.npz", right=right, left=left)
    assert cli("run", "named.pte", "inputs.npz", "-o", "now.npy")[0] == 0
    np.testing.assert_allclose(np.load("now.npy"), model(left, right).detach(), atol=1e-6)
    words = "-t", "xnnpack-int8", "--calibration", "example", "--precision-file", "precision.json"
    assert cli("lower", "two_inputs.py:model", *words, "--save-precision", "again.json")[0] == 0
    assert json.loads(Path("again.json").read_text())["precision"] == {"first": "float"}
    status, out, err = cli("build", "--baseline", "summary.json", "--max-db-loss", 30)
    assert status == 0, out + err
