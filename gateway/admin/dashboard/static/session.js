// Who is logged in.

import {get, send} from "./http.js";
import {recall, remember} from "./stored.js";

const ROUTE = "dashboard/session";
const TRUSTED_MS = 15_000; // another tab may log in as somebody else
let askedAt = 0;

/** `role` is "admin", "monitor", or null while a login is needed. A limited admin sees only a part of the site. */
export const session = {role: null, user: null, is_limited: false, is_open: false, has_logged_in: false, hasExpired: false};

export const isAdmin = () => session.role === "admin";

export async function askWhoIfDue() {
  if (!session.role || Date.now() - askedAt > TRUSTED_MS) await askWho();
}

export const forgetWho = () => become({role: null, has_logged_in: false});

export async function logIn(user, password) {
  remember("proof", (await send("POST", ROUTE, {user, password})).proof);
  await askWho();
  if (!session.has_logged_in) throw new Error("The password is right, but the browser did not keep the site's cookie.");
}

export async function logOut() {
  await send("DELETE", ROUTE);
  remember("proof", "");
}

async function askWho() {
  const proof = recall("proof"), who = await get(ROUTE);
  if (proof === recall("proof")) become(who); // else a login has overtaken this answer
  askedAt = Date.now();
}

function become(who) {
  Object.assign(session, who, {hasExpired: !who.role && (session.hasExpired || session.has_logged_in)});
}
