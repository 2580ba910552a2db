"""The query engine: selection, operators and PromQL over the reader's batches, with limits and cancellation."""
