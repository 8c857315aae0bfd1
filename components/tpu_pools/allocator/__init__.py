"""The scheduler: who gets which slices and chips, from a `Supply` and a list of `Ask`s.

`line.assign` applies the rules of the line, which the manual gives under that name.

    line         the order of the asks, and what each gets or sets aside
    headroom     whether a need can be met, from idle slices and new ones
    inventory    which slices are taken, created and given up to meet it
    teams        guarantees and caps
    feasibility  whether an ask that has to wait may keep others waiting
    zones        where a gang goes, and how long it keeps a part
    victims      who may be preempted
    search       which of those are
    remainder    what the line leaves: elastic jobs' extras, spares and surplus

Its types are in `model.asks` and `model.supply`. It knows nothing of pools, Leases or pods.
"""
