"""Separate hosts on one machine, on a bridge with no route out. Needs root.

Each has network, process, mount and host-name namespaces of its own, with its own /tmp and home. No namespace has a
name, and each ends with the pipe that its first process reads, so nothing outlives the process that made them.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.processes import MIDSTRIDE, wait_for

TOOLS = ("unshare", "nsenter", "ip", "nft", "vde_switch", "wirefilter")
_NOT_INHERITED = re.compile(r"^(RAY_|TMP|PYTEST)|_PROXY$", re.IGNORECASE)
_PATH = os.environ["PATH"] + ":/usr/sbin:/sbin"


def obstacle():
    """Why there can be no hosts here, or None."""
    if os.geteuid() != 0:
        return "needs root, to make hosts out of namespaces"
    if missing := [tool for tool in TOOLS if not shutil.which(tool, path=_PATH)]:
        return f"needs {', '.join(missing)}: install iproute2, nftables, vde-switch and vde-wirefilter"
    if subprocess.run(
        ["unshare", "--net", "--mount", "--time", "--pid", "--fork", "true"], capture_output=True
    ).returncode:
        return "this kernel or container does not allow new namespaces"
    return None


class Host:
    """`disk` is what it sees as /tmp. Commands start in /tmp/home."""

    def __init__(self, name, disk, ip=None, clock_ahead_s=0):
        self.name, self.disk, self.ip, self.home = name, disk, ip, disk / "home"
        self.home.mkdir(parents=True)
        self._started = []
        installed = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[2]}
        kept = [(path, disk / path.relative_to("/tmp")) for path in sorted(installed) if path.is_relative_to("/tmp")]
        steps = [step for path, copy in kept for step in (["mkdir", "-p", copy], ["mount", "--rbind", path, copy])]
        names = {"hosts": f"127.0.0.1 localhost\n{ip or '127.0.0.1'} {name}\n", "resolv.conf": "nameserver 127.0.0.1\n"}
        for file, text in names.items():  # so that no look-up is aimed at this machine's name server
            (disk / file).write_text(text)
            steps.append(["mount", "--bind", disk / file, f"/etc/{file}"])
        steps += [["mount", "--rbind", disk, "/tmp"], ["hostname", name], ["ip", "link", "set", "lo", "up"]]
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + " && echo && read"
        spaces = ["--net", "--mount", "--uts", "--pid", "--time", f"--monotonic={clock_ahead_s}"]
        self._holder = subprocess.Popen(
            ["unshare", *spaces, "--fork", "--kill-child", "--mount-proc", "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": _PATH},
        )
        assert self._holder.stdout.readline(), f"could not make the host {name}"
        self.pid = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())

    def start(self, *command, log=None, env=None, **options):
        """Its output goes to the file `log` in the home folder."""
        inherited = {key: value for key, value in os.environ.items() if not _NOT_INHERITED.search(key)}
        environment = inherited | {"HOME": "/tmp/home", "PATH": _PATH} | (env or {})
        spaces = ["--net", "--mount", "--uts", "--pid", "--time", "--wdns=/tmp/home"]
        with (self.home / log if log else Path(os.devnull)).open("w") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "text": True} | options
            arguments = ["nsenter", f"--target={self.pid}", *spaces, *map(str, command)]
            self._started.append(subprocess.Popen(arguments, env=environment, **options))
        return self._started[-1]

    def run(self, *command, check=True, env=None):
        process = self.start(*command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        output, errors = process.communicate(timeout=400)
        assert not (check and process.returncode), errors
        return subprocess.CompletedProcess(command, process.returncode, output, errors)

    def read(self, name):
        path = self.home / name
        return path.read_text() if path.exists() else ""

    def summary(self, folder):
        return json.loads(
            self.read(f"{folder}/summary.json") or '{"status": "", "steps": 0, "samples": 0, "updates": 0}'
        )

    def drop(self, *rules):
        """Of the packets that come in, as nftables matches. They replace earlier rules."""
        added = "".join(f"; add rule inet faults in {rule} drop" for rule in rules)
        chain = "add chain inet faults in { type filter hook input priority 0; }"
        self.run("nft", f"add table inet faults; {chain}; flush chain inet faults in{added}")

    def drop_for(self, seconds, rule):
        """Beside the rules in force. The kernel ends it, so it lasts no longer on a busy machine."""
        timed = "add set inet faults brief { type nf_proto; flags timeout; }"
        element = f"add element inet faults brief {{ ipv4 timeout {round(seconds * 1000)}ms }}"
        self.run("nft", f"{timed}; add rule inet faults in meta nfproto @brief {rule} drop; {element}")

    def switch_off(self):
        """Kill all its processes at once, and take its address off the network."""
        self._holder.stdin.close()
        self._holder.stdout.close()
        self._holder.wait()
        for process in self._started:
            process.wait()


class Network:
    def __init__(self, folder):
        self._folder, self.hosts = folder, []
        self._hub = Host("hub", folder / "hub")
        self._hub.run("sh", "-c", "ip link add lan type bridge && ip link set lan up")

    def add(self, name, clock_ahead_s=0, delay_ms=0):
        """Its link takes `delay_ms` in each direction."""
        number = len(self.hosts) + 1
        host = Host(name, self._folder / name, f"10.77.0.{number}", clock_ahead_s)
        self.hosts.append(host)
        cable, a, b, bridge = f"v{number}", f"a{number}", f"b{number}", f"br{number}" if delay_ms else "lan"
        ends = [cable, "netns", str(self._hub.pid), "type", "veth", "peer", "name", "eth0", "netns", str(host.pid)]
        subprocess.run(["nsenter", f"--target={host.pid}", "--net", "ip", "link", "add", *ends], check=True)
        host.run("sh", "-c", f"ip address add {host.ip}/24 dev eth0 && ip link set eth0 up")
        if delay_ms:
            self._hub.run("sh", "-c", f"ip link add {bridge} up type bridge")
            for tap, master in ((a, bridge), (b, "lan")):
                self._hub.run("sh", "-c", f"ip tuntap add {tap} mode tap && ip link set {tap} master {master} up")
            beside_the_control_core = ["taskset", "-c", min(os.sched_getaffinity(0)), "nice", "-n", "-10"]
            self._hub.start(
                *beside_the_control_core, "vde_switch", "--daemon", "--hub", "--tap", a, "--sock", f"/tmp/{a}"
            )
            wait_for((self._hub.disk / a / "ctl").exists)
            delaying = f"sleep infinity | wirefilter -v /tmp/{a}:tap://{b} -d {delay_ms}"
            self._hub.start(*beside_the_control_core, "sh", "-c", delaying)
        self._hub.run("ip", "link", "set", cable, "master", bridge, "up")
        return host

    def close(self):
        for host in [*self.hosts, self._hub]:
            host.switch_off()


def start_head(host, *options, under=()):
    """Gives the cluster's address."""
    process = host.start(*under, *MIDSTRIDE, "head", host.ip, *options, log="head.log")
    wait_for(lambda: "The head is up" in host.read("head.log") or process.poll() is not None)
    assert process.poll() is None, host.read("head.log")
    return f"{host.ip}:6379"


def start_joining(host, head, *options, under=()):
    """Gives a function that waits until it has joined."""
    shutil.copytree(head.home / ".ray", host.home / ".ray", dirs_exist_ok=True)
    process = host.start(*under, *MIDSTRIDE, "join", head.ip, *options, log="join.log")

    def wait():
        wait_for(lambda: "Joined" in host.read("join.log") or process.poll() is not None)
        assert process.poll() is None, host.read("join.log")

    return wait


def interrupt(process):
    """Ctrl-C for what `Host.start` started, which is a child of the process that it gave."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(process.pid).children():
            child.send_signal(signal.SIGINT)


def cut(one, other, both_ways=True):
    """With `both_ways` False, only `other` stops hearing `one`."""
    other.drop(f"ip saddr {one.ip}")
    if both_ways:
        one.drop(f"ip saddr {other.ip}")


def heal(*hosts):
    for host in hosts:
        host.drop()


def lose(percent, one, other):
    for host, peer in ((one, other), (other, one)):
        host.drop(f"ip saddr {peer.ip} numgen random mod 100 < {percent}")
