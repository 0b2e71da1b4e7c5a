import asyncio
import subprocess
import urllib.request

import huggingface_hub as hub
import parts
import requests
from parts import DATA, SERVER, new_file, refused, text

api = hub.HfApi()


def part_downloads_work():
    assert text(hub.hf_hub_download("me/model", "data.txt")) == DATA
    assert text(hub.snapshot_download("me/model"), "data.txt") == DATA
    assert hub.HfFileSystem().read_text("me/model/data.txt") == DATA


def part_posts_that_only_read_work():
    assert [file.path for file in api.get_paths_info("me/model", ["data.txt"])] == ["data.txt"]
    assert hub.InferenceClient(f"{SERVER}/own/model").summarization("text").summary_text == "short"


def part_writes_are_refused():
    for write in (
        lambda: hub.comment_discussion("me/model", 1, "text"),
        lambda: hub.upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="me/model"),
        lambda: api.upload_folder(folder_path=".", repo_id="me/model"),
        lambda: hub.create_repo("me/paths-info"),
        lambda: (getattr(hub, "duplicate_repo", None) or hub.duplicate_space)("me/model", "me/copy"),
        lambda: hub.merge_pull_request("me/model", 1),
        lambda: api.add_space_secret("me/model", "KEY", "value"),
        lambda: api.restart_space("me/model"),
        lambda: api.unlike("me/model"),
        lambda: api.super_squash_history("me/model"),
        lambda: api.run_as_future(api.pause_space, "me/model").result(),
        lambda: hub.HfFileSystem().write_text("me/model/new.txt", "x"),
        lambda: hub.HfFileSystem().rm("me/model/data.txt"),
    ):
        with refused():
            write()


def from_a_later_release(source):
    """Run it as a module of the library's, which samedevice cannot have heard of."""
    names = {"__name__": "huggingface_hub.later", "url": f"{SERVER}/later", "hub": hub, "urllib": urllib}
    exec(compile(source, "site-packages/huggingface_hub/later.py", "exec"), names)
    return names


def part_a_call_of_a_later_release_is_refused():
    for source in ("hub.get_session().put(url)", "urllib.request.urlopen(url, b'x')"):
        with refused():
            from_a_later_release(source)
    if hasattr(hub, "get_async_session"):
        with refused():
            asyncio.run(from_a_later_release("async def write(): await hub.get_async_session().post(url)")["write"]())
        with refused():  # beneath the client
            from_a_later_release("s = hub.get_session(); s._transport.handle_request(s.build_request('POST', url))")


def part_a_request_to_the_hub_from_elsewhere_is_refused():
    with refused():
        requests.post(f"{SERVER}/api/repos/create")


def part_a_wrapper_of_the_users_hides_nothing():
    client = type(hub.get_session())
    stock = client.send
    client.send = lambda *args, **kwargs: stock(*args, **kwargs)
    try:
        with refused():
            from_a_later_release("hub.get_session().put(url)")
    finally:
        client.send = stock


def part_the_programs_own_requests_pass():
    assert requests.post(f"{SERVER}/own").json() == {"answered": "POST"}
    called_back = from_a_later_release("def call(function): return function()")["call"]
    assert called_back(lambda: requests.put(f"{SERVER}/own")).json() == {"answered": "PUT"}


def part_clients_that_are_not_python_are_not_started():
    if hasattr(api, "batch_bucket_files"):
        with refused():
            api.batch_bucket_files("me/bucket", add=[(b"x", "x")])
    if hasattr(hub, "Repository"):
        with refused():
            hub.Repository.git_push(None)


def part_the_command():
    done = subprocess.run(["hf", "upload", "me/model", new_file()], capture_output=True, text=True)
    assert done.returncode and "samedevice refuses" in done.stderr, done.stderr


parts.run(globals())
