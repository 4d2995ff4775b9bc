"""How a rate gets from a layer to the loss.

The rule: **an output carries the bottleneck calls of the forward that made it.** Nothing is kept on the layer, so any
number of forwards may be in flight, and a record dies with its output.

`tracker` makes the `record` of a forward. `lookup` follows a tensor back to it, through the `operations` that are known
to keep rows apart. `alignment` matches that output with each call, and `reading` sums what is charged.
"""
