"""The MLflow UI."""

from collections.abc import Callable
from urllib.parse import urlsplit

from rollbook.errors import RollbookError
from rollbook.publish import server
from rollbook.publish.publisher import Publisher
from rollbook.settings import Home, StrPath


def serve_ui(home: StrPath | None, port: int | None, announce: Callable[[str], object]) -> None:
    """Pass the link to our experiment to `announce`, and serve it until interrupted.

    If MLFLOW_TRACKING_URI names a server, there is nothing to start: the link leads there.
    """
    place = Home.locate(home)
    remote = urlsplit(place.tracking_uri or "")
    is_served = remote.scheme in ("http", "https")
    port = 0 if is_served else server.choose_port(port)
    with Publisher(place) as publisher:
        experiment_id = publisher.experiment_id()
    if is_served:
        address = remote._replace(netloc=remote.netloc.rpartition("@")[2])  # without a password
        announce(server.experiment_link(address.geturl(), experiment_id))
        return
    with server.running_server(place, port) as process:
        announce(server.experiment_link(f"http://{server.HOST}:{port}", experiment_id))
        process.wait()
    raise RollbookError(f"the MLflow server stopped by itself: see {server.log_path(place)}")
