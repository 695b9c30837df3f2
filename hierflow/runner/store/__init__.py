"""The run folder and what is kept in it: checkpoints, models, tables, and their formats."""
