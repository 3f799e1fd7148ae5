// Every page, by its name in the address.
//
// A page has a `title` and a `view({status, data, query, isLost})`, and may have:
//   load(query)     gives `data`. It is called again every few seconds, unless the page `isStill`.
//   tells(problem)  whether the menu counts a problem beside this page.
//   isSiteWide      the menu of a limited admin leaves it out.
//   section         the menu's entry for it, if that is not its own.

import {empty, heading} from "../parts/widgets.js";
import {bindings} from "./bindings.js";
import {charts} from "./charts.js";
import {connections, consumers} from "./connections.js";
import {exchange, exchanges} from "./exchanges.js";
import {links, sites} from "./links.js";
import {overview} from "./overview.js";
import {parked, parkedMessage, parking} from "./parked.js";
import {peek, peekStream} from "./peek.js";
import {publish} from "./publish.js";
import {queue, queues} from "./queues.js";
import {routes} from "./routes.js";
import {streams} from "./streams.js";
import {trace} from "./trace.js";

export const MENU = [
  [null, ["overview", "charts"]],
  ["Routes", ["links", "sites", "routes"]],
  ["Messages", ["parked", "trace", "publish"]],
  ["Broker", ["queues", "streams", "exchanges", "bindings", "connections", "consumers"]],
];

const PAGES = new Map(Object.entries({
  overview, charts, links, sites, routes, parked, parking, "parked-message": parkedMessage, trace, publish,
  queues, queue, peek, streams, "peek-stream": peekStream, exchanges, exchange, bindings, connections, consumers,
}));
const MISSING = {title: "Not found", view: () => [heading("Not found"), empty("There is no such page", "Choose one from the menu.")]};

export const pageNamed = name => PAGES.get(name) ?? MISSING;
