"""`mixkern bench`: check every operation against its reference, then time it beside its peers."""
