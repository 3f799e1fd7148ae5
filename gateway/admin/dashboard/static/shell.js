// What surrounds every page: the site's name, navigation, the account and the theme.

import {h} from "./dom.js";
import {clock, count, plural} from "./format.js";
import {MENU, pageNamed} from "./pages/index.js";
import {attempt} from "./parts/dialogs.js";
import {icon} from "./parts/icons.js";
import {href, redraw} from "./place.js";
import {isAdmin, logOut, session} from "./session.js";
import {recall, remember} from "./stored.js";

const THEMES = {system: "System theme", light: "Light theme", dark: "Dark theme"};
let isMenuOpen = false;

document.documentElement.dataset.theme = recall("theme") ?? "system";

export function closeMenu() {
  isMenuOpen = false;
}

export function shell(current, status, banner, main) {
  const toggle = () => {
    isMenuOpen = !isMenuOpen;
    redraw();
  };
  return h("div.shell", {class: banner && "is-lost"},
    h("button.skip", {onclick: () => document.querySelector("main").focus()}, "Skip to the page"),
    h("header.side", {class: isMenuOpen && "is-open"},
      brand(status?.site ?? "crossdock", status && `crossdock ${status.version}`),
      h("button.menu", {onclick: toggle, "aria-expanded": String(isMenuOpen)}, icon("menu"), "Menu", tally(status?.problems ?? [])),
      h("nav", MENU.map(([title, names]) => [title && h("h2", title), names.map(name => entry(name, current, status))])),
      account()),
    h("div", banner, main));
}

export function brand(name, below) {
  return h("div.brand", h("img", {src: "dashboard/static/logo.svg", alt: ""}), h("div", h("strong", name), h("small", below)));
}

export function lostBanner(heardAt) {
  return h("p.lost", {key: "lost", role: "alert"}, icon("bad"), " ", h("strong", "The site does not answer."),
    heardAt && ` What you see is from ${clock(heardAt)}.`, " Still trying.");
}

export function titleOf(page, status, isLost) {
  if (!session.role) return "Log in · crossdock";
  const problems = status?.problems.length;
  return [isLost ? "No answer" : problems && plural(problems, "problem"), page.title, status?.site].filter(Boolean).join(" · ");
}

function entry(name, current, status) {
  const page = pageNamed(name);
  if ((page.isForAdmins && !isAdmin()) || (page.isSiteWide && session.is_limited)) return null;
  const problems = status?.problems.filter(problem => page.tells?.(problem)) ?? [];
  return h("a", {key: name, href: href(name), "aria-current": name === current && "page", onclick: closeMenu}, icon(name), page.title, tally(problems));
}

function tally(problems) {
  const tone = problems.some(problem => problem.severity === "error") ? "bad" : "warn";
  return problems.length > 0 && h("span.count", {class: tone}, count(problems.length), h("span.unseen", " to look at"));
}

function account() {
  const choose = ({target}) => remember("theme", (document.documentElement.dataset.theme = target.value));
  const chosen = document.documentElement.dataset.theme;
  return h("div.account",
    session.is_open ? h("small", "This site needs no login.") : h("div", h("strong", session.user), " ", h("span.tag", session.role)),
    h("select", {"aria-label": "Theme", onchange: choose},
      Object.entries(THEMES).map(([value, text]) => h("option", {value, selected: value === chosen}, text))),
    session.has_logged_in && h("button", {onclick: () => attempt(leave)}, "Log out"),
    !session.has_logged_in && !session.is_open && h("a", {href: href("login")}, "Log in"));
}

async function leave() {
  await logOut();
  location.reload(); // so that nothing which the user saw stays in the page
}
