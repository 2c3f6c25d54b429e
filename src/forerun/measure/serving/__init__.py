"""Servers as their clients see them.

Each URL is an arm. The arms take turns: one round to warm up, and then rounds in rotated order, with greedy
answers. The total speed runs from the first request to the last token, and the decoding speed over the time
in which every client is decoding. A ratio is taken within each round, to the first arm that drafts as this
one does; a `+logprobs` arm is set against the nearest such arm before it.
"""
