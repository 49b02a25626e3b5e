"""Paths inside a Ray job, whose files are unpacked into a temporary folder with a new name for each upload.

`sweeps.submit` puts each file below `uploaded/`, at its absolute path. A path then means the uploaded copy if there
is one, and otherwise itself, on the cluster's disk. Records name the submitter's paths, so that they outlast the job.
"""

import json
import os
import re
from functools import lru_cache
from typing import Any

from trainables.errors import SettingError

STOP_SECONDS = 120
"""How long the sweep in a stopped Ray job has to close its records. Ray's default is 3."""
UPLOADED = "uploaded"
SUBMISSION = "submission.json"
JOB_FOLDER = re.compile(r"^/.*/runtime_resources/working_dir_files/[^/]+")
_UPLOADED_FOLDER = re.compile(rf"{JOB_FOLDER.pattern}/{UPLOADED}(?=/)")


def as_submitted(value: Any) -> Any:
    """Turn the path of an uploaded copy back into the submitter's. Any other value stays as it is."""
    return _UPLOADED_FOLDER.sub("", value) if isinstance(value, str) else value


def located(path: str) -> str:
    """Return where this process finds an absolute path: in the upload, or else at the path itself."""
    if (root := _UPLOADED_FOLDER.match(os.getcwd() + os.sep)) is None:
        return path
    path = as_submitted(path)
    whole = not any(os.path.commonpath([path, left]) == left for left in _left_behind(root[0]))
    return root[0] + path if whole and os.path.exists(root[0] + path) else path


@lru_cache(maxsize=1)
def _left_behind(root: str) -> list[str]:
    """Read the named paths that were not uploaded. Part of one may be there anyway, if the code lies inside it."""
    with open(os.path.join(os.path.dirname(root), SUBMISSION), encoding="utf-8") as file:
        return json.load(file)["left"]


def refuse_temporary(results: str, tracking_uri: str | None) -> None:
    """Refuse records that a Ray job would write to its own folder. `sweeps.submit` asks before paths are absolute."""
    if _is_temporary(results):
        raise SettingError(
            f"results={results} would land in the Ray job's temporary folder, and be deleted with it. "
            "Set results= to s3://BUCKET/PATH, or to the absolute path of a folder that all nodes share."
        )
    if tracking_uri not in (None, "none") and _is_temporary(str(tracking_uri).removeprefix("sqlite:///")):
        raise SettingError(
            "MLflow's database would land in the Ray job's temporary folder, and be deleted with it. "
            "Set tracking.uri= to a server, to sqlite:////ABSOLUTE/FILE, or to none."
        )


def _is_temporary(path: str) -> bool:
    """Whether a path lies in a Ray job's folder, or would if the job's sweep made it absolute."""
    return bool(JOB_FOLDER.match(path)) or not ("://" in path or path.startswith(("/", "~", "${")))
