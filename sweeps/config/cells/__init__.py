"""Training code that has no file of its own: that of a notebook's cells, or of `__main__`.

It is pickled with the values that it uses, beside a small module that restores it. From then on it is imported,
shipped and saved with a model like any other code.
"""

import platform
import re
import sys
from typing import Any

from trainables.errors import SettingError

PACKAGE = "sweep_cells"
"""The folder of those modules, in the working directory. Each is named after its function or class, and its hash."""
PICKLE = ".pickle"
VALUE_IN_CELL = "A value of the notebook"
"""What stands for the key of a text that came from the environment. It salts stored marks, so it must stay."""
_HASH = re.compile(rf"(?<=^{PACKAGE}\.)(\w+)_[0-9a-f]{{12}}(?=\.)")


def without_hash(target: Any) -> Any:
    """An edited cell is then the same sweep with changed code, as an edited file is."""
    return _HASH.sub(r"\1", target) if isinstance(target, str) else target


def saved_marks(target: Any) -> dict[str, str]:
    """If an imported `module.name` is of this kind, the hash of each thing in its pickle."""
    return sys.modules[target.rpartition(".")[0]].MARKS if without_hash(target) != target else {}


def saved_variables(target: Any) -> list[str]:
    """Likewise, the variables of the environment that its pickle refers to."""
    module = sys.modules.get(target.rpartition(".")[0]) if without_hash(target) != target else None
    return getattr(module, "VARIABLES", [])


def refuse_other_python(saved: str | None) -> None:
    """Refuse a pickle from another minor version of Python. Its bytecode would crash this one."""
    minor = (saved or "").rpartition(".")[0]
    if saved and not platform.python_version().startswith(f"{minor}."):
        raise SettingError(
            f"The code comes from a notebook or `__main__`, and was saved under Python {minor}.",
            way_out=f"Use Python {minor}, or run the code again under this one, with a new name=.",
        )
