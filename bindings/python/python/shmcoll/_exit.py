"""Interpreter exit with requests in flight."""

import atexit
import sys

from shmcoll._native import abandon_requests


@atexit.register
def _abandon_requests_after_uncaught_exception() -> None:
    """The peers may be waiting for something else from this rank, and learn of its failure only if it exits."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        abandon_requests()
