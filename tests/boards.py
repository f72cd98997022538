"""A real sshd on loopback, and behind it a plain Linux box or a Jetson made of stand-ins."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

STAND_INS = Path(__file__).parent / "stand_ins"
PYTHON38 = Path(__file__).parents[1] / ".venv" / "python38" / "bin" / "python"
SYSTEM_FILES = {
    "proc/device-tree/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "sys/class/devfreq/17000000.ga10b/min_freq": "306000000",
    "sys/class/devfreq/17000000.ga10b/max_freq": "624750000",
    "sys/class/devfreq/15340000.vic/min_freq": "115200000",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_min_freq": "1510400",
    "sys/devices/system/cpu/cpu0/cpufreq/scaling_max_freq": "1510400",
    "sys/class/thermal/thermal_zone0/type": "cpu-thermal",
    "sys/class/thermal/thermal_zone0/temp": "47500",
    "sys/class/thermal/thermal_zone1/type": "PMIC-Die",
    "sys/class/thermal/thermal_zone1/temp": "100000",
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Device:
    """Its environment applies to each command that is run on it, directly or through ssh."""

    def __init__(self, folder):
        self.folder, self.cache = folder, folder / "cache"
        python = PYTHON38 if PYTHON38.exists() else sys.executable
        write_files(folder, {"bin/python3": f'#!/bin/sh\nexec {python} "$@"', "events": ""})
        (folder / "bin" / "python3").chmod(0o755)
        self.environment = {}
        self.set(PATH=f"{folder}/bin:/usr/bin:/bin", VITEDGE_CACHE=self.cache)

    def set(self, **variables):
        self.environment |= {name: str(value) for name, value in variables.items()}
        lines = [f"export {name}={shlex.quote(text)}\n" for name, text in self.environment.items()]
        (self.folder / "environment").write_text("".join(lines))

    def become_jetson(self, captures, driver):
        release = (captures / "nv_tegra_release_r35.txt").read_text()
        write_files(self.folder / "root", SYSTEM_FILES | {"etc/nv_tegra_release": release})
        self.set(
            PATH=f"{self.folder}/bin:{STAND_INS}/bin:/usr/bin:/bin",
            PYTHONPATH=STAND_INS / "python",
            LD_LIBRARY_PATH=driver.parent,
            VITEDGE_HOST_ROOT=self.folder / "root",
            CAPTURES=captures,
            EVENTS=self.folder / "events",
            GPU_NAME="Orin",
            GPU_SM=87,
            TRT_VERSION="10.3.0",
            POWER_MODE="15W",
            TEGRASTATS="tegrastats_orin_nano_jp6.txt",
        )

    def python(self, *arguments, cwd=None):
        command = [self.folder / "bin" / "python3", *arguments]
        return subprocess.run(
            command, env=self.environment, cwd=cwd, capture_output=True, text=True
        )

    def events(self, kind):
        lines = (self.folder / "events").read_text().splitlines()
        return [event for event in map(json.loads, lines) if kind in event]


class Server:
    """`ssh board` reaches it. `stranger` is the same server, with its host key unknown."""

    def __init__(self, folder):
        self.folder, self.port = folder, free_port()
        for key in ("host", "user"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / key], check=True
            )
        login = (
            f'#!/bin/sh\necho "$SSH_ORIGINAL_COMMAND" >> {folder}/commands\nprintf Welcome\n'
            f"echo $PPID > {folder}/session\n. {folder}/device/environment\n"
            'exec sh -c "$SSH_ORIGINAL_COMMAND"'
        )
        files = {
            "login": login,
            "authorized": f'command="exec {folder}/login" {(folder / "user.pub").read_text()}',
            "known": f"board {(folder / 'host.pub').read_text()}",
            "sshd_config": f"ListenAddress 127.0.0.1:{self.port}\nHostKey {folder}/host\n"
            f"AuthorizedKeysFile {folder}/authorized\nPidFile none\nStrictModes no\nUsePAM no\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n",
            "config": f"Host off\n Port {free_port()}\nHost board\n HostKeyAlias board\n"
            f"Host *\n HostName 127.0.0.1\n Port {self.port}\n User {getpass.getuser()}\n"
            f" IdentityFile {folder}/user\n UserKnownHostsFile {folder}/known\n BatchMode yes\n",
            # ssh finds its config by the account's home folder, which a test must not touch.
            "bin/ssh": f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"',
        }
        write_files(folder, files)
        for program in ("login", "bin/ssh"):
            (folder / program).chmod(0o755)

    @contextmanager
    def running(self):
        sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin") or pytest.skip("needs sshd")
        if os.getuid() == 0:
            os.makedirs("/run/sshd", exist_ok=True)  # as root, sshd insists on it
        command = [sshd, "-D", "-E", self.folder / "log", "-f", self.folder / "sshd_config"]
        with subprocess.Popen(command) as process:
            while not self._is_listening():
                assert process.poll() is None, (self.folder / "log").read_text()
                time.sleep(0.05)
            yield self
            process.terminate()

    def serve(self, device):
        (self.folder / "device").unlink(missing_ok=True)
        (self.folder / "device").symlink_to(device.folder)
        (self.folder / "commands").write_text("")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
