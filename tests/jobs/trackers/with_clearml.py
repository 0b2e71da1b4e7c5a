import os

os.environ["CLEARML_OFFLINE_MODE"] = "0"

import parts
from clearml import Dataset, InputModel, OutputModel, StorageManager, Task
from clearml.backend_api.session.client import APIClient
from parts import DATA, RUN, SERVER, new_file, refused, text


def part_a_dataset_is_read_before_any_task():
    assert text(Dataset.get(dataset_id=RUN).get_local_copy(), "data.txt") == DATA


def part_logging():
    Task.set_offline(False)
    task = Task.init("p", "t", output_uri=f"{SERVER}/clearml/uploads", auto_resource_monitoring=False)
    assert task.connect({"lr": 1})["lr"] == 1
    task.execute_remotely("gpus")
    task.get_logger().report_scalar("loss", "train", 1.0, 0)
    task.upload_artifact("file", new_file(), wait_on_upload=True)
    OutputModel(task).update_weights(new_file("model.pt"), auto_delete_file=False)
    OutputModel(task).update_weights_package([new_file()], auto_delete_file=False)
    task.add_tags(["tag"])
    task.flush(wait_for_uploads=True)


def part_reads_beside_a_task():
    dataset = Dataset.get(dataset_project="p", dataset_name="data", alias="data")
    assert text(dataset.get_mutable_local_copy("copy"), "data.txt") == DATA
    assert Task.get_task(task_id=RUN).get_parameters() == {"Args/lr": "0.1"}
    assert [task.id for task in Task.get_tasks(project_name="p")] == [RUN]
    assert text(InputModel(RUN).get_local_copy()) == DATA
    assert text(StorageManager.get_local_copy(f"{SERVER}/clearml/data.txt")) == DATA
    assert [task.id for task in APIClient().tasks.get_all()] == [RUN]


def part_what_was_read_cannot_be_changed():
    task = Task.get_task(task_id=RUN)
    for write in (
        lambda: task.mark_failed(force=True),
        lambda: Task.enqueue(task, queue_id="q"),
        lambda: Task.clone(task),
        lambda: APIClient().tasks.delete(task=RUN),
        lambda: StorageManager.upload_file(new_file(), f"{SERVER}/clearml/new.txt", retries=1),
    ):
        with refused():
            write()


def part_a_new_dataset_stays_here():
    task = Task.current_task()
    for parents in (None, [RUN]):
        dataset = Dataset.create(dataset_name="new", dataset_project="p", parent_datasets=parents)
        dataset.add_files(new_file())
        dataset.upload()
        dataset.finalize()
    Task.create("p", "other").set_comment("text")
    assert Task.current_task() is task
    task.close()


parts.run(globals())
