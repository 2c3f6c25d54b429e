// One text of an answer. New tokens show at once as they are, and the server's Markdown catches up with them.
//
// Only the last two blocks can still change, so only they are parsed again, and only once they have grown by
// a share. All the parsing of an answer is then in proportion to its length.

import { parseMarkdown } from "./api.js";
import { element } from "./dom.js";
import { build, endOf } from "./markdown.js";
import { paint } from "./paint.js";
import { setting } from "./settings.js";

const LONGEST = 50_000; // characters that the server parses at once
const OPEN_BLOCKS = 2;
const GROWTH = 1 / 12;
const PAUSE = 200; // milliseconds between two parsings

export class Prose {
  #answer;
  #part;
  #settled = 0; // offsets in the text: all before this is in its final form,
  #parsed = 0; // before this, parsed,
  #shown = 0; // and before this, shown
  #raw = element("span", "raw"); // what is shown and not yet parsed
  #open = [];
  #parsing = false;
  #pace = "never";

  constructor(answer, part) {
    [this.#answer, this.#part] = [answer, part];
    this.view = element("div", `prose ${part}`, this.#raw);
    this.view.tabIndex = 0;
  }

  // `pace` says when to parse: "growing" while more may come, "ended", or "never".
  update(pace) {
    const text = this.#answer[this.#part];
    this.#pace = setting("markdown") ? pace : "never";
    this.view.hidden = !text;
    this.#raw.append(this.#paint(this.#shown, text.slice(this.#shown)));
    this.#shown = text.length;
    if (!this.#parsing) this.#catchUp();
  }

  #paint = (start, text) => paint(this.#answer, this.#part, start, text);

  get #due() {
    const unparsed = Math.min(this.#shown, this.#settled + LONGEST) - this.#parsed;
    const least = { ended: 0, growing: GROWTH * (this.#parsed - this.#settled), never: Infinity }[this.#pace];
    return unparsed > least;
  }

  async #catchUp() {
    this.#parsing = true;
    try {
      while (this.#due) {
        const [start, end] = [this.#settled, Math.min(this.#shown, this.#settled + LONGEST)];
        this.#draw(await parseMarkdown(this.#answer[this.#part].slice(start, end)), start, end);
        if (this.#pace === "growing") await new Promise((resolve) => setTimeout(resolve, PAUSE));
      }
    } catch {
      if (this.#pace === "growing") await new Promise((resolve) => setTimeout(resolve, 10 * PAUSE));
      // The text stays as it was written, until the next update.
    }
    this.#parsing = false;
  }

  #draw(blocks, start, end) {
    const text = this.#answer[this.#part];
    const made = blocks.map((block) => build(block, (at, leaf) => this.#paint(start + at, leaf)));
    for (const block of this.#open) block.remove();
    for (const block of made) this.view.append(block);
    this.#open = made.slice(-OPEN_BLOCKS);
    if (blocks.length > OPEN_BLOCKS) this.#settled = start + blocks.at(-OPEN_BLOCKS).from;
    this.#parsed = end;
    // The parser drops the blanks at a text's end, which the next word needs.
    const rest = this.#pace === "growing" ? text.slice(0, end).trimEnd().length : end;
    this.#raw.replaceChildren(this.#paint(rest, text.slice(rest, this.#shown)));
    const last = made.at(-1);
    (last && !last.matches("table, hr") ? endOf(last) : this.view).append(this.#raw);
  }
}
