"""Look after a deployment from outside its consumer group: check it, read its model, start it warm."""
