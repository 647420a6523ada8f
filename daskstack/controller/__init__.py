"""One per stack: makes what runs match what schedulers want, and wakes schedulers."""
