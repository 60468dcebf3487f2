"""The two papers' tasks in a browser.

Python compiles a task's schedule to a script of screens that branches on each response. The page
only interprets that script, so it contains none of a task's rules.
"""
