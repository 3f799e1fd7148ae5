"""A kind of remote that the product does not have: a log of records in topics, which is really a file.

It has what real kinds may need: keys of its own, one that replaces a shared key, two templates, several hosts in a URL
and an optional library. Run as a module, it is the command line with this kind in the list.
"""

import json
from dataclasses import dataclass

from adapters.kinds import KINDS
from adapters.link.contract import Delivery, DestinationInfo, EndLocation, SourceInfo
from adapters.link.descriptor import Extra, Fault, Guarantee, RemoteKind, Routing, UrlPath, UrlScheme
from adapters.link.keys import OneOf, Options, ValueType, WholeNumber, key
from broker.model.message import Message


@dataclass(frozen=True)
class LogOptions(Options):
    file: str = key(str, "Where the records go.", "")
    sasl: str = key(OneOf({"plain": "plain", "scram": "scram"}), "How to log in.", "plain")
    token: str | None = key(ValueType.NAME, "A secret.", is_secret=True)


@dataclass(frozen=True)
class LogSourceOptions(Options):
    topic: tuple[str, ...] = key(ValueType.ADDRESS, "The log's topics.", (), is_list=True)
    group: str = key(ValueType.NAME, "The readers that share them.", "crossdock")


@dataclass(frozen=True)
class LogDestinationOptions(Options):
    topic: str = key(ValueType.ADDRESS_TEMPLATE, "The log's topic.", "")
    record_key: str = key(ValueType.KEY_TEMPLATE, "The record's key.", "")
    copies: int = key(WholeNumber(5), "How often a record is stored.", 1)
    compress: bool = key(ValueType.SWITCH, "Packs the records.", False)


class LogKind(RemoteKind):
    name = "log"
    label = title = "Log"
    noun = "a log"
    guarantees = (Guarantee("Log", "At least once", "At least once"),)
    extra = Extra("json", "log")
    schemes = (UrlScheme("log", 9000, "logs", 9001),)
    url_path = UrlPath.NONE
    has_host_list = True
    routing = Routing.ADDRESSES
    source_keys = ("start",)
    destination_keys = ()
    remote_options = LogOptions
    source_options = LogSourceOptions
    destination_options = LogDestinationOptions
    connector = f"{__name__}:LogConnector"

    def check_remote(self, remote, written):
        if LogOptions.of(remote).sasl == "scram" and written.lacks("token"):
            yield Fault("`scram` needs a `token`", "sasl")

    def collects(self, source):
        return True


class LogConnector:
    def __init__(self, remote, local_site):
        self.remote = remote

    def source(self, spec):
        return LogSource(self.remote, spec)

    def destination(self, spec):
        return LogDestination(self.remote, spec)

    async def close(self):
        pass


class LogEnd:
    def __init__(self, remote, spec):
        self.remote, self.spec = remote, spec

    def close(self):
        pass


class LogSource(LogEnd):
    """Each topic has one record, which tells how it was asked for."""

    async def open(self, listener):
        options = LogSourceOptions.of(self.spec)
        body = f"{options.group} from {self.spec.start.at.value}".encode()
        self.listener = listener
        self.waiting = [Delivery(n, Message("", topic.encode(), body)) for n, topic in enumerate(options.topic)]
        return SourceInfo(EndLocation(self.remote.name, exchange=None))

    def set_credit(self, window):
        if window and self.waiting:
            deliveries, self.waiting = self.waiting, []
            self.listener.arrived(deliveries)

    def settle(self, serials):
        pass

    def report(self):
        return None


class LogDestination(LogEnd):
    async def open(self, listener, store, unsettled):
        self.listener = listener
        return DestinationInfo(EndLocation(self.remote.name, exchange=None))

    def send(self, deliveries):
        hosts, copies = [url.address for url in self.remote.urls], LogDestinationOptions.of(self.spec).copies
        with open(LogOptions.of(self.remote).file, "a") as file:
            for each in deliveries:
                record = [each.address.decode(), each.message.key.decode(), bytes(each.message.body).decode()]
                print(json.dumps([*record, hosts, copies]), file=file)
        self.listener.answered([each.serial for each in deliveries])


LOG = LogKind()

if __name__ == "__main__":
    from gateway.cli.main import main

    KINDS.append(LOG)
    main()
