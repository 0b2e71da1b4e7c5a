import multiprocessing
import os
import subprocess

import parts
import wandb
from parts import DATA, new_file, refused, text

os.environ["WANDB_MODE"] = "online"


def log_one_run(**options):
    with wandb.init(project="p", config={"lr": 1}, **options) as run:
        wandb.log({"loss": 1.0})
        wandb.save(new_file(os.path.join(run.dir, "model.pt")))
        assert (run.config.lr, run.summary["loss"]) == (1, 1.0) and run.url.startswith("https://")


def part_no_mode_reaches_the_server():
    wandb.setup(wandb.Settings(mode="online"))
    assert wandb.login()
    log_one_run()
    log_one_run(mode="online", resume="allow", id="earlier")
    log_one_run(settings=wandb.Settings(mode="shared"))
    log_one_run(settings={"mode": "online"})
    wandb.sdk.wandb_init.init(mode="online").finish()


def part_a_child_process():
    child = multiprocessing.get_context("spawn").Process(target=log_one_run, kwargs={"mode": "online"})
    child.start()
    child.join()
    assert child.exitcode == 0


def part_artifacts_are_read():
    with wandb.init(project="p") as run:
        assert text(run.use_artifact("data:latest").download(), "data.txt") == DATA
        assert text(wandb.use_artifact(f"{run.entity}/p/data:v0", type="dataset").download(), "data.txt") == DATA
        assert text(run.use_model("data:latest")) == DATA
    assert text(wandb.Api().artifact("team/p/data:latest").download(), "data.txt") == DATA


def part_artifacts_are_dropped():
    with wandb.init(project="p") as run:
        artifact = wandb.Artifact("model", "model")
        artifact.add_file(new_file())
        run.log_artifact(artifact, aliases=["best"]).wait()
        artifact.wait().link("team/p/best")
        run.link_artifact(artifact, "team/p/best")
        run.log_model(new_file(), "model")
    artifact = wandb.Artifact("other", "model")
    artifact.save()
    artifact.wait()


def part_a_run_is_resumed():
    with wandb.init(project="p", id="earlier", resume="must") as run:
        assert (run.resumed, run.config["lr"], run.summary["epoch"]) == (True, 0.1, 3)
        with wandb.restore("data.txt", root=".") as file:
            assert file.read() == DATA


def part_the_public_api_reads_and_cannot_write():
    api = wandb.Api()
    run, artifact = api.run("team/p/earlier"), api.artifact("team/p/data:latest")
    artifact.description = "changed"
    assert run.config == {"lr": 0.1}
    for write in (run.update, run.delete, artifact.save, lambda: api.create_project("q", "team")):
        with refused():
            write()
    with refused():
        run.upload_file(new_file())


def part_sweeps_run_here():
    seen = []

    def trial():
        wandb.init(config={"lr": 5, "other": 1})
        seen.append(dict(wandb.config))

    parameters = {"lr": {"values": [1, 2]}, "decay": {"distribution": "log_uniform", "min": 0, "max": 1}}
    wandb.agent(wandb.sweep({"method": "random", "parameters": parameters}, project="p"), trial, count=2)
    assert seen == [{"lr": 1, "decay": 1.0, "other": 1}, {"lr": 2, "decay": 1.0, "other": 1}]
    wandb.agent("team/p/tuning", function=trial)
    assert seen[2:] == [{"lr": 7, "other": 1}]
    with refused():
        wandb.agent("team/p/tuning")


def part_the_command():
    with open("sweep.yaml", "w") as file:
        file.write("{program: train.py, method: grid, parameters: {lr: {values: [1]}}}")
    done = subprocess.run(["wandb", "sweep", "-p", "p", "sweep.yaml"], capture_output=True, text=True)
    assert done.returncode and "samedevice refuses" in done.stderr, done.stderr


def part_a_key_that_the_script_gives_is_used_for_reads():
    wandb.teardown()
    wandb.login(key=os.environ.pop("WANDB_API_KEY"))
    with wandb.init(project="p") as run:
        assert run.use_artifact("data:latest").type == "dataset"


if __name__ == "__main__":
    parts.run(globals())
