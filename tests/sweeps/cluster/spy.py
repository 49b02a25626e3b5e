"""Copied as sitecustomize.py, so that it runs in every Python process of a sweep.

It notes each process, and blocks and notes any attempt to reach or look up an address that is not this machine's.
"""

import ipaddress
import os
import socket
import sys


def note(text):
    with open(os.environ["SPY_LOG"], "a") as file:
        file.write(f"{text}\n")


def is_local(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        note(f"outside {host} {sys.argv[0]}")
        raise ConnectionRefusedError(f"blocked by the test: {host}")


note(f"process {os.getpid()}")
sys.addaudithook(watch)
