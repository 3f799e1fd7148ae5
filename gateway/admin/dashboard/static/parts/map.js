// The map: this site in the middle, sites that dial in on its left, and the links of its route file on its right.

import {h} from "../dom.js";
import {age, count, plural, rate} from "../format.js";
import {href} from "../place.js";
import {icon} from "./icons.js";
import {byState, linkState, siteState} from "./states.js";

const MOST_LANES = 8; // on each side
const LANES_IN_A_CROWD = 5; // the worst ones; each of the others is a tile
const MOST_TILES = 600;

export function map(status) {
  const [visitors, moreVisitors] = split(status.sites.map(visitorLane));
  const [links, moreLinks] = split(status.links.map(linkLane));
  return h("div.map",
    h("div.drawing", {class: visitors.length && links.length ? "has-two-wings" : null},
      wing("left", visitors),
      h("div.hub", {key: "hub"}, h("small", "this site"), h("strong", status.site)),
      wing("right", links)),
    crowd(moreVisitors, "site", "sites"),
    crowd(moreLinks, "link", "links"));
}

function visitorLane(site) {
  const waiting = site.backlog_to + site.backlog_from;
  const silence = `seen ${age((Date.now() - new Date(site.last_seen)) / 1000)} ago`;
  const state = siteState(site);
  return {
    name: site.name,
    title: "",
    state,
    target: href("sites", {search: site.name}),
    peer: {key: site.name, name: site.name, note: site.connected ? "dials in" : silence},
    rate: site.rate_to + site.rate_from,
    waiting,
    oldest: Math.max(site.oldest_seconds_to, site.oldest_seconds_from),
    isInward: site.rate_from > 0 || site.backlog_from > 0,
    isOutward: site.rate_to > 0 || site.backlog_to > 0,
  };
}

function linkLane(link) {
  const ends = [link.from, link.to].filter(end => end.remote), far = ends.at(-1);
  const name = ends.map(end => end.remote).join(" → ");
  const note = far && (ends.length > 1 ? "through this site" : [far.kind_label, far.site !== far.remote && far.site].filter(Boolean).join(" "));
  return {
    name: link.name,
    title: link.name,
    state: linkState(link),
    target: href("links", {search: link.name}),
    peer: far ? {key: name, name, note} : {key: "", name: "local", note: "within this site"},
    rate: link.rate,
    waiting: link.backlog,
    oldest: link.oldest_seconds,
    isInward: link.direction !== "push",
    isOutward: link.direction !== "pull",
    parked: link.in_parking,
  };
}

function split(lanes) {
  const ordered = byState(lanes, lane => lane.state), drawn = lanes.length > MOST_LANES ? LANES_IN_A_CROWD : MOST_LANES;
  return [ordered.slice(0, drawn), ordered.slice(drawn)];
}

function wing(side, lanes) {
  if (!lanes.length) return null;
  const peers = new Map();
  for (const lane of lanes) peers.set(lane.peer.key, [...(peers.get(lane.peer.key) ?? []), lane]);
  const groups = [...peers.values()];
  return h("div.wing", {key: side, class: side}, fan(groups.flat()), h("ul.peers", groups.map(group => peer(group, side))));
}

/** Lanes are equally high, so the curves to them need no measuring. */
function fan(lanes) {
  const middle = lanes.length / 2;
  return h("svg.fan", {viewBox: `0 0 1 ${lanes.length}`, preserveAspectRatio: "none", "aria-hidden": "true"},
    lanes.map((lane, index) => {
      const end = index + 0.5, start = middle + (end - middle) * 0.11;
      return h("path", {class: lane.state.tone, d: `M0 ${start}C.6 ${start} .4 ${end} 1 ${end}`});
    }));
}

function peer(lanes, side) {
  const [{peer: {key, name, note}, state}] = lanes;
  return h("li.peer", {key},
    h("div.lanes", lanes.map(lane => wire(lane, side))),
    h("div.node", {class: state.tone, title: name}, h("strong", name), h("small", note)));
}

function wire(lane, side) {
  const [toLeft, toRight] = side === "left" ? [lane.isOutward, lane.isInward] : [lane.isInward, lane.isOutward];
  return h("a.lane", {key: lane.name, class: lane.state.tone, href: lane.target, title: describe(lane), "aria-label": describe(lane)},
    h("span.above", lane.title && h("strong", lane.title), h("span.toned", icon(lane.state.shape), " ", lane.state.name)),
    h("span.wire", {class: [toLeft && "to-left", toRight && "to-right"].filter(Boolean).join(" ")}),
    h("span.below", measures(lane)));
}

function measures(lane) {
  const waiting = lane.waiting ? `${count(lane.waiting)} waiting · ${age(lane.oldest)}` : "no backlog";
  return [rate(lane.rate), waiting, lane.parked && `${count(lane.parked)} parked`].filter(Boolean).join(" · ");
}

const describe = lane => `${lane.name}: ${lane.state.name}, ${measures(lane)}`;

function crowd(lanes, noun, page) {
  if (!lanes.length) return null;
  const counts = new Map();
  for (const {state} of lanes) counts.set(state.name, {state, number: (counts.get(state.name)?.number ?? 0) + 1});
  const sum = name => lanes.reduce((total, lane) => total + lane[name], 0);
  const all = {rate: sum("rate"), waiting: sum("waiting"), oldest: Math.max(...lanes.map(lane => lane.oldest))};
  // The keyboard passes the tiles by: the link above them leads to the same, as a table.
  const tile = lane => h("a.tile", {key: lane.name, class: lane.state.tone, href: lane.target, title: describe(lane), tabindex: -1}, icon(lane.state.shape));
  return h("div.crowd", {key: page},
    h("div.row",
      h("a", {href: href(page)}, h("strong", plural(lanes.length, `more ${noun}`))),
      [...counts.values()].map(({state, number}) => h("span.toned", {class: state.tone}, icon(state.shape), ` ${count(number)} ${state.name}`)),
      h("span.faint", measures(all))),
    h("div.tiles", {"aria-hidden": "true"}, lanes.slice(0, MOST_TILES).map(tile)));
}
