"""What each model, job and user has used, and what that cost."""
