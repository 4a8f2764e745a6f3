"use strict";
// Building elements. Every string becomes a text node or an attribute's value, never markup.

const byId = (id) => document.getElementById(id);

// Control characters, and those that reverse or hide text, are shown as escapes.
const visible = (text) => text.replace(/\p{C}/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`);

// The end of a layer's name says more than its start.
function tail(text, length) {
  const characters = [...visible(text)];
  return (characters.length > length ? ["…", ...characters.slice(1 - length)] : characters).join("");
}

function fill(element, children) {
  element.replaceChildren();
  for (const child of children.flat()) {
    if (child) element.append(typeof child === "string" ? visible(child) : child);
  }
  return element;
}

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else element.setAttribute(name, visible(String(value)));
  }
  return fill(element, children);
}

const html = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Give one of `elements` a class, and take it from the one that had it.
function only(elements, name) {
  let current;
  return (position) => {
    current?.classList.remove(name);
    current = elements[position];
    current?.classList.add(name);
  };
}
