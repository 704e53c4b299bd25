// Amounts, times and names as people read them.

const NAMES = new Map([
  ["cpu", "CPU"],
  ["memory", "Memory"],
  ["pods", "Pods"],
  ["ephemeral-storage", "Disk"],
  ["nvidia.com/gpu", "GPU"],
  ["amd.com/gpu", "AMD GPU"],
  ["google.com/tpu", "TPU"],
]);
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
const digits = (most) => new Intl.NumberFormat("en", { maximumFractionDigits: most });
const [WHOLE, TENTHS, HUNDREDTHS, THOUSANDTHS] = [0, 1, 2, 3].map(digits);
const byName = new Intl.Collator("en", { numeric: true }).compare;

const count = (number) => WHOLE.format(number);
const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
/** `nvidia.com/gpu@H100` is "GPU H100". */
const nameOf = (resource) =>
  resource.replace(/^[^@]*/, (name) => NAMES.get(name) ?? name.split("/").pop()).replace("@", " ");
const isBytes = (resource) => /^(memory|ephemeral-storage|hugepages-.*)$/.test(resource);
const isDevice = (resource) => resource.includes("/");
const amountIn = (amounts, resource) => (Object.hasOwn(amounts, resource) ? amounts[resource] : 0);

/** Never 0% of something, nor 100% of what has room left. */
function percent(share) {
  if (share > 0 && share < 0.005) return "<1%";
  return `${share < 1 ? Math.min(Math.round(100 * share), 99) : Math.round(100 * share)}%`;
}

/** The unit in which to write amounts up to `largest`, and how to write one in it. */
function scaleOf(resource, largest) {
  const power = Math.min(Math.floor(Math.log2(Math.max(largest, 1)) / 10), BYTE_UNITS.length - 1);
  const size = isBytes(resource) ? 1024 ** power : resource === "cpu" ? 1000 : 1;
  const write = (amount) => {
    const value = amount / size;
    return (
      value >= 100
        ? WHOLE
        : value >= 1 || (value >= 0.1 && resource !== "cpu")
          ? TENTHS
          : THOUSANDTHS
    ).format(value);
  };
  const word = resource === "pods" ? "pods" : nameOf(resource);
  return { unit: isBytes(resource) ? BYTE_UNITS[power] : word, write };
}

function quantity(resource, amount) {
  const { unit, write } = scaleOf(resource, amount);
  return `${write(amount)} ${unit}`;
}

function outOf(resource, part, whole) {
  const { unit, write } = scaleOf(resource, whole);
  return `${write(part)} of ${write(whole)} ${unit}`;
}

function span(seconds) {
  const s = Math.max(0, Math.floor(seconds));
  if (s < 60) return `${s}s`;
  if (s < 600) return `${Math.floor(s / 60)}m ${s % 60}s`;
  if (s < 3600) return `${Math.floor(s / 60)}m`;
  if (s < 86400) return `${Math.floor(s / 3600)}h ${Math.floor((s % 3600) / 60)}m`;
  if (s < 864000) return `${Math.floor(s / 86400)}d ${Math.floor((s % 86400) / 3600)}h`;
  return `${count(Math.floor(s / 86400))}d`;
}

const dates = (options) => new Intl.DateTimeFormat("en-GB", options);
const DAY = dates({ day: "numeric", month: "short" });
const [MINUTE, SECOND] = ["short", "medium"].map((timeStyle) => dates({ timeStyle }));

/** These three are in the reader's time zone. */
const dayOf = (time) => DAY.format(time * 1000);
const clockOf = (time, exact) => (exact ? SECOND : MINUTE).format(time * 1000);

function timeOf(time, exact = false) {
  const today = Math.abs(time - now()) < 86400 && dayOf(time) === dayOf(now());
  return today ? clockOf(time, exact) : `${dayOf(time)} ${clockOf(time)}`;
}

/** Devices first, since they are what is scarce, then the usual three, then the rest. */
function resourcesOf(view) {
  const rank = (name) => {
    if (isDevice(name)) return NAMES.has(name) ? -2 : view.used[name] ? -1 : 3;
    return (["cpu", "memory", "pods"].indexOf(name) + 5) % 5;
  };
  return Object.keys(view.capacity).sort((a, b) => rank(a) - rank(b) || byName(a, b));
}
