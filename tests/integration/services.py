"""Starts a real Redis or Prometheus of the test's own, on a free loopback port."""

import contextlib
import functools
import json
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request

from tests.integration.servers import HERE, free_port, wait_until


@functools.cache
def program(name):
    folders = subprocess.check_output([HERE / "envs" / "services.sh"], text=True).strip()
    return shutil.which(name, path=folders)


def promtool(*arguments, text=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


class Service(contextlib.AbstractContextManager):
    def __init__(self, folder, port, command):
        self.folder, self.port, self._command = folder, port, [str(word) for word in command]
        self.start()

    def start(self):
        log = self.folder / f"{type(self).__name__.lower()}.log"
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT
            )
        try:
            wait_until(self._listens, 60, log.read_text)
        except BaseException:
            self.kill()
            raise

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __exit__(self, *_):
        self.kill()

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class Redis(Service):
    def __init__(self, folder, *options, tls=False):
        port = free_port()
        ports = ("--port", 0, "--tls-port", port) if tls else ("--port", port)
        self.uri = f"redis://127.0.0.1:{port}/0"
        command = [program("redis-server"), "--bind", "127.0.0.1", "--save", "", *ports, *options]
        super().__init__(folder, port, command)


class Prometheus(Service):
    def __init__(self, folder, target_url, rules):
        port = free_port()
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [
                {"job_name": "daemon", "static_configs": [{"targets": [target_url[7:]]}]}
            ],
        }
        (folder / "prometheus.yml").write_text(json.dumps(config))
        command = [program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"]
        command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        super().__init__(folder, port, command)

    def query(self, expression):
        """The series of an instant query; none while the server is still starting."""
        query = urllib.parse.urlencode({"query": expression})
        try:
            with urllib.request.urlopen(f"http://127.0.0.1:{self.port}/api/v1/query?{query}") as r:
                return json.load(r)["data"]["result"]
        except urllib.error.HTTPError as error:
            assert error.code == 503, f"{expression}: {error.read().decode()}"
            return []
