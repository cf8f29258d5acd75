"""Names the package at fault, and the fix. Imports no torch.

an environment, a binary or pasted text -> Snapshot -> rules -> Findings -> report
"""
