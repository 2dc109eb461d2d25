"use strict";

document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  dispatchEvent(new Event("themechange"));
});

for (const tabs of document.querySelectorAll(".tabs")) {
  const buttons = [...tabs.querySelectorAll("[role=tab]")];
  const panels = tabs.querySelectorAll("[role=tabpanel]");
  const select = chosen => buttons.forEach((button, index) => {
    button.setAttribute("aria-selected", index === chosen);
    panels[index].hidden = index !== chosen;
  });
  buttons.forEach((button, index) => button.addEventListener("click", () => {
    select(index);
    // In a notebook's frame the page has no address of its own.
    if (self === top) history.replaceState(null, "", `#tab-${index + 1}`);
  }));
  const kept = location.hash.match(/^#tab-(\d+)$/)?.[1] - 1;
  if (buttons[kept]) select(kept);
}

const UNITS = { s: 1e3, kB: 1e3, MB: 1e6, GB: 1e9, TB: 1e12 };

function numberIn(text) {
  const [digits, unit] = text.replace("<1%", "0.4").replaceAll(",", "").split(" ");
  const value = parseFloat(digits) * (UNITS[unit] ?? 1);
  return Number.isNaN(value) ? -Number.MAX_VALUE : value;
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const heading = button.parentElement;
    const body = heading.closest("table").tBodies[0];
    const numeric = heading.classList.contains("r");
    const before = heading.getAttribute("aria-sort");
    const descending = before ? before === "ascending" : numeric;
    for (const other of heading.parentElement.children) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
    const text = row => row.cells[heading.cellIndex].textContent.trim();
    const order = (a, b) => numeric ? numberIn(text(a)) - numberIn(text(b)) : text(a).localeCompare(text(b));
    body.append(...[...body.rows].sort((a, b) => descending ? order(b, a) : order(a, b)));
  });
}
