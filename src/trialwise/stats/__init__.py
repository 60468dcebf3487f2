"""General statistics on tables: classical tests, mixed models, priors and PSIS."""
