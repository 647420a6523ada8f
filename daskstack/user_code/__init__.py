"""Users' own modules as files: which to take, how they travel, and how they are laid over an image's."""
