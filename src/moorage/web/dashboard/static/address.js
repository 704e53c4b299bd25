// What the reader has chosen to see. It lives in the address, after the `#`, so that reload, back
// and sharing all work, in a file too.

const NOWHERE = {
  view: "",
  q: "",
  job: "",
  node: "",
  resource: "",
  show: "",
  sort: "",
  by: "",
  range: "",
  group: "",
  order: "",
  map: "",
};
/** These belong to one view, and are left behind with it. */
const OF_ONE_VIEW = { show: "", sort: "", by: "", range: "" };

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  return Object.fromEntries(Object.keys(NOWHERE).map((name) => [name, given.get(name) ?? ""]));
}

let place = readAddress();

function addressWith(changes) {
  const moves = changes.view !== undefined && changes.view !== place.view;
  const parts = Object.entries({ ...place, ...(moves && OF_ONE_VIEW), ...changes });
  return `#${new URLSearchParams(parts.filter(([, value]) => value))}`.replaceAll("%2F", "/");
}

/** With `replacing`, going back skips this step. */
function go(changes, replacing = false) {
  const address = addressWith(changes);
  if (address === addressWith({})) return;
  history[replacing ? "replaceState" : "pushState"](null, "", address);
  place = readAddress();
}

/** The attributes of a link to this view with some changes. */
const to = (changes) => ({ href: addressWith(changes) });
const toJob = (job) => to({ job, node: "" });
const toNode = (node) => to({ node, job: "" });
