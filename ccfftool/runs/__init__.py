"""The run folder: writing it, resuming it and reading it. See docs/run-folder.md."""
