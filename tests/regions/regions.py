"""Runs two regions in network namespaces, on a link with delay, and cuts that link.

Run it as root: python3 tests/regions/regions.py target/release/snapsync

The link is a pair of TUN devices whose packets this script carries, because not every kernel can
delay packets itself.
"""

import asyncio
import fcntl
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

ONE_WAY_DELAY_SECONDS = 0.04
PARTITION_SECONDS = 15
RECORDS = 50_000
HOME = f"snapsync-home-{os.getpid()}"
REMOTE = f"snapsync-remote-{os.getpid()}"
ADDRESSES = {HOME: "10.99.0.1", REMOTE: "10.99.0.2"}
EDGE_PORTS = [8091, 8092, 8093]
TOKEN = "a-test-token"

TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
MAX_PACKET_BYTES = 65_536


class Link:
    """Carries packets between the two namespaces, unless it is cut."""

    def __init__(self) -> None:
        self.is_cut = False
        self.carried_bytes = 0
        home = self.attach(HOME, "home")
        remote = self.attach(REMOTE, "remote")
        asyncio.get_running_loop().add_reader(home, self.carry, home, remote)
        asyncio.get_running_loop().add_reader(remote, self.carry, remote, home)

    @staticmethod
    def attach(namespace: str, side: str) -> int:
        name = f"{side}{os.getpid()}"
        device = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", name.encode(), IFF_TUN_WITHOUT_HEADER))
        ip(f"link set {name} netns {namespace}")
        ip(f"-n {namespace} address add {ADDRESSES[namespace]}/24 dev {name}")
        ip(f"-n {namespace} link set {name} up")
        ip(f"-n {namespace} link set lo up")
        return device

    def carry(self, source: int, target: int) -> None:
        packet = os.read(source, MAX_PACKET_BYTES)
        if not self.is_cut:
            self.carried_bytes += len(packet)
            asyncio.get_running_loop().call_later(ONE_WAY_DELAY_SECONDS, os.write, target, packet)


class Fleet:
    """Redis and two nodes at home, and two relays with three followers in the remote region."""

    def __init__(self, program: Path, cleanup: ExitStack) -> None:
        self.program = program
        self.cleanup = cleanup

    def spawn(self, namespace: str, command: str) -> None:
        process = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *command.split()], stdout=subprocess.DEVNULL
        )
        self.cleanup.callback(process.wait)
        self.cleanup.callback(process.kill)

    def start_node(self, namespace: str, name: str, flags: str) -> None:
        self.spawn(namespace, f"{self.program} node --name {name} --token {TOKEN} {flags}")

    def start(self) -> None:
        self.spawn(HOME, "redis-server --bind 127.0.0.1")
        hubs = [f"{ADDRESSES[HOME]}:{port}" for port in (8081, 8082)]
        relays = [f"127.0.0.1:{port}" for port in (8081, 8082)]
        to_hubs = " ".join(f"--upstream https://{hub}" for hub in hubs)
        for number, (hub, relay) in enumerate(zip(hubs, relays, strict=True)):
            self.start_node(
                HOME, f"hub-{number}", f"--listen {hub} --tls-cert cert.pem --tls-key key.pem"
            )
            self.start_node(REMOTE, f"relay-{number}", f"--listen {relay} {to_hubs} --ca cert.pem")
        for port in EDGE_PORTS:
            self.start_edge(port)

    def start_edge(self, port: int) -> None:
        to_relays = "--upstream http://127.0.0.1:8081 --upstream http://127.0.0.1:8082"
        self.start_node(REMOTE, f"edge-{port}", f"--listen 127.0.0.1:{port} {to_relays}")

    async def publish(self, revision: int, flags: str = "") -> None:
        rows = (
            f"{key},{revision if key % 100 == 0 else 0},{hash(str(key))}\n"
            for key in range(RECORDS)
        )
        Path("prices.csv").write_text("id,revision,noise\n" + "".join(rows))
        if (
            await run(HOME, f"{self.program} publish prices prices.csv --key id --json {flags}")
            is None
        ):
            sys.exit("the publish has failed")

    async def count_live_nodes(self) -> int:
        status = await run(HOME, f"{self.program} status --json")
        return sum(node["live"] for node in status["nodes"]) if status else 0


def ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


async def run(namespace: str, command: str) -> Any:
    """Returns the JSON that a command prints, or None if it fails."""
    process = await asyncio.create_subprocess_exec(
        "ip", "netns", "exec", namespace, *command.split(), stdout=subprocess.PIPE
    )
    output, _ = await process.communicate()
    return json.loads(output) if process.returncode == 0 else None


async def get(port: int, path: str) -> Any:
    return await run(
        REMOTE, f"curl --silent --fail --noproxy * --oauth2-bearer {TOKEN} 127.0.0.1:{port}{path}"
    )


async def all_serve(ports: list[int], revision: int) -> bool:
    records = [await get(port, "/v1/datasets/prices/records/0") for port in ports]
    return all(record and record["revision"] == str(revision) for record in records)


async def wait_until(what: str, condition: Callable[[], Awaitable[bool]]) -> None:
    started = time.monotonic()
    while not await condition():
        if time.monotonic() - started > 60:
            sys.exit(f"gave up waiting until {what}")
        await asyncio.sleep(0.05)
    print(f"{what} after {time.monotonic() - started:.2f} s")


async def check(fleet: Fleet, link: Link) -> None:
    async def all_report(count: int) -> bool:
        return await fleet.count_live_nodes() == count

    fleet.start()
    await wait_until("all seven nodes report", lambda: all_report(7))
    await fleet.publish(1, "--wait")
    print(f"the first version cost the link {link.carried_bytes:,} bytes")

    link.carried_bytes = 0
    await fleet.publish(2)
    await wait_until("the remote region serves a 1% change", lambda: all_serve(EDGE_PORTS, 2))
    print(f"it cost the link {link.carried_bytes:,} bytes")

    link.is_cut = True
    await fleet.publish(3)
    fleet.start_edge(8094)
    ports = [*EDGE_PORTS, 8094]
    await wait_until("a node has started in the partition", lambda: all_serve(ports, 2))
    await asyncio.sleep(PARTITION_SECONDS)
    for port in ports:
        version = await get(port, "/version")
        assert version["datasets"]["prices"]["age_seconds"] >= PARTITION_SECONDS, version
        assert "no upstream answers" in version["upstream_error"], version
        assert await get(port, "/ready")
    assert await all_serve(ports, 2)
    assert await all_report(2)

    link.is_cut = False
    await wait_until("the region has caught up", lambda: all_serve(ports, 3))
    await wait_until("all eight nodes report", lambda: all_report(8))


async def main() -> None:
    program = Path(sys.argv[1]).absolute()
    os.environ.update(SNAPSYNC_LOG="error", SNAPSYNC_REDIS="redis://127.0.0.1:6379")
    with ExitStack() as cleanup:
        os.chdir(cleanup.enter_context(tempfile.TemporaryDirectory()))
        for namespace in ADDRESSES:
            ip(f"netns add {namespace}")
            cleanup.callback(ip, f"netns delete {namespace}")
        make_certificate = (
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=hub -keyout key.pem -out cert.pem "
            f"-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{ADDRESSES[HOME]}"
        )
        subprocess.run(make_certificate.split(), check=True, capture_output=True)
        await check(Fleet(program, cleanup), Link())


if __name__ == "__main__":
    asyncio.run(main())
