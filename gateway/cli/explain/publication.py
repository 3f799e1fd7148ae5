"""A message's path through one vhost.

The router's targets give the branches. The message is then really published, and what each queue got decides which of
them hold.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import count, takewhile
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from adapters.kinds import kind_of
from adapters.link.contract import Delivery
from adapters.link.specs import USUAL_PRIORITY
from adapters.site.remote.descriptor import SiteOptions
from broker.inspect import routing, views
from broker.inspect.views import ExchangeView
from broker.model.federation import has_passed
from broker.model.header_match import headers_match
from broker.model.message import FederationHeader, Message
from broker.model.names import SITE_BUFFERS
from broker.model.properties import properties_of
from broker.model.settings import QUORUM, TOPIC_EXCHANGE, Binding, ExchangeType, KeepDelivered
from broker.model.topic_syntax import ONE, REST, swap_separators
from broker.model.topics import TopicTrie, steps_of, words_of
from gateway.cli.explain.network import Flow, Network, SimulatedSite
from gateway.cli.explain.steps import PathStep, StepKind, StepResult, text_of
from gateway.links.plan import remotes_of
from gateway.routes.model import Shovel
from gateway.routes.problems import did_you_mean
from gateway.routes.units import duration, exact_size

_serials: Final = count(1 << 40)  # beyond those that the sites give out


class Crossing(NamedTuple):
    """A message that a link has yet to carry."""

    step: PathStep
    flow: Flow
    delivery: Delivery


class MissedBinding(NamedTuple):
    """A binding, or a link's pattern, that did not match."""

    owner: str
    key: bytes = b""
    is_pattern: bool = True
    headers: Mapping[str, Any] | None = None


class Publication:
    """One message that is published in one vhost. Call `draw` before the core gets it, and `conclude` after."""

    def __init__(self, network: Network, site: SimulatedSite, vhost: str, message: Message) -> None:
        self._network = network
        self._site = site
        self._broker = site.broker
        self._vhost = vhost
        self._message = message
        self._serial = next(_serials)
        self._filled: dict[str, tuple[PathStep, int, Flow | None]] = {}  # by queue, with its length before
        self._unwanted: list[tuple[PathStep, Flow]] = []
        self._is_retained = False

    def draw(self, exchange: str | None, queue: str | None, parent: PathStep | None) -> PathStep:
        adopt: Callable[[PathStep], PathStep] = parent.add if parent else lambda step: step
        if exchange is None:
            return adopt(self._queue_step(queue or "", ""))
        root = adopt(self._step(StepKind.EXCHANGE, exchange))
        if (start := views.exchange(self._broker, self._vhost, exchange)) is None:
            return root
        self._is_retained = self._message.retain and exchange == TOPIC_EXCHANGE
        steps = {exchange: root}
        waiting = [start]
        for current in waiting:  # grows as it goes
            waiting += self._branch(current, steps)
        return root

    def conclude(self) -> list[Crossing]:
        crossings = [self._crossing(step, flow) for step, flow in self._unwanted]
        for name, (step, before, flow) in self._filled.items():
            if self._length(name) == before:
                step.end(StepResult.REPEAT, "it has come here by another way")
            elif flow:
                crossings.append(self._crossing(step, flow))
            else:
                crossings += self._leave(step)
        return crossings

    def _branch(self, exchange: ExchangeView, steps: dict[str, PathStep]) -> Iterator[ExchangeView]:
        step, message = steps[exchange.name], self._message
        flows = self._network.copiers.get((self._site, self._vhost, exchange.name), [])
        by_buffer = {flow.buffer: flow for flow in flows}
        targets = routing.branches(self._broker, self._vhost, exchange.name, message, self._is_retained)
        for target in targets:
            via = _show(target.binding, exchange) if target.binding else "alternate" if exchange.name else ""
            if target.is_exchange:
                if target.name not in steps and (found := views.exchange(self._broker, self._vhost, target.name)):
                    steps[target.name] = step.add(self._step(StepKind.EXCHANGE, target.name, via))
                    yield found
            elif (flow := by_buffer.get(target.name)) and _is_known_echo(step, flow):
                continue
            elif flow:
                self._filled[target.name] = step.add(self._link_step(flow)), self._length(target.name), flow
            elif target.name not in self._filled:
                step.add(self._queue_step(target.name, via))
        for flow in flows:
            if flow.buffer not in self._filled and not _is_known_echo(step, flow):
                self._pass_by(step, flow)
        if step.is_elsewhere and (exchange.name or not targets):
            step.result, step.reason = StepResult.ARRIVES, "no file tells what else is bound there"
        elif (self._vhost, exchange.name) in self._site.assumed:
            step.condition = f"a client declares the exchange {exchange.name} at {step.site}"
        elif not targets:
            step.result, step.reason = StepResult.UNROUTED, self._why_not(exchange, flows)
            if exchange.name and (miss := _nearest(self._candidates(exchange, flows), message)):
                step.notes.append(f"nearest: {miss}")

    def _pass_by(self, parent: PathStep, flow: Flow) -> None:
        """A link that did not get it, but could have."""
        message, patterns = self._message, flow.shovel.source.patterns
        if patterns and not any(_matches(pattern.binding_key, message.key) for pattern in patterns):
            return
        step = self._link_step(flow)
        downstream = routing.downstream_verdict(self._broker, self._vhost, flow.buffer, message)
        if flow.refusal or (downstream and flow.obstacle):
            parent.add(step).end(StepResult.REFUSED, flow.refusal or flow.obstacle)
        elif downstream is None or has_passed(message, flow.goal.name):
            return
        elif not downstream.carries_key:
            parent.add(step).end(StepResult.REFUSED, "the key is not within the `subscribe` patterns of its user")
        elif not downstream.is_within_hops:
            parent.add(step).end(StepResult.STOPS, f"`max_hops` is {downstream.max_hops}")
        else:
            who = "a client" if flow.goal.routes else "something"
            step.condition = f"{who} at {flow.goal.name}, or beyond, subscribes or binds to it"
            self._unwanted.append((parent.add(step), flow))

    def _leave(self, step: PathStep) -> Iterator[Crossing]:
        flows = self._network.readers.get((self._site, self._vhost, step.name), [])
        movers = [flow for flow in flows if not (flow.refusal or flow.shovel.paused or flow.shovel.federating)]
        if movers and step.kind is StepKind.QUEUE:
            step.result = StepResult.PASSES
        for flow in flows:
            link = step.add(self._link_step(flow))
            if flow.refusal:
                link.end(StepResult.REFUSED, flow.refusal)
                continue
            if not flow.shovel.federating:
                if len(movers) > 1 and step.kind is StepKind.QUEUE:
                    link.condition = f"{link.name} is first to take it from {step.name}"
            elif any(each.kind is StepKind.QUEUE and each.site == flow.goal.name for each in step.path()[-3:-2]):
                step.children.pop()
                continue
            else:
                link.condition = f"a consumer at {flow.goal.name} has room, and none at {step.site} has"
            yield self._crossing(link, flow)

    def _crossing(self, step: PathStep, flow: Flow) -> Crossing:
        message, header = self._message, self._message.federation_header
        if flow.shovel.federating and flow.shovel.source.exchange and (header is None or not header.store):
            header = FederationHeader(self._site.broker.store_id, self._serial, header.hops if header else 0)
            message = replace(message, federation_header=header)
        if self._site.routes is None and not step.condition and any(each.is_link for each in step.path()[:-1]):
            step.condition = f"{self._site.name} passes it on"
        return Crossing(step, flow, Delivery(self._serial, message))

    def _step(self, kind: StepKind, name: str, via: str = "") -> PathStep:
        site = self._site
        return PathStep(kind, name, site.name, self._vhost, self._message.key, via, is_elsewhere=site.routes is None)

    def _queue_step(self, name: str, via: str) -> PathStep:
        queue = views.queue_or_stream(self._broker, self._vhost, name)
        step = self._step(StepKind.STREAM if queue and queue.stream else StepKind.QUEUE, name, via)
        step.result = StepResult.ARRIVES
        self._filled[name] = step, self._length(name), None
        if queue is not None and queue.settings.kind == QUORUM:
            step.notes.append("it is a quorum queue, so it stores transient messages too")
        if queue is not None and (exchange := queue.settings.dead_letter_exchange) is not None:
            key = text_of(queue.settings.dead_letter_key or self._message.key)
            where = f"the exchange {exchange} with the key {key}" if exchange else f"the queue {key}"
            step.notes.append(f"if it expires or is rejected, it goes to {where}")
        return step

    def _link_step(self, flow: Flow) -> PathStep:
        shovel, key = flow.shovel, self._message.key
        fitting = (pattern for pattern in shovel.source.patterns if _matches(pattern.binding_key, key))
        via = next((f"{pattern.syntax.value} {pattern.text}" for pattern in fitting), "")
        kind = StepKind.FEDERATION if shovel.federating else StepKind.SHOVEL
        notes = [*flow.doubts, *_site_settings(shovel)]
        return PathStep(kind, shovel.name, flow.owner.name, shovel.vhost, key, via, notes=notes)

    def _length(self, name: str) -> int:
        found = views.queue_or_stream(self._broker, self._vhost, name)
        assert found is not None
        return found.stream.last if found.stream else found.ready

    def _why_not(self, exchange: ExchangeView, flows: list[Flow]) -> str:
        if not exchange.name:
            name = text_of(self._message.key)
            queues = (
                queue for queue in views.queue_names(self._broker, self._vhost) if not queue.startswith(SITE_BUFFERS)
            )
            return f"no file declares a queue of that name{did_you_mean(name, queues)}"
        is_bound = any(views.bindings(self._broker, self._vhost, exchange.name))
        return "no binding in the files matches" if is_bound or flows else "the files bind nothing to it"

    def _candidates(self, exchange: ExchangeView, flows: list[Flow]) -> Iterator[MissedBinding]:
        kind, buffers = exchange.settings.type, {flow.buffer for flow in flows}
        for binding in (view.binding for view in views.bindings(self._broker, self._vhost, exchange.name)):
            if binding.destination not in buffers:
                what = "stream" if views.stream(self._broker, self._vhost, binding.destination) else "queue"
                owner = f"{'exchange' if binding.to_exchange else what} {binding.destination}"
                headers = binding.arguments if kind is ExchangeType.HEADERS else None
                yield MissedBinding(owner, binding.key, kind is ExchangeType.TOPIC, headers)
        for flow in flows:
            is_pattern = flow.shovel.federating is not None or kind is ExchangeType.TOPIC
            keys = [pattern.binding_key for pattern in flow.shovel.source.patterns]
            if not (is_pattern and any(_matches(key, self._message.key) for key in keys)):
                owner = f"{'federation' if flow.shovel.federating else 'shovel'} {flow.shovel.name}"
                yield from (MissedBinding(owner, key, is_pattern) for key in keys)


def _site_settings(shovel: Shovel) -> Iterator[str]:
    """Those that act only on a link with another site, where they differ from the default."""
    if not (sites := [remote for remote in remotes_of(shovel) if kind_of(remote).is_site]):
        return
    if shovel.priority != USUAL_PRIORITY:
        yield f"priority: {shovel.priority}"
    if (kept := shovel.keep_delivered) != KeepDelivered():
        yield f"keep_delivered: {f'{duration(kept.max_age_ms)}, {exact_size(kept.max_bytes)}' if kept else 'off'}"
    for remote in sites:
        if linger := SiteOptions.of(remote).linger:
            yield f"linger of the remote {remote.name}: {duration(round(linger * 1000))}"


def _is_known_echo(step: PathStep, flow: Flow) -> bool:
    """At another broker, federation tells by `x-received-from` which sites a message has passed."""
    if not step.is_elsewhere or not flow.shovel.federating:
        return False
    since_shovel = takewhile(lambda each: each.kind is not StepKind.SHOVEL, reversed(step.path()))
    return any(each.site == flow.goal.name for each in since_shovel)


def _show(binding: Binding, exchange: ExchangeView) -> str:
    if exchange.settings.type is ExchangeType.HEADERS:
        return _show_headers(binding.arguments)
    return "" if exchange.settings.type is ExchangeType.FANOUT else f"key {text_of(binding.key) or '(empty)'}"


def _matches(pattern: bytes, key: bytes) -> bool:
    trie: TopicTrie[bytes] = TopicTrie()
    trie.add(pattern, pattern)
    return bool(trie.match(key))


def _show_headers(wanted: Mapping[str, Any]) -> str:
    pairs = ", ".join(f"{name}={value}" for name, value in wanted.items() if name != "x-match")
    return f"{wanted.get('x-match', 'all')} of {pairs}" if pairs else "any headers"


def _nearest(candidates: Iterable[MissedBinding], message: Message) -> str | None:
    headers = properties_of(message).headers
    judged = [
        _by_key(each, message.key) if each.headers is None else _by_headers(each.owner, each.headers, headers)
        for each in candidates
    ]
    return max(judged, key=lambda pair: pair[0])[1] if judged else None


def _by_headers(owner: str, wanted: Mapping[str, Any], headers: dict[str, Any]) -> tuple[float, str]:
    names = [name for name in wanted if name != "x-match"]
    wrong = [name for name in names if not headers_match({name: wanted[name]}, headers)]
    faults = " and ".join(f"{name} is {headers.get(name, 'missing')}" for name in wrong)
    return len(names) - len(wrong) - len(wrong) / 100, f"{owner} wants {_show_headers(wanted)}, but {faults}"


def _by_key(candidate: MissedBinding, key: bytes) -> tuple[float, str]:
    wanted = candidate.key
    said = f"{candidate.owner} wants {text_of(wanted) or 'the empty key'}, but"
    fits = _matches if candidate.is_pattern else bytes.__eq__
    if fits(wanted.lower(), key.lower()):
        return 1003, f"{said} the letter case differs"
    if fits(wanted, swap_separators(key)) or fits(wanted.replace(b"/", b"."), key.replace(b"/", b".")):
        return 1002, f"{said} the separators differ: a topic has / between its levels, and a key or subject has ."
    if not candidate.is_pattern and _matches(wanted, key):
        return 1001, f"{said} a direct exchange has no wildcards"
    steps, words = steps_of(wanted) if candidate.is_pattern else words_of(wanted), words_of(key)
    likeness = SequenceMatcher(None, wanted, key[:255]).ratio()
    agreed = sum(step == word for step, word in zip(steps, words, strict=False))
    return agreed + 2 * likeness, f"{said} {_difference(steps, words, candidate.is_pattern)}"


def _difference(steps: Sequence[bytes], words: Sequence[bytes], is_pattern: bool) -> str:
    for level, (step, word) in enumerate(zip(steps, words, strict=False), start=1):
        if is_pattern and step == REST:
            return f"the key has nothing that fits {text_of(b'.'.join(steps[level:]))} after the #"
        if step != word and not (is_pattern and step == ONE):
            return f"level {level} is {text_of(word) or 'empty'}, not {text_of(step) or 'empty'}"
    return f"the key has too {'many' if len(words) > len(steps) else 'few'} levels"
