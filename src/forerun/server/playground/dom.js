// Every element is made here. Strings become text nodes, so nothing that a model writes is ever parsed.

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

export function bar(share) {
  const filled = element("span", "");
  filled.style.width = `${100 * Math.min(Math.max(share, 0), 1)}%`;
  return element("span", "bar", filled);
}

export const byId = (id) => document.getElementById(id);
