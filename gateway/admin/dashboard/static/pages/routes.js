// The route file: whether it applies, and reloading it.

import {h} from "../dom.js";
import {count, moment, plural} from "../format.js";
import {get, send} from "../http.js";
import {attempt} from "../parts/dialogs.js";
import {numeric, table} from "../parts/table.js";
import {control, empty, facts, heading, notice, padded, panel, queueLink, tag, vhostNote} from "../parts/widgets.js";

const CHANGE_COLUMNS = [
  {title: "What", cell: change => [h("span.faint", `${change.kind} `), h("strong", change.name), change.vhost && vhostNote(change.vhost)]},
  {title: "Change", cell: change => tag(change.action)},
  {title: "Detail", kind: "wide", cell: change => change.detail},
  numeric("Backlog", change => change.backlog > 0 && count(change.backlog)),
];
const LEFTOVER_COLUMNS = [
  {title: "Name", cell: left => [queueLink(left.vhost, left.name), vhostNote(left.vhost)]},
  {title: "Kind", cell: left => left.kind},
  numeric("Messages", left => count(left.messages)),
];
let changes = null; // of the last reload from this page

export const routes = {
  title: "Route file",
  isSiteWide: true,
  tells: problem => problem.kind === "routes",
  load: () => get("v1/routes"),
  view: ({data: {file, applied_at, errors, warnings, leftovers}}) => [
    heading("Route file", "A reload applies the file whole, or not at all.", control("Reload", () => attempt(reload), "primary")),
    errors.length
      ? notice("bad", h("strong", "The last reload was refused."), " The site still runs on the file as it was before.")
      : notice("good", "The file was applied when it was last read."),
    lines("Errors", errors),
    lines("Warnings", warnings),
    changes && !errors.length && panel("Changed by your reload", changes.length ? table(CHANGE_COLUMNS, changes, () => undefined) : empty("Nothing changed")),
    panel("In force", padded(facts([["File", h("code", file)], ["Applied", moment(typeof applied_at === "number" ? applied_at * 1000 : applied_at)]]))),
    leftovers.length > 0 && panel("Left over", table(LEFTOVER_COLUMNS, leftovers, () => undefined),
      h("small", "No longer in the file. They keep their messages until ", h("code", "crossdock prune"), ".")),
  ],
};

const lines = (title, texts) => texts.length > 0 && panel(title, padded(texts.map(text => h("pre", text))));

async function reload() {
  try {
    ({changes} = await send("POST", "v1/reload"));
  } catch (error) {
    changes = null;
    throw error.answer?.errors ? new Error(`Not reloaded: the file has ${plural(error.answer.errors.length, "error")}.`) : error;
  }
  return `Reloaded, with ${plural(changes.length, "change")}.`;
}
