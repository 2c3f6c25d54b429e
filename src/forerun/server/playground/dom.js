// Every element is made here. Strings become text nodes, so nothing that a model writes is ever parsed.

const SVG = "http://www.w3.org/2000/svg";

export const byId = (id) => document.getElementById(id);

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Children that are not there (null, false, "") are left out.
export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter(Boolean));
  return made;
}

export function button(label, action, className = "") {
  const made = element("button", className, label);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

export function icon(name) {
  const [picture, use] = ["svg", "use"].map((tag) => document.createElementNS(SVG, tag));
  use.setAttribute("href", `playground/icons.svg#${name}`);
  picture.append(use);
  return picture;
}

export function iconButton(name, label, action) {
  const made = button(icon(name), action, "icon");
  made.title = made.ariaLabel = label;
  return made;
}

export function bar(share) {
  const filled = element("span", "");
  filled.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return element("span", "bar", filled);
}

// Leaves alone the children that stay, so that they keep their focus, selection and scrolling.
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  children.forEach(
    (child, i) => parent.children[i] === child || parent.insertBefore(child, parent.children[i] ?? null),
  );
}

// On a touch screen, and while an input method composes a word, Enter belongs to the text.
export function onEnter(field, action) {
  field.addEventListener("keydown", (event) => {
    const composing = event.isComposing || event.keyCode === 229; // Safari ends the composition first
    if (event.key !== "Enter" || event.shiftKey || composing || matchMedia("(pointer: coarse)").matches)
      return;
    event.preventDefault();
    action();
  });
}
