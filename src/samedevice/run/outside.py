"""Keeps a rehearsal out of experiment trackers and off the Hugging Face hub."""

from __future__ import annotations

import functools
import os
from pathlib import Path
from typing import Any

from samedevice.patching import after_import, around

_UPLOADS = """create_repo create_commit upload_file upload_folder upload_large_folder preupload_lfs_files delete_repo
    delete_file delete_files delete_folder create_branch delete_branch create_tag delete_tag move_repo
    super_squash_history update_repo_settings create_bucket batch_bucket_files sync_bucket"""


class UploadRefusedError(RuntimeError):
    """The program tried to change a repository on the hub."""


def tracker_variables(folder: Path) -> dict[str, str]:
    return {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "CLEARML_OFFLINE_MODE": "1",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": str(folder),
        "MLFLOW_TRACKING_URI": f"sqlite:///{(folder / 'mlflow.db').as_posix()}",
    }


def _refuse(original: Any, /, *args: Any, **kwargs: Any) -> None:
    raise UploadRefusedError(f"samedevice refuses {original.__name__}: a rehearsal must not change the hub")


def _refuse_uploads(hf_api: Any) -> None:
    for name in _UPLOADS.split():
        for owner in (hf_api.HfApi, hf_api):  # the module has its own bound copies
            if hasattr(owner, name):
                around(owner, name)(_refuse)


def _disable_wandb(wandb: Any) -> None:
    """Its argument would win over the variable."""
    if hasattr(wandb, "init"):  # the name may be that of a folder of logs
        around(wandb, "init")(lambda original, *args, **kwargs: original(*args, **{**kwargs, "mode": "disabled"}))


def _keep_mlflow_local(local: str, utils: Any) -> None:
    around(utils, "set_tracking_uri")(lambda original, uri: original(local))
    around(utils, "_resolve_tracking_uri")(lambda original, tracking_uri=None: local)


def install() -> None:
    after_import("huggingface_hub.hf_api", _refuse_uploads)
    after_import("wandb", _disable_wandb)
    local = os.environ.get("MLFLOW_TRACKING_URI", "")
    after_import("mlflow.tracking._tracking_service.utils", functools.partial(_keep_mlflow_local, local))
