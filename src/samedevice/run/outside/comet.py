"""Comet. Experiments are disabled, and read their artifacts through the API's client."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from samedevice.patching import around, supply
from samedevice.run.outside.calls import by_name, require_parameter
from samedevice.run.outside.service import NO_ADDRESS, Request, Service

_READING_POSTS = re.compile(r"/(experiments/(search|multi-metric-chart)|project/query)$")
# Comet deletes, archives and stops with GET, and its optimizer hands out a trial with it.
_WRITING_GETS = re.compile(r"/write/|/optimizer/(next|update|insert)")


def _is_read(request: Request) -> bool:
    if request.only_fetches:
        return not _WRITING_GETS.search(request.path)
    return request.method == "POST" and bool(_READING_POSTS.search(request.path))


SERVICE = Service("Comet", ("comet_ml",), _is_read)


def switch_off(comet: Any, folder: Path) -> None:
    require_parameter(comet.Experiment.__init__, "disabled")

    @around(comet.Experiment, "__init__")  # start() and ExistingExperiment come here too
    def init(original: Any, *args: Any, **kwargs: Any) -> None:
        original(**{**by_name(original, args, kwargs), "disabled": True})
        SERVICE.stands_in("its experiments are disabled", "disabled", "NotAlive", "'NoneType' object")
        SERVICE.stands_in("the server does not have this experiment", (args[0] if args else kwargs["self"]).id)

    @around(comet.Experiment, "log_artifact")
    def log_artifact(original: Any, experiment: Any, artifact: Any) -> Any:
        SERVICE.stands_in("the artifact was not uploaded", artifact.name)
        return artifact

    @around(comet.Experiment, "get_artifact")
    def get_artifact(original: Any, experiment: Any, *args: Any, **kwargs: Any) -> Any:
        return original(_Reader(comet, experiment), *args, **kwargs)

    supply(comet.Experiment, url=property(lambda experiment: f"{NO_ADDRESS}/{experiment.id}"))


class _Reader:
    """An experiment that is alive enough to read. It has no key, so the server notes no use of the artifact."""

    disabled, alive, id = False, True, None

    def __init__(self, comet: Any, experiment: Any) -> None:
        self._experiment = experiment
        try:
            self.rest_api_client = comet.API(api_key=experiment.api_key, cache=False)._client
        except (ValueError, OSError) as error:
            raise SERVICE.out_of_reach("reading an artifact", error) from error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experiment, name)
