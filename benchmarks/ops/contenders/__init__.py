"""One module for each library that is timed, each imported in a process of its own.

A module's `spellings(task)` yields every good way it has to compute the task. Names starting with
"kn" hold the weights as [K, N], and those starting with "nk" as [N, K].
"""
