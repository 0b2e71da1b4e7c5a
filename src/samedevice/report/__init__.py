"""The result of a run, and its views. No torch."""
