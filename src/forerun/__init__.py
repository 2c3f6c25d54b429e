"""forerun: a fast LLM inference engine in which the same seed gives the same text."""
