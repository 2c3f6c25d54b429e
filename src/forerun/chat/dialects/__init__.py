"""How models write reasoning and calls: the description, where it comes from, and what follows from it.

A dialect comes from the first of these: the checkpoint's `response_template`, unless the chat template was
replaced; what the chat template writes for a small conversation with calls; a short table; and the generic
form, `<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>`. Of the 55 templates in ik_llama.cpp's
`models/templates`, 54 have had a scripted call pass the grammar and read back right. MiroThinker's cannot
render an assistant's turn in transformers' Jinja.

A call inside a block of reasoning that closes is only a quotation. If the model stops straight after valid
calls and never closes the block, they are made. A call that cannot be read stays text.
"""
