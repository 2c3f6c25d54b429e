// A question and its answer, with what can be done about them: edit, retry, copy, and see other versions.

import { AnswerView } from "./answer_view.js";
import { isAnswering, progressOf } from "./ask.js";
import { versionsOf } from "./chat.js";
import { copyButton } from "./clipboard.js";
import { Comparison } from "./comparison.js";
import { button, element, iconButton, onEnter } from "./dom.js";
import { endingOf } from "./ending.js";
import { thumbnail } from "./pictures.js";

export class TurnView {
  #chat;
  #turn;
  #actions;
  #reply;
  #asked;
  #edit = iconButton("edit", "Edit the question", () => this.#startEditing());
  #retry = iconButton("retry", "Retry", () => this.#actions.again(this.#turn));
  #copy = copyButton("Copy the answer", () => this.#turn.answer.content);
  #versions = element("span", "versions");
  #tools;
  #ended = false;

  // `actions` has `again(turn, changes)`, which says whether it began, `showVersion(turn)` and `startChat()`.
  constructor(chat, turn, actions) {
    [this.#chat, this.#turn, this.#actions] = [chat, turn, actions];
    this.#reply = turn.plain ? new Comparison(turn) : new AnswerView(turn.answer);
    const pictures = element("div", "pictures", ...turn.pictures.map(thumbnail));
    this.#asked = element("div", "asked", this.#edit, element("div", "question", pictures, turn.question));
    this.#tools = element("div", "tools", this.#versions, this.#copy, this.#retry);
    this.view = element("article", "", this.#asked, this.#reply.view, this.#tools);
  }

  get answerView() {
    return this.#reply.on ?? this.#reply;
  }

  // An edited question that was neither sent nor cancelled.
  get unsent() {
    const text = this.view.querySelector(".editor textarea")?.value;
    return text === this.#turn.question ? "" : (text ?? "");
  }

  update() {
    this.#reply.update();
    const underWay = Boolean(progressOf(this.#turn.plain ?? this.#turn.answer));
    this.#tools.hidden = underWay;
    if (underWay || this.#ended) return;
    this.#ended = true;
    this.#copy.hidden = !this.#turn.answer.content;
    this.#tools.before(endingOf(this.#chat, this.#turn, this.#actions) ?? "");
  }

  updateControls() {
    this.#retry.disabled = isAnswering(this.#chat);
    const versions = versionsOf(this.#chat, this.#turn);
    const at = versions.indexOf(this.#turn);
    const step = (name, label, other) => {
      const made = iconButton(name, label, () => this.#actions.showVersion(other));
      made.disabled = !other || isAnswering(this.#chat);
      return made;
    };
    const [earlier, later] = [
      step("back", "Earlier version", versions[at - 1]),
      step("next", "Later version", versions[at + 1]),
    ];
    this.#versions.replaceChildren(
      ...(versions.length > 1 ? [earlier, `${at + 1} of ${versions.length}`, later] : []),
    );
  }

  focusVersions() {
    this.#versions.querySelector(":enabled")?.focus();
  }

  #startEditing() {
    const field = Object.assign(element("textarea"), {
      value: this.#turn.question,
      ariaLabel: "Your question",
    });
    const close = () => {
      editor.replaceWith(this.#asked);
      this.#edit.focus();
    };
    const submit = () => {
      const empty = !field.value.trim() && !this.#turn.pictures.length;
      if (empty) return;
      editor.replaceWith(this.#asked);
      if (!this.#actions.again(this.#turn, { question: field.value })) this.#asked.replaceWith(editor);
    };
    const editor = element(
      "div",
      "editor",
      field,
      button("Cancel", close),
      button("Ask again", submit, "primary"),
    );
    onEnter(field, submit);
    field.addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && close());
    this.#asked.replaceWith(editor);
    field.focus();
  }
}
