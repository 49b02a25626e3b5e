"""Logging a sweep's models to MLflow, and deciding who holds an alias."""

import contextlib
import json
import re
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import Any

from sweeps.identity.inputs import comparable_data
from sweeps.results.exports import deploy_folder, holds_model, missed_checks, model_folder
from sweeps.results.folder import SweepFolder
from sweeps.results.records import Manifest
from sweeps.serving import WEIGHTS
from sweeps.tracking.links import link, link_staged, local_folder
from sweeps.tracking.mirror import Mirror
from sweeps.tracking.model_package import platform_zip, save_deployed, save_package
from sweeps.tracking.store import store_lock

PROGRAM = "model.pt2"

Save = Callable[[str, str, str], None]
"""Writes a model's MLflow folder, given the path, the model's id and the run's."""


def _digest(value: Any) -> str:
    return sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:8]


def model_name(experiment: str) -> str:
    """A name that can stand in a `models:/` address."""
    return re.sub(r"[^\w.-]", "_", experiment)[:200]


def warm_registry(mirror: Mirror) -> None:
    """Do the slow parts of registering during training. An error is ignored, since registering will meet it again."""
    with contextlib.suppress(Exception):
        import mlflow.pyfunc  # noqa: F401

        platform_zip()
        mirror.client.search_registered_models(max_results=1)


def scoring_basis(folder: SweepFolder, manifest: Manifest, data_fields: list[str] | None) -> str:
    """A hash that is equal for sweeps with comparable scores: the same task class, objective, data and split."""
    problem = manifest["problem"]
    objective = manifest["objective"][0]
    prints = manifest["fingerprints"]
    prefixes: tuple[str, ...] = ("task._target_", "folds.")
    if objective["metric"].endswith("/loss"):
        prefixes += ("train.loss_weights",)
    basis = {key: value for key, value in problem.items() if key.startswith(prefixes)}
    basis |= {"objective": objective} | comparable_data(prints, manifest["rows"])
    if (folder / "splits.npz").exists():
        basis["splits"] = [entry.CRC for entry in zipfile.ZipFile(BytesIO((folder / "splits.npz").read())).infolist()]
    if manifest["facts"].get("stream", True):
        # We hold no rows of a Stream or of a script, so its code and the settings that it reads stand for them.
        basis["code"] = [prints["code"], prints["cells"], prints["versions"]]
        fields = {key.split(".")[1]: key for key in problem if key.startswith("task.")}
        read = tuple(f"task.{name}." for name in fields if data_fields is None or name in data_fields)
        basis |= {key: value for key, value in problem.items() if f"{key}.".startswith(read)}
    return _digest(basis)


def scoring_method(manifest: Manifest, signature: str | None) -> str:
    """A hash that is equal for sweeps whose objective is computed alike.

    The `signature` shows that whatever the model is. Without one, the code and the task's settings must be the same.
    """
    if signature is not None:
        return _digest(signature)
    prints = manifest["fingerprints"]
    code = prints["code"] | prints["cells"] | prints["versions"]
    return _digest(code | {key: value for key, value in manifest["problem"].items() if key.startswith("task.")})


def takes_over(new: Mapping[str, str], holder: Mapping[str, str], mode: str) -> bool:
    """Whether a version may take an alias from its holder, by their tags. A sweep may revise its own choice."""
    if new["sweep.id"] == holder.get("sweep.id"):
        return True
    if new["basis"] != holder.get("basis") or "score" not in holder:
        return False
    # The seeds decide which new rows a confirmation scores, and scores on other rows differ by those rows' luck.
    has_same_rows = new.get("new_rows_of_seeds") == holder.get("new_rows_of_seeds")
    key = "confirmed_score" if "confirmed_score" in new and "confirmed_score" in holder and has_same_rows else "score"
    return float(new[key]) < float(holder[key]) if mode == "min" else float(new[key]) > float(holder[key])


def register_models(mirror: Mirror, note: Callable[[str], None]) -> None:
    """Register the best, the pruned and the deployed model, unless the parent run's tags say that it is done."""
    summary = mirror.summary or {}
    if mirror.manifest["state"] == "running" or "sweep" not in mirror.runs:
        return
    for part, chosen, key in (("best", summary.get("best"), "trial"), ("pruned", summary.get("pruning"), "key")):
        exported = model_folder(mirror.folder, part).record()
        if not chosen or not exported or exported.get(key) != chosen.get(key):
            continue  # a command was cut off while it replaced this model
        # A script's class exists only in the script, so its model is logged as a program, which needs no class.
        if not (holds_model(exported) or PROGRAM in exported["files"]) or any(missed_checks(exported)):
            continue
        mark = _digest([mirror.manifest["id"], part, exported.get(key), exported.get("problem"), chosen["score"]])
        if mirror.runs["sweep"].tags.get(f"sweep.model.{part}") == mark:
            _link_again(mirror, part)
            continue
        interface = exported.get("interface", {})
        if "error" in interface:
            note(f"{part}/{WEIGHTS[part]} is not in MLflow's registry: {interface['error']}")
            mirror.set_tags("sweep", {f"sweep.model.{part}": mark})
            continue
        figures = {name: chosen.get(name) for name in ("trial", "score", "confirmed_score", "test_score", "sparsity")}
        if part == "best" and (confirmation := summary.get("confirmation")) and confirmation["rows"] == "new":
            figures["new_rows_of_seeds"] = f"{confirmation['seeds'][0]} to {confirmation['seeds'][-1]}"
        save = partial(save_deployed, mirror.folder / part / PROGRAM)
        if holds_model(exported):
            save = partial(save_package, mirror.folder / part, part, dict(exported))
        basis = _basis(mirror, part, interface.get("data_fields"))
        if chosen.get("within_tolerance") is False:
            address = _register(mirror, part, mark, figures, basis, save, None)
            note(f"MLflow's {address} is outside the pruning tolerance, so it does not take the alias {part}.")
        else:
            _register(mirror, part, mark, figures, basis, save, note)
    if summary.get("deploy"):
        _register_deployed(mirror, note)


def _basis(mirror: Mirror, part: str, data_fields: list[str] | None) -> str:
    """A hash that is equal for versions whose scores mean the same."""
    record = model_folder(mirror.folder, part).record() or model_folder(mirror.folder, "pruned").record() or {}
    method = scoring_method(mirror.manifest, record.get("scoring"))
    return _digest([scoring_basis(mirror.folder, mirror.manifest, data_fields), method])


def _link_again(mirror: Mirror, part: str) -> None:
    """Damage to an export also hits a version that shares its weights. Once it is exported again, that mends both."""
    export = model_folder(mirror.folder, part)
    address = mirror.runs["sweep"].tags.get(f"model.{part}")
    if not (address and export.location.local):
        return
    with contextlib.suppress(Exception):  # the user may have deleted the version
        if package := local_folder(mirror.client.get_model_version(*address.split("/")[1:]).source):
            own = Path(export.location.uri, WEIGHTS[part])
            shared = package / "data" / "model.safetensors"
            if not shared.samefile(own) and not export.damage():
                link(own, shared)


def _register_deployed(mirror: Mirror, note: Callable[[str], None]) -> None:
    if not (record := deploy_folder(mirror.folder).record()):
        return
    chosen = record["chosen"]
    mark = _digest([mirror.manifest["id"], "deployed", chosen["file"], chosen["score"]])
    if mirror.runs["sweep"].tags.get("sweep.model.deployed") != mark:
        figures = {name: figure for name, figure in chosen.items() if name not in ("chosen", "file")}
        save = partial(save_deployed, mirror.folder / "deploy" / record["file"])
        _register(mirror, "deployed", mark, figures, _basis(mirror, "best", record["data_fields"]), save, note)


def _register(
    mirror: Mirror,
    part: str,
    mark: str,
    figures: Mapping[str, Any],
    basis: str,
    save: Save,
    note: Callable[[str], None] | None,
) -> str:
    """Register a version and return its address. With a `note` to speak through, it is offered the aliases."""
    tags = {name: str(value) for name, value in figures.items() if value is not None} | {
        "sweep": mirror.manifest["name"],
        "sweep.id": mirror.manifest["id"],
        "sweep.model": mark,
        "objective": mirror.manifest["objective"][0]["metric"],
        "basis": basis,
    }
    version = _version(mirror, part, save, tags)
    if note:
        _offer_aliases(mirror, part, version, tags, note)
    address = f"models:/{version.name}/{version.version}"
    mirror.set_tags("sweep", {f"sweep.model.{part}": mark, f"model.{part}": address})
    return address


def _version(mirror: Mirror, part: str, save: Save, tags: dict[str, str]) -> Any:
    from mlflow.entities import LoggedModelOutput
    from mlflow.exceptions import MlflowException

    client = mirror.client
    name = model_name(mirror.manifest["experiment"])
    run = mirror.runs["sweep"].id
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    # An earlier try may have been cut off after any of these steps.
    if found := client.search_model_versions(f"name = '{name}' AND tags.`sweep.model` = '{tags['sweep.model']}'"):
        return found[0]
    earlier = client.search_logged_models([mirror.experiment], f"tags.`sweep.model` = '{tags['sweep.model']}'")
    model = earlier[0] if earlier else client.create_logged_model(mirror.experiment, part, run, tags)
    with tempfile.TemporaryDirectory() as staging:
        save(staging, model.model_id, run)
        link_staged(staging, model.artifact_location)
        client.log_model_artifacts(model.model_id, staging)
    client.finalize_logged_model(model.model_id, "READY")
    if not earlier:
        client.log_outputs(run, [LoggedModelOutput(model.model_id, 0)])
    return client.create_model_version(name, model.artifact_location, run, tags, model_id=model.model_id)


def _offer_aliases(mirror: Mirror, part: str, version: Any, tags: dict[str, str], note: Callable[[str], None]) -> None:
    """Give the version `best-<basis>` and `best`, each unless a better or an incomparable version holds it."""
    client = mirror.client
    name = version.name
    own = f"{part}-{tags['basis']}"
    with store_lock(mirror.uri):
        held = client.get_registered_model(name).aliases
        holders = {alias: client.get_model_version(name, held[alias]) for alias in (own, part) if alias in held}
        mode = mirror.manifest["objective"][0]["mode"]
        kept = {alias: one for alias, one in holders.items() if not takes_over(tags, one.tags, mode)}
        for alias in (own, part):
            if alias not in kept:
                client.set_registered_model_alias(name, alias, version.version)
    if holder := kept.get(part):
        comparable = holder.tags.get("basis") == tags["basis"]
        why = "scored at least as well" if comparable else "was scored on other data, or by another objective or loss"
        address = f"models:/{name}/{version.version}" if own in kept else f"models:/{name}@{own}"
        note(f"models:/{name}@{part} stays with version {holder.version}, which {why}. This sweep's is {address}.")
