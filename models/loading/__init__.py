"""Finding a model's files, and a file for each format of weights."""
