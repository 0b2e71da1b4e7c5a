import os

import comet_ml
import parts
from parts import DATA, RUN, new_file, refused, text

os.environ.update(COMET_AUTO_LOG_DISABLE="0", COMET_START_ONLINE="1")


def part_no_experiment_reaches_the_server():
    for start in (
        lambda: comet_ml.Experiment("made-up", "p", disabled=False),
        lambda: comet_ml.ExistingExperiment(previous_experiment=RUN),
        lambda: comet_ml.start(project_name="p", online=True),
        lambda: comet_ml.start(experiment_key=RUN, mode="get"),
        lambda: comet_ml.start(experiment_key="b" * 32),
    ):
        experiment = start()
        assert isinstance(experiment, comet_ml.Experiment) and comet_ml.get_running_experiment() is experiment
        assert experiment.get_name().startswith("rehearsal")
        experiment.set_name("name")
        experiment.add_tag("tag")
        experiment.log_parameters({"lr": 1})
        with experiment.train():
            experiment.log_metrics({"accuracy": 1.0}, step=1)
        experiment.log_metric("loss", 0.5)
        experiment.log_model("model", new_file())
        experiment.register_model("model")
        experiment.log_artifact(comet_ml.Artifact("model", "model"))
        experiment.send_notification("done")
        assert (experiment.get_metric("loss"), experiment.get_parameter("lr")) == (0.5, 1)
        assert experiment.get_name() == "name" and experiment.get_key() in experiment.url
        experiment.end()


def part_start_returns_the_running_experiment():
    assert comet_ml.start() is comet_ml.start()


def part_a_key_is_kept():
    assert comet_ml.start(experiment_key=RUN).get_key() == RUN


def part_reads():
    comet_ml.Experiment().get_artifact("data", workspace="w").download("downloaded")
    assert text("downloaded", "data.txt") == DATA
    assert comet_ml.API().get_workspaces() == ["w"]


def part_the_api_cannot_write():
    api = comet_ml.API()
    for write in (
        lambda: api.create_project("w", "p"),
        lambda: api.delete_experiment(RUN),
        lambda: api.archive_experiment(RUN),
        lambda: comet_ml.APIExperiment(workspace="w", project_name="p"),
    ):
        with refused():
            write()


parts.run(globals())
