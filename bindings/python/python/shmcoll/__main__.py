"""The `shmcoll` command."""

import signal
import sys

from shmcoll._native import run_command


def main() -> int:
    # The ranks would inherit Python's dispositions for these signals.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(sys.argv)


if __name__ == "__main__":
    sys.exit(main())
