"""`banditstream serve`: a `Client` behind HTTP."""
