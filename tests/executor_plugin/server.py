"""A stand-in PBS server, and Snakemake controllers that talk to it through the shipped profile."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Text that breaks a shell command unless it is quoted. If a shell expands it, a file `hit` appears.
AWKWARD = "a 'b' \"c\" $(touch hit) `touch hit` {d} $HOME;\\n:%j"
PATIENCE = 240  # seconds before a test gives up waiting


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)


class Server:
    def __init__(self, folder):
        self.state, self.home = folder / "server", folder / "home"
        self.work = folder / AWKWARD
        for made in (self.state / "bin", self.home, self.work):
            made.mkdir(parents=True)
        (self.state / "calls").touch()
        standin = [sys.executable, "-IS", str(Path(__file__).with_name("standin.py"))]
        for name in ("qsub", "qstat", "qdel"):
            command = shlex.join([*standin, str(self.state), name])
            (self.state / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (self.state / "bin" / name).chmod(0o755)
        self.profile = ROOT / "profiles/pbs"
        self.poll_seconds = 0.02
        self.controllers = []
        self.plan()

    def plan(self, history=False, torque=False, **outcomes):
        (self.state / "plan.json").write_text(
            json.dumps({"history": history, "torque": torque, "outcomes": outcomes})
        )

    def start(self, *arguments):
        command = [sys.executable, "-m", "snakemake", "--profile", self.profile]
        path = f"{self.state / 'bin'}{os.pathsep}{os.environ['PATH']}"
        with (self.state / "printed").open("w") as printed:
            controller = subprocess.Popen(
                [*command, "--pbs-poll-seconds", str(self.poll_seconds), *arguments],
                cwd=self.work,
                env=os.environ | {"PATH": path, "HOME": str(self.home)},
                stdout=printed,
                stderr=subprocess.STDOUT,
                umask=0o027,
                # A shell's background jobs inherit an ignored SIGINT.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.controllers.append(controller)
        return controller

    def run(self, *arguments):
        return self.start(*arguments).wait(PATIENCE)

    @property
    def printed(self):
        return (self.state / "printed").read_text()

    def calls(self, command):
        lines = (self.state / "calls").read_text().split("\n")[:-1]
        return [call[1:] for call in map(json.loads, lines) if call[0] == command]

    def requests(self, rule):
        """The value of `qsub -l` in each submission of a rule."""
        own = [call for call in self.calls("qsub") if call[1].rpartition("-")[0] == rule]
        return [call[call.index("-l") + 1] for call in own]

    def live(self):
        """The ids of the jobs that are queued or running."""
        jobs = {path.stem: json.loads(path.read_text()) for path in self.state.glob("*.job")}
        return {f"{number}.head" for number, job in jobs.items() if job["job_state"] not in "FM"}

    def stop(self):
        for controller in self.controllers:
            controller.kill()
            controller.wait()
        for pid in self.state.glob("*.pid"):
            with contextlib.suppress(OSError, ValueError):
                os.killpg(int(pid.read_text()), signal.SIGKILL)
