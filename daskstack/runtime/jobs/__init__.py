"""Jobs, as their users see them: starting one, following it, and reading its record."""
