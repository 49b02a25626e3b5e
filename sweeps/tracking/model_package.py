"""An exported model as an MLflow pyfunc folder. The model is not loaded, so this needs neither torch nor the task."""

import functools
import importlib.util
import io
import json
import os
import platform
import shutil
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

from sweeps.config.cells import PICKLE
from sweeps.serving import WEIGHTS
from sweeps.tracking.links import stage
from trainables.storage import Location

LOADER = "sweep_and_prune_loader"


def save_package(source: Location, part: str, exported: dict[str, Any], path: str, model_id: str, run: str) -> None:
    """Write the model to `path`, with the task's code and this project's, which is on no package index."""
    from mlflow import pyfunc
    from mlflow.models import Model

    data, code = Location(path) / "data", Path(path, "code")
    stage(source / WEIGHTS[part], Path(data.uri, "model.safetensors"))
    checksum = exported.get("files", {}).get(WEIGHTS[part], [])
    (data / "export.json").write_json({key: exported[key] for key in ("task", "interface")} | {"checksum": checksum})
    for name in (source / "code").files():
        if name.endswith((".py", PICKLE)):
            (data / "code" / name).write((source / "code" / name).read(), durable=False)
    (data / "platform.zip").write(platform_zip(), durable=False)
    code.mkdir()
    shutil.copyfile(Path(__file__).with_name("model_loader.py"), code / f"{LOADER}.py")
    model = Model(run_id=run, model_id=model_id, signature=_signature(exported["interface"]))
    pyfunc.add_to_model(model, LOADER, data="data", code="code", python_env="python_env.yaml")
    _save_model(model, path, exported["interface"]["requirements"])


def save_deployed(file: Location, path: str, model_id: str, run: str) -> None:
    """Write the deployed file to `path` in MLflow's own ONNX or PyTorch flavour, which needs none of our code."""
    from mlflow import pyfunc
    from mlflow.models import Model

    model, packages = Model(run_id=run, model_id=model_id), ["mlflow"]
    if file.name.endswith(".onnx"):
        (Location(path) / file.name).write(file.read(), durable=False)
        model.add_flavor("onnx", data=file.name, providers=["CPUExecutionProvider"])
        pyfunc.add_to_model(model, "mlflow.onnx", data=file.name, python_env="python_env.yaml")
        packages += ["onnx", "onnxruntime"]
    else:
        (Location(path) / "data" / file.name).write(file.read(), durable=False)
        model.add_flavor("pytorch", model_data="data", pytorch_version=metadata.version("torch"))
        pyfunc.add_to_model(model, "mlflow.pytorch", data="data", python_env="python_env.yaml")
        packages += ["torch"]
    _save_model(model, path, packages)


def _save_model(model: Any, path: str, requirements: list[str]) -> None:
    model.save(os.path.join(path, "MLmodel"))
    environment = {"python": platform.python_version(), "build_dependencies": ["pip"]}
    Path(path, "python_env.yaml").write_text(json.dumps(environment | {"dependencies": ["-r requirements.txt"]}))
    Path(path, "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))


@functools.cache
def platform_zip() -> bytes:
    """This project's modules, for where it is not installed."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for package in ("trainables", "search_spaces", "sweeps"):
            spec = importlib.util.find_spec(package)
            assert spec is not None and spec.origin is not None
            root = Path(spec.origin).parent
            for module in root.rglob("*.py"):
                archive.write(module, module.relative_to(root.parent))
    return file.getvalue()


def _signature(interface: dict[str, Any]) -> Any:
    import numpy as np
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema, TensorSpec
    from mlflow.types.schema import AnyType

    def tensors(specs: list[dict[str, Any]]) -> Any:
        named = len(specs) > 1
        return Schema([TensorSpec(np.dtype(s["dtype"]), s["shape"], s["name"] if named else None) for s in specs])

    if interface.get("forecasts"):
        return None  # The model takes a DataFrame of series as well as tensors, and a signature describes only one.
    if interface["kind"] == "tensors":
        return ModelSignature(tensors(interface["inputs"]), tensors(interface["outputs"]))
    # MLflow would refuse whole numbers for `double`, and numeric codes for `string`. The task checks its own cells.
    inputs: list[Any] = [ColSpec(AnyType(), name) for names in interface["columns"].values() for name in names]
    outputs: list[Any] = [ColSpec(kind or AnyType(), name) for name, kind in interface["outputs"].items()]
    return ModelSignature(Schema(inputs) if inputs else None, Schema(outputs))
