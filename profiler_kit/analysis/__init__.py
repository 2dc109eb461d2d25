"""Pure functions from raw timings to summaries, verdicts and findings."""
