import multiprocessing
import os
import subprocess

import mlflow
import parts
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from parts import DATA, RUN, SERVER, new_file, refused, text

client = mlflow.MlflowClient(tracking_uri=SERVER, registry_uri=SERVER)


def part_logging():
    assert mlflow.get_tracking_uri() == SERVER
    mlflow.set_experiment("new")
    with mlflow.start_run() as run:
        mlflow.log_params({"lr": 1})
        mlflow.log_metric("loss", 1.0)
        mlflow.log_metric("later", 2.0, synchronous=False).wait()
        mlflow.log_artifact(new_file())
        with mlflow.start_run(nested=True):
            mlflow.set_tag("a", "b")
    assert client.get_run(run.info.run_id).data.metrics == {"loss": 1.0, "later": 2.0}
    assert mlflow.artifacts.load_text(f"{run.info.artifact_uri}/new.txt") == "rehearsed"


def part_logging_to_an_experiment_by_id():
    with mlflow.start_run(experiment_id="42") as run:
        assert run.info.experiment_id == "42"
    assert mlflow.set_experiment(experiment_id="7").experiment_id == "7"
    client.log_metric(client.create_run("8").info.run_id, "loss", 1.0)


def part_registering():
    client.create_registered_model("model")
    mlflow.set_registry_uri(SERVER)
    version = mlflow.register_model("file:///model", "model").version
    client.set_registered_model_alias("model", "best", version)
    assert client.get_model_version_by_alias("model", "best").source == "file:///model"
    client.create_model_version("other", "file:///model")


def part_a_model_is_logged_and_loaded():
    with mlflow.start_run():
        info = mlflow.pyfunc.log_model(
            "model", python_model=lambda model_input: [2], pip_requirements=[], registered_model_name="double"
        )
    assert mlflow.pyfunc.load_model(info.model_uri).predict([1]) == [2]
    assert mlflow.pyfunc.load_model("models:/double/1").predict([1]) == [2]


def part_reads():
    assert mlflow.get_run(RUN).data.params == {"lr": "0.1"}
    assert (client.get_experiment("42").name, client.get_experiment_by_name("real").experiment_id) == ("real", "42")
    assert text(mlflow.artifacts.download_artifacts(run_id=RUN, artifact_path="data.txt")) == DATA
    assert text(mlflow.artifacts.download_artifacts("models:/served@best"), "data.txt") == DATA


def part_a_search_finds_both_stores():
    mlflow.set_experiment("real")
    with mlflow.start_run(run_name="rehearsed"):
        mlflow.log_metric("loss", 0.7)
    query = {"filter_string": "metrics.loss > 0", "output_format": "list"}
    found = mlflow.search_runs(order_by=["metrics.loss"], **query)
    assert [run.info.run_name for run in found] == ["earlier", "rehearsed"]
    (worst,) = mlflow.search_runs(order_by=["metrics.loss DESC"], max_results=1, **query)
    assert worst.info.run_name == "rehearsed"


def part_a_real_run_is_resumed():
    with mlflow.start_run(run_id=RUN) as run:
        assert (run.info.run_name, run.data.params, run.data.metrics) == ("earlier", {"lr": "0.1"}, {"loss": 0.5})
        mlflow.log_metric("loss", 0.25, step=1)
        mlflow.log_artifact(new_file())
    assert [metric.value for metric in client.get_metric_history(RUN, "loss")] == [0.5, 0.25]
    assert [file.path for file in client.list_artifacts(RUN)] == ["data.txt", "new.txt"]
    folder = client.download_artifacts(RUN, "")
    assert (text(folder, "data.txt"), text(folder, "new.txt")) == (DATA, "rehearsed")
    client.delete_run(RUN)


def part_other_writes_stay_out():
    with refused():
        client.set_registered_model_alias("served", "best", "3")
    with refused():
        client.delete_registered_model("served")
    with refused():
        mlflow.utils.rest_utils.http_request(mlflow.utils.rest_utils.MlflowHostCreds(SERVER), "/api/2.0/later", "POST")
    get_artifact_repository("s3://bucket/folder").log_artifact(new_file())


def log_to(run_id):
    os.environ["MLFLOW_TRACKING_URI"] = SERVER
    for step in range(5):
        mlflow.MlflowClient().log_metric(run_id, "child", 1.0, step=step)


def part_child_processes_share_a_run():
    run_id = client.create_run("42").info.run_id
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        pool.map(log_to, [run_id, run_id])
    assert len(client.get_metric_history(run_id, "child")) == 10


def part_the_command():
    subprocess.run(["mlflow", "experiments", "create", "-n", "from a shell"], check=True)
    assert client.get_experiment_by_name("from a shell")


if __name__ == "__main__":
    parts.run(globals())
