"""A rule takes a `Call` and the aten op's arguments, checks them, and returns the stand-ins.

It never runs the op, and it looks at the values of only the arguments that it `reads`. So the one
rule serves eager calls, compiled graphs and DTensors, where the other tensors are only shapes.

Torch leaves out trailing arguments that have their default value. Whatever torch refuses on the
host, such as a dimension that does not exist, a rule leaves for torch to refuse.
"""
