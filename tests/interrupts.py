"""Ctrl-C at a chosen moment."""

import sys


def interrupted(function, at):
    """Call a function, raising KeyboardInterrupt before the line of Python numbered `at`. Returns whether it did."""
    lines = 0

    def on_event(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        if lines > at:
            raise KeyboardInterrupt  # This also turns the tracing off.
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_event)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False
