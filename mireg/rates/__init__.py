"""How a rate gets from a layer to the loss.

The rule: **an output carries the bottleneck calls of the forward that made it.** So any number of forwards may be in
flight, and a record dies with its output.

`tracker` makes the `record` of a forward. `lookup` finds the records behind a tensor, and `reading` leaves out their
padding. The rate needs no label, so nothing here follows what was done to the logits.
"""
