"""A rule takes a `Call` and the aten op's arguments, checks them, and returns `call.run(...)`.

Torch leaves out trailing arguments that have their default value. Whatever torch refuses on the
host, such as a dimension that does not exist, a rule passes on for torch to refuse.
"""
