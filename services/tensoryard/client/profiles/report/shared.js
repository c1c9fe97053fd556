"use strict";

const report = JSON.parse(document.getElementById("data").textContent);
const find = (selector) => document.querySelector(selector);

// Strings among `children` become text nodes, so a name from a trace is never read as markup.
function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

const formatCount = (count) => Number(count).toLocaleString("en-US");
const formatShare = (share) => `${(100 * share).toFixed(1)}%`;

function formatTime(us) {
  const [scale, unit] = us >= 1e6 ? [1e6, "s"] : us >= 1e3 ? [1e3, "ms"] : [1, "µs"];
  return `${(us / scale).toFixed(us / scale >= 100 ? 1 : 2)} ${unit}`;
}

function formatBytes(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// Hides the tip if there are no lines.
function showTip(pointer, ...lines) {
  const tip = find("#tip");
  tip.hidden = !lines.length;
  tip.replaceChildren(...lines.map((line) => make("div", "", line)));
  const left = Math.min(pointer.clientX + 14, innerWidth - tip.offsetWidth - 8);
  const below = pointer.clientY + 18 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.max(left, 0)}px`;
  tip.style.top = `${below ? pointer.clientY + 18 : pointer.clientY - tip.offsetHeight - 8}px`;
}

// C++ kernels differ late in their names, after much that they all share.
const shorten = (name) =>
  name.replace(/^void |at::native::|\(anonymous namespace\)::/g, "");
