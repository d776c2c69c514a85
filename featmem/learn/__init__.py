"""Features in, models and metrics out. Nothing here knows of files or keys."""
