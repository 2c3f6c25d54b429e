"""RoBERTa (Liu et al., 2019): BERT, with positions that count on from the padding token's id."""

from dataclasses import replace

from forerun.models import bert

ARCHITECTURE = replace(
    bert.ARCHITECTURE,
    model_type="roberta",
    encoder=lambda reader: bert.encoder(reader, reader.count("pad_token_id", 1, least=0) + 1),
    gguf={},  # the converter cuts off the unused positions, and calls the rest bert
)
