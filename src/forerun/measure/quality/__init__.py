"""What a configuration costs in quality, beside a baseline.

A text is read with no chat template and no control tokens but BOS. One that is longer than the context is cut
into windows that overlap by `--depth`, so each later token is scored once. The ratio of perplexities is
paired token by token. KL is the sum of p log(p / q) over the vocabulary, where p is the baseline's.
Neighbouring tokens err together, so a standard error takes runs of 32 as its samples. With attention
speculation, every row past the depth counts as decoded, and may take a guess.

ROUGE is the mean F1 of greedy answers against the best of their references; MT-Bench's form of file works
too. ASCII words are split and stemmed as `rouge-score` does it. Other letters, which that package drops, are
kept, and in Chinese, Japanese, Thai and Lao each character is a word. Both texts are normalised (NFKC) and
case-folded first.

Retrieval plants a five-digit number in the text, or in a generated diary in which no two days are alike. It
is found if the greedy continuation holds it.
"""
