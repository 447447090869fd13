"""Published findings, measured again with midstride's own agents and worlds.

A study is a module here with a function `conduct(lab)`, and a name in NAMES. The first line of its docstring is its
title. See `Lab` for what it can do.
"""

NAMES = ("cycle-time", "adaptation", "reaction-time", "never-wait", "on-off-policy", "temporl", "delay", "planning")
