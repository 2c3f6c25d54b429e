// The elements of a block that the server has parsed. Only the tags and attributes named here are ever made.

import { copyButton } from "./clipboard.js";
import { element } from "./dom.js";

const TAGS = new Set(
  "p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong s code a table thead tbody tr th td".split(" "),
);

function codeBlock(language, children) {
  const code = element("code", "", children);
  const caption = element(
    "figcaption",
    "",
    element("span", "", language),
    copyButton("Copy the code", () => code.textContent),
  );
  return element("figure", "", caption, element("pre", "", code));
}

// `painted` gives the nodes for a text and its offset.
export function build(node, painted) {
  if (!node.tag) return node.at === undefined ? node.text : painted(node.at, node.text);
  const children = new DocumentFragment();
  for (const child of node.children) children.append(build(child, painted));
  if (node.tag === "pre") return codeBlock(node.language, children);
  const made = element(TAGS.has(node.tag) ? node.tag : "span", "", children);
  if (node.href)
    Object.assign(made, { href: node.href, title: node.href, target: "_blank", rel: "noreferrer" });
  if (node.start !== undefined) made.start = node.start;
  if (node.style) made.style.textAlign = node.style.replace("text-align:", "");
  return made;
}

// The innermost element at a block's end, where more of its text is likely to belong.
export function endOf(block) {
  const last = block.lastElementChild;
  return last?.matches("ul, ol, li, blockquote, p, figure, pre, pre > code") ? endOf(last) : block;
}
