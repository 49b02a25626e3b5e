"""An exported model as an MLflow pyfunc folder. The model is not built, so this does not need the task."""

import functools
import importlib.util
import io
import json
import os
import platform
import zipfile
import zlib
from importlib import metadata
from pathlib import Path
from typing import Any

from sweeps.config.cells import PICKLE
from sweeps.serving import WEIGHTS
from sweeps.tracking.links import stage
from trainables.storage import Location


def save_package(source: Location, part: str, exported: dict[str, Any], path: str, model_id: str, run: str) -> None:
    """Write the model to `path`, with the task's code and this project's, which is on no package index."""
    from mlflow import pyfunc
    from mlflow.models import Model

    data = Location(path) / "data"
    stage(source / WEIGHTS[part], Path(data.uri, "model.safetensors"))
    checksum = exported.get("files", {}).get(WEIGHTS[part], [])
    (data / "export.json").write_json({key: exported[key] for key in ("task", "interface")} | {"checksum": checksum})
    for name in (source / "code").files():
        if name.endswith((".py", PICKLE)):
            (data / "code" / name).write((source / "code" / name).read(), durable=False)
    (data / "platform.zip").write(platform_zip(), durable=False)
    loader = _add_loader("model_loader.py", path)
    model = Model(run_id=run, model_id=model_id, signature=_signature(exported["interface"]))
    pyfunc.add_to_model(model, loader, data="data", code="code", python_env="python_env.yaml")
    _save_model(model, path, exported["interface"]["requirements"])


def save_deployed(file: Location, path: str, model_id: str, run: str) -> None:
    """Write the deployed file to `path` in MLflow's own ONNX or PyTorch flavour. It loads without this project."""
    from mlflow import pyfunc
    from mlflow.models import Model

    content = file.read()
    if file.name.endswith(".onnx"):
        model = Model(run_id=run, model_id=model_id, signature=_onnx_signature(content))
        (Location(path) / file.name).write(content, durable=False)
        if (weights := Location(f"{file.uri}.data")).exists():
            weights.copy_file_to(Location(path) / weights.name)
        model.add_flavor("onnx", data=file.name, providers=["CPUExecutionProvider"])
        pyfunc.add_to_model(model, "mlflow.onnx", data=file.name, python_env="python_env.yaml")
        packages = ["mlflow", "numpy", "onnx", "onnxruntime"]
    else:
        model = Model(run_id=run, model_id=model_id, signature=_program_signature(content))
        (Location(path) / "data" / file.name).write(content, durable=False)
        model.add_flavor("pytorch", model_data="data", pytorch_version=metadata.version("torch"))
        loader = _add_loader("program_loader.py", path)
        pyfunc.add_to_model(model, loader, data="data", code="code", python_env="python_env.yaml")
        packages = ["mlflow", "numpy", "torch"]
    _save_model(model, path, [_pinned(package) for package in packages])


def _add_loader(source: str, path: str) -> str:
    """Copy a loader into the model, and return the name of the module that MLflow is to import.

    The name follows from the code, since a process may have loaded a model of another release before.
    """
    code = Path(__file__).with_name(source).read_bytes()
    module = f"sweep_and_prune_loader_{zlib.crc32(code):08x}"
    Path(path, "code").mkdir()
    Path(path, "code", f"{module}.py").write_bytes(code)
    return module


def _pinned(module: str) -> str:
    """Return the requirement for a module as it is installed here, without a build's suffix such as `+cpu`."""
    try:
        version = metadata.version(module)
    except metadata.PackageNotFoundError:  # it came under another name, such as onnxruntime-gpu or mlflow-skinny
        version = metadata.version(metadata.packages_distributions()[module][0])
    return f"{module}=={version.partition('+')[0]}"


def _onnx_signature(content: bytes) -> Any:
    """Return the signature that an ONNX file declares."""
    import onnx
    from mlflow.models import ModelSignature

    def spec(value: Any) -> dict[str, Any]:
        tensor = value.type.tensor_type
        shape = [axis.dim_value if axis.HasField("dim_value") else -1 for axis in tensor.shape.dim]
        return {"name": value.name, "dtype": onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), "shape": shape}

    graph = onnx.load_from_string(content).graph
    outputs = _tensor_schema([spec(value) for value in graph.output], always_named=True)
    return ModelSignature(_tensor_schema([spec(value) for value in graph.input]), outputs)


def _program_signature(content: bytes) -> Any:
    """Return the signature that a `torch.export` program declares."""
    import torch
    from mlflow.models import ModelSignature

    program = torch.export.load(io.BytesIO(content))
    traced = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def spec(name: Any) -> dict[str, Any]:
        tensor: Any = traced[name]
        shape = [int(size) if str(size).isdigit() else -1 for size in tensor.shape]  # a free size is a symbol
        return {"name": name, "dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape}

    def tensors(names: Any) -> list[dict[str, Any]]:
        return [spec(name) for name in names if isinstance(traced.get(name), torch.Tensor)]

    inputs = tensors(program.graph_signature.user_inputs)
    outputs = tensors(program.graph_signature.user_outputs)
    return ModelSignature(_tensor_schema(inputs), _tensor_schema(outputs))


def _tensor_schema(specs: list[dict[str, Any]], always_named: bool = False) -> Any:
    """Return MLflow's schema for these tensors. A single one has no name, so that a bare array is accepted."""
    import numpy as np
    from mlflow.types import Schema, TensorSpec

    named = always_named or len(specs) > 1
    return Schema([TensorSpec(np.dtype(one["dtype"]), one["shape"], one["name"] if named else None) for one in specs])


def _save_model(model: Any, path: str, requirements: list[str]) -> None:
    model.save(os.path.join(path, "MLmodel"))
    environment = {"python": platform.python_version(), "build_dependencies": ["pip"]}
    Path(path, "python_env.yaml").write_text(json.dumps(environment | {"dependencies": ["-r requirements.txt"]}))
    Path(path, "requirements.txt").write_text("".join(f"{line}\n" for line in requirements))


@functools.cache
def platform_zip() -> bytes:
    """Zip this project's modules, for where it is not installed."""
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
    """Return the signature of a model that the task serves."""
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType

    if interface.get("forecasts"):
        return None  # The model takes a DataFrame of series as well as tensors, and a signature describes only one.
    if interface["kind"] == "tensors":
        return ModelSignature(_tensor_schema(interface["inputs"]), _tensor_schema(interface["outputs"]))
    # MLflow would refuse whole numbers for `double`, and numeric codes for `string`. The task checks its own cells.
    inputs: list[Any] = [ColSpec(AnyType(), name) for names in interface["columns"].values() for name in names]
    outputs: list[Any] = [ColSpec(kind or AnyType(), name) for name, kind in interface["outputs"].items()]
    return ModelSignature(Schema(inputs) if inputs else None, Schema(outputs))
