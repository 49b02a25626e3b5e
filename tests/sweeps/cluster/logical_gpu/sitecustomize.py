"""On PYTHONPATH, this lets workers hold a GPU that only Ray believes in, and train on the CPU."""

import sys
from importlib.machinery import PathFinder

PATCHES = {
    "sweeps.cluster.pool": "def _cuda_works(): return True",
    "sweeps.cluster.slots.worker": "def _device(spec): return torch.device('cpu')",
}


class Patcher:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name not in PATCHES:
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            exec(PATCHES[name], vars(module))

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, Patcher)
