"""From a data set's files to the labelled tokens of each step."""
