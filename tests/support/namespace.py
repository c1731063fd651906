"""A network namespace with only loopback, for programs that would contact their makers' hosts."""

import subprocess


class Namespace:
    """A new network namespace. Whatever was started in it is killed when it is closed."""

    def __init__(self):
        script = "ip link set lo up && ip -brief link && echo ready && read -r"
        self._holder = subprocess.Popen(
            ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc", "bash", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        links = [self._holder.stdout.readline().partition(" ")[0] for _ in range(2)]
        assert links == ["lo", "ready\n"], "there is no namespace that has only loopback"
        folder = f"/proc/{self._holder.pid}/ns"
        kinds = {"user": "user", "net": "net", "mount": "mnt", "pid": "pid_for_children"}
        flags = [f"--{kind}={folder}/{name}" for kind, name in kinds.items()]
        self._enter = ["nsenter", "--preserve-credentials", *flags]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._holder.communicate()

    def command(self, folder, *program):
        """The command that runs a program in the namespace, in that working folder."""
        return [*self._enter, f"--wdns={folder}", *map(str, program)]
