// Figures and messages as a person reads them.

const BYTE_UNITS = ["B", "kB", "MB", "GB", "TB"];

export function duration(seconds) {
  const milliseconds = seconds * 1000;
  return milliseconds < 999.5 ? `${milliseconds.toPrecision(3)} ms` : `${seconds.toFixed(2)} s`;
}

export function count(number) {
  return number.toLocaleString("en");
}

export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

export function bytes(number) {
  const power = Math.min(Math.floor(Math.log10(Math.max(number, 1)) / 3), BYTE_UNITS.length - 1);
  return `${Number((number / 1000 ** power).toFixed(1))} ${BYTE_UNITS[power]}`;
}

// In the reader's time zone, with the date unless it is today.
export function clock(unixSeconds) {
  const time = new Date(unixSeconds * 1000);
  const isToday = time.toDateString() === new Date().toDateString();
  return isToday ? time.toLocaleTimeString() : time.toLocaleString();
}

// A text that starts with an address or a name keeps its case.
export function sentence(text) {
  return text.replace(/^[a-z](?=[a-z]*[ ,'])/, letter => letter.toUpperCase()).replace(/\.?$/, ".");
}

export function roleName(role) {
  if (role === "null") return "colocated";
  return role || "unknown";
}
