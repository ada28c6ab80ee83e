"""Cheaper calls into Python from XLA's threads."""

import ctypes
import threading

_thread = threading.local()


def keep_state() -> None:
    """Let this thread keep its Python state after the current call from C++ returns.

    CPython otherwise builds one for each call, and maps and unmaps its stack, which costs about
    as much as a cheap environment's step. It keeps a state while any claim on it is unreleased.
    """
    if not hasattr(_thread, "is_kept"):
        ctypes.pythonapi.PyGILState_Ensure()
        _thread.is_kept = True
