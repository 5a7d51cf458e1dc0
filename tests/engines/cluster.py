"""A real Redis Cluster on loopback."""

import contextlib
import socket
import subprocess

from daemons import DIE_WITH_PARENT, wait_until

_NR_SLOTS = 16384


def _reserve_port(stack):
    """A socket that is bound, but does not listen, keeps the kernel from giving the port away."""
    holder = stack.enter_context(socket.socket())
    holder.bind(("127.0.0.1", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return holder.getsockname()[1]


class Node:
    def __init__(self, folder, port, bus_port):
        self.port, self.bus_port = port, bus_port
        command = [*DIE_WITH_PARENT, "redis-server", "--bind", "127.0.0.1", "--save", ""]
        command += ["--port", port, "--cluster-port", bus_port, "--cluster-enabled", "yes"]
        command += ["--cluster-config-file", f"{port}.conf", "--logfile", f"{port}.log"]
        self.process = subprocess.Popen([str(x) for x in command], cwd=folder)

    def ask(self, *words):
        command = ["redis-cli", "-h", "127.0.0.1", "-p", self.port, *words]
        return subprocess.run([str(x) for x in command], capture_output=True, text=True).stdout

    def nr_blocks(self):
        return len(self.ask("KEYS", "kvp1:*:b:*").split())

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def redis_cluster(folder, nr_nodes=3):
    """Gives the nodes once they agree."""
    nodes = []
    with contextlib.ExitStack() as stack:
        for index in range(nr_nodes):
            node = Node(folder, _reserve_port(stack), _reserve_port(stack))
            stack.callback(node.kill)
            wait_until(lambda node=node: "PONG" in node.ask("PING"), "redis-server to listen")
            first, end = (_NR_SLOTS * at // nr_nodes for at in (index, index + 1))
            assert "OK" in node.ask("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
            for peer in nodes:
                assert "OK" in node.ask("CLUSTER", "MEET", "127.0.0.1", peer.port, peer.bus_port)
            nodes.append(node)
        wait_until(
            lambda: all("cluster_state:ok" in node.ask("CLUSTER", "INFO") for node in nodes),
            "the cluster to form",
        )
        yield nodes
