import os

import neptune
import neptune_scale
import parts
from neptune import management
from parts import new_file, refused

os.environ["NEPTUNE_MODE"] = "async"
QUIET = {"capture_hardware_metrics": False, "capture_stdout": False, "capture_stderr": False}


def part_no_mode_reaches_the_server():
    for mode in (None, "async", "sync", "offline"):
        with neptune.init_run(mode=mode, **QUIET) as run:
            run["lr"] = 1
            run["loss"].append(0.5)
            run["file"].upload(new_file())
            assert run["lr"].fetch() == 1
    with neptune.init_model_version(model="P-MOD", mode="sync") as version:
        version["accuracy"] = 1


def part_a_run_is_resumed_without_a_server():
    with neptune.init_run(with_id="P-1", mode="sync", **QUIET) as run:
        run["loss"].append(0.5)
    with neptune.init_project(mode="sync") as project:
        project["note"] = "text"


def part_other_requests_are_refused():
    later = "import requests; requests.post(url)"
    with refused():
        exec(later, {"__name__": management.__name__, "url": f"{parts.SERVER}/api/backend/v1/projects"})


def part_neptune_scale():
    for mode in (None, "async"):
        with neptune_scale.Run(experiment_name="e", run_id="r", mode=mode) as run:
            run.log_configs({"lr": 1})
            run.log_metrics({"loss": 0.5}, step=1)
            assert run.get_run_url().startswith("https://")


parts.run(globals())
