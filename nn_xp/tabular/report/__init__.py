"""How good a fit is: `out_of_fold` finds its `scores`, an `assessment` keeps them for a `view`."""
