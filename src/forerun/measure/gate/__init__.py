"""The release gate: does this build answer and draft as an earlier one did?"""
