import os

import parts
import swanlab

os.environ["SWANLAB_MODE"] = "cloud"


def part_no_mode_reaches_the_server():
    swanlab.login(api_key=os.environ["SWANLAB_API_KEY"])
    for mode in (None, "cloud"):
        run = swanlab.init(project="p", mode=mode, config={"lr": 1})
        swanlab.log({"loss": 0.5})
        assert run.config["lr"] == 1 and run.url.startswith("https://")
        swanlab.finish()


def part_the_api_reads_and_cannot_write():
    if hasattr(swanlab, "Api"):
        workspace = swanlab.Api().workspace("me")
        assert workspace.name == "real"
        assert workspace.create_project("p") is None  # SwanLab catches the refusal


parts.run(globals())
