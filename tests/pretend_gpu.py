"""A GPU for a machine that has none. It computes on the CPU, and refuses what CUDA refuses in a forward pass.

A tensor is "on the GPU" if its storage carries a mark. Views, tied parameters and `.data` then behave as they do there.
"""

import contextlib
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")
ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False}
MAY_MIX = {"copy_", "__set__", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type"}


def on_gpu(value):
    return isinstance(value, Tensor) and value.layout == torch.strided and hasattr(value.untyped_storage(), "on_gpu")


def tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, tuple | list):
        return []
    return [tensor for item in value for tensor in tensors(item)]


def mark(result, inputs=()):
    """A result that shares the memory of a CPU input stays where it is."""
    for tensor in tensors(result):
        storage = tensor.untyped_storage()
        if not any(storage is one.untyped_storage() for one in inputs):
            storage.on_gpu = True
    return result


def moved(tensor, to_gpu, dtype=None, copy=False, **options):
    result = tensor.to(dtype or tensor.dtype, copy=copy or to_gpu != on_gpu(tensor), **options)
    return mark(result) if to_gpu else result


def to(tensor, *arguments, non_blocking=False, device=None, dtype=None, **options):
    for argument in arguments:
        if isinstance(argument, Tensor):
            device, dtype = GPU if on_gpu(argument) else CPU, argument.dtype
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif isinstance(argument, str | torch.device):
            device = argument
    return moved(tensor, on_gpu(tensor) if device is None else torch.device(device).type == "cuda", dtype, **options)


MOVES = {
    Tensor.to: to,
    Tensor.type_as: to,
    Tensor.cpu: lambda tensor: moved(tensor, False),
    Tensor.cuda: lambda tensor, *_: moved(tensor, True),
}


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.operations = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), function.__name__
        if function in MOVES:
            return MOVES[function](*arguments, **options)
        inputs = tensors([arguments, options])
        host = [tensor for tensor in inputs if not on_gpu(tensor)]
        uses_gpu = len(host) < len(inputs)
        if uses_gpu and name == "__get__" and function.__self__.__name__ in ANSWERS:
            return ANSWERS[function.__self__.__name__]
        if uses_gpu and name in ("numpy", "__array__") and not options.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if options.get("device") is not None and name != "_parse_to":
            uses_gpu, options["device"] = torch.device(options["device"]).type == "cuda", CPU
            if name in ("as_tensor", "asarray") and inputs:
                return moved(function(*arguments, **options), uses_gpu)
        elif uses_gpu and any(tensor.ndim for tensor in host):
            indexes_gpu = name in ("__getitem__", "__setitem__") and on_gpu(arguments[0])
            if not (indexes_gpu or name in MAY_MIX or name.startswith("new_")):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        if uses_gpu and options.get("generator") is not None:
            raise RuntimeError(f"Expected a 'cuda' device type for the generator of {name}, but found 'cpu'")
        self.operations += uses_gpu
        result = function(*arguments, **options)
        return mark(result, host) if uses_gpu else result


@contextlib.contextmanager
def pretend_gpu():
    """Inside the block, `GPU` can be used as a device. Yields the mode, which counts the operations on it."""
    cuda = {
        "set_device": lambda device: None,
        "default_generators": (torch.Generator(),),
        "get_rng_state": lambda device: torch.zeros(1),
        "max_memory_allocated": lambda device: 0,
        "reset_peak_memory_stats": lambda device: None,
        "synchronize": lambda device=None: None,
    }
    with mock.patch.multiple(torch.cuda, **cuda), PretendGpu() as mode:
        yield mode
