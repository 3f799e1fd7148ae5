// The site's recent past.

import {h} from "../dom.js";
import {age, count, rate, short} from "../format.js";
import {get} from "../http.js";
import {chart} from "../parts/chart.js";
import {numeric, picker, table} from "../parts/table.js";
import {empty, heading, panel} from "../parts/widgets.js";
import {adjust} from "../place.js";

const SPANS = [["900", "Last 15 minutes"], ["3600", "Last hour"], ["21600", "Last 6 hours"], ["86400", "Last 24 hours"]];
const DROPS = [{title: "Cause", cell: ([cause]) => cause}, numeric("Messages", ([, number]) => count(number))];

export const loadHistory = seconds => get("dashboard/history", {seconds});

export const trafficCharts = history => [
  chart("Message rate", history, {"Queued": "queued", "Delivered": "delivered"}, rate),
  chart("Messages in queues", history, {"Waiting": "ready", "Unacknowledged": "unacknowledged"}, short),
];

export const charts = {
  title: "Charts",
  isSiteWide: true,
  load: query => loadHistory(query.seconds ?? SPANS[0][0]),
  view({status, data, query}) {
    const drops = Object.entries(status.drops).sort(([, one], [, other]) => other - one);
    return [
      heading("Charts", "The site keeps a day of history while it runs.", picker("Period", SPANS, query.seconds, seconds => adjust({seconds}))),
      h("div.charts",
        trafficCharts(data),
        chart("Link rate", data, {"Own links": "moved", "Sites that dial in": "visitors_rate"}, rate),
        chart("Link backlog", data, {"Waiting": "backlog", "Parked": "parked"}, short),
        chart("Age of the link backlog", data, {"Oldest": "oldest_seconds"}, age),
        chart("Clients", data, {"Connections": "connections", "Consumers": "consumers"}, short),
        chart("Drop rate", data, {"Dropped": "dropped"}, rate),
        panel("Dropped since the start", drops.length ? table(DROPS, drops, ([cause]) => cause) : empty("Nothing was dropped"))),
    ];
  },
};
