"""One module for each tool format. Each defines `FORMAT`, and the registry finds it by itself.

The command line imports these for its choices, so they must be quick to import.
"""
