"use strict";
// The page is complete without this script, which only sorts, filters and follows links.
const list = document.querySelector(".list");
const items = [...document.querySelectorAll(".item")];
const filter = document.getElementById("filter");
let selection = null;

function refresh() {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  const members = selection && selection.dataset.members.split(" ");
  for (const item of items) {
    const text = words.length ? item.textContent.toLowerCase() : "";
    const isMember = !members || members.includes(item.id.slice("item-".length));
    item.hidden = !(isMember && words.every((word) => text.includes(word)));
  }
  for (const other of document.querySelectorAll(".selection")) other.hidden = other !== selection;
  const shown = items.filter((item) => !item.hidden).length;
  document.getElementById("count").textContent = `${shown} of ${items.length}`;
}

function follow(target) {
  selection = target.classList.contains("selection") ? target : null;
  if (filter) {
    filter.value = "";
    refresh();
  }
  if (target.tagName === "DETAILS") target.open = true;
  target.scrollIntoView();
}

function sortBy(button, column) {
  const sign = button.dataset.order === "up" ? -1 : 1;
  for (const other of button.parentNode.children) delete other.dataset.order;
  button.dataset.order = sign > 0 ? "up" : "down";
  const cell = (item) => item.firstElementChild.children[column];
  const compare = (a, b) => {
    if (!("number" in a.dataset)) {
      return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    }
    const [x, y] = [Number(a.dataset.number), Number(b.dataset.number)];
    return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y); // missing values go last
  };
  list.append(...items.sort((a, b) => compare(cell(a), cell(b))));
}

// Inside MLflow's frame a plain link would leave the page, and Matplotlib's open a new tab.
document.addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (!link) return;
  event.preventDefault();
  const address = link.getAttribute("href") || link.getAttribute("xlink:href");
  follow(document.getElementById(address.slice(1)));
});
filter?.addEventListener("input", refresh);
document.querySelectorAll(".head button").forEach((button, column) => {
  button.addEventListener("click", () => sortBy(button, column));
});
if (filter) refresh();
