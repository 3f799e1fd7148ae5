// The links in this site's route file, and the sites that dial in.

import {h} from "../dom.js";
import {NONE, age, count, moment, rate} from "../format.js";
import {path, send} from "../http.js";
import {attempt} from "../parts/dialogs.js";
import {byState, linkState, siteState, stateBadge} from "../parts/states.js";
import {actions, listing, numeric, pageOf} from "../parts/table.js";
import {heading} from "../parts/widgets.js";
import {href} from "../place.js";
import {isAdmin} from "../session.js";

const LINK_COLUMNS = [
  {title: "Link", cell: link => [h("strong", link.name), h("small", way(link)), cause(link.error, linkState(link))]},
  {title: "State", kind: "marks", cell: link => [stateBadge(linkState(link)), link.next_try_seconds !== null && h("small", `next try in ${age(link.next_try_seconds)}`)]},
  numeric("Rate", link => rate(link.rate)),
  numeric("Backlog", link => count(link.backlog)),
  numeric("Oldest", link => (link.backlog ? age(link.oldest_seconds) : NONE)),
  numeric("Moved", link => count(link.moved)),
  numeric("Repeats", link => count(link.duplicates)),
  numeric("Dropped", link => count(link.dropped)),
  numeric("Parked", link => (link.in_parking ? h("a", {href: href("parking", {vhost: link.vhost, queue: link.parking})}, count(link.in_parking)) : "0")),
  actions(pauseOrResume),
];

const SITE_COLUMNS = [
  {title: "Site", cell: site => [h("strong", site.name), !site.connected && h("small", `last seen ${moment(site.last_seen)}`), cause(site.error, siteState(site))]},
  {title: "State", kind: "marks", cell: site => stateBadge(siteState(site))},
  numeric("Rate in", site => rate(site.rate_from)),
  numeric("Rate out", site => rate(site.rate_to)),
  numeric("Waiting here", site => waiting(site.backlog_to, site.oldest_seconds_to)),
  numeric("Waiting there", site => waiting(site.backlog_from, site.oldest_seconds_from)),
  numeric("Dropped here", site => count(site.dropped_to)),
  numeric("Parked there", site => count(site.parked)),
];

export const links = {
  title: "Links",
  tells: problem => problem.kind === "link",
  view: ({status, query}) => [
    heading("Links", "The shovels and federation in this site's route file, the worst first."),
    listing({
      noun: "links", columns: LINK_COLUMNS, query, keyOf: link => link.name,
      found: pageOf(byState(status.links, placeOf), query, link => `${link.name} ${link.state} ${way(link)}`),
      none: "Add shovels or federation to the route file, and reload it.",
    }),
  ],
};

export const sites = {
  title: "Sites",
  isSiteWide: true,
  tells: problem => problem.kind === "site",
  view: ({status, query}) => [
    heading("Sites", "Every site that has dialled in, the worst first. Figures from there are as it last told them."),
    listing({
      noun: "sites", columns: SITE_COLUMNS, query, keyOf: site => site.name,
      found: pageOf(byState(status.sites, siteState), query, site => `${site.name} ${siteState(site).name}`),
      none: "A site appears here once it has linked to this one.",
    }),
  ],
};

// Pausing moves no row, or a second click would hit another link.
const placeOf = link => linkState(link.state === "paused" ? {state: "running"} : link);
const cause = (error, state) => error && h("small.toned", {class: state.tone === "bad" ? "bad" : "warn"}, error);
const waiting = (backlog, oldest) => [count(backlog), backlog > 0 && h("small", `oldest ${age(oldest)}`)];

function way({from, to, direction}) {
  const told = end => (end.remote ? `${end.text} at ${end.remote}` : end.text);
  return `${told(from)} ${direction === "both" ? "↔" : "→"} ${told(to)}`;
}

function pauseOrResume({name, state}) {
  const [text, verb, done] = state === "paused" ? ["Resume", "resume", "Resumed"] : ["Pause", "pause", "Paused"];
  const change = async () => {
    await send("POST", path`v1/links/${name}/${verb}`);
    return `${done} ${name}.`;
  };
  // One button for both, so that it keeps the focus.
  return isAdmin() && h("button", {onclick: () => attempt(change), "aria-label": `${text} ${name}`}, text);
}
