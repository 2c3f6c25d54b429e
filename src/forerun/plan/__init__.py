"""The contract between models and backends."""
