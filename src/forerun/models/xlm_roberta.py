"""XLM-RoBERTa (Conneau et al., 2020): RoBERTa with a vocabulary for a hundred languages."""

from dataclasses import replace

from forerun.models import roberta

ARCHITECTURE = replace(roberta.ARCHITECTURE, model_type="xlm-roberta")
