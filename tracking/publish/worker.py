"""The publisher's process: one JSON request a line in, one answer a line out."""

import gc
import json
import os
import sys

from tracking.errors import first_line


def main() -> None:
    # MLflow prints links and hints, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Importing MLflow makes a million objects and no garbage; collecting would only slow it.
    gc.disable()
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        # MLflow loads these for its datasets if it can, which takes a second, and does without
        # them as mlflow-skinny. Another server's plug-ins might not, so only for our own.
        sys.modules.update(dict.fromkeys(["pandas", "scipy"]))  # type: ignore[arg-type]
    from tracking.publish.client import Experiment

    experiment, failure = None, None
    for line in sys.stdin:
        call, arguments = json.loads(line)
        try:
            if call == "connect":
                experiment = Experiment(*arguments)
                gc.freeze()
                gc.enable()
                continue
            answer = failure or {"result": getattr(experiment, call)(*arguments)}
        except Exception as error:
            answer = {"error": first_line(error)}
            if call == "connect":
                failure = answer
                continue
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # unloading MLflow takes time, and nothing is left to save


if __name__ == "__main__":
    main()
