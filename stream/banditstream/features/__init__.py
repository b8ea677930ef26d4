"""Turn the features that events carry into the vectors that the model takes."""
