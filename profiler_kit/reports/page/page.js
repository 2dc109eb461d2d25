"use strict";

document.getElementById("theme").addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
  dispatchEvent(new Event("themechange"));
});

// In a notebook's or MLflow's frame the page has no address of its own.
function remember(id) {
  if (self === top) history.replaceState(null, "", `#${id}`);
}

const nav = document.querySelector("nav");
const tabs = [...document.querySelectorAll("[role=tab]")];
const panels = [...document.querySelectorAll("[role=tabpanel]")];
const sections = [...document.querySelectorAll("section")];

function linkSections() {
  nav.replaceChildren(...sections.filter(section => !section.closest("[hidden]")).map(section => {
    const link = Object.assign(document.createElement("a"), { href: `#${section.id}` });
    link.textContent = section.firstElementChild.textContent;
    link.addEventListener("click", event => {
      event.preventDefault();
      section.scrollIntoView();
      remember(section.id);
    });
    return link;
  }));
  nav.hidden = nav.children.length < 3;
}

function selectTab(panel) {
  panels.forEach((each, index) => {
    tabs[index].setAttribute("aria-selected", each === panel);
    each.hidden = each !== panel;
  });
  linkSections();
}

function followAddress() {
  const target = document.getElementById(location.hash.slice(1)), panel = target?.closest("[role=tabpanel]");
  if (panel) selectTab(panel);
  if (target !== panel) target?.scrollIntoView();
}

panels.forEach((panel, index) => {
  panel.id = `tab-${index + 1}`;
  tabs[index].addEventListener("click", () => {
    selectTab(panel);
    remember(panel.id);
  });
});
for (const section of sections) {
  const words = [section.closest("[role=tabpanel]")?.id, ...section.firstElementChild.textContent.split(" ")];
  const id = words.filter(Boolean).join("-").toLowerCase();
  section.id = document.getElementById(id) ? `${id}-${sections.indexOf(section)}` : id;
}
linkSections();
addEventListener("load", followAddress);
addEventListener("hashchange", followAddress);

for (const block of document.querySelectorAll(".code")) {
  const button = block.querySelector("button"), code = block.querySelector("pre");
  button.addEventListener("click", () => {
    // A sandboxed frame, such as MLflow's, may not use navigator.clipboard.
    const give = event => {
      event.clipboardData.setData("text/plain", code.textContent);
      event.preventDefault();
    };
    getSelection().selectAllChildren(code);
    addEventListener("copy", give);
    const copied = document.execCommand("copy");
    removeEventListener("copy", give);
    if (copied) getSelection().removeAllRanges();
    button.textContent = copied ? "Copied" : "Selected: press Ctrl-C";
    setTimeout(() => { button.textContent = "Copy"; }, 3000);
  });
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
