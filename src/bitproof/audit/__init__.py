"""Watches a training run of the user's, and judges its steps from its own tensors.

`capture` turns the run into `events`. On another thread, `checks` reads those events and fills a
`record`, and `conclude` makes one report of all records. `launch` puts these parts together.

`launch.startup` is imported by every Python process under the command, so this file imports
nothing.
"""
