// What is wrong, first. Then the map, and the site's main figures.

import {h} from "../dom.js";
import {age, bytes, capitalised, count, plural} from "../format.js";
import {send} from "../http.js";
import {attempt} from "../parts/dialogs.js";
import {icon} from "../parts/icons.js";
import {map} from "../parts/map.js";
import {badge, control, empty, figures, heading, panel} from "../parts/widgets.js";
import {changed, href} from "../place.js";
import {session} from "../session.js";
import {loadHistory, trafficCharts} from "./charts.js";

const FIRST_PROBLEMS = 5;
const HISTORY_SECONDS = 900;
const COMMAND_HINT = /^see `crossdock [a-z ]+`$/; // here, a link does that job
// By a problem's kind, where to look next.
const LEADS = {
  link: name => ["See the link", href("links", {search: name})],
  site: name => ["See the site", href("sites", {search: name})],
  parked: name => ["See the messages", href("parked", {search: name})],
  connections: () => ["See them", href("connections")],
  routes: () => ["See the errors", href("routes")],
  queue: name => ["See the queue", href("queues", {search: name})],
  stream: () => ["See the streams", href("streams")],
  disk: () => ["See the queues", href("queues", {sort: "-message_bytes"})],
  memory: () => ["See the queues", href("queues", {sort: "-message_bytes"})],
};

export const overview = {
  title: "Overview",
  tells: () => true,
  load: () => !session.is_limited && loadHistory(HISTORY_SECONDS),
  view: ({status, data, query, isLost}) => [
    heading("Overview", `Up for ${age(status.uptime_seconds)}. ${capitalised(status.store.text)}.`),
    (!isLost || status.problems.length > 0) && verdict(status, query),
    panel("Map", status.links.length || status.sites.length ? map(status) : noLinks()),
    totals(status),
    data && h("div.charts", trafficCharts(data)),
  ],
};

function verdict({problems, acknowledged}, query) {
  const tone = problems.some(problem => problem.severity === "error") ? "bad" : problems.length ? "warn" : "good";
  const shown = query.problems === "all" ? problems : sample(problems);
  return h("section.verdict.panel", {class: tone, "aria-label": "Problems"},
    h("header", icon(tone), h("h2", {"aria-live": "polite"}, problems.length ? plural(problems.length, "problem") : calm(acknowledged))),
    h("ul.problems", shown.map(problem => problemRow(problem, false)),
      shown.length < problems.length && h("li", h("a", {href: changed({problems: "all"})}, `Show all ${count(problems.length)}`)),
      acknowledged.map(problem => problemRow(problem, true))));
}

const calm = acknowledged => (acknowledged.length ? `${plural(acknowledged.length, "problem")}, acknowledged` : "All is well");

/** The worst of each kind is always among them, so that fifty sites which are down do not hide a full disk. */
function sample(problems) {
  const chosen = new Set(problems.filter((problem, index) => problems.findIndex(other => other.kind === problem.kind) === index));
  for (const problem of problems) if (chosen.size < FIRST_PROBLEMS) chosen.add(problem);
  return problems.filter(problem => chosen.has(problem));
}

const withCode = text => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));

function problemRow({id, severity, kind, name, text, advice}, isKnown) {
  const lead = LEADS[kind]?.(name);
  const [, subject, rest] = /^((?:link|site|queue|stream) \S+)?(.*)$/s.exec(text);
  const sentence = subject ? [h("strong", capitalised(subject)), rest] : capitalised(rest);
  const change = async () => {
    await send("POST", "v1/problems/acknowledge", {ids: [id], undo: isKnown});
    return isKnown ? "It counts again." : "Acknowledged.";
  };
  return h("li", {key: id},
    h("div", isKnown ? badge("idle", "known") : badge(severity === "error" ? "bad" : "warn", severity)),
    h("p", sentence, !COMMAND_HINT.test(advice) && h("small", withCode(`${capitalised(advice)}.`))),
    lead && h("a", {href: lead[1]}, lead[0]),
    // The rows move, so the second click of a double one would hit another problem.
    control(isKnown ? "Undo" : "Acknowledge", click => click.detail > 1 || attempt(change), null, id));
}

function noLinks() {
  return empty("This site stands alone", "Add ", h("code", "shovels"), " or ", h("code", "federation"), " to its route file, or let another site dial in.");
}

function totals({totals, flow}) {
  return figures({
    "Waiting": count(totals.ready),
    "Unacknowledged": count(totals.unacked),
    "Queues": count(totals.queues),
    "Connections": count(totals.connections),
    "Memory": bytes(flow.memory_bytes),
    "Disk free": bytes(flow.disk_free_bytes),
  });
}
