"""Runs `guard-telemetry serve` on a free loopback port."""

import contextlib
import re
import subprocess
import sys
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from tests.integration.servers import wait_until


class Daemon(contextlib.AbstractContextManager):
    def __init__(self, uri, *options):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = ["-m", "guard_telemetry", "serve", "--uri", uri, "--port", "0", *options]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen([sys.executable, *command], stderr=log)
        try:
            self.url = wait_until(lambda: re.search(r"url=(\S+)", self.log), 60, lambda: self.log)[
                1
            ]
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    @property
    def log(self):
        return self._log.read_text()

    def get(self, path, method="GET"):
        request = urllib.request.Request(self.url + path, method=method)
        try:
            with urllib.request.urlopen(request, timeout=30) as response:
                return response.status, response.read().decode()
        except urllib.error.HTTPError as error:
            return error.code, error.read().decode()
