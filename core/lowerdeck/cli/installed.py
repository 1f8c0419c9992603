"""`lowerdeck targets` and `doctor`."""

import platform
from importlib import metadata
from typing import Annotated, Any

import typer

from lowerdeck import registry
from lowerdeck.cli import options
from lowerdeck.cli.session import FAILED, AsJson, session

_CORE_PACKAGES = ("lowerdeck", "torch", "executorch", "torchao")


def targets(
    name: Annotated[str | None, typer.Argument(help="A target whose options to list.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the targets, and how to install those that are missing."""
    with session() as out:
        if name:
            flags = options.parser_for(registry.target_class(name), name).format_help()
            out.text(f"{name}: {registry.backend_of(name).targets[name]}\n\n{flags}")
            return
        rows: list[dict[str, Any]] = [
            {
                "name": target,
                "backend": backend.name,
                "description": description,
                "available": not backend.missing_for(target),
                "install": list(dict.fromkeys(x.install for x in backend.missing_for(target))),
            }
            for backend in registry.backends()
            for target, description in backend.targets.items()
        ]
        if as_json:
            out.json(rows)
            return
        for row in rows:
            hint = "" if row["available"] else f" [missing: {'; '.join(row['install'])}]"
            out.text(f"{row['name']:22}{row['description']}{hint}")
        for plugin, problem in registry.broken_plugins().items():
            out.text(f"{plugin:22}does not load: {problem}")


def doctor(as_json: AsJson = False) -> None:
    """Show what is installed, and how to install the rest. Fails only if the core cannot work."""
    with session() as out:
        versions = {"python": platform.python_version()}
        versions |= {package: _version(package) for package in _CORE_PACKAGES}
        parts = {f"backend {b.name}": b.requirements for b in registry.backends()}
        for b in registry.backends():
            for target, needs in (*b.target_requirements.items(), *b.executor_requirements.items()):
                parts[f"target {target}"] = [*parts.get(f"target {target}", ()), *needs]
        parts |= {f"runner {r.name}": r.requirements for r in registry.runners()}
        missing = {
            part: [f"needs {each.name}: {each.install}" for each in needs if not each.is_present()]
            for part, needs in parts.items()
        }
        missing |= {
            name: [f"does not load: {why}"] for name, why in registry.broken_plugins().items()
        }
        if as_json:
            out.json({"version": 1, "packages": versions, "missing": missing})
        else:
            for package, version in versions.items():
                out.text(f"{package:22}{version or 'missing: pip install . (in the checkout)'}")
            for part, problems in missing.items():
                out.text("\n".join(f"{part:22}{problem}" for problem in problems or ["ok"]))
        if not all(versions.values()):
            raise typer.Exit(FAILED)


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "")
