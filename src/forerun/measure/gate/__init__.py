"""The release gate: does this build answer and draft as an earlier one did?

The prompt is about 1,100 tokens, which is three spans of attention, and one of four questions. Each arm
answers all four greedily from an empty cache, in turn and as one batch. The arms are `off`, `lookup+recycle`,
and those with the model in 4 bits as a draft.

Drafting is compared at costs that the record pins. They are no machine's own: rows are cheap, so that trees
branch, and a draft model is far cheaper, so that it is asked.

Activations are rounded to 8 bits before each matmul, so a last bit that changes in one layer moves the logits
enough to reorder near ties. That is why `--bound` helps only for a change after the last layer, and why no
bound makes one device's record serve another. A model is known by the first row of its embedding and of each
layer's matrices, and a draft model by its name alone.

On SmolLM2-135M, unfusing the matmul's multiply-add changed tokens in every arm. Summing the last softmax in a
`float` moved only log-probabilities, by at most 2.3e-7.
"""
