"""Keep the processes of a distributed program in step, in failure as in success."""

import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise.checkpoint._errors import os_error
from leafwise.errors import LeafwiseValueError


def together(step: Callable[[], Any]) -> list[Any]:
    """What `step` returns on each process, by way of JSON.

    If it fails on one, it fails on all, so that none is left waiting for the others.
    """
    if jax.process_count() == 1:
        return [step()]
    try:
        result = step()
    except Exception as error:
        _gather({"error": str(error), "errno": getattr(error, "errno", None)})
        raise
    outcomes = _gather({"result": result})
    for index, outcome in enumerate(outcomes):
        if "error" in outcome:
            message, number = f"In process {index}: {outcome['error']}", outcome["errno"]
            raise LeafwiseValueError(message) if number is None else os_error(number, message)
    return [outcome["result"] for outcome in outcomes]


def _gather(message: Any) -> list[Any]:
    from jax.experimental.multihost_utils import process_allgather

    text = json.dumps(message).encode()
    longest = int(process_allgather(np.int32(len(text))).max())
    # Each length compiles a program, so there are few lengths.
    padded = np.frombuffer(text.ljust(1 << max(10, longest.bit_length())), np.uint8)
    return [json.loads(row.tobytes()) for row in process_allgather(padded)]
