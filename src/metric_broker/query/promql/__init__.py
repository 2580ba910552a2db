"""PromQL: a parser, and an evaluator on matrices of series by steps. Times are milliseconds, as in Prometheus."""
