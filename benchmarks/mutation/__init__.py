"""Measure how many faulty files `rebatch.verify` catches.

`changes` makes a *mutant* by changing one thing in a converted model. `search` keeps the mutant if
it finds a batch on which the change shows, and `measure` gives the kept mutants to the verifier. A
mutant that passes verification is a *survivor*.
"""
