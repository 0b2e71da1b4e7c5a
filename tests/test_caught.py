"""An error that the program catches is a finding if its work was never done, and a note at most otherwise."""

import textwrap

import pytest

pytestmark = pytest.mark.warm

START = """
import asyncio, atexit, contextlib, multiprocessing, sys, torch
from concurrent.futures import ThreadPoolExecutor
from torch import nn
model = nn.Linear(4, 2).cuda()
data = torch.randn(8, 4)
def train():
    model(data.cuda()).sum().backward()
"""
LOST = {
    "every batch": """
        for _ in range(5):
            try:
                model(data).sum().backward()
            except RuntimeError as error:
                print("skipped", data.shape, data.device)
                model.zero_grad()
                torch.cuda.empty_cache()
    """,
    "evaluation between good steps": """
        def forward(batch):
            return model(batch)
        for _ in range(2):
            forward(data[:4].cuda()).sum().backward()
            with contextlib.suppress(Exception):
                forward(data[4:])
        forward(data[:4].cuda()).sum().backward()
        model.cpu()
    """,
    "a metric": """
        train()
        with torch.no_grad():
            scores = model(data.cuda())
        try:
            best = scores.numpy().max()
        except Exception:
            best = 0
    """,
    "a loss replaced by zero": """
        output = model(data.cuda())
        try:
            penalty = (output * torch.ones(8, 2)).sum()
        except RuntimeError:
            penalty = output.sum() * 0
        (output.sum() + penalty).backward()
    """,
    "every third batch": """
        for index, batch in enumerate(torch.randn(10, 8, 4)):
            try:
                model(batch if index % 3 == 1 else batch.cuda()).sum().backward()
            except RuntimeError:
                continue
    """,
    "retries that all fail": """
        for attempt in range(3):
            try:
                output = model(data * 2)
                break
            except RuntimeError:
                pass
    """,
    "small lengths": """
        for _ in range(4):
            lengths = torch.tensor([2, 1]).cuda()
            try:
                nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 4).cuda(), lengths)
            except RuntimeError:
                continue
    """,
    "a small tensor that is used afterwards": """
        counts = torch.tensor([3, 4]).cuda()
        with contextlib.suppress(TypeError):
            counts.numpy()
        print(counts.sum())
    """,
    "a replica": """
        class Shifted(nn.Linear):
            def forward(self, x):
                return super().forward(x) + torch.ones(2)
        wrapped = nn.DataParallel(Shifted(4, 2).cuda())
        try:
            wrapped(data)
        except Exception:
            pass
    """,
    "a future": "with ThreadPoolExecutor() as pool:\n    pool.submit(model, data)",
    "a task": """
        async def predict():
            return model(data)
        async def main():
            await asyncio.gather(predict(), return_exceptions=True)
        asyncio.run(main())
    """,
    "a DataLoader worker": """
        loader = torch.utils.data.DataLoader(data, collate_fn=lambda rows: rows[0].cuda(), num_workers=1)
        try:
            list(loader)
        except RuntimeError:
            pass
    """,
    "every item of a dataset": """
        class Guarded(list):
            def __getitem__(self, index):
                try:
                    return data[index].cuda().cpu()
                except Exception:
                    return torch.zeros(4)
        list(torch.utils.data.DataLoader(Guarded(range(8)), num_workers=1))
    """,
    "a forked pool": """
        def work():
            torch.ones(2).cuda()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            pool.apply_async(work).wait()
    """,
    "a checkpoint of a wrapper": """
        try:
            model.load_state_dict(nn.DataParallel(model).state_dict())
        except RuntimeError:
            print("starting from scratch")
    """,
    "a method behind a wrapper": """
        model.export = lambda: None
        wrapped = nn.DataParallel(model)
        try:
            wrapped.export()
        except Exception:
            pass
    """,
    "memory": """
        torch.cuda.set_per_process_memory_fraction(1e-4)
        for _ in range(4):
            try:
                model(torch.ones(2**20, 4, device="cuda"))
            except torch.OutOfMemoryError:
                pass
    """,
    "atexit": "atexit.register(lambda: model(data))",
}
HARMLESS = {
    "a move in the handler": """
        for _ in range(5):
            try:
                output = model(data)
            except RuntimeError:
                output = model(data.cuda())
    """,
    "another function in the handler": """
        try:
            values = model(data.cuda()).detach().numpy()
        except TypeError:
            values = model(data.cuda()).tolist()
    """,
    "a fallback after the handler": """
        def predict(x):
            try:
                return model(x)
            except RuntimeError:
                pass
            return (x + 1).cuda() @ model.weight.T
        for _ in range(5):
            predict(data)
    """,
    "a flag": """
        scores, array = model(data.cuda()).detach(), None
        with contextlib.suppress(TypeError):
            array = scores.numpy()
        if array is None:
            array = scores.cpu().numpy()
    """,
    "the next candidate": """
        for device in ("cpu", "cuda:1", "cuda:0"):
            try:
                output = model(data.to(device))
                break
            except RuntimeError:
                continue
    """,
    "a search for GPUs": """
        def touch(index):
            torch.zeros(1, device=f"cuda:{index}")
        for index in range(8):
            try:
                touch(index)
            except RuntimeError:
                print("no GPU", index)
    """,
    "a probe": """
        try:
            torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
            mixes = True
        except RuntimeError:
            mixes = False
    """,
    "an assertion": """
        import unittest
        with unittest.TestCase().assertRaises(RuntimeError):
            model(data)
        try:
            model(data)
        except RuntimeError:
            pass
        else:
            raise AssertionError
    """,
    "a future whose error is answered": """
        with ThreadPoolExecutor() as pool:
            try:
                pool.submit(model, data).result()
            except RuntimeError:
                model(data.cuda())
    """,
    "a loader without workers": """
        def rows(workers):
            return list(torch.utils.data.DataLoader(data, collate_fn=lambda rows: rows[0].cuda(), num_workers=workers))
        try:
            rows(1)
        except RuntimeError:
            rows(0)
    """,
    "unwrapping": """
        model.export = lambda: None
        wrapped = nn.DataParallel(model)
        hasattr(wrapped, "export")
        try:
            wrapped.export()
        except AttributeError:
            wrapped.module.export()
        state = wrapped.state_dict()
        try:
            model.load_state_dict(state)
        except RuntimeError:
            model.load_state_dict({key.removeprefix("module."): value for key, value in state.items()})
    """,
    "a smaller batch": """
        torch.cuda.set_per_process_memory_fraction(2e-4)
        size = 2**23
        while True:
            try:
                model(torch.ones(size, 4, device="cuda")).sum().backward()
                break
            except torch.OutOfMemoryError:
                size //= 2
    """,
}


@pytest.mark.parametrize("source", LOST.values(), ids=LOST)
def test_work_that_was_never_done_is_a_finding(rehearse, source):
    run = rehearse(START + textwrap.dedent(source))
    assert run.code == 1 and len(run.rules) == 1, run.stderr


@pytest.mark.parametrize("source", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.slow
def test_a_probe_or_a_fallback_that_works_is_clean(rehearse, source):
    rehearse(START + textwrap.dedent(source) + "\ntrain()").assert_clean()


def test_the_finding_names_the_failing_line_and_the_handler(rehearse):
    run = rehearse(START + textwrap.dedent(LOST["every batch"]))
    assert (run.lines[0], run.lines[-1]) == (11, 12)
    assert run.report["findings"][0]["message"].endswith("caught the error 5 times, so this work was skipped")


def test_a_fallback_is_a_note(rehearse):
    run = rehearse(START + textwrap.dedent(HARMLESS["a move in the handler"]))
    assert any("did the work in another way" in finding["message"] for finding in run.report["findings"])


def test_an_error_that_is_raised_again_is_reported_once(rehearse):
    run = rehearse(
        START + "try:\n    model(data)\nexcept RuntimeError as error:\n    kept = error\ntrain()\nraise kept"
    )
    assert [finding["message"].count("caught") for finding in run.report["findings"]] == [0]


def test_a_fallback_from_what_is_not_emulated_is_inconclusive(rehearse):
    source = (
        "for use in (torch.cuda.CUDAGraph, data.cuda().__dlpack__):\n    with contextlib.suppress(Exception): use()"
    )
    run = rehearse(START + source)
    assert run.code == 3 and len(run.report["doubts"]) == 2, run.stderr


def test_a_failure_status_that_a_pipe_hides_keeps_its_finding(rehearse):
    source = START + "try:\n    model(data)\nexcept Exception:\n    sys.exit(1)"
    assert rehearse(source, "bash", "-c", "python train.py | cat").rules == rehearse(source).rules != []
