import time
from pathlib import Path

import click

from bookcast_core.freshness import SECOND
from bookcast_core.transport.address import HANDLER_DEFAULT, Address
from bookcast_core.transport.sockets import SocketNetwork
from bookcast_ops import Failure
from bookcast_ops.commands.options import FILE, Finite, key_option, upstream_option
from bookcast_ops.monitor import probe
from bookcast_ops.record.recorder import Recorder, Rotation
from bookcast_ops.runtime import runner


@click.command("record")
@click.argument("folder", type=FILE, metavar="DIR")
@upstream_option(default=[HANDLER_DEFAULT])
@click.option("--segment-bytes", type=click.IntRange(1024), default=Rotation().bytes, help="Rotate at this size.")
@click.option("--segment-seconds", type=Finite(1, 1e7), default=Rotation().age_ns // SECOND, help="Or at this age.")
@key_option
def command(folder: Path, upstreams: tuple[Address, ...], segment_bytes: int, segment_seconds: float) -> None:
    """Archive feeds to DIR, until stopped. Run it again and it goes on from where it got to."""
    stop, network = runner.StopFlag(), SocketNetwork(probe.KEY.get())
    rotation = Rotation(segment_bytes, round(segment_seconds * SECOND))
    try:
        recorder = Recorder(network, list(dict.fromkeys(upstreams)), runner.new_id(), folder, rotation, time.time_ns)
        while not stop.count:
            network.wait(recorder.turn())
        recorder.close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) and folder.is_file() else error.strerror
        raise Failure(f"cannot write to {folder}: {cause}") from None
