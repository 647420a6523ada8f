"""Which instances exist, and how they are drained."""
