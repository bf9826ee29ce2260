"""Hosts as processes, each in a network namespace of its own, with a bridge between them."""

import contextlib
import os
import socket
import subprocess
import sys

import pytest

from tests.language.support import SMALL, client_of
from tests.processes import Daemon, Process, get, wait_for

HOSTS = 4
COORDINATOR = "192.0.2.1:7000"


def address(index):
    return f"192.0.2.{index + 1}"


def _run(*command):
    return subprocess.run([*map(str, command)], check=True, capture_output=True, text=True).stdout


class Host(Daemon):
    def __init__(self, index, inside, *arguments, **options):
        self.index, self.inside = index, inside
        Process.__init__(
            self, [*inside, sys.executable, "-m", "tests.hosts.command", *arguments], **options
        )

    @property
    def url(self):
        return f"http://{address(self.index)}:9401"

    def is_ready(self):
        assert self.popen.poll() is None, self.output[-4000:]
        with contextlib.suppress(OSError):
            return get(f"{self.url}/readyz")[0] == 200

    def bytes_read(self):
        """From files. What comes through a socket is not counted."""
        with open(f"/proc/{self.popen.pid}/io") as counts:
            return int(counts.readline().split()[1])

    def listens_on(self):
        lines = _run(*self.inside[:4], "ss", "--listening", "--tcp", "--udp", "-nH").splitlines()
        addresses = {line.split()[4].rpartition(":")[0] for line in lines}
        return {each.strip("[]").removeprefix("::ffff:") for each in addresses}


class Server:
    url = f"http://{address(0)}:8501"


@pytest.fixture(scope="session")
def namespaces():
    """For each host, the start of a command that runs in its namespace."""
    assert socket.if_nameindex() == [(1, "lo")], "run these with make test-hosts"
    _run("ip", "link", "add", "name", "bridge0", "up", "type", "bridge")
    _run("ip", "address", "add", "192.0.2.254/24", "dev", "bridge0")
    with contextlib.ExitStack() as stack:
        found = []
        for index in range(HOSTS):
            command = "unshare", "--net", "sh", "-c", "echo up && exec sleep infinity"
            (holder := stack.enter_context(Process(command))).expect("up")
            inside, port = ["nsenter", "--net", "--target", holder.popen.pid], f"port{index}"
            pair = "type", "veth", "peer", "name", "eth0", "netns", holder.popen.pid
            _run("ip", "link", "add", "name", port, "up", "master", "bridge0", *pair)
            _run(*inside, "ip", "address", "add", f"{address(index)}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _run(*inside, "ip", "link", "set", device, "up")
            found.append(inside)
        yield found


@pytest.fixture
def start(namespaces):
    """Starts a command on some hosts. `mounts` has what a host sees in place of a directory."""
    started = []
    with contextlib.ExitStack() as stack:

        def start(count, *arguments, chips=1, mounts=None, stdout_of_host_0=None, **options):
            hosts = []
            for index, inside in enumerate(namespaces[:count]):
                if index in (mounts or {}):
                    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
                    inside = [
                        *inside,
                        "unshare",
                        "--mount",
                        "sh",
                        "-c",
                        script,
                        "-",
                        *mounts[index],
                    ]
                if stdout_of_host_0 and not index:
                    inside = [*inside, "sh", "-c", 'exec "$@" > "$0"', stdout_of_host_0]
                flags = f"--coordinator={COORDINATOR}", f"--num_hosts={count}"
                flags += f"--host_index={index}", f"--host={address(index)}", "--metrics_port=9401"
                flags += "--device=cpu", "--heartbeat_interval=1"
                environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(chips)}
                host = Host(index, inside, *arguments, *SMALL, *flags, env=environment, **options)
                hosts.append(stack.enter_context(host))
            started.extend(hosts)
            return hosts

        yield start
        # pytest shows this if the test has failed.
        for host in started:
            print(f"--- host {host.index}", host.output[-4000:], sep="\n")


@pytest.fixture
def serve(start):
    """Gives the hosts of a server once it is ready, and a client of it."""

    def serve(count, run, *flags, **options):
        hosts = start(
            count,
            "serve",
            f"--ckpt_dir={run}",
            "--port=-1",
            "--drain_timeout=240",
            *flags,
            **options,
        )
        wait_for(lambda: all(map(Host.is_ready, hosts)), "the hosts to be ready", 600)
        return hosts, client_of(Server)

    return serve
