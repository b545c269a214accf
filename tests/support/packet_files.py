"""Writes packets as a capture file."""

import gzip

import dpkt

from bookcast_core.freshness import SECOND
from support.multicast_rig import NOON

DESTINATIONS = [bytes([239, 255, 0, 1]), bytes([239, 255, 0, 2]), bytes([10, 0, 0, 1])]


def write(path, datagrams, writer=dpkt.pcap.Writer):
    with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "wb") as file:
        out = writer(file, snaplen=65535)
        out.writepkt(bytes(dpkt.ethernet.Ethernet(type=0x806, data=dpkt.arp.ARP())), NOON / SECOND)
        for ts, index, payload in [(NOON, 2, b"other traffic"), *datagrams]:
            udp = dpkt.udp.UDP(dport=9000, ulen=8 + len(payload), data=payload)
            out.writepkt(
                bytes(dpkt.ethernet.Ethernet(data=dpkt.ip.IP(dst=DESTINATIONS[index], p=17, data=udp))), ts / 1e9
            )
    return path
