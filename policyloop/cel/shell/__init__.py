"""Finds the commands that bash would run for a text, without running any. It is imported on first use.

`words` reads quotes and expansions, `grammar` joins words into simple commands, `wrappers` knows the programs that run
others, and `commands` puts these together. Each stage raises an error where it cannot be certain, and never guesses.

Parsers made for editors do guess. tree-sitter-bash 0.25 reports no error when it takes the line after a pipeline for
arguments, or misses a substitution in a here-document, and either hides a command from a rule.
"""
