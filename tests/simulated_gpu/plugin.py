"""Where pytest runs the tests that are marked ``gpu``.

On a machine with a GPU they run on it. Elsewhere each is handed to a second pytest, which runs on the simulated device.
"""

import argparse
import contextlib
import multiprocessing
import multiprocessing.connection
import os
import subprocess
import sys
import tempfile

import pytest
import torch
from _pytest.runner import runtestprotocol

from . import environment, failing_on_faults, is_active, obstacle, selection


def add_options(parser):
    parser.addoption("--rehearse", action="store_true", help="without a GPU, run the GPU tests that a CPU can run")
    parser.addoption("--serve-on", type=int, help=argparse.SUPPRESS)


def for_this_process(config):
    if is_active():
        return Simulating() if config.option.serve_on is None else Serving(config.option.serve_on)
    if torch.cuda.is_available():
        return object()
    if config.option.rehearse:
        return Skipping("needs a GPU", but_rehearses=True)
    if reason := obstacle():
        return Skipping(f"needs a GPU, and none can be simulated: {reason}")
    return Forwarding(config)


def _gpu_tests(items):
    return [item for item in items if item.get_closest_marker("gpu")]


class Skipping:
    def __init__(self, reason, but_rehearses=False):
        self._reason = reason
        self._rehearses = but_rehearses

    def pytest_collection_modifyitems(self, items):
        for item in _gpu_tests(items):
            if not (self._rehearses and item.get_closest_marker("gpu").kwargs.get("rehearses")):
                item.add_marker(pytest.mark.skip(self._reason))


class Simulating:
    @pytest.hookimpl(tryfirst=True)  # before -m reads the marks
    def pytest_collection_modifyitems(self, items):
        for item in _gpu_tests(items):
            if reason := selection.reason_to_skip(item.nodeid):
                item.add_marker(pytest.mark.skip(f"needs a real GPU: {reason}"))
            if not selection.is_quick(item.nodeid):
                item.add_marker(pytest.mark.slow)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self):
        with failing_on_faults():
            return (yield)


class Serving(Simulating):
    """The second pytest. It runs the tests that it is sent, and answers with each one's outcome."""

    def __init__(self, descriptor):
        self._pipe = multiprocessing.connection.Connection(descriptor)

    def pytest_runtestloop(self, session):
        items = {item.nodeid: item for item in session.items}
        while name := self._pipe.recv():
            reports = runtestprotocol(items[name], log=False, nextitem=session)  # the pool of ranks stays
            report = next((report for report in reports if not report.passed), reports[-1])
            text = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else report.longreprtext
            self._pipe.send((report.outcome, text, reports[-1].capstdout + reports[-1].capstderr))
        return True


class Forwarding(Simulating):
    def __init__(self, config):
        self._config = config
        self._server = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem):
        if not pyfuncitem.get_closest_marker("gpu"):
            return None
        if self._server is None:
            self._start({str(item.path) for item in _gpu_tests(pyfuncitem.session.items)})
        try:
            self._pipe.send(pyfuncitem.nodeid)
            outcome, text, printed = self._pipe.recv()
        except (EOFError, ConnectionError):
            outcome, text, printed = "failed", "The process on the simulated GPU ended", self._stop()
        print(printed, end="")
        if outcome == "skipped":
            pytest.skip(text)
        if outcome == "failed":
            pytest.fail(text, pytrace=False)
        return True

    def pytest_sessionfinish(self):
        if self._server is not None:
            self._stop()

    def _start(self, files):
        self._pipe, theirs = multiprocessing.Pipe()
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115  it is closed with the server
        options = [f"--serve-on={theirs.fileno()}", f"--patience={self._config.option.patience}", "-pno:cacheprovider"]
        variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        self._server = subprocess.Popen(
            [sys.executable, "-m", "pytest", *options, *sorted(files)],
            env=variables | environment(),
            cwd=self._config.rootpath,
            pass_fds=[theirs.fileno()],
            stdout=self._log,
            stderr=self._log,
        )
        theirs.close()

    def _stop(self):
        """Returns what the server has printed."""
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._pipe.close()
        try:
            self._server.wait(30)
        except subprocess.TimeoutExpired:
            self._server.kill()
        self._server = None
        with self._log as log:
            log.seek(0)
            return log.read()
