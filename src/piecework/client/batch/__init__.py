"""Batch files: one job for each line, paid for once however often the run is repeated.

lines       reading the file                state     what outlives the run
plan        what is left, and its cost      ordering  draft, record, post
stream      one model's lines, to the end   output    writing the rows
commands    plan, run and cancel, as the client offers them
"""
