"""Who gets which slices and chips. `line.assign` applies the rules of the line.

    line       the order of the asks, and what each gets
    room       whether a need can be met, from idle slices and new ones
    stock      taking, buying and giving up those slices
    teams      guarantees and caps
    prospects  whether an ask is worth waiting for
    zones      where a gang is bought, and how long it keeps a part
    victims    who may be preempted
    search     which of those are
    rest       what the line leaves: elastic jobs' extras, spares and surplus

Its types are in `model.asks` and `model.supply`. It knows nothing of pools, Leases or pods.
"""
